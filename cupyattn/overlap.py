"""Refuses outputs that share memory with something else in the call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .views import View

_SEARCH_LIMIT = 100_000  # deciding overlap is NP-hard; past this many steps we assume the worst
_SOME_ADDRESS = 1 << 60  # never dereferenced


class Separation:
    """The rule that a written view and another one do not overlap, checked for each call's addresses."""

    def __init__(self, written: View, other: View, may_coincide: bool) -> None:
        self.written, self.other = written, other
        (low, high), (other_low, other_high) = written.span(), other.span()
        self.slots = written.buffer.slot, other.buffer.slot
        self.near = range(low - other_high + 1, high - other_low)  # distances at which the spans meet
        in_place = may_coincide and _walk(written) == _walk(other)
        self.safe = {written.offset - other.offset} if in_place else set()

    def check(self, addresses: Sequence[int]) -> None:
        distance = addresses[self.slots[1]] - addresses[self.slots[0]]
        if distance not in self.near or distance in self.safe:
            return
        # Slices of one fused array interleave without touching.
        if _share(self.written.at_address(_SOME_ADDRESS), self.other.at_address(_SOME_ADDRESS + distance)):
            raise ValueError(
                f"{self.written.name} shares memory with {self.other.name}, which writing it would "
                f"destroy. Give {self.written.name} memory of its own."
            )
        self.safe.add(distance)


def check_no_self_overlap(view: View) -> None:
    """Two elements that share memory differ first on some axis, so try each axis as that one."""
    reach, nested = 0, True
    for stride, length in sorted((abs(s), n) for n, s in zip(view.shape, view.strides, strict=True) if n > 1):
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


def _walk(view: View) -> tuple[int, list[tuple[int, int]]]:
    return view.dtype.itemsize, [(n, s) for n, s in zip(view.shape, view.strides, strict=True) if n != 1]


def _share(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
