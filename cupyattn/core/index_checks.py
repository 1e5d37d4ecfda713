"""Checks the values of index arguments, as far as the host can see them."""

from __future__ import annotations

import numpy as np

from .host_checks import on_every_call
from .problem import MAX_LENGTH, SPARSE_BLOCK, Batch, SparseLists
from .views import View


def _check_range(view: View, low: object, high: object, what: str, used: np.ndarray | None = None) -> None:
    """Raise unless every `used` entry is in [low, high]. The bounds, which `what` explains, may vary."""
    if not view.on_host:
        return
    values = view.numpy()
    wrong = (values < low) | (values > high)
    if used is not None:
        wrong = wrong & used
    if np.count_nonzero(wrong):  # the quickest test of a small array
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        value, least, most = (np.broadcast_to(x, wrong.shape)[at] for x in (values, low, high))  # type: ignore[call-overload]
        entry = f"{view.name}{list(at)}" if at else view.name
        raise IndexError(f"{entry} is {value}, but must be from {least} to {most}: {what}.")


def _check_offsets(view: View, rows: int) -> None:
    if not view.on_host:
        return
    offsets = view.numpy()
    if offsets[0] < 0 or offsets[-1] > rows or np.count_nonzero(offsets[1:] < offsets[:-1]):
        _check_range(view, 0, rows, f"there are {rows} rows")
        _check_range(view, np.concatenate([[0], offsets[:-1]]), rows, "offsets never fall")


def _all_below(values: np.ndarray, limit: int) -> bool:
    return not np.count_nonzero(values < 0) and not np.count_nonzero(values >= limit)


def query_lengths(batch: Batch) -> np.ndarray | None:
    """Each sequence's number of queries, if the host can see it."""
    if batch.q_offsets is None:
        return np.full(batch.count, batch.q_rows)
    return np.diff(batch.q_offsets.numpy()).astype(np.int64) if batch.q_offsets.on_host else None


def key_columns(batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
    """Each sequence's first key column and the one past its last, if the host can see them."""
    if not all(view is None or view.on_host for view in (batch.kv_offsets, batch.kv_lens, batch.kv_starts)):
        return None
    starts, ends = np.zeros(batch.count, np.int64), np.full(batch.count, batch.capacity)
    if batch.kv_offsets is not None:
        offsets = batch.kv_offsets.numpy().astype(np.int64)
        return (starts, np.diff(offsets)) if batch.page_table else (offsets[:-1], offsets[1:])
    if batch.kv_lens is not None:
        lengths = batch.kv_lens.numpy().astype(np.int64) + batch.appended
        starts, ends = (ends - lengths, ends) if batch.right_aligned else (starts, lengths)
    if batch.kv_starts is not None:
        starts = batch.kv_starts.numpy().astype(np.int64)
    return starts, ends


def _check_batch(batch: Batch, left: int = MAX_LENGTH) -> None:
    """Table entries behind every query's window, which reaches `left` keys back, may hold anything."""
    if batch.q_offsets is not None:
        _check_offsets(batch.q_offsets, batch.q_rows)
    if batch.kv_offsets is not None and batch.page_table is None:
        _check_offsets(batch.kv_offsets, batch.capacity)
    elif batch.kv_offsets is not None and batch.kv_offsets.on_host:
        offsets = batch.kv_offsets.numpy().astype(np.int64)
        before = np.concatenate([np.maximum(offsets[:1], 0), offsets[:-1]])
        _check_range(batch.kv_offsets, before, before + batch.capacity, "the table holds no more keys")
    if batch.kv_lens is not None:
        room = f"a sequence has room for {batch.capacity} keys"
        _check_range(batch.kv_lens, 0, batch.capacity - batch.appended, room)
    has_table = batch.page_table is not None and batch.page_table.on_host
    if not (has_table or batch.kv_starts) or (columns := key_columns(batch)) is None:
        return
    (starts, ends), q_lens = columns, query_lengths(batch)
    if batch.kv_starts is not None:
        _check_range(batch.kv_starts, 0, ends, "keys start before they end")
    if batch.page_table and has_table and (q_lens is not None or left == MAX_LENGTH):
        if _all_below(batch.page_table.numpy(), batch.pages):  # no need to work out which are used
            return
        if q_lens is not None:
            starts = np.where(q_lens == 0, ends, np.maximum(starts, ends - q_lens - left))
        first = np.arange(batch.page_table.shape[1]) * batch.page_size
        used = (
            (first < ends[:, None]) & (first + batch.page_size > starts[:, None]) & (starts < ends)[:, None]
        )
        _check_range(batch.page_table, 0, batch.pages - 1, f"the cache holds {batch.pages} of them", used)


@on_every_call
def check_new_tokens(batch: Batch) -> None:
    """The batch's queries are tokens to append, so only their pages are used."""
    if batch.q_offsets is not None:  # first, because the counts come from them
        _check_offsets(batch.q_offsets, batch.q_rows)
    if batch.kv_lens and batch.kv_lens.on_host and (counts := query_lengths(batch)) is not None:
        most = batch.capacity - batch.appended
        _check_range(batch.kv_lens, counts - batch.appended, most, "it counts the new tokens too")
    _check_batch(batch, 0)


@on_every_call
def check_sparse(lists: SparseLists, batch: Batch) -> None:
    columns, q_lens = key_columns(batch), query_lengths(batch)
    if q_lens is None:
        return
    groups = lists.block_count.shape[2]
    if q_lens.max(initial=0) > groups * SPARSE_BLOCK:
        raise ValueError(
            f"{lists.block_count.name} has lists for {groups} x {SPARSE_BLOCK} query rows, "
            f"but a sequence has {q_lens.max()}."
        )
    used = np.arange(groups) * SPARSE_BLOCK < q_lens[:, None, None]
    for counts, entries in (lists[:2], lists[2:]):
        capacity = entries.shape[3]
        _check_range(counts, 0, capacity, f"{entries.name} has room for {capacity}", used)
        if columns is not None and counts.on_host:
            listed = used[..., None] & (np.arange(capacity) < counts.numpy()[..., None])
            last_key = (columns[1] - columns[0] - 1)[:, None, None, None]
            _check_range(entries, 0, last_key, "the sequence has no more keys", listed)


check_range = on_every_call(_check_range)
check_offsets = on_every_call(_check_offsets)
check_batch = on_every_call(_check_batch)
