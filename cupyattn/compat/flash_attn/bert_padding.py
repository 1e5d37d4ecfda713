"""Stands in for ``flash_attn.bert_padding``: from a padded batch to packed tokens, and back.

These only index, so the arrays' own library does the work, and torch's autograd follows it.
"""

from __future__ import annotations

from typing import Any

from ...core.arrays import Array
from ..any_kind import as_array, beside, cast, indices_beside, namespace


def index_first_axis(input: Array, indices: Array) -> Array:
    input = as_array("input", input)
    return input[indices_beside(input, "indices", indices, "tokens")]


def index_first_axis_residual(input: Array, indices: Array) -> tuple[Array, Array]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Array, indices: Array, first_axis_dim: int) -> Array:
    """`first_axis_dim` rows of zeros, but for `values` at the rows `indices`."""
    values = as_array("values", values)
    indices = indices_beside(values, "indices", indices, "tokens")
    if len(indices) != len(values):
        raise ValueError(
            f"indices has {len(indices)} entries, but needs one for each of {len(values)} tokens."
        )
    rows = beside(values, "zeros", (first_axis_dim, *values.shape[1:]), dtype=values.dtype)
    rows[indices] = values
    return rows


def pad_input(hidden_states: Array, indices: Array, batch: int, seqlen: int) -> Array:
    """Undoes `unpad_input`, with zeros for padding."""
    rows = index_put_first_axis(as_array("hidden_states", hidden_states), indices, batch * seqlen)
    return rows.reshape(batch, seqlen, *rows.shape[1:])


def unpad_input(hidden_states: Array, attention_mask: Array, unused_mask: Array = None) -> tuple[Any, ...]:
    """The tokens of (batch, seq, ...) that either mask keeps. It waits for the device, to count them.

    Returns the tokens, their flat indices, `cu_seqlens`, the longest length, and each sequence's number of
    tokens in `attention_mask` alone.
    """
    hidden_states = as_array("hidden_states", hidden_states)
    used = _per_token("attention_mask", attention_mask, hidden_states) != 0
    kept = (
        used if unused_mask is None else used | (_per_token("unused_mask", unused_mask, hidden_states) != 0)
    )
    return *_unpad(hidden_states, kept, kept.sum(1)), cast(used.sum(1), namespace(used).int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Array, attention_mask_in_length: Array
) -> tuple[Any, ...]:
    """The first four results of `unpad_input`. Each row lists the lengths of its samples, and then zeros."""
    hidden_states = as_array("hidden_states", hidden_states)
    lengths = _per_token("attention_mask_in_length", attention_mask_in_length, hidden_states)
    kept = beside(lengths, "arange", lengths.shape[1]) < lengths.sum(1)[:, None]
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def _per_token(name: str, values: Any, hidden_states: Array) -> Array:
    array = beside(hidden_states, "asarray", values)
    if array.ndim != 2 or array.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but needs the (batch, seq) of hidden_states, "
            f"{tuple(hidden_states.shape[:2])}."
        )
    return array


def _unpad(hidden_states: Array, kept: Array, lengths: Array) -> tuple[Array, Array, Array, int]:
    library = namespace(hidden_states)
    indices = library.where(kept.reshape(-1))[0]
    cu_seqlens = beside(lengths, "zeros", (len(lengths) + 1,), dtype=library.int32)
    cu_seqlens[1:] = lengths.cumsum(0)
    tokens = hidden_states.reshape(kept.shape[0] * kept.shape[1], *hidden_states.shape[2:])
    return tokens[indices], indices, cu_seqlens, int(lengths.max()) if len(lengths) else 0
