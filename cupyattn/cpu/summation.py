"""Sums over the last axis of a NumPy array."""

from __future__ import annotations

import numpy as np

from ..core.views import View, sum_dtype
from .rows import row_blocks


@np.errstate(all="ignore")
def sum_last_axis(source: View, target: View, adds: bool) -> None:
    terms, sums = source.numpy(), target.numpy()
    for block in row_blocks(target.shape, source.shape[-1]):
        total = terms[block].astype(sum_dtype(source.dtype), order="C").sum(axis=-1)
        sums[block] = sums[block] + total if adds else total
