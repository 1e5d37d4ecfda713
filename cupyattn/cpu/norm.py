"""RMS normalisation on NumPy arrays."""

from __future__ import annotations

import numpy as np

from ..core.views import View, sum_dtype
from .rows import row_blocks


@np.errstate(all="ignore")
def rms_norm(
    x: View, weight: View, eps: float, offset: float, out: View, residual: View | None, total: View | None
) -> None:
    dtype, inputs, weights, outputs = sum_dtype(x.dtype), x.numpy(), weight.numpy(), out.numpy()
    for block in row_blocks(x.shape[:-1], x.shape[-1]):
        rows = inputs[block].astype(dtype, order="C")
        if residual is not None and total is not None:
            rows += residual.numpy()[block].astype(sum_dtype(residual.dtype))
            total.numpy()[block] = rows
            rows[...] = total.numpy()[block]  # as rounded
        root = np.sqrt(np.mean(rows * rows, axis=-1, keepdims=True) + eps)
        outputs[block] = rows / root * _gains(weights[block].astype(dtype), offset)


def _gains(weights: np.ndarray, offset: float) -> np.ndarray:
    return weights + offset if offset else weights


@np.errstate(all="ignore")
def rms_norm_backward(
    x: View,
    weight: View,
    eps: float,
    offset: float,
    d_out: View,
    d_total: View | None,
    d_x: View | None,
    d_residual: View | None,
    d_weight: View | None,
) -> None:
    """`weight` is not broadcast yet. With a residual, `x` is the total."""
    targets = [view.numpy() for view in (d_x, d_residual) if view is not None]
    dtype, operands = sum_dtype(x.dtype), [view.numpy() for view in (x, weight.broadcast_to(x.shape), d_out)]
    owners = np.broadcast_to(np.arange(weight.size // x.shape[-1]).reshape(weight.shape[:-1]), x.shape[:-1])
    sums = np.zeros((weight.size // x.shape[-1], x.shape[-1]))  # by row of the weight
    for block in row_blocks(x.shape[:-1], x.shape[-1]):
        rows, weights, incoming = (array[block].astype(dtype, order="C") for array in operands)
        root = np.sqrt(np.mean(rows * rows, axis=-1, keepdims=True) + eps)
        normed, weighted = rows / root, incoming * _gains(weights, offset)
        if targets:
            gradient = (weighted - normed * np.mean(weighted * normed, axis=-1, keepdims=True)) / root
            if d_total is not None:
                gradient += d_total.numpy()[block].astype(dtype)
            for target in targets:
                target[block] = gradient
        if d_weight is not None:
            np.add.at(sums, owners[block], (incoming * normed).astype(sums.dtype))
    if d_weight is not None:
        d_weight.numpy()[...] = sums.reshape(weight.shape).astype(dtype)
