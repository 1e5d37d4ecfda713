"""Chooses and launches the attention kernels."""

from ..problem import Problem
from .program import Program


def attend(program: Program, problem: Problem) -> None:
    raise NotImplementedError
