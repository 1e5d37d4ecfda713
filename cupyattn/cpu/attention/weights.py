"""The weights of attention on NumPy arrays: one pass over the keys for each row's sum, and one to divide."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core.problem import Problem
from ...core.views import View
from .blocks import Queries, key_blocks, query_blocks
from .forward import lse_in_parts
from .scores import final_scores


def write_weights(problem: Problem, weights: View) -> None:
    """`weights` is (B, H, Lq, capacity)."""
    target = weights.numpy()
    target[...] = 0
    with np.errstate(all="ignore"):
        for queries in query_blocks(problem):
            ids, spoilt = queries.sequences.ids, np.zeros((), bool)
            for columns, block in _weight_blocks(problem, queries):
                target[ids, :, _as_slice(queries.rows), columns] = block
                spoilt = spoilt | np.isnan(block[..., 0])
            if spoilt.any():  # the whole row, as on the GPU
                member, head, row = np.nonzero(spoilt)
                target[ids[member], head, queries.rows[row]] = np.nan


def write_mass(problem: Problem, mass: View) -> None:
    """`mass` is (B, H, capacity)."""
    sums = np.zeros(mass.shape, np.float64)
    with np.errstate(all="ignore"):
        for queries in query_blocks(problem):
            for columns, block in _weight_blocks(problem, queries):
                sums[queries.sequences.ids, :, columns] += block.sum(axis=2, dtype=np.float64)
    mass.numpy()[...] = sums


def _weight_blocks(problem: Problem, queries: Queries) -> Iterator[tuple[slice, np.ndarray]]:
    """Key positions, and their weights (S, H, R, C)."""
    q = queries.read(problem.q)
    peak, rest = (x[..., None] for x in lse_in_parts(problem, queries, q))
    empty = peak == -np.inf
    peak, rest = np.where(empty, 0, peak), np.where(empty, 0, rest)
    for keys in key_blocks(problem, queries):
        scores = final_scores(problem, queries, q, keys)
        scores -= peak
        scores -= rest
        yield _as_slice(keys.positions), np.exp(scores, out=scores)


def _as_slice(consecutive: np.ndarray) -> slice:
    return slice(consecutive[0], consecutive[-1] + 1)
