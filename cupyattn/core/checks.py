"""Checks of options that are plain Python values. Each returns its value in normal form."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np


def finite(name: str, value: Any) -> float:
    if type(value) is float and -1e38 < value < 1e38:
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}.")
    if not -1e38 < float(value) < 1e38:
        raise ValueError(f"{name} is {value}, but must be finite in float32.")
    return float(value)


def positive(name: str, value: Any, otherwise: str = "") -> float:
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} is {value}, but must be positive.{otherwise}")
    return number


def integer(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, but is {type(value).__name__}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and (
        not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1)
    ):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)
