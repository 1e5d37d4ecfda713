"""Chooses among the kernels for attention's backward pass."""

from __future__ import annotations

from ...core.problem import Gradients
from ...jit.program import Program
from . import backward_sm80, backward_sm90, bias_sm80, sparse_sm80, sparse_sm90
from .backward_passes import Passes, needs_own_bias_pass

MAX_HEAD_DIM = 256
# Each has `takes(gradients, target)`, `launch(passes)` and `INTERLEAVED_SUMS`. The best come first.
KERNELS = sparse_sm90, sparse_sm80, backward_sm90, backward_sm80


def differentiate(program: Program, gradients: Gradients) -> None:
    dims = gradients.d_k.shape[3], gradients.d_v.shape[3]
    if max(dims) > MAX_HEAD_DIM:
        raise NotImplementedError(
            f"k and v have head dims {dims[0]} and {dims[1]}, but on a GPU attention has gradients only up "
            f"to {MAX_HEAD_DIM}."
        )
    kernel = next(kernel for kernel in KERNELS if kernel.takes(gradients, program.target))
    passes = Passes(program, gradients, kernel.INTERLEAVED_SUMS)
    passes.before()
    kernel.launch(passes)
    if needs_own_bias_pass(gradients):
        bias_sm80.launch(passes)
    passes.after()
