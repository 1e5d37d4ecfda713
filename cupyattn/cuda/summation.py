"""Launches rowwise/sum.cu."""

from __future__ import annotations

from ..core.views import FLOAT64, View, sum_dtype
from ..jit.compiler import Kernel
from ..jit.program import Program
from .rows import launch_thread_groups

_THREADS = 256
_BUSY_THREADS = 2048  # per multiprocessor; with fewer sums than that, long ones are done in stages
_RUN = 32  # the terms that one thread adds in a stage


def clear(program: Program, scratch: View) -> View:
    """Fill an array from `Program.scratch`, whose room is whole words, with zeros."""
    words = -(-scratch.size * scratch.dtype.itemsize // 8)
    if words:
        target = scratch.restride((words,), (1,))._replace(dtype=FLOAT64)
        _launch(program, target.restride((words, 0), (1, 0)), target.expand_dims(-1), by_column=False)
    return scratch


def sum_last_axis(program: Program, source: View, target: View, adds: bool) -> None:
    while source.shape[-1] >= 2 * _RUN and target.size < program.target.processors * _BUSY_THREADS:
        splits = program.scratch((source.shape[-1] // _RUN, *target.shape), sum_dtype(source.dtype))
        splits = splits.moveaxis(0, -1)
        # Neighbouring threads take neighbouring terms if those are adjacent, or else neighbouring sums.
        _launch(program, source, splits, by_column=source.ndim > 1 and source.strides[-1] != 1)
        source = splits
    _launch(program, source, target.expand_dims(-1), by_column=False, adds=adds)


def _launch(program: Program, source: View, target: View, by_column: bool, adds: bool = False) -> None:
    """The terms on the last axis of `source` go round-robin to the splits on that of `target`."""
    if not by_column:
        source, target = source.expand_dims(-2), target.expand_dims(-2)
    kernel = Kernel.of("rowwise/sum.cu", "sum_terms", SOURCE=source.dtype, TARGET=target.dtype, ADDS=adds)
    operands = {"source": source, "target": target}
    values = {f"{name}_column": view.strides[-2] * view.dtype.itemsize for name, view in operands.items()}
    values["terms"] = source.shape[-1]
    launch_thread_groups(program, kernel, _THREADS, operands, target.ndim - 2, values, *target.shape[-2:])
