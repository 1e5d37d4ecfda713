"""Merges attention states on NumPy arrays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..core.problem import Incoming, Side, State
from ..core.views import View, sum_dtype
from .rows import row_blocks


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
    """Over the last axis of `lses`."""
    values, weights, total, lse = _weigh(outs, lses, base2)
    return (weights[..., None, :] @ values)[..., 0, :] / total, lse


def _weigh(outs: np.ndarray, lses: np.ndarray, base2: bool) -> tuple[np.ndarray, ...]:
    """The outputs with empty ones zeroed, their weights, the divisor of those, and the merged log-sum-exp.

    The base-2 convention also takes +inf as empty.
    """
    dtype = sum_dtype(outs.dtype)
    power, log = (np.exp2, np.log2) if base2 else (np.exp, np.log)
    lses = lses.astype(dtype, order="C")
    empty = np.isinf(lses) if base2 else np.isneginf(lses)
    peak = lses.max(axis=-1, keepdims=True, initial=-np.inf, where=~empty)
    weights = np.where(empty, 0, power(lses - peak))
    total = weights.sum(axis=-1, keepdims=True)
    values = outs.astype(dtype, order="C")
    values[empty] = 0
    return values, weights, np.where(total == 0, 1, total), (peak + log(total))[..., 0]


@np.errstate(all="ignore")
def pair_backward(a: Side, b: Side, incoming: Incoming) -> None:
    for block in row_blocks(a[1].shape, 2 * a[0].shape[-1]):
        outs = np.stack([side[0].numpy()[block] for side in (a, b)], axis=-2)
        lses = np.stack([side[1].numpy()[block] for side in (a, b)], axis=-1)
        d_outs, d_lses = _spread(outs, lses, *(view and view.numpy()[block] for view in incoming))
        for i, (_, _, d_out, d_lse) in enumerate((a, b)):
            _store(d_out, block, d_outs[..., i, :])
            _store(d_lse, block, d_lses[..., i])


@np.errstate(all="ignore")
def stack_backward(stack: Side, offsets: View | None, incoming: Incoming) -> None:
    """The states lie along the first axis of `stack`."""
    if offsets is not None:
        for i, (begin, end) in enumerate(itertools.pairwise(offsets.numpy().tolist())):
            segment: Any = [view and view.narrow(0, begin, end - begin) for view in stack]
            theirs: Any = [view and view.select(0, i) for view in incoming]
            stack_backward(segment, None, theirs)
        return
    outs, lses = stack[0].moveaxis(0, -2), stack[1].moveaxis(0, -1)
    d_outs, d_lses = stack[2] and stack[2].moveaxis(0, -2), stack[3] and stack[3].moveaxis(0, -1)
    for block in row_blocks(lses.shape[:-1], lses.shape[-1] * outs.shape[-1]):
        gradients = _spread(*(view and view.numpy()[block] for view in (outs, lses, *incoming)))
        _store(d_outs, block, gradients[0])
        _store(d_lses, block, gradients[1])


def _spread(outs: Any, lses: Any, d_out: Any, d_lse: Any) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of `_merge`. A state with no weight gets zeros, whatever comes in."""
    values, weights, total, _ = _weigh(outs, lses, base2=False)
    weights /= total
    d_out = 0 if d_out is None else d_out.astype(weights.dtype)[..., None, :]
    dots = np.where(weights == 0, 0, (values * d_out).sum(axis=-1))
    pulls = dots - (weights * dots).sum(axis=-1, keepdims=True) + (0 if d_lse is None else d_lse[..., None])
    d_outs = np.where(weights[..., None] == 0, 0, weights[..., None] * d_out)
    return d_outs, np.where(weights == 0, 0, weights * pulls)


def _store(view: View | None, block: tuple[Any, ...], values: np.ndarray) -> None:
    if view is not None:
        view.numpy()[block] = values
