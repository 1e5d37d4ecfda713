"""The frequencies of a rotary embedding, under the scalings that model configs name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core.checks import positive

DEFAULT_BASE = 10000.0
_TRAINED_LENGTH = "original_max_position_embeddings"


def scaled_frequencies(dim: int, base: float, scaling: Any) -> tuple[np.ndarray, float]:
    """The radians per position of each pair, and the factor on both tables."""
    scaling = {} if scaling is None else scaling
    if not isinstance(scaling, Mapping):
        raise TypeError(f"scaling must be a model config's RoPE dictionary, but is {type(scaling).__name__}.")
    theta = _setting(scaling, "rope_theta", base)
    if base not in (DEFAULT_BASE, theta):
        raise ValueError(f"base is {base}, but scaling has rope_theta {theta}. Give only one of them.")
    if _setting(scaling, "partial_rotary_factor", 1.0) != 1:
        raise ValueError(
            f"scaling has partial_rotary_factor {scaling['partial_rotary_factor']}, but dim already counts "
            "only the rotated features. Multiply the head dim by it, and leave it out of scaling."
        )
    name = scaling.get("rope_type", scaling.get("type", None if "factor" in scaling else "default"))
    if name not in _SCALINGS:
        raise ValueError(f"scaling has rope_type {name!r}, but it must be one of {', '.join(_SCALINGS)}.")
    frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    factor = 1.0 if name == "default" else _setting(scaling, "factor")
    stretched = np.clip(_SCALINGS[name](scaling, frequencies, theta), 0, 1)
    amplitude = _yarn_amplitude(scaling, factor) if name == "yarn" else 1.0
    return frequencies * (1 - stretched + stretched / factor), amplitude


def _llama3(scaling: Mapping[str, Any], frequencies: np.ndarray, base: float) -> np.ndarray:
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    if high < low:
        raise ValueError(f"scaling has high_freq_factor {high}, but low_freq_factor, {low}, is higher.")
    turns = _setting(scaling, _TRAINED_LENGTH) * frequencies / math.tau
    return (high - turns) / (high - low) if high > low else turns < low


def _yarn(scaling: Mapping[str, Any], frequencies: np.ndarray, base: float) -> np.ndarray:
    pairs, length = len(frequencies), _setting(scaling, _TRAINED_LENGTH)
    if base == 1:
        raise ValueError("base is 1, but yarn scaling needs frequencies that differ.")
    low, high = (  # the pairs that turn this many times over the trained length
        pairs * math.log(length / (turns * math.tau), base)
        for turns in (_setting(scaling, "beta_fast", 32.0), _setting(scaling, "beta_slow", 1.0))
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return (np.arange(pairs) - low) / (high - low or 0.001)


def _yarn_amplitude(scaling: Mapping[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = gain(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = gain(_setting(scaling, "mscale")) / gain(_setting(scaling, "mscale_all_dim"))
    return _setting(scaling, "attention_factor", default)


# How far each pair goes from its own frequency (0 or less) to that divided by the factor (1 or more).
_SCALINGS: dict[str, Callable[..., Any]] = {
    "default": lambda *_: 0,
    "linear": lambda *_: 1,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _setting(scaling: Mapping[str, Any], key: str, default: float | None = None) -> float:
    if scaling.get(key) is not None:
        return positive(f"scaling[{key!r}]", scaling[key])
    if default is None:
        raise ValueError(f"scaling needs {key!r}, but has only {', '.join(map(repr, scaling))}.")
    return default
