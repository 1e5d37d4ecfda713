"""Writes new tokens into NumPy caches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.index_checks import key_columns, query_lengths
from ..core.problem import Batch
from ..core.views import FLOAT8, FLOAT32, View

_FLOAT8_MAX = 448


def append(batch: Batch, copies: Sequence[tuple[View, View, View | float]]) -> None:
    columns, counts = key_columns(batch), query_lengths(batch)
    assert columns is not None and counts is not None
    sequences = np.repeat(np.arange(batch.count), counts)
    slots = np.arange(len(sequences)) + (columns[1] - np.cumsum(counts))[sequences]
    pages = sequences
    if batch.page_table is not None:
        entries, slots = np.divmod(slots, batch.page_size)
        pages = batch.page_table.numpy()[sequences, entries]
    for source, cache, scale in copies:
        tokens = source.numpy()
        if batch.q_offsets is not None:
            offsets = batch.q_offsets.numpy()
            tokens = tokens[0, offsets[0] : offsets[-1]]
        if source.dtype != cache.dtype:
            by_token = (
                scale.numpy()[sequences.reshape(tokens.shape[:-2])] if isinstance(scale, View) else scale
            )
            tokens = _to_float8(tokens, np.expand_dims(by_token, -1))
        cache.numpy()[pages.reshape(tokens.shape[:-2]), slots.reshape(tokens.shape[:-2])] = tokens


def _to_float8(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The GPU's bytes: a plain cast would make NaN of what is too large, and keep the sign of a NaN."""
    with np.errstate(all="ignore"):
        scaled = values.astype(FLOAT32) / np.asarray(scale, FLOAT32)
        return np.where(np.isnan(scaled), np.nan, scaled.clip(-_FLOAT8_MAX, _FLOAT8_MAX)).astype(FLOAT8)
