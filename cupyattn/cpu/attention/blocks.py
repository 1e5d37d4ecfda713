"""Cuts attention on NumPy arrays into blocks of queries and keys, for the forward and backward passes.

Sequences with equal lengths are computed together, so many tiny ones cost few NumPy calls. In shapes, S is
those sequences, R a block's query rows and C its keys.

BLAS sums in an order that depends on shapes and places. So an invariant problem takes one sequence at a time,
in blocks of one size that are counted from position 0, and fills them up with copies.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.index_checks import key_columns, query_lengths
from ...core.problem import SPARSE_BLOCK, Problem, SparseLists
from ...core.views import FLOAT32, FLOAT64, View

_BLOCK_ROWS = 256
_BLOCK_ELEMENTS = 1 << 20  # roughly the size of each temporary array
_INVARIANT_ROWS, _INVARIANT_KEYS = 32, 128


class Sequences(NamedTuple):
    """Some sequences with the same lengths. The arrays have shape (S,)."""

    ids: np.ndarray  # in the batch
    first_row: np.ndarray
    first_column: np.ndarray
    q_len: int
    kv_len: int


class Queries(NamedTuple):
    sequences: Sequences
    rows: np.ndarray  # (R,), in the sequence
    where: tuple  # indexes the first two axes of q
    original: np.ndarray  # (R,), False for a copy
    dtype: np.dtype  # of every block

    @property
    def positions(self) -> np.ndarray:
        return self.rows + self.sequences.kv_len - self.sequences.q_len

    def read(self, view: View) -> np.ndarray:
        """(S, H, R, ...) of an array with the axes of q or of lse."""
        return np.ascontiguousarray(view.numpy()[self.where].swapaxes(1, 2), self.dtype)

    def write(self, view: View, block: np.ndarray) -> None:
        outer, rows = self.where
        view.numpy()[outer, rows[:, self.original]] = block.swapaxes(1, 2)[:, self.original]


class Keys(NamedTuple):
    positions: np.ndarray  # (C,), or (S, H, 1, C) if sparse
    present: np.ndarray  # likewise; False for a copy, and for the padding of a short sparse list
    where: tuple  # indexes the first two axes of k; if sparse three, for the keys that are present
    k: np.ndarray  # (S, Hkv, C, D), or (S, H, C, D) if sparse
    v: np.ndarray


def block_dtype(problem: Problem) -> np.dtype:
    """Wider than the inputs if it can be: in float32, a peaked score's rounding costs its weight 4 bits."""
    return FLOAT32 if problem.q.dtype.itemsize <= 2 else FLOAT64


def query_blocks(problem: Problem) -> Iterator[Queries]:
    filled = problem.invariant and not problem.sparse
    step = SPARSE_BLOCK if problem.sparse else _INVARIANT_ROWS if filled else _BLOCK_ROWS
    for sequences in _equal_sequences(problem):
        outer = 0 if problem.batch.q_offsets else sequences.ids[:, None]
        start = sequences.kv_len - sequences.q_len
        for positions, original in _pieces(range(start, sequences.kv_len), step, filled):
            rows = positions - start
            where = outer, sequences.first_row[:, None] + rows
            yield Queries(sequences, rows, where, original, block_dtype(problem))


def key_blocks(problem: Problem, queries: Queries) -> Iterator[Keys]:
    """Those that some of the queries can see."""
    sequences, (first, last) = queries.sequences, queries.positions[[0, -1]]
    reach = range(max(first - problem.left, 0), min(last + problem.right + 1, sequences.kv_len))
    step = _INVARIANT_KEYS if problem.invariant else _keys_at_once(problem, len(queries.rows))
    if problem.sparse:
        group = queries.rows[0] // SPARSE_BLOCK
        yield from _listed_keys(problem, problem.sparse, sequences, group, reach, step)
        return
    for positions, original in _pieces(reach, step, problem.invariant):
        where = _locate(problem, sequences.ids[:, None], sequences.first_column[:, None] + positions)
        k, v = (
            np.ascontiguousarray(x.numpy()[where].swapaxes(1, 2), queries.dtype)
            for x in (problem.k, problem.v)
        )
        yield Keys(positions, original, where, k, v)


def _pieces(span: range, step: int, filled: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions, and which of them are not copies."""
    for first in range(span.start - span.start % step * filled, span.stop, step) if span else ():
        wanted = np.arange(first, first + step if filled else min(first + step, span.stop))
        positions = wanted.clip(span.start, span.stop - 1)
        yield positions, positions == wanted


def _equal_sequences(problem: Problem) -> Iterator[Sequences]:
    batch = problem.batch
    columns, q_lens = key_columns(batch), query_lengths(batch)
    assert columns is not None and q_lens is not None
    first_rows = np.zeros_like(q_lens) if batch.q_offsets is None else batch.q_offsets.numpy()
    kv_lens = columns[1] - columns[0]
    order = np.lexsort((kv_lens, q_lens))
    changes = np.flatnonzero(np.diff(q_lens[order]) | np.diff(kv_lens[order])) + 1
    for members in np.split(order, changes) if batch.count else ():
        q_len, kv_len = int(q_lens[members[0]]), int(kv_lens[members[0]])
        step = 1 if problem.invariant else max(_keys_at_once(problem, q_len) // max(kv_len, q_len, 1), 1)
        for first in range(0, len(members), step):
            ids = members[first : first + step]
            yield Sequences(ids, first_rows[ids], columns[0][ids], q_len, kv_len)


def _keys_at_once(problem: Problem, rows: int) -> int:
    """Each key costs a column of scores and a copy of its features, for at most every head."""
    _, _, heads, dim = problem.q.shape
    return max(_BLOCK_ELEMENTS // (heads * max(min(rows, _BLOCK_ROWS), dim, problem.v.shape[-1])), 128)


def _listed_keys(
    problem: Problem, lists: SparseLists, sequences: Sequences, group: int, reach: range, step: int
) -> Iterator[Keys]:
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
            columns = sequences.first_column[member] + positions[present]
            where = (*_locate(problem, sequences.ids[member], columns), head // problem.group)
            k, v = (_scatter(x.numpy()[where], present, block_dtype(problem)) for x in (problem.k, problem.v))
            yield Keys(np.where(present, positions, 0)[:, :, None], present[:, :, None], where, k, v)


def _locate(
    problem: Problem, sequence: np.ndarray, column: np.ndarray
) -> tuple[np.ndarray | int, np.ndarray]:
    """The indices of key columns on the first two axes of k and v."""
    batch = problem.batch
    if batch.page_table is not None:
        entry, slot = np.divmod(column, batch.page_size)
        return batch.page_table.numpy()[sequence, entry], slot
    return 0 if batch.kv_offsets else sequence, column


def _scatter(rows: np.ndarray, present: np.ndarray, dtype: np.dtype) -> np.ndarray:
    block = np.zeros((*present.shape, rows.shape[-1]), dtype)
    block[present] = rows
    return block


def by_kv_head(block: np.ndarray, kv_heads: int) -> np.ndarray:
    """(S, H, R, N) with the heads that share a KV head as the rows of one matrix."""
    count, heads, rows, width = block.shape
    return block.reshape(count, kv_heads, heads // kv_heads * rows, width)


def grouped_matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(S, H, R, N) times (S, Hkv, N, M)."""
    return (by_kv_head(a, b.shape[1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
