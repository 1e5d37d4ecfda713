"""Chooses among the forward kernels, from shapes alone: lengths stay on the device."""

from __future__ import annotations

from ...core.problem import Problem
from ...jit.program import Program
from . import decode, prefill_sm80, prefill_sm90
from .tiles import HEAD_DIMS, MAX_VALUE_DIM

# Each has `takes(problem, target, lengths)` and `launch(program, problem, lengths)`. The best come first.
KERNELS = decode, prefill_sm90, prefill_sm80


def attend(program: Program, problem: Problem) -> None:
    _check_head_dims(problem)
    for lengths in decode.divide_batch(problem, program.target):
        kernel = next(kernel for kernel in KERNELS if kernel.takes(problem, program.target, lengths))
        kernel.launch(program, problem, lengths)


def _check_head_dims(problem: Problem) -> None:
    for view, limit in ((problem.q, HEAD_DIMS[-1]), (problem.v, MAX_VALUE_DIM)):
        if view.shape[3] > limit:
            raise ValueError(
                f"{view.name} has head dim {view.shape[3]}, but on a GPU the limits are {HEAD_DIMS[-1]} for "
                f"queries and keys, and {MAX_VALUE_DIM} for values."
            )
