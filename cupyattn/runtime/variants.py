"""Plans for ranges of calls. A planner is run once more, with traced numbers for those that have changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ..core.tracing import Entry, Layouts, Trace
from .call import Call
from .registry import Op, Options
from .replay import Replay, build_replay

_MAX_VARIANTS = 32  # of a family; beyond that, tracing does not pay, and only one miss in as many is traced


class Variant(NamedTuple):
    """A plan for a range of layouts: those that it was traced with, but for some entries."""

    replay: Replay
    layouts: Layouts
    varying: frozenset[Entry]


class Family:
    """The plans of calls that differ only in shapes, strides and the numbers among their options.

    A race between threads can only lose one.
    """

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.variants: tuple[Variant, ...] = ()  # the last one used comes first
        self.latest: Layouts = ()  # that were planned
        self.misses = 0
        self.passing: list[Hashable] = []  # the keys of its routes that may be dropped

    def generalize(
        self, op: Op, new_call: Callable[[Layouts], Call], options: Options, layouts: Layouts, plain: Call
    ) -> None:
        """Add a variant in which those entries vary that set `layouts` apart from the most similar call."""
        known = [(v.layouts, v.varying) for v in self.variants] + [(self.latest, frozenset())]
        self.latest, self.misses = layouts, self.misses + 1
        if len(self.variants) == _MAX_VARIANTS and self.misses % _MAX_VARIANTS:
            return
        choices = [
            (_differences(layouts, earlier) - varying, varying, earlier)
            for earlier, varying in known
            if list(map(len, earlier)) == list(map(len, layouts)) and earlier != layouts
        ]
        if not choices:
            return
        added, varying, earlier = min(choices, key=lambda choice: len(choice[0]))
        without_options = frozenset(entry for entry in added | varying if entry[0] < len(layouts) - 1)
        for entries in filter(None, dict.fromkeys([added | varying, without_options])):
            trace = Trace(layouts, earlier, list(entries))
            try:
                call = new_call(trace.layouts)
                result = op.planner(call, _with_numbers(options, iter(trace.layouts[-1])))
                replay = build_replay(call, result, trace)
            except (TypeError, AttributeError, OverflowError):  # the planner needs a true number
                continue
            if call.reusable and _launched(call) == _launched(plain):  # or else it asked for a number's type
                self.variants = (Variant(replay, layouts, entries), *self.variants[: _MAX_VARIANTS - 1])
                return


def split_numbers(options: tuple) -> tuple[tuple, tuple[float, ...]]:
    """The record with a type in place of each int or float, also in tuples inside it, and those numbers."""
    skeleton = list(options)
    numbers: tuple[float, ...] = ()
    for place, value in enumerate(options):
        if value is None or (kind := type(value)) is bool or kind is str:
            continue
        if kind is float or kind is int:
            skeleton[place], numbers = kind, (*numbers, value)
        elif isinstance(value, tuple):
            skeleton[place], inner = split_numbers(value)
            numbers += inner
    return tuple(skeleton), numbers


def _with_numbers(value: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_with_numbers(member, numbers) for member in value])
    return next(numbers) if type(value) in (int, float) else value


def _launched(call: Call) -> list[Any]:
    assert call.program is not None
    launches = [(launch.kernel, launch.template) for launch in call.program.launches]
    return [*launches, *(upload.values.tobytes() for upload in call.program.uploads)]


def _differences(a: Layouts, b: Layouts) -> frozenset[Entry]:
    return frozenset((i, j) for i, row in enumerate(a) for j, number in enumerate(row) if number != b[i][j])
