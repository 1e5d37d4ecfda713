"""The gradients of attention on NumPy arrays. Each block's weights are worked out again from `lse`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...core.problem import Gradients, Mod, Problem
from ...core.views import FLOAT64, View
from ...mods.derivative import derivatives
from ...mods.evaluate import Values
from .blocks import Keys, Queries, block_dtype, by_kv_head, grouped_matmul, key_blocks, query_blocks
from .dropout import kept
from .forward import fill_spare_rows, lse_in_parts, sinks_of
from .scores import add_terms_and_masks, capped_scores, places_in_bias


def differentiate(gradients: Gradients) -> None:
    problem = replace(gradients.problem, invariant=False)  # the order of the sums is fixed as it is
    # Each listing of a key is added by itself, and float32 would lose bits over so long a chain.
    dtype = FLOAT64 if problem.sparse else block_dtype(problem)
    d_k, d_v = np.zeros(gradients.d_k.shape, dtype), np.zeros(gradients.d_v.shape, dtype)
    fill_spare_rows(problem, gradients.d_q, 0)
    function = _ScoreFunction(problem.score_mod, gradients.d_tables) if problem.score_mod else None
    with np.errstate(all="ignore"):
        for queries in query_blocks(problem):
            _differentiate_rows(problem, gradients, function, queries, d_k, d_v)
        if function:
            function.add_totals()
        gradients.d_k.numpy()[...], gradients.d_v.numpy()[...] = d_k, d_v


def _differentiate_rows(
    problem: Problem, gradients: Gradients, function: _ScoreFunction | None, queries: Queries,
    d_k: np.ndarray, d_v: np.ndarray,
) -> None:  # fmt: skip
    assert problem.lse is not None
    q, d_out, lse = queries.read(problem.q), queries.read(gradients.d_out), queries.read(problem.lse)
    # Beside a huge bias or score, the saved lse has lost the sum of the weights.
    lse, rest = lse_in_parts(problem, queries, q) if problem.lse_remainder else (lse, np.zeros_like(lse))
    # A score's gradient is its weight times the sum of the weight's own gradient and this.
    shift = -(d_out * queries.read(problem.out)).sum(axis=-1)
    if gradients.d_lse is not None:
        shift += queries.read(gradients.d_lse)
    empty = lse == -np.inf
    d_out[empty] = shift[empty] = lse[empty] = rest[empty] = 0
    if gradients.d_sinks and (sinks := sinks_of(problem, queries)) is not None:
        terms = np.exp(sinks.astype(q.dtype)[..., None] - lse - rest) * shift
        if gradients.d_sinks.ndim == 1:
            gradients.d_sinks.numpy()[...] += terms.sum(axis=(0, 2))
        else:
            gradients.d_sinks.numpy()[queries.sequences.ids] += terms.sum(axis=2)
    if problem.dropout:
        d_out /= 1 - problem.dropout.rate

    d_q = np.zeros_like(q)
    for keys in key_blocks(problem, queries):
        scores = capped_scores(problem, queries, q, keys)
        slope = problem.scale * (1 if problem.softcap is None else 1 - (scores / problem.softcap) ** 2)
        values = add_terms_and_masks(problem, queries, keys, scores, function.nodes if function else ())
        hidden = scores == -np.inf
        scores -= lse[..., None]
        weights = spared = np.exp(scores - rest[..., None])
        if problem.dropout:
            ids = queries.sequences.ids
            spared = weights * kept(problem, ids, q.shape[1], queries.rows, keys.positions)
        d_scores = spared * grouped_matmul(d_out, keys.v.mT) + weights * shift[..., None]
        if function and values:
            d_scores = function.pull_back(values, d_scores, hidden)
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
    if keys.positions.ndim > 1:  # listed keys, which may come twice
        np.add.at(d_bias.numpy(), places_in_bias(queries, keys, d_bias.shape[1]), d_scores)
        return
    rows, columns = (slice(span[0], span[-1] + 1) for span in (queries.rows, keys.positions))
    shared = tuple(axis for axis, stride in enumerate(d_bias.strides) if stride == 0)
    block = queries.sequences.ids, slice(None), rows, columns
    where: tuple = tuple(slice(1) if axis in shared else index for axis, index in enumerate(block))
    d_bias.numpy()[where] += d_scores.sum(axis=shared, keepdims=True)


class _ScoreFunction:
    """The slopes of a score function, and the gradients of its arrays so far, in float64."""

    def __init__(self, mod: Mod, d_tables: tuple[View | None, ...]) -> None:
        self.totals = {i: (view, np.zeros(view.shape)) for i, view in enumerate(d_tables) if view}
        loads = [place for place in mod.graph.find("load") if mod.graph.nodes[place].value in self.totals]
        targets = mod.graph.find("score") + loads
        self.nodes, slopes = derivatives(mod.graph, targets)
        self.slopes = {x: slope for x, slope in zip(targets, slopes, strict=True) if slope is not None}

    def pull_back(self, values: Values, d_results: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """Adds to the arrays' gradients, and returns that of the score that the function was given."""
        d_scores = np.zeros_like(d_results)
        for target, slope in self.slopes.items():
            terms = np.where(hidden, 0, d_results * values.of_nodes[slope])  # a hidden slope may be NaN
            if target not in values.loads:
                d_scores = terms
                continue
            (indices, bad), (_, total) = values.loads[target], self.totals[int(self.nodes[target].value or 0)]
            shape = np.broadcast_shapes((1,) * 4, *[index.shape for index in indices])
            shared = tuple(axis for axis, length in enumerate(shape) if length == 1)
            terms = np.where(bad, 0, terms).sum(axis=shared, keepdims=True, dtype=FLOAT64)
            if total.size:
                np.add.at(total[None], (np.zeros(shape, int), *indices), terms)
        return d_scores

    def add_totals(self) -> None:
        for view, total in self.totals.values():
            shared = tuple(axis for axis, stride in enumerate(view.strides) if stride == 0)
            view.without_broadcast(*shared).numpy()[...] += total.sum(axis=shared, keepdims=True)
