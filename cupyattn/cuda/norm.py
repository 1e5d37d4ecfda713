"""Launches rowwise/norm.cu and rowwise/norm_backward.cu."""

from __future__ import annotations

import math

from ..core.views import VECTOR_BYTES, View, contiguous_strides, sum_dtype
from ..jit.compiler import Kernel
from ..jit.program import Program
from .rows import launch_thread_groups, row_launches, thread_group_size, vector_width

THREADS = 256  # of a block that holds several short rows
VECTORS = 4  # per thread; twice as many if they are narrower than VECTOR_BYTES
BACKWARD_VECTORS = 2
_MAX_THREADS = 512  # as in the kernels' launch bounds; going backward, all that a multiprocessor holds


def rms_norm(
    program: Program,
    x: View,
    weight: View,
    eps: float,
    offset: float,
    out: View,
    residual: View | None,
    total: View | None,
) -> None:
    operands = {"x": x, "weight": weight, "out": out, "residual": residual, "total": total}
    views = [view for view in operands.values() if view is not None]
    kernel, size, threads = _choose("rowwise/norm.cu", "rms_norm", views, VECTORS, offset, residual)
    launch_thread_groups(program, kernel, threads, operands, x.ndim - 1, _values(x, eps, offset), size)


def rms_norm_backward(
    program: Program,
    x: View,
    weight: View,
    eps: float,
    offset: float,
    d_out: View,
    d_total: View | None,
    d_x: View | None,
    d_residual: View | None,
    for_weight: bool,
) -> View | None:
    """`weight` is not broadcast yet. With `for_weight`, returns a stack of the terms of its gradient."""
    # With the weight's own axes innermost, rows that are a multiple of `period` apart share their weights.
    lengths = (1,) * (x.ndim - weight.ndim) + weight.shape
    order = [*sorted(range(x.ndim - 1), key=lambda axis: lengths[axis] != 1), -1]
    given = {"x": x, "weight": weight.broadcast_to(x.shape), "d_out": d_out, "d_x": d_x}
    given |= {"d_total": d_total, "d_residual": d_residual}
    operands = {
        name: view.restride([view.shape[a] for a in order], [view.strides[a] for a in order])
        for name, view in given.items()
        if view is not None
    }
    views = list(operands.values())
    kernel, size, threads = _choose(
        "rowwise/norm_backward.cu",
        "rms_norm_backward",
        views,
        BACKWARD_VECTORS,
        offset,
        d_residual or d_total,
    )

    period, repeats = math.prod(weight.shape[:-1]), x.size // weight.size
    busy = program.target.processors * (_MAX_THREADS // threads) * (threads // size)
    whole = len(list(row_launches(operands, x.ndim - 1, size))) == 1  # else the numbering of rows is lost
    splits = min(max(busy // period, 1), repeats) if whole else repeats
    partial = program.scratch((splits, *weight.shape), sum_dtype(x.dtype)) if for_weight else None
    if partial is not None:  # only the thread groups' first rows exist
        operands["partial"] = partial.restride(views[0].shape, contiguous_strides(views[0].shape))
    groups = min(splits * period, 2**31 - 1)
    values = {**_values(x, eps, offset), "group_count": groups, "rounds": -(-repeats // splits)}
    launch_thread_groups(program, kernel, threads, operands, x.ndim - 1, values, size, most_rows=groups)
    return partial


def _choose(
    file: str, entry: str, views: list[View], vectors: int, offset: float, residual: View | None
) -> tuple[Kernel, int, int]:
    """The kernel, and the threads of a group and of a block. The views start with x and the weight."""
    (x, weight), width = views[:2], vector_width(views)
    added = (residual or x).dtype
    width = min(width, VECTOR_BYTES // added.itemsize)
    vectors *= 1 if width * max(x.dtype.itemsize, added.itemsize) == VECTOR_BYTES else 2
    kernel = Kernel.of(
        file, entry, ELEMENT=x.dtype, WEIGHT=weight.dtype, RESIDUAL=added, HAS_RESIDUAL=residual is not None,
        HAS_OFFSET=offset != 0, WIDTH=width, VECTORS=vectors,
    )  # fmt: skip
    jobs = -(-x.shape[-1] // (width * vectors))
    size = thread_group_size(jobs) if jobs <= 32 else min(jobs + -jobs % 32, _MAX_THREADS)
    return kernel, size, THREADS if size <= 32 else size


def _values(x: View, eps: float, offset: float) -> dict[str, float]:
    return {"eps": eps, "offset": offset, "inverse_columns": 1 / x.shape[-1], "columns": x.shape[-1]}
