"""Checks of values on the host, such as a list of lengths, which a plan repeats on each call's own values.

A planner that reads such values in any other way gets a plan for those values alone, and runs on every call.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .tracing import value_of
from .views import Shape, View


class Values(NamedTuple):
    """As much of a `View` as a check may use."""

    name: str
    shape: Shape
    host: np.ndarray | None = None

    @property
    def on_host(self) -> bool:
        return self.host is not None

    def numpy(self) -> np.ndarray | None:
        return self.host


def on_every_call(check: Callable[..., None]) -> Callable[..., None]:
    """`check` raises or returns nothing. It runs only if a view among its arguments is on the host.

    Its arguments are positional: views, numbers, strings, None, and records of these.
    """

    @functools.wraps(check)
    def run(*arguments: Any) -> None:
        buffers = [view.buffer for view in _views(arguments) if view.on_host]
        if buffers:
            check(*convert(arguments, _plain))
        if buffers and buffers[0].upload is not None:
            buffers[0].upload.checks.append((check, *convert(arguments, lambda leaf: leaf)))

    return run


def members(value: Any) -> tuple | None:
    """Those of a tuple or a record, and None for anything else."""
    if dataclasses.is_dataclass(value):
        return tuple(vars(value).values())
    return value if isinstance(value, tuple) and not isinstance(value, View) else None


def convert(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with `change` applied to all that has no members."""
    if (parts := members(value)) is None:
        return change(value)
    changed = [convert(part, change) for part in parts]
    return tuple(changed) if type(value) is tuple else type(value)(*changed)


def _views(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    for part in members(value) or ():
        yield from _views(part)


def _plain(leaf: Any) -> Any:
    if not isinstance(leaf, View):
        return value_of(leaf)
    shape, strides, offset = convert((leaf.shape, leaf.strides, leaf.offset), value_of)
    view = View(leaf.name, leaf.dtype, shape, strides, leaf.buffer._replace(upload=None), offset)
    return Values(view.name, shape, view.numpy() if view.on_host else None)
