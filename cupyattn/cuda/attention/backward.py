"""Chooses among the kernels for attention's backward pass."""

from __future__ import annotations

from ...core.problem import Gradients
from ...jit.program import Program
from ...jit.target import Target
from . import aligned, backward_sm80, backward_sm90, bias_sm80, short_backward, sparse_sm80, sparse_sm90
from .backward_passes import Passes
from .forward import check_head_dims

# Each has `takes(gradients, target)`, `launch(passes)` and `INTERLEAVED_SUMS`. The best come first.
KERNELS = short_backward, sparse_sm90, sparse_sm80, backward_sm90, backward_sm80


def differentiate(program: Program, given: Gradients) -> None:
    check_head_dims(given.problem)
    with aligned.backward(program, given) as gradients:
        kernel = next(kernel for kernel in KERNELS if kernel.takes(gradients, program.target))
        sums_bias = kernel is short_backward and short_backward.sums_bias(gradients, program.target)
        passes = Passes(program, gradients, kernel.INTERLEAVED_SUMS, sums_bias)
        passes.before()
        kernel.launch(passes)
        if passes.leaves_bias and not sums_bias:
            bias_sm80.launch(passes)
        passes.after()


def takes_cycles(gradients: Gradients, target: Target) -> bool:
    """As in the forward pass."""
    return short_backward.takes(gradients, target)
