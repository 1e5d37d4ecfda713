"""Finds the kernels that a call can need at other sizes, by planning it at many of them.

Nothing here knows how kernels are chosen. A coarse grid of sizes comes first. Then, from each point that
needed a new kernel, each size in turn goes through a fine scale, which has the odd and the round numbers.
Where two neighbours on it need different kernels, bisection looks for a third choice between them.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from .registry import Arrays, Op, Options
from .rehearsal import Rehearsal


class Axis(NamedTuple):
    """An axis whose length follows one of the call's sizes."""

    size: str
    length: Callable[[int], int] = int
    may_broadcast: bool = False


Axes = Mapping[str, Mapping[int, Axis]]  # of each array
Point = dict[str, int]  # a value for each size
Kernels = frozenset[Hashable]  # that one point needs

BATCH, QUERIES, KEYS = MAIN_SIZES = "batch", "queries", "keys"  # all others are further leading axes
_COARSE = (1, 4, 16, 64, 128, 512, 2**10, 2**13, 2**16, 2**20)
_FINE = sorted(
    {m << n for n in range(20) for m in (2, 3)}
    | {(1 << n) + extra for n in (0, 2, 6, 9, 12, 17) for extra in (0, 1, 2, 4, 8, 16)}
    | {5 << 6, 9 << 7, 33 << 7}
)
_MANY_KEYS = 2**13
_MOST_ELEMENTS = 2**35  # of an array that a card could hold
_SHORT_AXIS = 8  # all leading axes but one stay this short, since a planner may loop over them


def sweep(
    rehearsal: Rehearsal, op: Op, arrays: Arrays, options: Options, wrt: tuple[str, ...], axes: Axes
) -> None:
    followers, optional = _followers(arrays, axes)
    sizes = sorted({axis.size for each in followers.values() for axis in each.values()})
    seen: dict[tuple[int, ...], Kernels] = {}
    fruitful, bisected = collections.deque[Point](), set[tuple[Kernels, Kernels]]()

    def visit(point: Point) -> Kernels:
        if (key := tuple(point.values())) not in seen:
            seen[key] = plan(point)
        return seen[key]

    def plan(point: Point) -> Kernels:
        leading = sorted(point[size] for size in sizes if size not in (QUERIES, KEYS))
        if max(leading[:-1], default=1) > _SHORT_AXIS:
            return frozenset()
        resized = {
            name: arrays[name].resized(_lengths(name, each, point)) for name, each in followers.items()
        }
        if any(math.prod(x.shape) > _MOST_ELEMENTS for x in resized.values()):
            return frozenset()
        known = len(rehearsal.launches)
        with contextlib.suppress(ValueError):  # sizes that a call refuses need no kernel
            rehearsal.plan(op, arrays | resized, options, wrt)
        if len(rehearsal.launches) > known:
            fruitful.append(point)
        return frozenset(rehearsal.latest)

    def bisect(point: Point, size: str, low: int, high: int) -> None:
        if high - low > 1 and visit(point | {size: low}) != visit(point | {size: high}):
            bisect(point, size, low, (low + high) // 2)
            bisect(point, size, (low + high) // 2, high)

    def scan(point: Point, size: str) -> None:
        for low, high in itertools.pairwise(_FINE):
            ends = visit(point | {size: low}), visit(point | {size: high})
            if all(ends) and ends not in bisected:
                bisected.add(ends)
                bisect(point, size, low, high)

    for values in itertools.product(*[_COARSE if size in MAIN_SIZES else (2,) for size in sizes]):
        for broadcast in _subsets(sorted(set(optional.values()))):
            flags = {name: int(size in broadcast) for name, size in optional.items()}
            visit(dict(zip(sizes, values, strict=True)) | flags)
    while fruitful:
        point = fruitful.popleft()
        for size in sizes:
            scan(point, size)
        for size in (BATCH, QUERIES):  # some kernels are for only a few rows, on many keys
            if size in point and KEYS in point:
                scan(point | {KEYS: _MANY_KEYS}, size)
        for name in optional:
            visit(point | {name: 1 - point[name]})
    rehearsal.plan(op, arrays, options, wrt)


def _subsets(items: list[str]) -> Iterator[tuple[str, ...]]:
    return (subset for count in range(len(items) + 1) for subset in itertools.combinations(items, count))


def _lengths(name: str, axes: Mapping[int, Axis], point: Point) -> dict[int, int]:
    return {i: 1 if point.get(f"{name} {i}") else axis.length(point[axis.size]) for i, axis in axes.items()}


def _followers(arrays: Arrays, axes: Axes) -> tuple[Axes, dict[str, str]]:
    """The axes less those that the example broadcasts, and the size of each where it cannot show that.

    The latter have names, under which a point has 1 if the axis is broadcast there.
    """
    longest: dict[tuple, int] = collections.defaultdict(int)
    for name, each in axes.items():
        for i, axis in each.items():
            longest[axis[:2]] = max(longest[axis[:2]], arrays[name].shape[i])
    followers = {
        name: {i: axis for i, axis in each.items() if arrays[name].shape[i] != 1 or longest[axis[:2]] == 1}
        for name, each in axes.items()
    }
    return followers, {
        f"{name} {i}": axis.size
        for name, each in followers.items()
        for i, axis in each.items()
        if axis.may_broadcast and arrays[name].shape[i] == 1
    }
