"""Checks the options that are plain Python values."""

from __future__ import annotations

import math
import numbers
import os
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .problem import MAX_LENGTH


class Extras(NamedTuple):
    """The options that few calls have. The seed, and a scale that is not a number, go among the arrays."""

    dropout: Any = 0.0
    k_scale: Any = None
    v_scale: Any = None
    invariant: Any = False
    deterministic: bool = False  # `invariant` for the backward pass alone
    with_remainder: bool = False  # `Problem.lse_remainder` is a third result


NO_EXTRAS = Extras()


def gather_extras(
    arrays: dict[str, Any], dropout: Any = 0.0, seed: Any = None, k_scale: Any = None, v_scale: Any = None,
    invariant: Any = False, deterministic: bool = False,
) -> Extras:  # fmt: skip
    """Adds to `arrays` what is, or has to become, an array."""
    if dropout:
        arrays["seed"] = one_seed(seed, next(iter(arrays.values())))
    if k_scale is not None and not isinstance(k_scale, numbers.Number):
        arrays["k_scale"], k_scale = k_scale, None
    if v_scale is not None and not isinstance(v_scale, numbers.Number):
        arrays["v_scale"], v_scale = v_scale, None
    return Extras(dropout, k_scale, v_scale, invariant, deterministic)


def one_seed(seed: Any, q: Array) -> Array:
    """An int64, as an int or an array. Torch draws it on the device, under `manual_seed` and in graphs."""
    if hasattr(q, "grad_fn"):
        import torch

        if seed is None:
            return torch.randint(2**62, (1,), device=q.device)
        # An int would be compiled into the graph. Inductor may hold a symbolic one in 32 bits.
        if torch.compiler.is_dynamo_compiling() and isinstance(seed, int) and 0 <= seed < 2**31:
            return q.new_full((1,), seed, dtype=torch.int64)
    if seed is None:
        seed = int.from_bytes(os.urandom(8), "little")
    if isinstance(seed, numbers.Integral):
        return (int(seed) + 2**63) % 2**64 - 2**63
    if not hasattr(seed, "shape"):
        raise TypeError(f"seed is {seed!r}, but must be an integer, an array of one int64, or None.")
    return seed


def dropout_rate(value: Any) -> float:
    rate = finite("dropout", value)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout is {value}, but must be at least 0 and below 1.")
    return rate


def window_sides(window: Any, causal: bool) -> tuple[int, int]:
    if isinstance(window, numbers.Integral):
        raise TypeError(
            f"window is {window}, but must be a pair (left, right). For the last {window} keys, "
            f"the query's own included, write window=({int(window) - 1}, 0)."
        )
    sides = (None, None) if window is None else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right).")
    if not all(side is None or isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(f"window is {window!r}, but each side must be an integer or None.")
    left, right = (MAX_LENGTH if side is None else min(int(side), MAX_LENGTH) for side in sides)
    if left < 0 or right < 0:
        raise ValueError(f"window is {window!r}, but its sides must not be negative. None leaves one open.")
    return left, 0 if causal else right


def finite(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}.")
    if not abs(float(value)) < 1e38 or math.isnan(value):
        raise ValueError(f"{name} is {value}, but must be finite in float32.")
    return float(value)


def positive(name: str, value: Any, otherwise: str = "") -> float:
    if finite(name, value) <= 0:
        raise ValueError(f"{name} is {value}, but must be positive.{otherwise}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)
