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
def gated(
    activation: str,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    backward: bool,
    alpha: float,
    limit: float | None,
    offset: float,
) -> None:
    """`inputs` are the gate, the factors and, going backward, the incoming gradient. All have one shape."""
    dtype, arrays = sum_dtype(inputs[0].dtype), [view.numpy() for view in inputs]
    targets = {i: view.numpy() for i, view in enumerate(outputs) if view is not None}
    clamped, limit = (alpha, limit, offset) != (1, None, 0), math.inf if limit is None else limit
    for block in row_blocks(inputs[0].shape):
        operands = [array[block].astype(dtype) for array in arrays]
        gate, *factors = given = operands[: len(operands) - backward]
        if clamped:
            gate, factors = np.minimum(gate, limit), [np.clip(x, -limit, limit) + offset for x in factors]
        value, slope = _ACTIVATIONS[activation](gate, alpha)
        for i, target in targets.items():
            # A factor's gradient is the product of everything else.
            rest = [x for j, x in enumerate([*factors, *operands[len(given) :]], 1) if j != i]
            result = math.prod(rest, start=slope() if backward and i == 0 else value)
            if backward and clamped:  # as with torch.clamp, a gradient passes at the limit itself
                result = np.where((abs(given[i]) if i else given[i]) <= limit, result, 0)
            target[block] = result


def _self_gated(x: np.ndarray, u: np.ndarray, du: Any) -> Activated:
    """x * sigmoid(u), where u is a function of x with the derivative `du`."""
    s = 1 / (1 + np.exp(-u))
    return x * s, lambda: s + x * s * (1 - s) * du


def _gelu(x: np.ndarray, _: float) -> Activated:
    below = (0.5 + 0.5 * _erf(x * math.sqrt(0.5))).astype(x.dtype)
    return x * below, lambda: below + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


_ACTIVATIONS: dict[str, Callable[[np.ndarray, float], Activated]] = {
    "silu": lambda x, alpha: _self_gated(x, alpha * x, alpha),
    "gelu": _gelu,
    "gelu_tanh": lambda x, _: _self_gated(x, x * (_LINEAR + _CUBIC * x * x), _LINEAR + 3 * _CUBIC * x * x),
}
