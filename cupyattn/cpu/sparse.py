"""Sparse indexes on NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.index_checks import key_columns, query_lengths
from ..core.pattern import NO_LINE, PROBE_ROWS, Budget, Estimate, Groups
from ..core.problem import SPARSE_BLOCK, SparseLists
from ..core.views import View, sum_dtype

_KEY_TILE = 4096


def list_estimate(estimate: Estimate, groups: Groups, index: SparseLists) -> None:
    q, k, offsets = estimate.q.numpy(), estimate.k.numpy(), groups.batch.q_offsets
    for b, h, q_len, keys in _heads(groups, index):
        row, q_begin = (b, 0) if offsets is None else (0, int(offsets.numpy()[b]))
        probes = q[row, q_begin : q_begin + q_len, h][-PROBE_ROWS:]
        by_key, by_distance = _line_sums(probes, k[row, keys, h * k.shape[2] // q.shape[2]], estimate.scale)
        verticals = _highest(by_key, estimate.verticals, b, h)
        slashes = _highest(by_distance, estimate.slashes, b, h)
        _list_head(verticals, slashes, q_len, keys.stop - keys.start, groups, index, b, h)


def list_lines(verticals: View, slashes: View, limit: int, groups: Groups, index: SparseLists) -> None:
    for b, h, q_len, keys in _heads(groups, index):
        lines = (np.unique(view.numpy()[b, h]).astype(np.int64) for view in (verticals, slashes))
        columns, distances = (x[(x > -NO_LINE) & (x < limit)] for x in lines)
        _list_head(columns, distances, q_len, keys.stop - keys.start, groups, index, b, h)


def list_blocks(mask: View, index: SparseLists) -> None:
    block_count, block_offset, column_count, _ = (view.numpy() for view in index)
    for head in np.ndindex(mask.shape[:2]):
        kept = mask.numpy()[head]
        block_count[head] = kept.sum(axis=1)
        listed = np.arange(kept.shape[1]) < block_count[head][:, None]
        block_offset[head] = np.argsort(~kept, axis=1, kind="stable") * SPARSE_BLOCK * listed
    column_count[...] = 0


def fill_mask(index: SparseLists, mask: View) -> None:
    block_count, block_offset, column_count, column_index = (view.numpy() for view in index)
    rows = mask.numpy()
    for at in np.ndindex(*mask.shape[:2], -(-mask.shape[2] // SPARSE_BLOCK)):
        listed = np.zeros(mask.shape[3] + SPARSE_BLOCK, bool)
        listed[block_offset[at][: block_count[at], None] + np.arange(SPARSE_BLOCK)] = True
        listed[column_index[at][: column_count[at]]] = True
        b, h, group = at
        rows[b, h, group * SPARSE_BLOCK :][:SPARSE_BLOCK] = listed[:-SPARSE_BLOCK]


def _heads(groups: Groups, index: SparseLists) -> Iterator[tuple[int, int, int, slice]]:
    """Empties the index, then yields the sequence, head, query count and key rows of all that need lists."""
    for view in index:
        if view.size:
            view.numpy()[...] = 0
    q_lens = query_lengths(groups.batch) if groups.q_lens is None else groups.q_lens.numpy()
    columns = key_columns(groups.batch)
    assert q_lens is not None and columns is not None
    for b, h in np.ndindex(index.block_count.shape[:2]):
        start, end = int(columns[0][b]), int(columns[1][b])
        if q_lens[b] and end > start:
            yield b, h, int(q_lens[b]), slice(start, end)


def _line_sums(probes: np.ndarray, keys: np.ndarray, scale: float) -> tuple[np.ndarray, np.ndarray]:
    """The causal softmax of a sequence's last queries, summed by key and by distance."""
    real, count = sum_dtype(probes.dtype), len(keys)
    probes = probes[-count:].astype(real)  # earlier ones see no key
    scores = np.empty((len(probes), count), real)
    by_key, by_distance = np.zeros((2, count), real)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, count, _KEY_TILE):
            scores[:, start : start + _KEY_TILE] = probes @ keys[start : start + _KEY_TILE].astype(real).T
        for visible, row in enumerate(scores, start=count - len(probes) + 1):
            scaled = row[:visible] * scale
            weights = np.exp(scaled - scaled.max())
            weights /= weights.sum()
            by_key[:visible] += weights
            by_distance[:visible] += weights[::-1]
    return by_key, by_distance


def _highest(sums: np.ndarray, budget: Budget, b: int, h: int) -> np.ndarray:
    count = budget.counts if isinstance(budget.counts, int) else int(budget.counts.numpy()[b, h])
    ranks = np.nan_to_num(sums.astype(np.float32), nan=np.inf)
    ranks[: budget.forced] = np.inf
    return np.sort(np.argsort(-ranks, kind="stable")[: max(count, budget.least)])


def _list_head(
    verticals: np.ndarray, slashes: np.ndarray, q_len: int, kv_len: int, groups: Groups, index: SparseLists,
    b: int, h: int,
) -> None:  # fmt: skip
    """Lines ascend and do not repeat."""
    block_count, block_offset, column_count, column_index = (view.numpy()[b, h] for view in index)
    rows = np.arange(-(-q_len // SPARSE_BLOCK))
    ends = (rows + 1) * SPARSE_BLOCK + kv_len - (0 if groups.after_keys else q_len)

    covered = np.zeros_like(ends)  # where each group's latest block ends
    for distance in slashes[::-1]:
        wanted = np.maximum(ends - distance, SPARSE_BLOCK)
        start = np.maximum(covered, wanted - SPARSE_BLOCK)
        grown = rows[(distance < ends) & (wanted > covered) & (start < kv_len)]
        block_offset[grown, block_count[grown]] = start[grown]
        block_count[grown] += 1
        covered[grown] = start[grown] + SPARSE_BLOCK

    verticals = verticals[(verticals >= 0) & (verticals < kv_len)]
    for row, end in enumerate(ends):
        columns = verticals[verticals < end] if groups.causal else verticals
        starts = block_offset[row, : block_count[row]]
        begun, ended = (np.searchsorted(starts, columns - skip, "right") for skip in (0, SPARSE_BLOCK))
        columns = columns[begun == ended]
        column_count[row] = len(columns)
        column_index[row, : len(columns)] = columns
