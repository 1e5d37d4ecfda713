"""Steps between a planner's kernels: memory that lasts for a call, and sums that undo broadcasting."""

from __future__ import annotations

import numpy as np

from .call import Call
from .cpu.rows import row_blocks
from .cuda.compiler import Kernel
from .cuda.rows import launch_teams
from .views import Buffer, Shape, View, collapse, contiguous_strides, sum_dtype

_THREADS = 256


def temporary(call: Call, shape: Shape, dtype: np.dtype) -> View:
    """Memory that one step of a call leaves for the next."""
    if call.program is not None:
        return call.program.scratch(shape, dtype)
    return View("scratch", dtype, shape, contiguous_strides(shape), Buffer(-1, host=np.empty(shape, dtype)))


def clear(call: Call, target: View) -> View:
    _sum_last_axis(call, target.expand_dims(-1).narrow(-1, 0, 0), target)
    return target


def sum_into(call: Call, source: View, target: View) -> None:
    """Sum over the axes along which `target` broadcasts to `source`, in a fixed order. Dtypes may differ."""
    lengths = (1,) * (source.ndim - target.ndim) + target.shape
    summed = [axis for axis, length in enumerate(lengths) if length != source.shape[axis]]
    target = target.broadcast_to(lengths)
    for axis in summed:
        source, target = source.moveaxis(axis, 0), target.moveaxis(axis, 0)
    for _ in summed:
        target = target.select(0, 0)
    (source,) = collapse([source], len(summed))
    while source.ndim > target.ndim + 1:
        partial = temporary(call, source.shape[1:], sum_dtype(source.dtype))
        _sum_last_axis(call, source.moveaxis(0, -1), partial)
        source = partial
    _sum_last_axis(call, source.moveaxis(0, -1), target)


def _sum_last_axis(call: Call, source: View, target: View) -> None:
    if not target.size:
        return
    if call.program is None:
        terms, sums = source.numpy(), target.numpy()
        with np.errstate(all="ignore"):
            for block in row_blocks(target.shape, source.shape[-1]):
                sums[block] = terms[block].astype(sum_dtype(source.dtype)).sum(axis=-1)
    else:
        kernel = Kernel.of("sum.cu", "sum_terms", SOURCE=source.dtype, TARGET=target.dtype)
        operands = {"source": source, "target": target.expand_dims(-1)}
        launch_teams(call.program, kernel, _THREADS, operands, target.ndim, {"terms": source.shape[-1]}, 1)
