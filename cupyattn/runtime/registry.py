"""The record that describes an op. Dispatch, `vjp` and torch read it, and know nothing else about the op."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from ..core.arrays import Array

Arrays = dict[str, Any]  # a call's arrays by name; the members of a tuple are "name[0]", "name[1]", ...
# A NamedTuple of plain values. Its method `checked()` raises for a bad one, and returns the record in a
# normal form. Only that form is compared with the options of stored plans, since to Python 1.0 == True.
Options = Any

OPS: dict[str, Op] = {}
intercepting = contextvars.ContextVar("cupyattn.intercepting", default=False)


class NoOptions(NamedTuple):
    wrt: tuple[str, ...] = ()  # in every op's record that has it: the arrays that a backward pass is for

    def checked(self) -> NoOptions:
        return self


NO_OPTIONS = NoOptions()


class Gradient(NamedTuple):
    """How to differentiate an op.

    Torch also runs both passes on tensors that have no memory, so they touch arrays only by running ops.
    """

    parameters: tuple[str, ...]  # that have a gradient
    # (arrays, options, wrt, saved, a gradient or None for each result) -> a gradient for each of wrt
    backward: Callable[..., tuple[Array, ...]]
    # (arrays, options, wrt) -> (result, saved). By default the op itself runs, and saves nothing.
    forward: Callable[[Arrays, Options, tuple[str, ...]], tuple[Any, tuple[Array, ...]]] | None = None
    unread: tuple[str, ...] = ()  # parameters that torch need not keep for the backward pass


class Autocast(NamedTuple):
    """The parameters that ``torch.autocast`` converts, and the dtype that they get.

    "lower" is the autocast dtype, or beside a KV cache the cache's. "widest" is the widest among them.
    """

    parameters: tuple[str, ...]
    dtype: Literal["lower", "widest"]


@dataclass(frozen=True, eq=False)
class Op:
    """Creating one registers it.

    Exported programs store `name` and the field names of `options`, so neither may ever change.
    """

    name: str
    planner: Any  # (call, options) -> the views to return: see dispatch.py
    options: type = NoOptions
    gradient: Gradient | None = None
    autocast: Autocast | None = None

    def __post_init__(self) -> None:
        if OPS.setdefault(self.name, self) is not self:
            raise ValueError(f"There is an op called {self.name!r} already.")


class Intercepted(BaseException):
    """Hands `vjp` the op, the arrays and the options that a function was about to run."""


def parameter_of(name: str) -> str:
    return name.partition("[")[0]


def refuse_gradient(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} requires a gradient, but this call has none for it. "
        f"Call it under torch.no_grad(), or pass {name}.detach()."
    )


def refuse_out() -> NoReturn:
    raise ValueError(
        "out was given, but the call is being differentiated, which needs its inputs intact and a new "
        "result. Call it without out=."
    )
