"""Attention on NumPy arrays."""

from ..problem import Problem


def attend(problem: Problem) -> None:
    raise NotImplementedError
