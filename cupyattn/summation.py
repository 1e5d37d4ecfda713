"""Steps between other kernels: memory that lasts for a call, sums that undo broadcasting, and totals."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .arrays import Array
from .call import Call
from .cpu.rows import row_blocks
from .cuda.compiler import Kernel
from .cuda.program import Program
from .cuda.rows import launch_teams
from .entry import run
from .registry import Op
from .views import FLOAT64, Buffer, Shape, View, collapse, contiguous_strides, sum_dtype

_THREADS = 256
_BUSY_THREADS = 2048  # per multiprocessor; with fewer sums than that, long ones are done in stages
_RUN = 32  # the terms that one thread adds in a stage


def temporary(call: Call, shape: Shape, dtype: np.dtype) -> View:
    """Memory that one step of a call leaves for the next."""
    if call.program is not None:
        return call.program.scratch(shape, dtype)
    memory = Buffer(-1, host=np.empty(shape, dtype) if call.computes else None)
    return View("scratch", dtype, shape, contiguous_strides(shape), memory)


def clear(call: Call, target: View) -> View:
    words = target
    if call.program is not None and target.ndim and target.vectorizes(8):  # fewer and wider stores
        shape = (*target.shape[:-1], target.shape[-1] * target.dtype.itemsize // 8)
        strides = [stride * target.dtype.itemsize // 8 for stride in target.strides[:-1]]
        words = target.restride(shape, (*strides, 1))._replace(dtype=FLOAT64)
    _sum_last_axis(call, words.expand_dims(-1).narrow(-1, 0, 0), words)
    return target


def sum_into(call: Call, source: View, target: View) -> None:
    """Sum over the axes along which `target` broadcasts to `source`, in a fixed order. Dtypes may differ."""
    if not call.computes:
        return
    lengths = (1,) * (source.ndim - target.ndim) + target.shape
    summed = [axis for axis, length in enumerate(lengths) if length != source.shape[axis]]
    target = target.broadcast_to(lengths)
    for place, axis in enumerate(summed):
        source, target = source.moveaxis(axis, place), target.moveaxis(axis, place)
    for _ in summed:
        target = target.select(0, 0)
    (source,) = collapse([source], len(summed))
    while source.ndim > target.ndim + 1:
        partial = temporary(call, source.shape[1:], sum_dtype(source.dtype))
        _sum_last_axis(call, source.moveaxis(0, -1), partial)
        source = partial
    _sum_last_axis(call, source.moveaxis(0, -1), target)


class AssignOptions(NamedTuple):
    adds: bool = False

    def checked(self) -> AssignOptions:
        return self


def assign(target: Array, source: Array, adds: bool = False) -> Array:
    """``target[...] = source``, or ``+=``, for float arrays of one shape and any two dtypes."""
    return run(ASSIGN, {"target": target, "source": source}, AssignOptions(adds))


def plan_assign(call: Call, options: AssignOptions) -> View:
    source, target = call.array("source"), call.writes(call.array("target"), may_be=("source",))
    _sum_last_axis(call, source.broadcast_to(target.shape).expand_dims(-1), target, options.adds)
    return target


ASSIGN = Op("assign", plan_assign, AssignOptions)


def _sum_last_axis(call: Call, source: View, target: View, adds: bool = False) -> None:
    if call.computes and target.size:
        call.compute(_sum_on_host, _sum_on_gpu, source, target, adds)


@np.errstate(all="ignore")
def _sum_on_host(source: View, target: View, adds: bool) -> None:
    terms, sums = source.numpy(), target.numpy()
    for block in row_blocks(target.shape, source.shape[-1]):
        total = terms[block].astype(sum_dtype(source.dtype), order="C").sum(axis=-1)
        sums[block] = sums[block] + total if adds else total


def _sum_on_gpu(program: Program, source: View, target: View, adds: bool) -> None:
    while source.shape[-1] >= 2 * _RUN and target.size < program.target.processors * _BUSY_THREADS:
        parts = program.scratch((source.shape[-1] // _RUN, *target.shape), sum_dtype(source.dtype))
        parts = parts.moveaxis(0, -1)
        # Neighbouring threads take neighbouring terms if those are adjacent, or else neighbouring sums.
        _launch(program, source, parts, by_column=source.ndim > 1 and source.strides[-1] != 1)
        source = parts
    _launch(program, source, target.expand_dims(-1), by_column=False, adds=adds)


def _launch(program: Program, source: View, target: View, by_column: bool, adds: bool = False) -> None:
    """The terms on the last axis of `source` are dealt out to the parts on that of `target`."""
    if not by_column:
        source, target = source.expand_dims(-2), target.expand_dims(-2)
    kernel = Kernel.of("sum.cu", "sum_terms", SOURCE=source.dtype, TARGET=target.dtype, ADDS=adds)
    operands = {"source": source, "target": target}
    values = {f"{name}_column": view.strides[-2] * view.dtype.itemsize for name, view in operands.items()}
    values["terms"] = source.shape[-1]
    launch_teams(program, kernel, _THREADS, operands, target.ndim - 2, values, *target.shape[-2:])
