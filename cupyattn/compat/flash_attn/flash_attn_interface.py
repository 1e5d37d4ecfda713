"""The seven functions of ``flash_attn``. Those that read no cache are differentiable.

Kernels schedule themselves, so the maximum lengths change nothing. Nor does `num_splits`, except that 1 means
``invariant=True``. `S_dmask` is empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.arrays import Array
from ...ops.attention.gradients import ATTENTION
from ...ops.attention.options import NO_DROPOUT, AttentionOptions, one_seed
from ...ops.sequences import Form
from ...runtime.gradients import differentiable
from ..kvcache import attend_cache
from ..translate import VARLEN_NAMES, nothing_like, number, run_as, score_options, shape_of

_DENSE = Form("dense", lse_heads_first=True)
_RAGGED, _PAGED = (Form(keys, packed=True, lse_heads_first=True) for keys in ("packed", "paged"))
_NAMES = {**VARLEN_NAMES, "return_lse": "return_attn_probs", "dropout": "dropout_p"}
_QKV_NAMES = {**_NAMES, "q_offsets": "cu_seqlens"}


@differentiable
def flash_attn_func(
    q: Array, k: Array, v: Array,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`cupyattn.attention` of (B, S, H, D) arrays: ``out``, or ``(out, lse, S_dmask)``."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    arrays = {"q": q, "k": k, "v": v}
    return _attend(arrays, _DENSE, options, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@differentiable
def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` with `qkv` of shape (B, S, 3, H, D)."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    arrays = _packed("qkv", qkv, "batch", "seq")
    return _attend(arrays, _DENSE, options, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@differentiable
def flash_attn_kvpacked_func(
    q: Array, kv: Array,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` with `kv` of shape (B, Sk, 2, Hk, D)."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    arrays = {"q": q, **_packed("kv", kv, "batch", "seq")}
    return _attend(arrays, _DENSE, options, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@differentiable
def flash_attn_varlen_func(
    q: Array, k: Array, v: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Array = None,
) -> Any:  # fmt: skip
    """`cupyattn.varlen_attention`, or with `block_table` `cupyattn.paged_attention`. `lse` is (H, Tq)."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    keys = (
        {"k": k, "v": v} if block_table is None else {"k_cache": k, "v_cache": v, "page_table": block_table}
    )
    arrays = {"q": q, **keys, "q_offsets": cu_seqlens_q, "kv_offsets": cu_seqlens_k}
    form = _RAGGED if block_table is None else _PAGED
    return _attend(arrays, form, options, dropout_p, alibi_slopes, deterministic, return_attn_probs)


@differentiable
def flash_attn_varlen_qkvpacked_func(
    qkv: Array, cu_seqlens: Array, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` with `qkv` of shape (T, 3, H, D)."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    arrays = {**_packed("qkv", qkv, "tokens"), "q_offsets": cu_seqlens}
    return _attend(
        arrays, _RAGGED, options, dropout_p, alibi_slopes, deterministic, return_attn_probs, _QKV_NAMES
    )


@differentiable
def flash_attn_varlen_kvpacked_func(
    q: Array, kv: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Array = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` with `kv` of shape (Tk, 2, Hk, D)."""
    options = score_options(softmax_scale, softcap, causal, window_size)
    arrays = {"q": q, **_packed("kv", kv, "tokens"), "q_offsets": cu_seqlens_q, "kv_offsets": cu_seqlens_k}
    return _attend(arrays, _RAGGED, options, dropout_p, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Array, k_cache: Array, v_cache: Array, k: Array = None, v: Array = None, rotary_cos: Array = None,
    rotary_sin: Array = None, cache_seqlens: int | Array = None, cache_batch_idx: Array = None,
    cache_leftpad: Array = None, block_table: Array = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Array = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Rotate `q` and `k`, write `k` and `v` into the caches, and attend: ``out``, or ``(out, lse)``.

    `cache_seqlens` is each sequence's length before the append, and is not changed.
    """
    return attend_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad,
        block_table, score_options(softmax_scale, softcap, causal, window_size), rotary_interleaved,
        alibi_slopes, num_splits, return_softmax_lse,
    )  # fmt: skip


def _packed(name: str, array: Array, *leading: str) -> dict[str, Array]:
    """The planner slices "qkv" and "kv" itself, so that their gradients are written in one piece."""
    shape = shape_of(name, array, *leading, str(len(name)), "heads", "dim")
    if shape[-3] != len(name):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but needs {len(name)} on the axis before the heads."
        )
    return {name: array}


def _attend(
    arrays: dict[str, Array], form: Form, options: dict[str, Any], dropout_p: float, alibi_slopes: Array,
    deterministic: bool, with_probs: bool, names: dict[str, str] = _NAMES,
) -> Any:  # fmt: skip
    if "kv_offsets" in arrays and arrays["kv_offsets"] is None:  # the planner would take the queries' offsets
        raise TypeError("cu_seqlens_k must be an int32 or int64 array, but is None.")
    if "kv_offsets" in arrays and arrays["kv_offsets"] is arrays["q_offsets"]:
        arrays["kv_offsets"] = None
    arrays["alibi_slopes"] = alibi_slopes
    if dropout_p:
        dropout_p = number("dropout_p", dropout_p)
        arrays["seed"] = one_seed(None, next(iter(arrays.values())))
    record = AttentionOptions(
        form,
        **options,
        return_lse=with_probs,
        dropout=dropout_p or NO_DROPOUT,
        deterministic=bool(deterministic),
    )
    result = run_as(names, ATTENTION, arrays, record)
    return (*result, nothing_like("q", result[0])) if with_probs else result
