"""RMS normalisation on NumPy arrays."""

from __future__ import annotations

import numpy as np

from ..views import View, sum_dtype
from .rows import row_blocks


@np.errstate(all="ignore")
def rms_norm(x: View, weight: View, eps: float, out: View) -> None:
    dtype, inputs, weights, outputs = sum_dtype(x.dtype), x.numpy(), weight.numpy(), out.numpy()
    for block in row_blocks(x.shape[:-1], x.shape[-1]):
        rows = inputs[block].astype(dtype, order="C")
        root = np.sqrt(np.mean(rows * rows, axis=-1, keepdims=True) + eps)
        outputs[block] = rows / root * weights[block].astype(dtype)
