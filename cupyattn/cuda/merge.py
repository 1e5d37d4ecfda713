"""Launches rowwise/merge.cu and rowwise/merge_backward.cu."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..core.problem import Incoming, Side, State
from ..core.tracing import computed, least
from ..core.views import Shape, View
from ..jit.compiler import Kernel
from ..jit.program import Program
from .rows import launch_thread_groups, thread_group_size, vector_width

PAIR_THREADS = 256  # at most 512
PAIR_VECTORS = 2  # of each state, per thread
STACK_THREADS = 256
STACK_STATES = 4  # that a thread has in flight
BACKWARD_THREADS = 128  # at most 256
BACKWARD_VECTORS = 2  # of each of two states, per thread
BUSY_THREADS = 4096  # per multiprocessor; with fewer, threads split the states of a row
_SIDE = ("out", "lse", "d_out", "d_lse")
_MAX_SPLIT_BITS = 3  # leaves 4 lanes side by side, which read two whole sectors


def merge_pair(program: Program, a: State, b: State, result: State, mask: View | None, base2: bool) -> None:
    out, lse = result
    width, columns = vector_width([a[0], b[0], out]), out.shape[-1]
    kernel = _kernel("merge_pair", a, b, width, PAIR_VECTORS)
    operands = {
        "out": out,
        "lse": lse,
        "out_a": a[0],
        "lse_a": a[1],
        "out_b": b[0],
        "lse_b": b[1],
        "mask": mask,
    }
    values = {"columns": columns, "convention": _convention(base2)}
    size = thread_group_size(-(-columns // (width * PAIR_VECTORS)))
    launch_thread_groups(program, kernel, PAIR_THREADS, operands, lse.ndim, values, size)


def merge_stack(program: Program, stack: State, offsets: View | None, result: State, base2: bool) -> None:
    """The states lie along the first axis of `stack`."""
    (outs, lses), (out, lse) = stack, result
    width, columns, states = vector_width([outs, out]), out.shape[-1], lses.shape[0]
    vectors = max(columns // width, 1)
    mean_states = states if offsets is None else states // max(lse.shape[0], 1)
    split_bits = computed(_split_bits, program.target.processors, lse.size * vectors, mean_states)
    lanes = least(thread_group_size(vectors), 32 >> split_bits)

    operands = {"out": out, "lse": lse}
    for name, view, shape in (("outs", outs, out.shape), ("lses", lses, lse.shape)):
        operands[name] = view.select(0, 0).broadcast_to(shape)
    if offsets is not None:
        operands["offsets"] = _bounds(offsets, lse.shape)
    values = {
        "states": states,
        "outs_stride": outs.strides[0] * outs.dtype.itemsize,
        "lses_stride": lses.strides[0] * lses.dtype.itemsize,
        "convention": _convention(base2),
        "columns": columns,
        "wide_offsets": offsets is not None and offsets.dtype.itemsize == 8,
        "split_bits": split_bits,
        "lane_bits": lanes.bit_length() - 1,
    }
    kernel = _kernel("merge_stack", stack, stack, width, STACK_STATES)
    tiles = -(-vectors // lanes)
    launch_thread_groups(
        program, kernel, STACK_THREADS, operands, lse.ndim, values, lanes << split_bits, tiles
    )


def pair_backward(program: Program, a: Side, b: Side, incoming: Incoming) -> None:
    operands = dict(zip([f"{name}_{side}" for side in "ab" for name in _SIDE], (*a, *b), strict=True))
    _launch_backward(program, a[0], operands, incoming, {})


def stack_backward(program: Program, stack: Side, offsets: View | None, incoming: Incoming) -> None:
    """The states lie along the first axis of `stack`. Those of a segment with bad offsets are not written."""
    segments = () if offsets is None else (offsets.size - 1,)
    operands = {
        f"{name}_a": view.select(0, 0).broadcast_to((*segments, *view.shape[1:]))
        for name, view in zip(_SIDE, stack, strict=True)
        if view is not None
    }
    if offsets is not None:
        operands["offsets"] = _bounds(offsets, operands["lse_a"].shape)
    values = {
        "states": stack[0].shape[0],
        "strides": [view.strides[0] * view.dtype.itemsize if view else 0 for view in stack],
        "wide_offsets": offsets is not None and offsets.dtype.itemsize == 8,
    }
    _launch_backward(program, stack[0], operands, incoming, values)


def _launch_backward(
    program: Program,
    outs: View,
    states: Mapping[str, View | None],
    incoming: Incoming,
    values: dict[str, Any],
) -> None:
    operands = {**states, "d_out": incoming[0], "d_lse": incoming[1]}
    rows = [view for name, view in operands.items() if view and "out" in name]
    width, columns = vector_width([outs, *rows]), outs.shape[-1]
    macros = {"WIDTH": width, "VECTORS": BACKWARD_VECTORS, "PAIR": "out_b" in states}
    kernel = Kernel.of("rowwise/merge_backward.cu", "merge_backward", ELEMENT=outs.dtype, **macros)
    size = thread_group_size(-(-columns // (width * BACKWARD_VECTORS)))
    values = {**values, "columns": columns}
    launch_thread_groups(program, kernel, BACKWARD_THREADS, operands, rows[0].ndim - 1, values, size)


def _bounds(offsets: View, rows: Shape) -> View:
    """Gives each row its segment's two bounds, as an operand with two columns."""
    step = offsets.strides[0]
    return offsets.restride((*rows, 2), (step, *[0] * (len(rows) - 1), step))


def _split_bits(processors: int, threads: int, states: int) -> int:
    """Halve each thread's states until the GPU is busy, as long as that leaves it a full round of loads."""
    wanted = processors * BUSY_THREADS
    bits = 0
    while bits < _MAX_SPLIT_BITS and threads << bits < wanted and states >> bits >= 2 * STACK_STATES:
        bits += 1
    return bits


def _kernel(entry: str, a: State, b: State, width: int, loads: int) -> Kernel:
    types = {"ELEMENT": a[0].dtype, "LSE_A": a[1].dtype, "LSE_B": b[1].dtype}
    return Kernel.of("rowwise/merge.cu", entry, **types, WIDTH=width, LOADS=loads)


def _convention(base2: bool) -> dict[str, Any]:
    return {"log2_base": 1.0 if base2 else math.log2(math.e), "infinity_is_empty": base2}
