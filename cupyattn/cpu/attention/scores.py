"""From a block's products q.k to its scores, with -inf where a key is hidden. Shapes are (S, H, R, C)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.problem import Mod, Problem
from ...core.views import View, sum_dtype
from ...mods.evaluate import Values, evaluate
from ...mods.graph import INDICES, Node
from .blocks import Keys, Queries, grouped_matmul, key_blocks, query_blocks


def capped_scores(problem: Problem, queries: Queries, q: np.ndarray, keys: Keys) -> np.ndarray:
    scores = grouped_matmul(q, keys.k.mT)
    scores *= problem.scale
    for scales in filter(None, (problem.q_scales, problem.k_scales)):
        scores *= by_query_head(problem, queries, scales)
    if problem.softcap is not None:
        scores /= problem.softcap
        np.tanh(scores, out=scores)
        scores *= problem.softcap
    return scores


def final_scores(problem: Problem, queries: Queries, q: np.ndarray, keys: Keys) -> np.ndarray:
    scores = capped_scores(problem, queries, q, keys)
    add_terms_and_masks(problem, queries, keys, scores)
    return scores


def add_terms_and_masks(
    problem: Problem, queries: Queries, keys: Keys, scores: np.ndarray, nodes: Sequence[Node] = ()
) -> Values | None:
    """In place. Returns the values of the score function, or of `nodes`, which extend its graph."""
    bias, visible = _bias_and_visible(problem, queries, keys)
    if bias is not None:
        scores += bias.astype(scores.dtype, copy=False)
    spoilt, values = np.zeros((), bool), None
    if problem.mask_mod:
        mask = _evaluate(problem, problem.mask_mod, _indices(problem, queries, keys))
        spoilt, visible = visible & mask.bad if mask.bad.any() else spoilt, visible & mask.of_nodes[-1]
    if mod := problem.score_mod:
        inputs = _indices(problem, queries, keys) | {"score": scores.copy() if nodes else scores}
        values = _evaluate(problem, mod, inputs, nodes)
        scores[...] = values.of_nodes[len(mod.graph.nodes) - 1]
        spoilt = spoilt & ~_hidden_by(values, len(mod.graph.nodes) - 1) if spoilt.any() else spoilt
        spoilt = spoilt | visible & values.bad if values.bad.any() else spoilt
    if not visible.all():
        np.copyto(scores, -np.inf, where=~visible)
    if spoilt.any():
        np.copyto(scores, np.nan, where=spoilt)
    return values


def _hidden_by(score_values: Values, result: int = -1) -> np.ndarray:
    """Where the score function gives -inf. That excuses a bad index in the mask function."""
    return (score_values.of_nodes[result] == -np.inf) & ~score_values.bad


def by_query_head(problem: Problem, queries: Queries, scales: View) -> np.ndarray:
    values = scales.numpy()[queries.sequences.ids].astype(queries.dtype)
    return np.repeat(values, problem.group, axis=1)[..., None, None]


def places_in_bias(queries: Queries, keys: Keys, heads: int) -> tuple[np.ndarray, ...]:
    """The indices of a block's pairs in an array like the bias."""
    ids = queries.sequences.ids[:, None, None, None]
    return ids, np.arange(heads)[:, None, None], queries.rows[:, None], keys.positions


@np.errstate(all="ignore")
def check_function_indices(problem: Problem) -> None:
    """Raise IndexError if a function's index is out of range at a pair that is otherwise visible."""
    score_mod, mask_mod = problem.score_mod, problem.mask_mod
    needs_scores = score_mod and (score_mod.graph.indexes_by_score() or (mask_mod and mask_mod.arrays))
    k = problem.k if needs_scores else problem.k.narrow(3, 0, 0)
    problem = replace(problem, k=k, v=problem.v.narrow(3, 0, 0), invariant=False)
    for queries in query_blocks(problem):
        for keys in key_blocks(problem, queries):
            bias, visible = _bias_and_visible(problem, queries, keys)
            inputs = _indices(problem, queries, keys) | {"score": np.zeros(())}
            if needs_scores:
                scores = capped_scores(problem, queries, queries.read(problem.q), keys)
                inputs["score"] = scores if bias is None else scores + bias.astype(scores.dtype)
            values = _evaluate(problem, score_mod, inputs) if score_mod else None
            if mask_mod:
                mask = _evaluate(problem, mask_mod, inputs)
                _check_loads(mask_mod, mask, inputs, visible & ~_hidden_by(values) if values else visible)
                visible = visible & mask.of_nodes[-1]
            if score_mod and values:
                _check_loads(score_mod, values, inputs, visible)


def _check_loads(mod: Mod, values: Values, inputs: dict[str, Any], visible: np.ndarray) -> None:
    for place, (_, bad) in values.loads.items():
        if bad.any() and (bad & visible).any():
            _, _, args, array = mod.graph.nodes[place]
            shown = [inputs[name] for name in INDICES] + [values.of_nodes[arg] for arg in args]
            wrong, *shown = np.broadcast_arrays(bad & visible, *shown)
            found = [int(x[np.unravel_index(wrong.argmax(), wrong.shape)]) for x in shown]
            view, pair = mod.arrays[int(array or 0)], zip(INDICES, found, strict=False)
            raise IndexError(
                f"{view.name} is an array of shape {view.shape}, but the function reads it at {found[4:]} "
                f"where {', '.join(f'{name} is {value}' for name, value in pair)}."
            )


def _bias_and_visible(problem: Problem, queries: Queries, keys: Keys) -> tuple[Any, np.ndarray]:
    """The bias or None, and the pairs that all options but the functions leave visible."""
    ids, rows, columns = queries.sequences.ids, queries.rows, keys.positions

    def block_of(view: View) -> np.ndarray:
        if problem.sparse:
            return view.numpy()[places_in_bias(queries, keys, view.shape[1])]
        block = view.numpy()[ids, :, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return block[..., rows[:, None] - rows[0], columns - columns[0]] if problem.invariant else block

    ahead = columns - queries.positions[:, None]
    visible = (ahead >= -problem.left) & (ahead <= problem.right) & keys.present
    if problem.mask is not None:
        visible = visible & block_of(problem.mask)
    bias = None if problem.bias is None else block_of(problem.bias)
    if bias is not None and (problem.score_mod or problem.mask_mod):
        visible = visible & (bias != -np.inf)
    return bias, visible


def _indices(problem: Problem, queries: Queries, keys: Keys) -> dict[str, np.ndarray]:
    sequence, h, _, kv_idx = places_in_bias(queries, keys, problem.q.shape[2])
    b = problem.first_sequence + sequence * problem.sequence_step
    return {"sequence": sequence, "b": b, "h": h, "q_idx": queries.positions[:, None], "kv_idx": kv_idx}


def _evaluate(
    problem: Problem, mod: Mod, inputs: dict[str, np.ndarray], nodes: Sequence[Node] = ()
) -> Values:
    arrays = [view.numpy() for view in mod.arrays]
    return evaluate(nodes or mod.graph.nodes, inputs, arrays, mod.numbers, sum_dtype(problem.q.dtype))
