"""Chooses between the attention kernels, from shapes alone: lengths stay on the device."""

from __future__ import annotations

from ...core.problem import Problem
from ...jit.program import Program
from .decode import choose_tile, launch_decode
from .params import Lengths
from .prefill import launch_prefill
from .tiles import HEAD_DIMS, MAX_VALUE_DIM

DECODE_ROWS = 64  # a sequence with no more rows per KV head is bound by memory


def attend(program: Program, problem: Problem) -> None:
    _check_head_dims(problem)
    batch = problem.batch
    short = max(DECODE_ROWS // problem.group, 1)  # the most queries that count as a decode
    if batch.q_offsets is None:
        mean, all_short = batch.q_rows, batch.q_rows <= short
    else:  # unless some sequences have no query, which costs only speed
        mean, all_short = batch.q_rows // max(batch.count, 1), batch.q_rows < batch.count + short

    splits = all_short or _needs_split_keys(program, problem)
    tile = choose_tile(program, problem, mean if splits or mean <= short else 1)
    self_attention = batch.q_offsets and batch.kv_offsets is batch.q_offsets

    # A prefill never splits a row's keys, and counts its tiles from key 0: that is all that invariance takes.
    if (
        tile is None
        or problem.invariant
        or problem.sparse
        or self_attention
        or not (splits or batch.q_offsets)
    ):
        launch_prefill(program, problem, Lengths())
    elif splits:
        launch_decode(program, problem, tile)
    else:  # each kernel picks its own sequences out of the batch
        launch_prefill(program, problem, Lengths(shortest=short + 1))
        launch_decode(program, problem, tile, prefilled_from=short + 1)


def _needs_split_keys(program: Program, problem: Problem) -> bool:
    """Whether a prefill has too few tiles of queries to occupy the card, and keys enough to split."""
    batch = problem.batch
    rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    return rows <= 32 * program.target.processors and batch.capacity >= max(1024, 4 * batch.q_rows)


def _check_head_dims(problem: Problem) -> None:
    for view, limit in ((problem.q, HEAD_DIMS[-1]), (problem.v, MAX_VALUE_DIM)):
        if view.shape[3] > limit:
            raise ValueError(
                f"{view.name} has head dim {view.shape[3]}, but on a GPU the limits are {HEAD_DIMS[-1]} for "
                f"queries and keys, and {MAX_VALUE_DIM} for values."
            )
