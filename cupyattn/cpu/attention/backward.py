"""The gradients of attention on NumPy arrays. Each block's weights are worked out again from `lse`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...core.problem import Gradients, Problem
from ...core.views import FLOAT64, View
from .blocks import Keys, Queries, block_dtype, by_kv_head, grouped_matmul, key_blocks, query_blocks
from .dropout import kept
from .forward import add_terms_and_masks, capped_scores, fill_spare_rows, lse_in_parts


def differentiate(gradients: Gradients) -> None:
    problem = replace(gradients.problem, invariant=False)  # the order of the sums is fixed as it is
    # Each listing of a key is added by itself, and float32 would lose bits over so long a chain.
    dtype = FLOAT64 if problem.sparse else block_dtype(problem)
    d_k, d_v = np.zeros(gradients.d_k.shape, dtype), np.zeros(gradients.d_v.shape, dtype)
    fill_spare_rows(problem, gradients.d_q, 0)
    with np.errstate(all="ignore"):
        for queries in query_blocks(problem):
            _differentiate_rows(problem, gradients, queries, d_k, d_v)
        gradients.d_k.numpy()[...], gradients.d_v.numpy()[...] = d_k, d_v


def _differentiate_rows(
    problem: Problem, gradients: Gradients, queries: Queries, d_k: np.ndarray, d_v: np.ndarray
) -> None:
    assert problem.lse is not None
    q, d_out, lse = queries.read(problem.q), queries.read(gradients.d_out), queries.read(problem.lse)
    # Beside a huge bias, the saved lse has lost the sum of the weights.
    lse, rest = lse_in_parts(problem, queries, q) if problem.bias else (lse, np.zeros_like(lse))
    # A score's gradient is its weight times the sum of the weight's own gradient and this.
    shift = -(d_out * queries.read(problem.out)).sum(axis=-1)
    if gradients.d_lse is not None:
        shift += queries.read(gradients.d_lse)
    empty = lse == -np.inf
    d_out[empty] = shift[empty] = lse[empty] = rest[empty] = 0
    if gradients.d_sinks and problem.sinks:
        weights = np.exp(problem.sinks.numpy().astype(q.dtype)[:, None] - lse - rest)
        gradients.d_sinks.numpy()[...] += (weights * shift).sum(axis=(0, 2))
    if problem.dropout:
        d_out /= 1 - problem.dropout.rate

    d_q = np.zeros_like(q)
    for keys in key_blocks(problem, queries):
        scores = capped_scores(problem, queries, q, keys)
        slope = problem.scale * (1 if problem.softcap is None else 1 - (scores / problem.softcap) ** 2)
        add_terms_and_masks(problem, queries, keys, scores)
        scores -= lse[..., None]
        weights = spared = np.exp(scores - rest[..., None])
        if problem.dropout:
            ids = queries.sequences.ids
            spared = weights * kept(problem.dropout, ids, q.shape[1], queries.rows, keys.positions)
        d_scores = spared * grouped_matmul(d_out, keys.v.mT) + weights * shift[..., None]
        if gradients.d_bias is not None:
            _add_to_bias(gradients.d_bias, queries, keys, d_scores)
        d_scores *= slope
        d_q += grouped_matmul(d_scores, keys.k)
        _add_to_keys(problem, keys, d_k, d_scores, q)
        _add_to_keys(problem, keys, d_v, spared, d_out)
    queries.write(gradients.d_q, d_q)


def _add_to_keys(problem: Problem, keys: Keys, total: np.ndarray, weights: np.ndarray, x: np.ndarray) -> None:
    """Each key gets the rows of `x`, (S, H, R, N), under its column of `weights`."""
    heads = keys.k.shape[1]
    block = by_kv_head(weights, heads).mT @ by_kv_head(x, heads)
    if problem.sparse:  # a key may come twice
        np.add.at(total, keys.where, block[keys.present[:, :, 0]].astype(total.dtype))
    else:
        total[keys.where] += block.swapaxes(1, 2)


def _add_to_bias(d_bias: View, queries: Queries, keys: Keys, d_scores: np.ndarray) -> None:
    rows, columns = (slice(span[0], span[-1] + 1) for span in (queries.rows, keys.positions))
    shared = tuple(axis for axis, stride in enumerate(d_bias.strides) if stride == 0)
    block = queries.sequences.ids, slice(None), rows, columns
    where: tuple = tuple(slice(1) if axis in shared else index for axis, index in enumerate(block))
    d_bias.numpy()[where] += d_scores.sum(axis=shared, keepdims=True)
