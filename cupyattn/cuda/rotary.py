"""Launches rowwise/rotary.cu and rowwise/rotary_table.cu."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..core.tracing import least, most
from ..core.views import INT64, View
from ..jit.compiler import Kernel
from ..jit.program import Program
from .rows import MAX_COLUMNS, launch_thread_groups, vector_width

THREADS = 128
MAX_HEADS = 4  # that one thread rotates, with two loads in flight for each
BUSY_THREADS = 512  # per multiprocessor; a smaller call gives each thread fewer heads, and ends sooner
_ARRAYS = 2  # of one launch, as in rowwise/rotary.cu


def rotate(
    program: Program,
    arrays: Sequence[tuple[View, View]],
    cos: View,
    sin: View,
    positions: View | None,
    interleaved: bool,
    inverse: bool,
) -> None:
    if len(arrays) > _ARRAYS:
        rotate(program, arrays[_ARRAYS:], cos, sin, positions, interleaved, inverse)
        arrays = arrays[:_ARRAYS]
    for x, _ in arrays:
        if x.shape[-2] * x.shape[-1] > MAX_COLUMNS:
            raise ValueError(
                f"{x.name} has shape {x.shape}, but on a GPU a token has at most 2**30 elements."
            )
    tokens, (table_rows, pairs) = cos.shape[:-2], cos.shape[-2:]
    width = vector_width([*(view for pair in arrays for view in pair), cos, sin])
    columns = [2 * pairs if out is x else x.shape[-1] for x, out in arrays]
    lanes = -(-max(columns) // (2 * width))
    if not lanes:
        return
    heads = [x.shape[-2] for x, _ in arrays]
    rounds = math.prod(tokens) * sum(heads) * lanes // (program.target.processors * BUSY_THREADS)
    heads_per_thread = least(most(rounds, 1), MAX_HEADS)
    groups = [-(-count // heads_per_thread) for count in heads]

    macros = {"WIDTH": width, "INTERLEAVED": interleaved, "INVERSE": inverse, "MAX_HEADS": MAX_HEADS}
    kernel = Kernel.of("rowwise/rotary.cu", "rotary", ELEMENT=arrays[0][0].dtype, TABLE=cos.dtype, **macros)
    operands = {"cos": cos, "sin": sin, "positions": positions}
    for i, (x, out) in enumerate(arrays):
        operands.update({f"x{i}": x, f"out{i}": out})
    values = {
        "arrays": [
            {
                "x_head": _row_bytes(x),
                "out_head": _row_bytes(out),
                "heads": x.shape[-2],
                "dim": x.shape[-1],
                "columns": n,
            }
            for (x, out), n in zip(arrays, columns, strict=True)
        ],
        "cos_row": _row_bytes(cos),
        "sin_row": _row_bytes(sin),
        "table_rows": min(table_rows, 2**31 - 1),
        "wide_positions": positions and positions.dtype == INT64,
        "pairs": pairs,
        "heads_per_thread": heads_per_thread,
        "first_groups": groups[0],
    }
    launch_thread_groups(program, kernel, THREADS, operands, len(tokens), values, lanes, sum(groups))


def _row_bytes(view: View) -> int:
    return view.strides[-2] * view.dtype.itemsize


def fill_table(program: Program, cos: View, sin: View, frequencies: np.ndarray, amplitude: float) -> None:
    half_turns = program.upload("frequencies", frequencies / np.pi)
    values = {"cos": cos, "sin": sin, "half_turns": half_turns, "amplitude": amplitude}
    values.update(size=cos.size, pairs=len(frequencies))
    kernel = Kernel.of("rowwise/rotary_table.cu", "rotary_table")
    program.launch(kernel, -(-cos.size // THREADS), THREADS, values)
