"""Chooses among the forward kernels, from shapes alone: lengths stay on the device."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType

from ...core.problem import Problem
from ...core.views import FLOAT8, Buffer, View, contiguous_strides
from ...jit.program import Program
from ...jit.target import Target
from ..widening import widened
from . import aligned, decode, decode_chunks, latent_sm90, prefill_sm80, prefill_sm90, quantise, short_forward
from .params import Lengths
from .tiles import HEAD_DIMS, MAX_VALUE_DIM

# Each has `takes(problem, target, lengths)` and `launch(program, problem, lengths)`. The best come first.
KERNELS = short_forward, latent_sm90, decode, decode_chunks, prefill_sm90, prefill_sm80


def attend(program: Program, problem: Problem) -> None:
    check_head_dims(problem)
    if problem.may_quantise and quantise.pays(problem, program.target):
        quantise.attend(program, problem)
    elif problem.q.dtype == FLOAT8:
        _attend_float8(program, problem)
    else:
        with aligned.forward(program, problem) as on_copies:
            for kernel, lengths in _choose(on_copies, program.target):
                kernel.launch(program, on_copies, lengths)


def _choose(problem: Problem, target: Target) -> list[tuple[ModuleType, Lengths]]:
    for kernel in (short_forward, latent_sm90):  # which take long and short sequences alike
        if kernel.takes(problem, target, Lengths()):
            return [(kernel, Lengths())]
    return [
        (next(kernel for kernel in KERNELS if kernel.takes(problem, target, lengths)), lengths)
        for lengths in decode.divide_batch(problem, target)
    ]


def _attend_float8(program: Program, problem: Problem) -> None:
    """Only Hopper's prefill multiplies in eight bits. The other kernels get a 16-bit copy of q."""
    q, target = problem.q, program.target
    wide = replace(
        problem, q=View(q.name, problem.out.dtype, q.shape, contiguous_strides(q.shape), Buffer(0))
    )
    chosen = _choose(wide, target)
    native = [kernel is prefill_sm90 and kernel.takes(problem, target, lengths) for kernel, lengths in chosen]
    if not all(native):
        wide.q = widened(program, q, wide.q.dtype)
    for (kernel, lengths), is_native in zip(chosen, native, strict=True):
        kernel.launch(program, problem if is_native else wide, lengths)


def takes_cycles(problem: Problem, target: Target) -> bool:
    """Whether the bias and the mask may repeat along the batch, as `Problem.bias` describes."""
    return short_forward.takes(problem, target, Lengths())


def check_head_dims(problem: Problem) -> None:
    for view, limit in ((problem.q, HEAD_DIMS[-1]), (problem.v, MAX_VALUE_DIM)):
        if view.shape[3] > limit:
            raise ValueError(
                f"{view.name} has head dim {view.shape[3]}, but on a GPU the limits are {HEAD_DIMS[-1]} for "
                f"queries and keys, and {MAX_VALUE_DIM} for values."
            )
