"""Merges attention states on NumPy arrays."""

from __future__ import annotations

import itertools

import numpy as np

from ..views import View, sum_dtype
from .rows import row_blocks

State = tuple[View, View]


def merge_pair(a: State, b: State, result: State, mask: View | None, base2: bool) -> None:
    out_a, lse_a, out_b, lse_b, out, lse = (view.numpy() for view in (*a, *b, *result))
    for block in row_blocks(lse.shape, 2 * out.shape[-1]):
        outs = np.stack([out_a[block], out_b[block]], axis=-2)
        lses = np.stack([lse_a[block].astype(lse.dtype), lse_b[block].astype(lse.dtype)], axis=-1)
        merged_out, merged_lse = _merge(outs, lses, base2)
        chosen = np.array(True) if mask is None else mask.numpy()[block]
        np.copyto(out[block], merged_out, casting="unsafe", where=chosen[..., None])
        np.copyto(lse[block], merged_lse, where=chosen)


def merge_stack(stack: State, offsets: View | None, result: State, base2: bool) -> None:
    """The states lie along the first axis of `stack`."""
    outs, lses = stack[0].moveaxis(0, -2).numpy(), stack[1].moveaxis(0, -1).numpy()
    out, lse = (view.numpy() for view in result)
    if offsets is None:
        return _merge_blocks(outs, lses, out, lse, base2)
    for i, (begin, end) in enumerate(itertools.pairwise(offsets.numpy())):
        _merge_blocks(outs[..., begin:end, :], lses[..., begin:end], out[i], lse[i, ...], base2)


def _merge_blocks(outs: np.ndarray, lses: np.ndarray, out: np.ndarray, lse: np.ndarray, base2: bool) -> None:
    for block in row_blocks(lse.shape, lses.shape[-1] * out.shape[-1]):
        out[block], lse[block] = _merge(outs[block], lses[block], base2)


@np.errstate(all="ignore")
def _merge(outs: np.ndarray, lses: np.ndarray, base2: bool) -> tuple[np.ndarray, np.ndarray]:
    """Over the last axis of `lses`. The base-2 convention also takes +inf as empty."""
    dtype = sum_dtype(outs.dtype)
    power, log = (np.exp2, np.log2) if base2 else (np.exp, np.log)
    lses = lses.astype(dtype, order="C")
    empty = np.isinf(lses) if base2 else np.isneginf(lses)
    peak = lses.max(axis=-1, keepdims=True, initial=-np.inf, where=~empty)
    weights = np.where(empty, 0, power(lses - peak))
    total = weights.sum(axis=-1, keepdims=True)
    values = outs.astype(dtype, order="C")
    values[empty] = 0
    weighted = (weights[..., None, :] @ values)[..., 0, :]
    return weighted / np.where(total == 0, 1, total), (peak + log(total))[..., 0]
