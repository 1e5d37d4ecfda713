"""Writing to a paged cache."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core import index_checks
from ..core.arrays import Array
from ..core.host_checks import on_every_call
from ..core.problem import Batch
from ..core.views import FLOAT8, FLOATS, View
from ..cpu import cache as cpu_cache
from ..cuda import cache as cuda_cache
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.registry import Autocast, Op
from .attention.options import number_or_array
from .sequences import Form, describe_batch, expect_axes

_CACHE_AXES = ("pages", "page_size", "kv_heads", "dim")
_FLOAT32_RANGE = np.finfo(np.float32)


class AppendOptions(NamedTuple):
    """A scale is an option if it is one number, and otherwise an array of the call."""

    k_scale: float | None = None
    v_scale: float | None = None

    def checked(self) -> AppendOptions:
        if self.k_scale is None and self.v_scale is None:
            return self
        return AppendOptions(_checked_scale("k_scale", self.k_scale), _checked_scale("v_scale", self.v_scale))


def append_kv(
    k_cache: Array,
    v_cache: Array | None,
    k: Array,
    v: Array | None,
    page_table: Array,
    kv_lens: Array,
    *,
    q_offsets: Array | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """Write new tokens' keys and values into each sequence's last positions.

    On the GPU, a write through a page, a length or an offset that is out of range is dropped.

    Parameters
    ----------
    k_cache, v_cache : array, shapes (pages, page_size, Hkv, D) and (pages, page_size, Hkv, Dv)
        Written in place. Any page size works. In a latent cache `v_cache` is the view
        ``k_cache[..., :Dv]``, and `v` gives those columns. With None for both `v_cache` and `v`, only keys
        are written.
    k, v : array, shapes (B, Lq, Hkv, D) and (B, Lq, Hkv, Dv), or (Tq, Hkv, D) and (Tq, Hkv, Dv)
        The new tokens, in the caches' dtype, or in any float dtype for float8 caches. The second
        form needs `q_offsets`.
    page_table : int array or list, shape (B, max_pages)
        Key ``j`` of sequence ``b`` is at ``[page_table[b, j // page_size], j % page_size]``.
    kv_lens : int array or list, shape (B,)
        Each sequence's number of keys, the new ones included, as `paged_attention` takes it.
    q_offsets : int array or list, shape (B + 1,), optional
        Sequence ``b`` has the new tokens ``q_offsets[b]:q_offsets[b + 1]``.
    k_scale, v_scale : float, or float array or list of shape (Hkv,) or (B, Hkv), optional
        For float8 (e4m3) caches, which get ``value / scale``: divided in float32, rounded to nearest even
        and saturated at 448. NaN stays NaN. Positive, and 1 by default. Tokens that are float8 already are
        copied, and take no scale.

    Examples
    --------
    >>> k_cache, v_cache = np.zeros((2, 3, 2, 1, 1))
    >>> new = np.array([7.0, 8.0]).reshape(1, 2, 1, 1)
    >>> ca.append_kv(k_cache, v_cache, new, new, [[2, 0]], [3])
    >>> k_cache.reshape(3, 2)
    array([[8., 0.],
           [0., 0.],
           [0., 7.]])
    """
    arrays = {
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "q_offsets": q_offsets,
    }
    if k_scale is None and v_scale is None:
        run(APPEND, arrays, _UNSCALED)
    else:
        scales = number_or_array(arrays, "k_scale", k_scale), number_or_array(arrays, "v_scale", v_scale)
        run(APPEND, arrays, AppendOptions(*scales))


def plan_append(call: Call, options: AppendOptions) -> None:
    form = Form("paged", packed=call.has("q_offsets"))
    k_cache = call.array("k_cache", (*FLOATS, FLOAT8))
    k = call.array("k", (*FLOATS, FLOAT8), like=None if k_cache.dtype == FLOAT8 else k_cache)
    copies = [(k, k_cache)]
    if call.has("v_cache") or call.has("v"):
        v_cache = call.array("v_cache", like=k_cache)
        copies.append((call.array("v", like=k), v_cache))
        if v_cache.shape[-1:] < k_cache.shape[-1:]:
            call.may_nest(v_cache, k_cache)
    elif options.v_scale is not None or call.has("v_scale"):
        raise ValueError("v_scale was given, but v and v_cache are None.")
    scales = [_scale(call, name, x, k, k_cache) for name, x in options._asdict().items()]
    batch = describe_append(call, form, copies)
    shape = batch.count, k_cache.shape[2]
    scales = [x.broadcast_to(shape, "(batch, kv_heads)") if isinstance(x, View) else x for x in scales]
    append(call, batch, copies, scales)


def _scale(call: Call, name: str, number: float | None, new: View, cache: View) -> View | float:
    if number is None and not call.has(name):
        return 1.0
    if new.dtype == cache.dtype:
        raise ValueError(
            f"{name} was given, but it is for rounding wider tokens into a float8 cache, "
            f"and {new.name} and {cache.name} both have dtype {cache.dtype}."
        )
    if number is not None:
        return number
    scales = call.constants(name)
    _check_scales(scales)
    return scales


def _checked_scale(name: str, number: Any) -> float | None:
    if number is None or (type(number) is float and 1e-37 < number < 1e38):
        return number
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number or an array, but is {type(number).__name__}.")
    _check_scale(name, np.asarray(float(number)))
    return float(number)


@on_every_call
def _check_scales(scales: View) -> None:
    _check_scale(scales.name, scales.numpy().astype(np.float64))


def _check_scale(name: str, values: np.ndarray) -> None:
    if not ((values >= _FLOAT32_RANGE.tiny) & (values <= _FLOAT32_RANGE.max)).all():
        raise ValueError(f"{name} is {values}, but must be positive and finite in float32.")


def describe_append(call: Call, form: Form, copies: Sequence[tuple[View, View]]) -> Batch:
    """Check each `(tokens, cache)` and declare the caches written. The tokens are the batch's queries."""
    k, k_cache = copies[0]
    for new, cache in copies:
        expect_axes(cache, *_CACHE_AXES)
        expect_axes(new, *(["tokens"] if form.packed else ["batch", "seq"]), "kv_heads", "dim")
        for view, other, axes, rule in (
            (new, cache, slice(-2, None), "heads and head dim"),
            (cache, k_cache, slice(-1), "slots and heads"),
            (new, k, slice(-1), "tokens"),
        ):
            if view.shape[axes] != other.shape[axes]:
                raise ValueError(
                    f"{view.name} has shape {view.shape} and {other.name} has shape {other.shape}, "
                    f"but they need the same {rule}."
                )
    batch = describe_batch(call, form, k.shape[:-3], k, k_cache)
    index_checks.check_new_tokens(batch)
    for _, cache in copies:
        call.writes(cache)
    return batch


def append(
    call: Call, batch: Batch, copies: Sequence[tuple[View, View]], scales: Sequence[View | float] = (1.0, 1.0)
) -> None:
    scaled = [
        (new.expand_dims(0) if new.ndim == 3 else new, cache, scale)
        for (new, cache), scale in zip(copies, scales, strict=False)
        if new.size
    ]
    if scaled:
        call.compute(cpu_cache.append, cuda_cache.append, batch, scaled)


_UNSCALED = AppendOptions()
APPEND = Op("append", plan_append, AppendOptions, autocast=Autocast(("k", "v"), "lower"))
