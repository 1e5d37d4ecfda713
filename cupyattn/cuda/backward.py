"""Chooses between the kernels for attention's backward pass."""

from __future__ import annotations

from ..problem import Gradients
from . import backward_sm90
from .program import Program


def differentiate(program: Program, gradients: Gradients) -> None:
    if not backward_sm90.takes(program, gradients):
        raise NotImplementedError("These arrays or options have no gradient on this GPU.")
    backward_sm90.launch(program, gradients)
