"""Refuses outputs that share memory with something else in the call."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from .views import Buffer, Shape, View

_SEARCH_LIMIT = 100_000  # deciding overlap is NP-hard; past this many steps we assume the worst
_SOME_ADDRESS = 1 << 60  # never dereferenced
Walk = tuple[Shape, Shape, int]  # a view's shape, strides and offset


class Separation:
    """The rule that a written view and another one do not overlap.

    It depends on the distance from the written buffer to the other. Plans rule most distances out with
    `near`, `coincident` and `gap`, and leave the rest to `search`.
    """

    def __init__(self, written: View, other: View, may_coincide: bool, may_nest: bool = False) -> None:
        self.written, self.other = written, other
        (low, high), (other_low, other_high) = written.span(), other.span()
        self.near = low - other_high, high - other_low  # the spans meet strictly between these
        in_place = may_coincide and _walk(written) == _walk(other)
        in_place = in_place or (may_nest and (_leads(written, other) or _leads(other, written)))
        self.coincident = written.offset - other.offset if in_place else None
        self.gap = _gap(written, other)

    def check(self, addresses: Sequence[int]) -> None:
        distance = addresses[self.other.buffer.slot] - addresses[self.written.buffer.slot]
        if self.near[0] < distance < self.near[1] and distance != self.coincident:
            self.search(distance, *[(v.shape, v.strides, v.offset) for v in (self.written, self.other)])

    def search(self, distance: int, written: Walk, other: Walk) -> None:
        """It takes the layouts as arguments, since those of a traced plan change from call to call."""
        if _overlap(self.written.dtype, written, self.other.dtype, other, distance):
            raise ValueError(
                f"{self.written.name} shares memory with {self.other.name}, which writing it would "
                f"destroy. Give {self.written.name} memory of its own."
            )


def _leads(part: View, whole: View) -> bool:
    """Whether `part` is laid out as some, but not all, of the first columns of `whole`."""
    return part.shape[-1] < whole.shape[-1] and _walk(part) == _walk(whole.narrow(-1, 0, part.shape[-1]))


def _gap(written: View, other: View) -> tuple[int, int, int] | None:
    """Slices of one fused array interleave without touching, however many rows they have.

    Returns (start, period, slack): the views are apart if (distance - start) % period <= slack.
    """
    period = written.dtype.itemsize
    for stride, length in _steps(written):
        if stride * written.dtype.itemsize > period:
            period = stride * written.dtype.itemsize
            break
        period *= length
    else:
        return None
    (low, high), (other_low, other_high) = (
        v.restride(v.shape, [s if s * v.dtype.itemsize % period else 0 for s in v.strides]).span()
        for v in (written, other)
    )
    return high - other_low, period, period - (high - low) - (other_high - other_low)


@functools.lru_cache(1024)
def _overlap(dtype: np.dtype, walk: Walk, other_dtype: np.dtype, other: Walk, distance: int) -> bool:
    return _share(
        View("", dtype, *walk[:2], Buffer(0), walk[2]).at_address(_SOME_ADDRESS),
        View("", other_dtype, *other[:2], Buffer(0), other[2]).at_address(_SOME_ADDRESS + distance),
    )


def check_no_self_overlap(view: View) -> None:
    """Two elements that share memory differ first on some axis, so try each axis as that one."""
    reach, nested = 0, True
    for stride, length in _steps(view):
        nested &= stride > reach
        reach += stride * (length - 1)
    if nested or view.size == 0:
        return
    array = view.at_address(_SOME_ADDRESS)
    for axis in range(view.ndim):
        rest = array[(0,) * axis]
        if _share(rest[:1], rest[1:]):
            raise ValueError(
                f"{view.name} is written to, but with shape {view.shape} and strides {view.strides} some "
                "of its elements share memory. Pass an array that is not broadcast."
            )


def _steps(view: View) -> list[tuple[int, int]]:
    """The stride and the length of each axis that moves, from the innermost."""
    return sorted((abs(s), n) for n, s in zip(view.shape, view.strides, strict=True) if n > 1)


def _walk(view: View) -> tuple[int, list[tuple[int, int]]]:
    return view.dtype.itemsize, [(n, s) for n, s in zip(view.shape, view.strides, strict=True) if n != 1]


def _share(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
