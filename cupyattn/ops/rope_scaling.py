"""The frequencies of a rotary embedding, under the scalings that model configs name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.checks import finite, positive
from .rope_settings import LENGTH, TRAINED_LENGTH, Settings

DEFAULT_BASE = 10000.0
Scaled = tuple[np.ndarray, float]  # the radians per position of each pair, and the factor on both tables


class Rope(NamedTuple):
    """What a scaling starts from."""

    settings: Settings
    base: float
    dim: int  # of a head
    width: int  # the features that `partial_rotary_factor` leaves; an odd one still starts a pair
    length: int

    def frequencies(self) -> np.ndarray:
        return self.base ** (-np.arange(0, self.width, 2) / self.width)

    def stretched(self, factor: float, share: np.ndarray) -> np.ndarray:
        """Each pair goes from its own frequency, at a share of 0 or less, to that over `factor`, at 1."""
        share = np.clip(share, 0, 1)
        return self.frequencies() * (1 - share + share / factor)

    def trained_length(self) -> float:
        return self.settings.number(TRAINED_LENGTH, self.settings.number(LENGTH, 0) or None)

    def extension(self) -> float:
        """The factor, which by default is how far the model's length exceeds the trained one."""
        if "factor" in self.settings:
            return self.settings.number("factor")
        return self.settings.number(LENGTH) / self.trained_length()


def scaled_frequencies(length: int, dim: int, base: float, settings: Settings) -> Scaled:
    if not settings.rotates:
        return np.zeros(dim // 2), 1.0
    theta, share = settings.number("rope_theta", base), settings.get("partial_rotary_factor", 1)
    if base not in (DEFAULT_BASE, theta):
        raise ValueError(f"base is {base}, but scaling has rope_theta {theta}. Give only one of them.")
    if not 0 <= finite("scaling['partial_rotary_factor']", share) <= 1:
        raise ValueError(f"scaling has partial_rotary_factor {share}, but it must be from 0 to 1.")
    name = settings.get("rope_type", settings.get("type", None if "factor" in settings else "default"))
    if not isinstance(name, str) or _OLD_NAMES.get(name, name) not in _SCALINGS:
        raise ValueError(f"scaling has rope_type {name!r}, but it must be one of {', '.join(_SCALINGS)}.")
    if name == "yarn" and "long_factor" in settings:  # as early Phi-3 checkpoints call it
        name = "longrope"
    return _SCALINGS[_OLD_NAMES.get(name, name)](Rope(settings, theta, dim, int(dim * share), length))


def _dynamic(rope: Rope) -> Scaled:
    if rope.settings.get("alpha"):  # Hunyuan's, which does not depend on the length
        growth = rope.settings.number("alpha")
    else:
        growth = 1 + rope.settings.number("factor") * max(rope.length / rope.settings.number(LENGTH) - 1, 0)
    return rope._replace(base=rope.base * growth ** (rope.width / max(rope.width - 2, 1))).frequencies(), 1.0


def _llama3(rope: Rope) -> Scaled:
    low, high = rope.settings.number("low_freq_factor"), rope.settings.number("high_freq_factor")
    if high < low:
        raise ValueError(f"scaling has high_freq_factor {high}, but low_freq_factor, {low}, is higher.")
    turns = rope.trained_length() * rope.frequencies() / math.tau
    share = (high - turns) / (high - low) if high > low else turns < low
    return rope.stretched(rope.settings.number("factor"), share), 1.0


def _yarn(rope: Rope) -> Scaled:
    settings, trained, factor = rope.settings, rope.trained_length(), rope.extension()
    if rope.base == 1:
        raise ValueError("base is 1, but yarn scaling needs frequencies that differ.")
    fast, slow = (
        settings.number(k) if settings.get(k) else x for k, x in (("beta_fast", 32), ("beta_slow", 1))
    )
    # The pairs that turn this many times over the trained length.
    low, high = (rope.width / 2 * math.log(trained / (turns * math.tau), rope.base) for turns in (fast, slow))
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.width - 1)
    share = (np.arange(0, rope.width, 2) / 2 - low) / (high - low or 0.001)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim"))
    return rope.stretched(factor, share), settings.number("attention_factor", amplitude)


def _longrope(rope: Rope) -> Scaled:
    settings, frequencies, trained = rope.settings, rope.frequencies(), rope.trained_length()
    divisors = {side: _per_pair(settings, f"{side}_factor", len(frequencies)) for side in ("short", "long")}
    side = "long" if rope.length > trained else "short"
    if given := [key for key in (f"{side}_mscale", "attention_factor") if key in settings]:
        amplitude = settings.number(given[0])
    else:
        amplitude = math.sqrt(1 + math.log(max(rope.extension(), 1), max(trained, 2)))
    return frequencies / divisors[side], amplitude


def _per_pair(settings: Settings, key: str, pairs: int) -> np.ndarray:
    values = settings.required(key)
    if not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"scaling[{key!r}] must be a list of numbers, but is {type(values).__name__}.")
    if len(values) != pairs:
        raise ValueError(f"scaling[{key!r}] has {len(values)} entries, but dim gives {pairs} rotated pairs.")
    return np.array([positive(f"scaling[{key!r}][{i}]", value) for i, value in enumerate(values)])


def _proportional(rope: Rope) -> Scaled:
    frequencies = rope._replace(width=rope.dim).frequencies() / rope.settings.number("factor", 1)
    frequencies[rope.width // 2 :] = 0
    return frequencies, 1.0


def _axial(rope: Rope) -> Scaled:
    """The pairs of one axis of an image after those of the other. Two models deal them out differently."""
    if rope.settings.model_type == "pixtral":
        return np.concatenate([rope.frequencies()[axis::2] for axis in range(2)]), 1.0
    axes = 3 if str(rope.settings.model_type).startswith("minimax_m3_vl") else 2
    return np.tile(rope._replace(width=rope.width // axes // 2 * 2).frequencies(), axes), 1.0


_SCALINGS: dict[str, Callable[[Rope], Scaled]] = {
    "default": lambda rope: (rope.frequencies(), 1.0),
    "linear": lambda rope: (rope.frequencies() / rope.settings.number("factor"), 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "axial": _axial,
}
_OLD_NAMES = {"mrope": "default", "su": "longrope", "xdrope": "dynamic"}  # which checkpoints still have
