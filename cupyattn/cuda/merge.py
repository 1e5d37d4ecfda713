"""Launches merge.cu."""

from __future__ import annotations

import math
from typing import Any

from ..views import View
from .compiler import Kernel
from .program import Program
from .rows import launch_teams, team_size, vector_width

PAIR_THREADS = 256  # at most 512
PAIR_VECTORS = 2  # of each state, per thread
STACK_THREADS = 256
STACK_STATES = 4  # that a thread has in flight
BUSY_THREADS = 4096  # per multiprocessor; with fewer, threads share out the states of a row
_MAX_SHARE_BITS = 3  # leaves 4 lanes side by side, which read two whole sectors

State = tuple[View, View]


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
    size = team_size(-(-columns // (width * PAIR_VECTORS)))
    launch_teams(program, kernel, PAIR_THREADS, operands, lse.ndim, values, size)


def merge_stack(program: Program, stack: State, offsets: View | None, result: State, base2: bool) -> None:
    """The states lie along the first axis of `stack`."""
    (outs, lses), (out, lse) = stack, result
    width, columns, states = vector_width([outs, out]), out.shape[-1], lses.shape[0]
    vectors = max(columns // width, 1)
    mean_states = states if offsets is None else states // max(lse.shape[0], 1)
    share_bits = _share_bits(program, lse.size * vectors, mean_states)
    lanes = min(team_size(vectors), 32 >> share_bits)

    operands = {"out": out, "lse": lse}
    for name, view, shape in (("outs", outs, out.shape), ("lses", lses, lse.shape)):
        operands[name] = view.select(0, 0).broadcast_to(shape)
    if offsets is not None:  # each row gets its segment's two bounds, as an operand with two columns
        step = offsets.strides[0]
        operands["offsets"] = offsets.restride((*lse.shape, 2), (step, *[0] * (lse.ndim - 1), step))
    values = {
        "states": states,
        "outs_stride": outs.strides[0] * outs.dtype.itemsize,
        "lses_stride": lses.strides[0] * lses.dtype.itemsize,
        "convention": _convention(base2),
        "columns": columns,
        "wide_offsets": offsets is not None and offsets.dtype.itemsize == 8,
        "share_bits": share_bits,
        "lane_bits": lanes.bit_length() - 1,
    }
    kernel = _kernel("merge_stack", stack, stack, width, STACK_STATES)
    tiles = -(-vectors // lanes)
    launch_teams(program, kernel, STACK_THREADS, operands, lse.ndim, values, lanes << share_bits, tiles)


def _share_bits(program: Program, threads: int, states: int) -> int:
    """Halve each thread's states until the GPU is busy, as long as that leaves it a full round of loads."""
    wanted = program.target.processors * BUSY_THREADS
    bits = 0
    while bits < _MAX_SHARE_BITS and threads << bits < wanted and states >> bits >= 2 * STACK_STATES:
        bits += 1
    return bits


def _kernel(entry: str, a: State, b: State, width: int, loads: int) -> Kernel:
    types = {"ELEMENT": a[0].dtype, "LSE_A": a[1].dtype, "LSE_B": b[1].dtype}
    return Kernel.of("merge.cu", entry, **types, WIDTH=width, LOADS=loads)


def _convention(base2: bool) -> dict[str, Any]:
    return {"log2_base": 1.0 if base2 else math.log2(math.e), "infinity_is_empty": base2}
