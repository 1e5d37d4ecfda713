"""Stands in for FlashAttention-3's ``flash_attn_interface``. Functions that read no cache are differentiable.

Kernels schedule themselves, so `pack_gqa`, `sm_margin`, `scheduler_metadata` and the maximum lengths change
nothing. Nor does `num_splits`, except that 1 means ``invariant=True`` in `flash_attn_with_kvcache`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.arrays import Array
from ..core.checks import integer
from ..core.views import INT32
from ..ops.attention.gradients import ATTENTION
from ..ops.attention.options import AttentionOptions
from ..ops.merge import merge_states
from ..ops.sequences import Form
from ..runtime.gradients import differentiable
from .any_kind import as_array, beside, cast, indices_beside
from .kvcache import attend_cache
from .translate import (
    VARLEN_NAMES,
    descales,
    grouped_heads,
    nothing_like,
    number,
    refuse,
    rename,
    run_as,
    score_options,
    shape_of,
)

__version__ = "3.0.0"

_DENSE, _RAGGED = Form("dense", lse_heads_first=True), Form("packed", packed=True, lse_heads_first=True)
_NAMES = {**VARLEN_NAMES, "return_lse": "return_attn_probs"}


@differentiable
def flash_attn_func(
    q: Array, k: Array, v: Array, softmax_scale: float | None = None, causal: bool = False, qv: Array = None,
    q_descale: Array = None, k_descale: Array = None, v_descale: Array = None,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`cupyattn.attention` of (B, S, H, D) arrays: ``out``, or ``(out, lse)`` with `lse` as (B, H, Sq)."""
    options = _options(qv, softmax_scale, softcap, causal, window_size)
    arrays = {"q": q, "k": k, "v": v}
    descales(q, k, q_descale, k_descale, v_descale, arrays, options)
    return _attend(arrays, _DENSE, options, attention_chunk, deterministic, return_attn_probs)


