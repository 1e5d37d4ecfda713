"""Gated activations and their gradients on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.views import View, sum_dtype
from .rows import row_blocks

Activated = tuple[np.ndarray, Callable[[], np.ndarray]]  # the value, and how to get the slope

_erf = np.vectorize(math.erf, otypes=[float])
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = _LINEAR * 0.044715


@np.errstate(all="ignore")
def gated(activation: str, inputs: Sequence[View], outputs: Sequence[View | None], backward: bool) -> None:
    """`inputs` are the gate, the factors and, going backward, the incoming gradient. All have one shape."""
    dtype, arrays = sum_dtype(inputs[0].dtype), [view.numpy() for view in inputs]
    targets = {i: view.numpy() for i, view in enumerate(outputs) if view is not None}
    for block in row_blocks(inputs[0].shape):
        gate, *others = (array[block].astype(dtype) for array in arrays)
        value, slope = _ACTIVATIONS[activation](gate)
        for i, target in targets.items():
            # A factor's gradient is the product of everything else.
            rest = [other for j, other in enumerate(others, 1) if j != i]
            target[block] = math.prod(rest, start=slope() if backward and i == 0 else value)


def _self_gated(x: np.ndarray, u: np.ndarray, du: Any) -> Activated:
    """x * sigmoid(u), where u is a function of x with the derivative `du`."""
    s = 1 / (1 + np.exp(-u))
    return x * s, lambda: s + x * s * (1 - s) * du


def _gelu(x: np.ndarray) -> Activated:
    below = (0.5 + 0.5 * _erf(x * math.sqrt(0.5))).astype(x.dtype)
    return x * below, lambda: below + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], Activated]] = {
    "silu": lambda x: _self_gated(x, x, 1),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _self_gated(x, x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x),
}
