"""Attention on NumPy arrays, a block of queries and a block of keys at a time.

Sequences with equal lengths are computed together, so many tiny ones cost few NumPy calls. In shapes, S is
those sequences, R a block's query rows and C its keys.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..index_checks import key_columns, query_lengths
from ..problem import SPARSE_BLOCK, Problem, SparseLists
from ..views import View, sum_dtype
from .dropout import kept

_BLOCK_ROWS = 256
_BLOCK_ELEMENTS = 1 << 20  # roughly the size of each temporary array


class _Sequences(NamedTuple):
    """Some sequences with the same lengths. The arrays have shape (S,)."""

    ids: np.ndarray  # in the batch
    first_row: np.ndarray
    first_column: np.ndarray
    q_len: int
    kv_len: int


class _Keys(NamedTuple):
    positions: np.ndarray  # (C,), or (S, H, 1, C) if sparse
    present: np.ndarray | bool  # False for the padding of a short sparse list
    k: np.ndarray  # (S, Hkv, C, D), or (S, H, C, D) if sparse
    v: np.ndarray


def attend(problem: Problem) -> None:
    """Write `problem.out` and `problem.lse`. The indices have been checked."""
    if problem.batch.q_offsets is not None:
        offsets = problem.batch.q_offsets.numpy()
        for outside in (slice(offsets[0]), slice(offsets[-1], None)):
            _store(problem, (0, outside), 0, -np.inf)
    step = SPARSE_BLOCK if problem.sparse else _BLOCK_ROWS
    with np.errstate(all="ignore"):  # NaN and infinity in the inputs pass through quietly, as on the GPU
        for sequences in _equal_sequences(problem):
            for first in range(0, sequences.q_len, step):
                _attend_rows(problem, sequences, np.arange(first, min(first + step, sequences.q_len)))


def _equal_sequences(problem: Problem) -> Iterator[_Sequences]:
    batch = problem.batch
    columns, q_lens = key_columns(batch), query_lengths(batch)
    assert columns is not None and q_lens is not None
    first_rows = np.zeros_like(q_lens) if batch.q_offsets is None else batch.q_offsets.numpy()
    kv_lens = columns[1] - columns[0]
    order = np.lexsort((kv_lens, q_lens))
    changes = np.flatnonzero(np.diff(q_lens[order]) | np.diff(kv_lens[order])) + 1
    for members in np.split(order, changes) if batch.count else ():
        q_len, kv_len = int(q_lens[members[0]]), int(kv_lens[members[0]])
        step = max(_keys_at_once(problem, q_len) // max(kv_len, q_len, 1), 1)
        for first in range(0, len(members), step):
            ids = members[first : first + step]
            yield _Sequences(ids, first_rows[ids], columns[0][ids], q_len, kv_len)


def _keys_at_once(problem: Problem, rows: int) -> int:
    """Each key costs a column of scores and a copy of its features, for at most every head."""
    _, _, heads, dim = problem.q.shape
    return max(_BLOCK_ELEMENTS // (heads * max(min(rows, _BLOCK_ROWS), dim, problem.v.shape[-1])), 128)


def _attend_rows(problem: Problem, sequences: _Sequences, rows: np.ndarray) -> None:
    outer = 0 if problem.batch.q_offsets else sequences.ids[:, None]
    where = (outer, sequences.first_row[:, None] + rows)
    q = _heads_first(problem, problem.q.numpy()[where])  # (S, H, R, D)
    positions = rows + sequences.kv_len - sequences.q_len
    reach = range(
        max(positions[0] - problem.left, 0), min(positions[-1] + problem.right + 1, sequences.kv_len)
    )
    step = _keys_at_once(problem, len(rows))
    if problem.sparse:
        blocks = _listed_keys(problem, problem.sparse, sequences, rows[0] // SPARSE_BLOCK, reach, step)
    else:
        blocks = _consecutive_keys(problem, sequences, reach, step)

    softmax = _Softmax(q, problem.v.shape[-1], problem.sinks)
    for keys in blocks:
        scores = _grouped_matmul(q, keys.k.swapaxes(-1, -2))
        _apply_options(problem, scores, sequences.ids, rows, positions, keys)
        weights = softmax.absorb(scores)
        if problem.dropout:
            weights *= kept(problem.dropout, sequences.ids, q.shape[1], rows, keys.positions)
        softmax.weighted += _grouped_matmul(weights, keys.v)
    out, lse = softmax.finish()
    out *= problem.v_scale / (1 - problem.dropout.rate if problem.dropout else 1)
    if problem.v_scales is not None:
        out *= _by_query_head(problem, problem.v_scales, sequences.ids)
    _store(problem, where, out.swapaxes(1, 2), lse.swapaxes(1, 2))


def _consecutive_keys(problem: Problem, sequences: _Sequences, reach: range, step: int) -> Iterator[_Keys]:
    for first in reach[::step]:
        positions = np.arange(first, min(first + step, reach.stop))
        where = _locate(problem, sequences.ids[:, None], sequences.first_column[:, None] + positions)
        k, v = (_heads_first(problem, x.numpy()[where]) for x in (problem.k, problem.v))
        yield _Keys(positions, True, k, v)


def _listed_keys(
    problem: Problem, lists: SparseLists, sequences: _Sequences, group: int, reach: range, step: int
) -> Iterator[_Keys]:
    """A listed key outside `reach` is hidden from all the group's rows, and is not read."""
    for count_view, entry_view, width in ((*lists[:2], SPARSE_BLOCK), (*lists[2:], 1)):
        counts = count_view.numpy()[sequences.ids, :, group, None]  # (S, H, 1)
        for first in range(0, counts.max(), step // width):
            last = min(first + step // width, counts.max())
            entries = entry_view.numpy()[sequences.ids, :, group, first:last]
            positions = (entries[..., None] + np.arange(width)).reshape(*counts.shape[:2], -1)
            present = np.repeat(np.arange(first, last) < counts, width, axis=-1)
            present &= (positions >= reach.start) & (positions < reach.stop)
            member, head, _ = np.nonzero(present)
            where = _locate(
                problem, sequences.ids[member], sequences.first_column[member] + positions[present]
            )
            k, v = (
                _scatter(x.numpy()[(*where, head // problem.group)], present) for x in (problem.k, problem.v)
            )
            yield _Keys(np.where(present, positions, 0)[:, :, None], present[:, :, None], k, v)


def _locate(
    problem: Problem, sequence: np.ndarray, column: np.ndarray
) -> tuple[np.ndarray | int, np.ndarray]:
    """The indices of key columns on the first two axes of k and v."""
    batch = problem.batch
    if batch.page_table is not None:
        entry, slot = np.divmod(column, batch.page_size)
        return batch.page_table.numpy()[sequence, entry], slot
    return 0 if batch.kv_offsets else sequence, column


def _apply_options(
    problem: Problem,
    scores: np.ndarray,
    ids: np.ndarray,
    rows: np.ndarray,
    positions: np.ndarray,
    keys: _Keys,
) -> None:
    """Turn the products (S, H, R, C) into scores in place, with -inf where a key is hidden."""

    def block_of(view: View) -> np.ndarray:
        return view.numpy()[ids, :, rows[0] : rows[-1] + 1, keys.positions[0] : keys.positions[-1] + 1]

    scores *= problem.scale
    if problem.k_scales is not None:
        scores *= _by_query_head(problem, problem.k_scales, ids)
    if problem.softcap is not None:
        scores /= problem.softcap
        np.tanh(scores, out=scores)
        scores *= problem.softcap
    ahead = keys.positions - positions[:, None]
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes.numpy()[ids, :, None, None].astype(scores.dtype)
        scores -= slopes * np.abs(ahead).astype(scores.dtype)
    if problem.bias is not None:
        scores += block_of(problem.bias).astype(scores.dtype, copy=False)
    visible = (ahead >= -problem.left) & (ahead <= problem.right) & keys.present
    if problem.mask is not None:
        visible = visible & block_of(problem.mask)
    if not visible.all():
        np.copyto(scores, -np.inf, where=~visible)


class _Softmax:
    """A running weighted sum of values, held relative to each row's highest score so far."""

    def __init__(self, q: np.ndarray, value_dim: int, sinks: View | None) -> None:
        self.peak = np.full((*q.shape[:-1], 1), -np.inf, q.dtype)
        if sinks is not None:
            self.peak[:] = sinks.numpy()[:, None, None]
        self.total = (self.peak != -np.inf).astype(q.dtype)
        self.weighted = np.zeros((*q.shape[:-1], value_dim), q.dtype)

    def absorb(self, scores: np.ndarray) -> np.ndarray:
        """The weights, in the scores' memory, with which to add the keys' values to `weighted`."""
        peak = np.maximum(self.peak, scores.max(axis=-1, keepdims=True))
        origin = np.where(peak == -np.inf, 0, peak)  # -inf less -inf would be NaN
        shrink = np.exp(self.peak - origin)
        scores -= origin
        weights = np.exp(scores, out=scores)
        self.peak = peak
        self.total = self.total * shrink + weights.sum(axis=-1, keepdims=True)
        self.weighted *= shrink
        return weights

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        out = np.where(self.total == 0, 0, self.weighted / self.total)
        return out, (self.peak + np.log(self.total))[..., 0]


def _grouped_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(S, H, R, N) times (S, Hkv, N, M): the heads that share a KV head are the rows of one product."""
    product = a.reshape(*b.shape[:2], -1, a.shape[-1]) @ b
    return product.reshape(*a.shape[:-1], b.shape[-1])


def _by_query_head(problem: Problem, scales: View, ids: np.ndarray) -> np.ndarray:
    values = scales.numpy()[ids].astype(sum_dtype(problem.q.dtype))
    return np.repeat(values, problem.group, axis=1)[..., None, None]


def _heads_first(problem: Problem, block: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(block.swapaxes(1, 2), sum_dtype(problem.q.dtype))


def _scatter(rows: np.ndarray, present: np.ndarray) -> np.ndarray:
    block = np.zeros((*present.shape, rows.shape[-1]), sum_dtype(rows.dtype))
    block[present] = rows
    return block


def _store(problem: Problem, where: tuple, out: np.ndarray | float, lse: np.ndarray | float) -> None:
    problem.out.numpy()[where] = out
    if problem.lse is not None:
        problem.lse.numpy()[where] = lse
