"""Chooses between the attention kernels, from shapes alone: lengths stay on the device."""

from __future__ import annotations

from ..problem import Problem
from ..views import BFLOAT16, FLOAT16
from .attention_params import Lengths
from .decode import launch_decode
from .prefill import launch_prefill
from .program import Program
from .tiles import HEAD_DIMS

DECODE_ROWS = 64  # a sequence with no more rows per KV head is bound by memory


def attend(program: Program, problem: Problem) -> None:
    _check_supported(problem)
    batch = problem.batch
    short = max(DECODE_ROWS // problem.group, 1)  # the most queries that count as a decode
    if batch.q_offsets is None:
        mean, all_short = batch.q_rows, batch.q_rows <= short
    else:  # unless some sequences have no query, which costs only speed
        mean, all_short = batch.q_rows // max(batch.count, 1), batch.q_rows < batch.count + short

    if problem.sparse or (batch.q_offsets and batch.kv_offsets is batch.q_offsets):
        launch_prefill(program, problem, Lengths())
    elif all_short or _needs_split_keys(program, problem):
        launch_decode(program, problem, mean)
    elif batch.q_offsets is None:
        launch_prefill(program, problem, Lengths())
    else:  # each kernel picks its own sequences out of the batch
        launch_prefill(program, problem, Lengths(shortest=short + 1))
        maybe_equal = mean <= short and mean * batch.count == batch.q_rows
        launch_decode(program, problem, mean if maybe_equal else 1, prefilled_from=short + 1)


def _needs_split_keys(program: Program, problem: Problem) -> bool:
    """Whether a prefill has too few tiles of queries to occupy the card, and keys enough to share out."""
    batch = problem.batch
    rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    return rows <= 32 * program.target.processors and batch.capacity >= max(1024, 4 * batch.q_rows)


def _check_supported(problem: Problem) -> None:
    if problem.q.dtype not in (FLOAT16, BFLOAT16):
        raise NotImplementedError(
            f"q has dtype {problem.q.dtype}, but attention on a GPU is implemented only for "
            "float16 and bfloat16."
        )
    for view in (problem.q, problem.v):
        if view.shape[3] > HEAD_DIMS[-1]:
            raise NotImplementedError(
                f"{view.name} has head dim {view.shape[3]}, but attention on a GPU is implemented only up to "
                f"{HEAD_DIMS[-1]}."
            )
