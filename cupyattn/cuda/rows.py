"""Fills the structs of rowwise/rows.cuh, for kernels that make one pass over rows with any strides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core.views import VECTOR_BYTES, View, collapse
from ..jit.compiler import Kernel
from ..jit.program import Program
from ..jit.structs import divisor

ROW_AXES = 4  # as in rowwise/rows.cuh
MAX_COLUMNS = 2**30  # so that a column past the end still fits an int
MAX_ITEMS = 2**31 - 2**20  # of one launch, so that even its last block's idle threads count in an int


def vector_width(views: Sequence[View]) -> int:
    """The most elements along the last axis that every view can move in one aligned access."""
    width = VECTOR_BYTES // views[0].dtype.itemsize
    while width > 1 and not all(
        view.vectorizes(min(width * view.dtype.itemsize, VECTOR_BYTES)) and view.shape[-1] % width == 0
        for view in views
    ):
        width //= 2
    return width


def thread_group_size(jobs: int) -> int:
    """The fewest threads that divide a warp and take `jobs` in one round, or else a whole warp."""
    return min(1 << max(jobs - 1, 0).bit_length(), 32)


def launch_thread_groups(
    program: Program,
    kernel: Kernel,
    threads: int,
    operands: Mapping[str, View | None],
    axes: int,
    values: Mapping[str, Any],
    size: int,
    per_row: int = 1,
    most_rows: int | None = None,
) -> None:
    """Launch `per_row` groups of `size` threads for each row, and fill the kernel's `thread_groups`.

    With `most_rows`, only as many rows of a launch get groups, which must handle the other rows too.
    """
    thread_groups = {"size": divisor(size), "per_row": divisor(per_row)}
    for rows, fields in row_launches(operands, axes, size * per_row):
        rows = rows if most_rows is None else min(rows, most_rows)
        blocks = -(-rows * size * per_row // threads)
        variant = kernel._replace(macros=(*kernel.macros, ("MANY_AXES", fields["rows"]["many_axes"])))
        program.launch(variant, blocks, threads, {**fields, **values, "thread_groups": thread_groups})


def row_launches(
    operands: Mapping[str, View | None], axes: int, items_per_row: int = 1
) -> Iterator[tuple[int, dict[str, Any]]]:
    """For each launch, its number of rows and the values of a `Rows rows` and of a `Strided` per operand.

    The operands share the lengths of their first `axes` axes, which number the rows. One launch does, unless
    more than ROW_AXES of those cannot be joined or there are more than MAX_ITEMS items. No rows, no launch.
    """
    given = {name: view for name, view in operands.items() if view is not None}
    views = collapse(list(given.values()), axes)
    kept = axes + views[0].ndim - next(iter(given.values())).ndim
    for piece, depth in _split(views, kept, max(MAX_ITEMS // max(items_per_row, 1), 1)):
        lengths = piece[0].shape[:depth][::-1]
        count = math.prod(lengths)
        padded = lengths + (1,) * (ROW_AXES - depth)
        rows = {"lengths": [divisor(length) for length in padded], "count": count, "many_axes": depth > 2}
        fields = {name: _strided(view, depth) for name, view in zip(given, piece, strict=True)}
        yield count, {"rows": rows, **fields}


def _split(views: list[View], axes: int, max_rows: int) -> Iterator[tuple[list[View], int]]:
    lengths = views[0].shape[:axes]
    if 0 in lengths:
        return
    if axes > ROW_AXES:
        axis = lengths.index(min(lengths))
        for index in range(lengths[axis]):
            yield from _split([view.select(axis, index) for view in views], axes - 1, max_rows)
    elif math.prod(lengths) > max_rows:
        axis = lengths.index(max(lengths))
        half = lengths[axis] // 2
        for start, length in ((0, half), (half, lengths[axis] - half)):
            yield from _split([view.narrow(axis, start, length) for view in views], axes, max_rows)
    else:
        yield views, axes


def _strided(view: View, axes: int) -> dict[str, Any]:
    strides = [stride * view.dtype.itemsize for stride in view.strides]
    return {"data": view, "strides": strides[:axes][::-1], "step": strides[-1]}
