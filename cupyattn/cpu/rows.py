"""Cuts arrays into blocks of rows, so that temporaries stay small."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.views import Shape

BLOCK_ELEMENTS = 1 << 16


def row_blocks(shape: Shape, row_size: int = 1) -> Iterator[tuple[Any, ...]]:
    """Indices that cover the leading axes `shape` once, where each row holds `row_size` elements."""
    if not shape:
        yield (...,)
        return
    sizes = [max(math.prod(shape[axis + 1 :]) * row_size, 1) for axis in range(len(shape))]
    axis = next((axis for axis, size in enumerate(sizes) if size <= BLOCK_ELEMENTS), len(shape) - 1)
    step = max(BLOCK_ELEMENTS // sizes[axis], 1)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
