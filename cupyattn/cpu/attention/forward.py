"""Attention on NumPy arrays, a block of queries and a block of keys at a time."""

from __future__ import annotations

import numpy as np

from ...core.problem import Problem
from ...core.views import View
from .blocks import Queries, grouped_matmul, key_blocks, query_blocks
from .dropout import kept
from .scores import by_query_head, final_scores


def attend(problem: Problem) -> None:
    """Write `problem.out` and `problem.lse`. The indices have been checked."""
    fill_spare_rows(problem, problem.out, 0)
    if problem.lse is not None:
        fill_spare_rows(problem, problem.lse, -np.inf)
    if problem.lse_remainder is not None:
        problem.lse_remainder.numpy()[...] = 0  # the backward pass calls `lse_in_parts` instead
    with np.errstate(all="ignore"):  # NaN and infinity in the inputs pass through quietly, as on the GPU
        for queries in query_blocks(problem):
            _attend_rows(problem, queries)


def fill_spare_rows(problem: Problem, view: View, value: float) -> None:
    """The packed rows that belong to no sequence."""
    if problem.batch.q_offsets is not None:
        offsets = problem.batch.q_offsets.numpy()
        view.numpy()[0, : offsets[0]] = view.numpy()[0, offsets[-1] :] = value


def _attend_rows(problem: Problem, queries: Queries) -> None:
    q = queries.read(problem.q)
    softmax = _OnlineSoftmax(q, problem.v.shape[-1], sinks_of(problem, queries))
    for keys in key_blocks(problem, queries):
        weights = softmax.absorb(final_scores(problem, queries, q, keys))
        if problem.dropout:
            weights *= kept(problem, queries.sequences.ids, q.shape[1], queries.rows, keys.positions)
        softmax.weighted += grouped_matmul(weights, keys.v)
    out, lse = softmax.finish()
    out *= problem.v_scale / (1 - problem.dropout.rate if problem.dropout else 1)
    if problem.v_scales is not None:
        out *= by_query_head(problem, queries, problem.v_scales)
    queries.write(problem.out, out)
    if problem.lse is not None:
        queries.write(problem.lse, lse)


def sinks_of(problem: Problem, queries: Queries) -> np.ndarray | None:
    """(H,) or (S, H)"""
    sinks = problem.sinks and problem.sinks.numpy()
    return sinks if sinks is None or sinks.ndim == 1 else sinks[queries.sequences.ids]


def lse_in_parts(problem: Problem, queries: Queries, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's row_max, and the rest of its lse. Scores here can be wider than an lse and its remainder."""
    softmax = _OnlineSoftmax(q, 0, sinks_of(problem, queries))
    for keys in key_blocks(problem, queries):
        softmax.absorb(final_scores(problem, queries, q, keys))
    return softmax.row_max[..., 0], np.log(softmax.total[..., 0])


class _OnlineSoftmax:
    """A running weighted sum of values, held relative to each row's highest score so far."""

    def __init__(self, q: np.ndarray, value_dim: int, sinks: np.ndarray | None) -> None:
        self.row_max = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)
        if sinks is not None:
            self.row_max[:] = sinks[..., None, None]
        self.total = (self.row_max != -np.inf).astype(q.dtype)
        self.weighted = np.zeros((*q.shape[:-1], value_dim), q.dtype)

    def absorb(self, scores: np.ndarray) -> np.ndarray:
        """The weights, in the scores' memory, with which to add the keys' values to `weighted`."""
        row_max = np.maximum(self.row_max, scores.max(axis=-1, keepdims=True))
        origin = np.where(row_max == -np.inf, 0, row_max)  # -inf less -inf would be NaN
        rescale = np.exp(self.row_max - origin)
        scores -= origin
        weights = np.exp(scores, out=scores)
        self.row_max = row_max
        self.total = self.total * rescale + weights.sum(axis=-1, keepdims=True)
        self.weighted *= rescale
        return weights

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        out = np.where(self.total == 0, 0, self.weighted / self.total)
        return out, (self.row_max + np.log(self.total))[..., 0]
