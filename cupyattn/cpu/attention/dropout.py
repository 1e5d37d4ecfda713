"""Dropout's pattern: a hash of where a weight is, bit for bit that of attention/shared/dropout.cuh."""

from __future__ import annotations

import numpy as np

from ...core.problem import Problem

SEQUENCE_STEP = 0x9E3779B97F4A7C15
_GOLDEN = np.uint64(SEQUENCE_STEP)


def kept(problem: Problem, ids: np.ndarray, heads: int, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Bool (sequences, heads, rows, keys). `ids` count in the problem, `rows` and `keys` in a sequence."""
    dropout = problem.dropout
    assert dropout is not None
    sequences = (problem.first_sequence + ids * problem.sequence_step).astype(np.uint64)
    places = (dropout.first_head + np.arange(heads)).astype(np.uint64)[:, None] << 32 | rows.astype(np.uint64)
    state = _mix(dropout.seed.numpy()[sequences].astype(np.uint64) + _GOLDEN * (sequences + 1))
    state = _mix(state[:, None, None] + _GOLDEN * (places + 1))[..., None]
    x = keys.astype(np.uint32) * np.uint32(0x9E3779B9) + state.astype(np.uint32)
    x ^= x >> 16
    x *= np.uint32(0x21F0AAAD)
    x ^= (state >> 32).astype(np.uint32)
    x ^= x >> 15
    x *= np.uint32(0x735A2D97)
    return x >= np.uint32(min(int(dropout.rate * 2**32), 2**32 - 1))


def _mix(x: np.ndarray) -> np.ndarray:
    """The finaliser of splitmix64."""
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31