@differentiable
def flash_attn_qkvpacked_func(
    qkv: Array, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Array = None, k_descale: Array = None, v_descale: Array = None,
    window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    deterministic: bool = False, num_heads_q: int | None = None, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` with `qkv` of shape (B, S, 3, H, D), or (B, S, num_heads_q + 2 * Hk, D)."""
    options = _options(None, softmax_scale, softcap, causal, window_size)
    qkv = as_array("qkv", qkv)
    if (heads := grouped_heads(qkv, num_heads_q)) is None:
        arrays = {"qkv": qkv}
    else:
        arrays = {"q": qkv[:, :, heads[0]], "k": qkv[:, :, heads[1]], "v": qkv[:, :, heads[2]]}
    descales(qkv, qkv, q_descale, k_descale, v_descale, arrays, options)
    return _attend(arrays, _DENSE, options, attention_chunk, deterministic, return_attn_probs)


@differentiable
def flash_attn_varlen_func(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: Array = None, seqused_k: Array = None, softmax_scale: float | None = None,
    causal: bool = False, qv: Array = None, q_descale: Array = None, k_descale: Array = None,
    v_descale: Array = None, window_size: Sequence[int] = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`cupyattn.varlen_attention`, with `lse` as (H, Tq). Only a sequence's first `seqused_*` rows count."""
    options = _options(qv, softmax_scale, softcap, causal, window_size)
    if cu_seqlens_k is None:
        raise TypeError("cu_seqlens_k must be an int32 or int64 array, but is None.")
    if seqused_q is not None or seqused_k is not None:
        q = as_array("q", q)
        cu_seqlens_q = _with_unused(q, "q", cu_seqlens_q, seqused_q)
        cu_seqlens_k = _with_unused(q, "k", cu_seqlens_k, seqused_k)
    arrays = {"q": q, "k": k, "v": v, "q_offsets": cu_seqlens_q, "kv_offsets": cu_seqlens_k}
    descales(q, k, q_descale, k_descale, v_descale, arrays, options)
    return _attend(arrays, _RAGGED, options, attention_chunk, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Array, k_cache: Array, v_cache: Array, k: Array = None, v: Array = None, qv: Array = None,
    rotary_cos: Array = None, rotary_sin: Array = None, cache_seqlens: int | Array = None,
    cache_batch_idx: Array = None, cache_leftpad: Array = None, page_table: Array = None,
    cu_seqlens_q: Array = None, cu_seqlens_k_new: Array = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Array = None, q_descale: Array = None, k_descale: Array = None, v_descale: Array = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: Array = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn.flash_attn_with_kvcache`, whose `q` may also be (Tq, H, D) under `cu_seqlens_q`."""
    options = _options(qv, softmax_scale, softcap, causal, window_size)
    if k is not None or v is not None:  # servers pass these even when they append nothing
        refuse(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    more = {"q_offsets": cu_seqlens_q}
    descales(q, k_cache, q_descale, k_descale, v_descale, more, options)
    try:
        return attend_cache(
            q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad,
            page_table, options, rotary_interleaved, None, num_splits, return_softmax_lse,
            _chunks(attention_chunk), **more,
        )  # fmt: skip
    except (TypeError, ValueError, IndexError) as error:
        rename({"block_table": "page_table"}, error)
        raise


def flash_attn_combine(
    out_partial: Array, lse_partial: Array, out: Array = None, out_dtype: Any = None
) -> tuple[Array, Array]:
    """Merges the states (splits, B, S, H, D) and (splits, B, S, H) into ``(out, lse)``."""
    shape = shape_of("out_partial", out_partial, "splits", "batch", "seq", "heads", "dim")
    if out is not None and tuple(shape_of("out", out, "batch", "seq", "heads", "dim")) != tuple(shape[1:]):
        raise ValueError(f"out has shape {tuple(out.shape)}, but needs {tuple(shape[1:])}.")
    try:
        merged, lse = merge_states(out_partial, lse_partial)
    except (TypeError, ValueError) as error:
        rename({"outs": "out_partial", "lses": "lse_partial"}, error)
        raise
    if out is None:
        return merged if out_dtype is None else cast(merged, out_dtype), lse
    out[...] = merged
    return out, lse


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Array, qkv_dtype: Any = None, headdim_v: int | None = None, cu_seqlens_q: Array = None,
    cu_seqlens_k_new: Array = None, cache_leftpad: Array = None, page_size: int | None = None,
    max_seqlen_k_new: int = 0, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0, has_softcap: bool = False, num_splits: int = 0, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Array:  # fmt: skip
    """An empty int32 array of `cache_seqlens`' kind. Each kernel plans its own work, on the device."""
    return nothing_like("cache_seqlens", cache_seqlens, INT32)


def _options(qv: Array, softmax_scale: Any, softcap: Any, causal: Any, window_size: Any) -> dict[str, Any]:
    if qv is not None:
        refuse(qv=qv)
    return score_options(softmax_scale, softcap, causal, window_size)


def _chunks(attention_chunk: Any) -> Any:
    """The mask function under which a query sees only the keys of its own chunk, or None."""
    if not attention_chunk:
        return None
    size = integer("attention_chunk", number("attention_chunk", attention_chunk))
    if size < 0:
        raise ValueError(f"attention_chunk is {size}, but must be positive, or 0 for no chunks.")
    return lambda b, h, q_idx, kv_idx: q_idx // size == kv_idx // size


def _with_unused(like: Array, side: str, totals: Any, used: Any) -> Array:
    """Makes three sequences of each: what is used, the other queries with no key, and the other keys."""
    totals = indices_beside(like, f"cu_seqlens_{side}", totals, "batch + 1")
    starts, ends = totals[:-1], totals[1:]
    used = ends - starts if used is None else indices_beside(like, f"seqused_{side}", used, "batch")
    if used.shape != starts.shape:
        raise ValueError(f"seqused_{side} has {len(used)} entries, but there are {len(starts)} sequences.")
    offsets = beside(like, "zeros", (3 * len(starts) + 1,), dtype=totals.dtype)
    offsets[::3], offsets[1::3], offsets[2::3] = totals, starts + used, ends if side == "q" else starts + used
    return offsets


def _attend(
    arrays: dict[str, Array], form: Form, options: dict[str, Any], attention_chunk: Any, deterministic: bool,
    return_lse: bool,
) -> Any:  # fmt: skip
    record = AttentionOptions(form, **options, return_lse=return_lse, deterministic=bool(deterministic))
    return run_as(_NAMES, ATTENTION, arrays, record, mask_mod=_chunks(attention_chunk))
