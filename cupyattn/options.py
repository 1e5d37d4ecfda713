"""Checks the options that are plain Python values."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from .problem import MAX_LENGTH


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


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)
