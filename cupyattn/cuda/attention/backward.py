"""Chooses between the kernels for attention's backward pass."""

from __future__ import annotations

from ...core.problem import Gradients
from ...jit.program import Program
from . import backward_sm80, backward_sm90

MAX_HEAD_DIM = 256


def differentiate(program: Program, gradients: Gradients) -> None:
    dims = gradients.d_k.shape[3], gradients.d_v.shape[3]
    if max(dims) > MAX_HEAD_DIM:
        raise NotImplementedError(
            f"k and v have head dims {dims[0]} and {dims[1]}, but on a GPU attention has gradients only up "
            f"to {MAX_HEAD_DIM}."
        )
    kernel = backward_sm90 if backward_sm90.takes(program, gradients) else backward_sm80
    kernel.launch(program, gradients)
