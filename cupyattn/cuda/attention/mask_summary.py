"""Launches the kernel that finds which tiles a mask hides, so that a prefill can skip them."""

from __future__ import annotations

from typing import Any

from ...core.problem import Problem
from ...core.views import INT32
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from .params import strided

_ROWS, _WORDS = 16, 32  # as in attention/shared/mask_summary.cuh
_FEWEST_KEYS = 512  # below that, the launch costs more than it can save


def skips_tiles(problem: Problem) -> bool:
    return problem.mask is not None and problem.batch.capacity >= _FEWEST_KEYS


def summarize_mask(program: Program, problem: Problem, tile_keys: int) -> dict[str, Any] | None:
    """The value of a `MaskSummary` field."""
    if problem.mask is None or not skips_tiles(problem):
        return None
    mask = problem.mask.without_broadcast(0, 1, 2)
    sequences, heads, queries, keys = mask.shape
    groups, shift = -(-queries // _ROWS), ((keys - 1) // (32 * _WORDS * tile_keys)).bit_length()
    words = program.scratch((sequences, heads, groups, _WORDS), INT32)
    kernel = Kernel.of("attention/forward/mask_summary.cu", "summarize_mask", VECTORS=mask.vectorizes())
    values = {
        "mask": strided(mask),
        "words": words,
        "heads": heads,
        "groups": groups,
        "queries": queries,
        "keys": keys,
        "keys_per_bit": divisor(tile_keys << shift),
    }
    program.launch(kernel, sequences * heads * groups, 128, values)
    return {"words": strided(words), "shift": shift}
