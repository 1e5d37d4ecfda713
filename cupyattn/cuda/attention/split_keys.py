"""Split-KV for the Hopper prefill, as in attention/forward/split_keys.cuh, and the merge that follows it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...core.problem import Problem
from ...core.tracing import computed
from ...core.views import sum_dtype
from ...jit.compiler import Constant, Kernel
from ...jit.program import Program
from . import params
from .params import Lengths, Packing

FEWEST_KEYS = 1024  # below that, the merge costs more than the split can save
_SAVED_KEYS = 700  # that take a block as long as the planning and the merge do
_STATE_BYTES = 27 << 20  # which leaves room in 64 MiB for those of a decode in the same call
_WORKS_PER_BLOCK, _WORK_BYTES = 3, 256  # as in attention/forward/merge_splits.cu


def may_pay(problem: Problem, packing: Packing, processors: int) -> bool:
    """Not for an invariant problem, since how its keys would be split depends on the whole batch."""
    batch = problem.batch
    if problem.invariant or problem.sparse or batch.capacity < FEWEST_KEYS:
        return False
    sizes = problem.q.shape[0], batch.q_rows, batch.count, batch.capacity, packing.tokens, packing.packs
    uneven = bool(batch.kv_lens or batch.kv_offsets)
    return bool(computed(_may_pay, *sizes, problem.left + problem.right, uneven, processors))


def _may_pay(
    outer: int,
    q_rows: int,
    count: int,
    keys: int,
    tokens: int,
    packs: int,
    window: int,
    uneven: bool,
    blocks: int,
) -> bool:
    """The tiles leave blocks idle, or else one long sequence among short ones might."""
    if window + tokens < FEWEST_KEYS:
        return False
    fewest_tiles = outer * -(-q_rows // tokens) * packs
    skewed = uneven and count > 1 and keys >= 4 * q_rows and fewest_tiles <= 2 * blocks
    # With over half the blocks busy, only several rounds of pieces can even the work out.
    saved = min(keys, window + tokens) * (blocks - fewest_tiles) // blocks
    enough = _SAVED_KEYS if 2 * fewest_tiles <= blocks else 3 * _SAVED_KEYS
    return (100 * fewest_tiles <= 85 * blocks and saved >= enough) or skewed


def allocate(program: Program, problem: Problem, rows: int, blocks: int) -> tuple[int, dict[str, Any]]:
    """How many pieces there is room for, and the value of a `SplitStates` field."""
    widths = params.widths(problem)
    slots = min(_WORKS_PER_BLOCK * blocks, _STATE_BYTES // (rows * widths.state_row * widths.sum_size))
    return slots, {
        "works": program.scratch((blocks, _WORKS_PER_BLOCK, _WORK_BYTES)),
        "states": program.scratch((slots, rows, widths.state_row), sum_dtype(problem.q.dtype)),
        "works_per_block": _WORKS_PER_BLOCK,
        "rows": rows,
    }


def merge(program: Program, problem: Problem, packing: Packing, blocks: int, states: dict[str, Any]) -> None:
    """Follows a kernel of as many blocks."""
    problem = replace(problem, mask=None, mask_mod=None)
    fixed: dict[str, Constant] = {"SOURCE": "CONTIGUOUS", "SOFTCAP": False}
    macros = params.macros(problem, 1, 1) | fixed
    values = {"attention": params.values(problem, packing, Lengths()), "splits": states}
    program.launch(
        Kernel.of("attention/forward/merge_splits.cu", "merge_splits", **macros), blocks, 1024, values
    )
