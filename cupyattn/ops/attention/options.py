"""The options of attention that are plain Python values, as one record."""

from __future__ import annotations

import numbers
import os
from typing import Any, NamedTuple

from ...core.arrays import Array, is_proxy, is_tensor
from ...core.checks import finite, flag, positive
from ...core.environment import loaded
from ...core.problem import MAX_LENGTH
from ...runtime.registry import Arrays
from ..sequences import Form

Window = tuple[int | None, int | None]


class AttentionOptions(NamedTuple):
    """`attention` describes them. An option that is an array goes among the call's arrays instead."""

    form: Form = Form()
    scale: float | None = None
    softcap: float | None = None
    causal: bool = False
    window: Window | None = None
    return_lse: bool = False
    invariant: bool = False
    dropout: float = 0.0
    k_scale: float | None = None
    v_scale: float | None = None
    deterministic: bool = False  # `invariant`, for the backward pass alone
    with_remainder: bool = False  # `Problem.lse_remainder` is a third result
    wrt: tuple[str, ...] = ()
    score_mod: str | None = None  # the text of its graph: see mods/trace.py
    mask_mod: str | None = None
    q_scale: float | None = None
    precision: str | None = None

    def checked(self) -> AttentionOptions:
        """Most records are in normal form already, and this is on the path of every call."""
        _, scale, softcap, causal, window, return_lse, invariant, dropout, k_scale, v_scale = self[:10]
        if (
            type(causal) is type(return_lse) is type(invariant) is bool
            and (scale is None or finite("scale", scale) is scale)
            and (softcap is None or _cap(softcap) is softcap)
            and (window is None or _window(window) is window)
            and (dropout is NO_DROPOUT or _dropout_rate(dropout) is dropout)
            and (k_scale is None or positive("k_scale", k_scale) is k_scale)
            and (v_scale is None or positive("v_scale", v_scale) is v_scale)
            and (self.q_scale is None or positive("q_scale", self.q_scale) is self.q_scale)
            and (self.precision is None or _precision(self.precision) is self.precision)
        ):
            return self
        return self._replace(
            scale=None if scale is None else finite("scale", scale),
            softcap=None if softcap is None else _cap(softcap),
            causal=flag("causal", causal),
            window=None if window is None else _window(window),
            return_lse=flag("return_lse", return_lse),
            invariant=flag("invariant", invariant),
            dropout=_dropout_rate(dropout),
            k_scale=None if k_scale is None else positive("k_scale", k_scale),
            v_scale=None if v_scale is None else positive("v_scale", v_scale),
            q_scale=None if self.q_scale is None else positive("q_scale", self.q_scale),
            precision=None if self.precision is None else _precision(self.precision),
        )

    def window_sides(self) -> tuple[int, int]:
        """How far a query sees to its left and to its right."""
        left, right = (
            MAX_LENGTH if side is None else min(side, MAX_LENGTH) for side in self.window or (None,) * 2
        )
        return left, 0 if self.causal else right


NO_DROPOUT = AttentionOptions().dropout
_latest = AttentionOptions()


def usual_options(
    form: Form, scale: Any, softcap: Any, causal: Any, window: Any, return_lse: Any, invariant: Any
) -> AttentionOptions:
    """The same objects give the same record as last time, which saves making and checking another."""
    global _latest
    if (torch := loaded.torch) is not None and torch.compiler.is_dynamo_compiling():
        return AttentionOptions(form, scale, softcap, causal, window, return_lse, invariant)
    options = _latest
    if not (
        form is options.form
        and scale is options.scale
        and softcap is options.softcap
        and causal is options.causal
        and window is options.window
        and return_lse is options.return_lse
        and invariant is options.invariant
    ):
        options = _latest = AttentionOptions(form, scale, softcap, causal, window, return_lse, invariant)
    return options


def number_or_array(arrays: Arrays, name: str, value: Any) -> Any:
    """Returns a value that is a number. Any other is added to `arrays`."""
    if value is None or isinstance(value, numbers.Number):
        return value
    arrays[name] = value
    return None


def one_seed(seed: Any, q: Array) -> Array:
    """An int64, as an int or an array. Torch draws it on the device, under `manual_seed` and in graphs."""
    if is_tensor(q) or is_proxy(q):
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


def _cap(value: Any) -> float:
    return positive("softcap", value, " Pass None for no cap.")


def _precision(value: Any) -> str:
    if not isinstance(value, str) or value != "8bit":
        raise ValueError(f"precision is {value!r}, but must be None or '8bit'.")
    return value


def _dropout_rate(value: Any) -> float:
    rate = finite("dropout", value)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout is {value}, but must be at least 0 and below 1.")
    return rate


def _window(window: Any) -> Window:
    if type(window) in (tuple, list) and len(window) == 2:
        left, right = window
        if (left is None or (type(left) is int and left >= 0)) and (
            right is None or (type(right) is int and right >= 0)
        ):
            return tuple(window)
    if isinstance(window, numbers.Integral):
        raise TypeError(
            f"window is {window}, but must be a pair (left, right). For the last {window} keys, "
            f"the query's own included, write window=({int(window) - 1}, 0)."
        )
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right).")
    if not all(side is None or isinstance(side, numbers.Integral) for side in window):
        raise TypeError(f"window is {window!r}, but each side must be an integer or None.")
    if any(side is not None and side < 0 for side in window):
        raise ValueError(f"window is {window!r}, but its sides must not be negative. None leaves one open.")
    left, right = (None if side is None else int(side) for side in window)
    return left, right
