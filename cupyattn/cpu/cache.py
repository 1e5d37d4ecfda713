"""Writes new tokens into NumPy caches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..index_checks import key_columns, query_lengths
from ..problem import Batch
from ..views import View


def append(batch: Batch, copies: Sequence[tuple[View, View]]) -> None:
    columns, counts = key_columns(batch), query_lengths(batch)
    assert columns is not None and counts is not None
    sequences = np.repeat(np.arange(batch.count), counts)
    slots = np.arange(len(sequences)) + (columns[1] - np.cumsum(counts))[sequences]
    pages = sequences
    if batch.page_table is not None:
        entries, slots = np.divmod(slots, batch.page_size)
        pages = batch.page_table.numpy()[sequences, entries]
    for source, cache in copies:
        if batch.q_offsets is None:
            cache.numpy()[pages.reshape(source.shape[:2]), slots.reshape(source.shape[:2])] = source.numpy()
        else:
            offsets = batch.q_offsets.numpy()
            cache.numpy()[pages, slots] = source.numpy()[0, offsets[0] : offsets[-1]]
