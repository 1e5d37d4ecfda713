"""Rotary position embedding on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core.views import Shape, View, sum_dtype

_BLOCK = 1 << 18  # elements widened at a time


def rotate(
    members: Sequence[tuple[View, View]],
    cos: View,
    sin: View,
    positions: View | None,
    interleaved: bool,
    inverse: bool,
) -> None:
    real, pairs = sum_dtype(members[0][0].dtype), cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    for tokens in _blocks(cos.shape[:-2], max(math.prod(x.shape[-2:]) for x, _ in members)):
        rows = 0 if positions is None else positions.numpy()[tokens]
        c, s = (table.numpy()[(*tokens, rows)].astype(real)[:, None] for table in (cos, sin))
        s = -s if inverse else s
        for x, out in members:
            values = x.numpy()[tokens].astype(real, copy=False)
            a, b = values[..., first], values[..., second]
            with np.errstate(over="ignore", invalid="ignore"):
                values[..., first], values[..., second] = a * c - b * s, a * s + b * c
                out.numpy()[tokens] = values


def _blocks(tokens: Shape, token_size: int) -> Iterator[tuple[Any, ...]]:
    count, step = math.prod(tokens), max(_BLOCK // token_size, 1)
    for start in range(0, count, step):
        yield np.unravel_index(np.arange(start, min(start + step, count)), tokens)


def fill_table(cos: View, sin: View, frequencies: np.ndarray, amplitude: float) -> None:
    for (positions,) in _blocks(cos.shape[:1], len(frequencies)):
        angles = positions[:, None] * frequencies
        cos.numpy()[positions] = amplitude * np.cos(angles)
        sin.numpy()[positions] = amplitude * np.sin(angles)
