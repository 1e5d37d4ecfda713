"""Steps between other kernels: memory that lasts for a call, sums that undo broadcasting, and totals."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.views import FLOAT64, Buffer, Shape, View, collapse, contiguous_strides, sum_dtype
from ..cpu import summation as cpu
from ..cuda import summation as cuda
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.registry import Op


def temporary(call: Call, shape: Shape, dtype: np.dtype) -> View:
    """Memory that one step of a call leaves for the next."""
    if call.program is not None:
        return call.program.scratch(shape, dtype)
    memory = Buffer(-1, host=np.empty(shape, dtype) if call.computes else None)
    return View("scratch", dtype, shape, contiguous_strides(shape), memory)


def step(call: Call) -> contextlib.AbstractContextManager[None]:
    """Temporaries that are made in this block last only for it."""
    return contextlib.nullcontext() if call.program is None else call.program.step()


def clear(call: Call, target: View) -> View:
    words = target
    if call.program is not None and target.ndim and target.vectorizes(8):  # fewer and wider stores
        shape = (*target.shape[:-1], target.shape[-1] * target.dtype.itemsize // 8)
        strides = [stride * target.dtype.itemsize // 8 for stride in target.strides[:-1]]
        words = target.restride(shape, (*strides, 1))._replace(dtype=FLOAT64)
    _sum_last_axis(call, words.expand_dims(-1).narrow(-1, 0, 0), words)
    return target


def sum_into(call: Call, source: View, target: View, adds: bool = False) -> None:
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
    _sum_last_axis(call, source.moveaxis(0, -1), target, adds)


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
        call.compute(cpu.sum_last_axis, cuda.sum_last_axis, source, target, adds)
