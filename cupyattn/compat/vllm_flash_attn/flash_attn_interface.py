"""The functions of ``vllm_flash_attn``.

Kernels schedule themselves, so `scheduler_metadata` and the maximum lengths change nothing. Nor, as upstream,
does `return_attn_probs`. vLLM passes ``num_splits=1`` to get results that do not depend on the batch, so that
means ``invariant=True``, and other values change nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.arrays import Array, import_cupy
from ...core.views import INT32
from ...jit.target import find_target
from ...ops.attention.gradients import ATTENTION
from ...ops.attention.operands import SPARSE_NAMES
from ...ops.attention.options import AttentionOptions
from ...ops.sequences import Form
from ...runtime.gradients import differentiable
from ..kvcache import attend_cache
from ..translate import VARLEN_NAMES, descales, nothing_like, refuse, run_as, score_options
from ..vertical_slash import convert_vertical_slash_indexes as convert_vertical_slash_indexes

DEFAULT_FA_VERSION, FA2_AVAILABLE, FA3_AVAILABLE, FA4_AVAILABLE = 2, True, True, False

_DENSE = Form("dense", lse_heads_first=True)
_RAGGED, _PAGED, _PADDED = (
    Form(keys, packed=True, lse_heads_first=True) for keys in ("packed", "paged", "dense")
)


@differentiable
def flash_attn_varlen_func(
    q: Array, k: Array, v: Array, max_seqlen_q: int, cu_seqlens_q: Array, max_seqlen_k: int,
    cu_seqlens_k: Array = None, seqused_k: Array = None, q_v: Array = None, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] | None = None,
    softcap: float = 0.0, alibi_slopes: Array = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Array = None, return_softmax_lse: bool = False,
    out: Array = None, scheduler_metadata: Array = None, q_descale: Array = None, k_descale: Array = None,
    v_descale: Array = None, num_splits: int = 0, fa_version: int = 2, s_aux: Array = None,
    cp_world_size: int = 1, cp_rank: int = 0, cp_tot_seqused_k: Array = None,
    output_scale: Array = None, mask_mod: Any = None, block_sparse_tensors: Any = None,
    aux_tensors: Any = None, aux_tensor_leading_dims: Any = None, dynamic_causal: Array = None,
) -> Any:  # fmt: skip
    """Attention of packed queries: ``out``, or ``(out, lse)`` with `lse` of shape (H, Tq).

    `k` and `v` are packed under `cu_seqlens_k`. Under `seqused_k` they are pages if there is a `block_table`,
    and (B, Sk, Hk, D) if not.
    """
    _check_features(fa_version, alibi_slopes, q_v, cp_world_size, cp_rank, cp_tot_seqused_k)
    if (
        not (output_scale is mask_mod is block_sparse_tensors is aux_tensors is dynamic_causal is None)
        or aux_tensor_leading_dims is not None
    ):
        refuse(  # these are FlashAttention 4's, whose mask_mod is written in CuTe
            output_scale=output_scale, mask_mod=mask_mod, block_sparse_tensors=block_sparse_tensors,
            aux_tensors=aux_tensors, aux_tensor_leading_dims=aux_tensor_leading_dims,
            dynamic_causal=dynamic_causal,
        )  # fmt: skip
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ValueError("Exactly one of cu_seqlens_k and seqused_k must give the numbers of keys.")
    if block_table is None:
        form, arrays = _RAGGED if seqused_k is None else _PADDED, {"q": q, "k": k, "v": v}
    elif seqused_k is None:
        raise ValueError("block_table was given with cu_seqlens_k, but needs seqused_k.")
    else:
        form, arrays = _PAGED, {"q": q, "k_cache": k, "v_cache": v, "page_table": block_table}
    arrays.update(q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k, kv_lens=seqused_k)
    arrays.update(alibi_slopes=alibi_slopes, sinks=s_aux, out=out)
    options = score_options(softmax_scale, softcap, causal, window_size)
    options["invariant"] = bool(num_splits == 1)
    descales(q, k, q_descale, k_descale, v_descale, arrays, options)
    return _attend(arrays, form, options, dropout_p, deterministic, return_softmax_lse)


def flash_attn_with_kvcache(
    q: Array, k_cache: Array, v_cache: Array, k: Array = None, v: Array = None, rotary_cos: Array = None,
    rotary_sin: Array = None, cache_seqlens: int | Array = None, cache_batch_idx: Array = None,
    cache_leftpad: Array = None, block_table: Array = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    rotary_interleaved: bool = True, alibi_slopes: Array = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
    *, out: Array = None, scheduler_metadata: Array = None, q_descale: Array = None, k_descale: Array = None,
    v_descale: Array = None, fa_version: int = 2, s_aux: Array = None, cp_world_size: int = 1,
    cp_rank: int = 0, cp_tot_seqused_k: Array = None,
) -> Any:  # fmt: skip
    """`flash_attn.flash_attn_with_kvcache`, with an `out` and the sink logits `s_aux`."""
    _check_features(fa_version, alibi_slopes, None, cp_world_size, cp_rank, cp_tot_seqused_k)
    options, more = score_options(softmax_scale, softcap, causal, window_size), {"out": out, "sinks": s_aux}
    descales(q, k_cache, q_descale, k_descale, v_descale, more, options)
    return attend_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad,
        block_table, options, rotary_interleaved, alibi_slopes, num_splits, return_softmax_lse, **more,
    )  # fmt: skip


@differentiable
def sparse_attn_func(
    q: Array, k: Array, v: Array, block_count: Array, block_offset: Array, column_count: Array,
    column_index: Array,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, softcap: float = 0.0,
    alibi_slopes: Array = None, deterministic: bool = False, return_attn_probs: bool = False,
    *, return_softmax_lse: bool = False, out: Array = None,
) -> Any:  # fmt: skip
    """`cupyattn.sparse_attention` of (B, S, H, D) arrays, with `lse` of shape (B, H, Sq)."""
    arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "out": out}
    arrays.update(_lists(block_count, block_offset, column_count, column_index))
    options = score_options(softmax_scale, softcap, causal, None)
    return _attend(arrays, _DENSE, options, dropout_p, deterministic, return_softmax_lse)


@differentiable
def sparse_attn_varlen_func(
    q: Array, k: Array, v: Array, block_count: Array, block_offset: Array, column_count: Array,
    column_index: Array, cu_seqlens_q: Array, cu_seqlens_k: Array, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, softcap: float = 0.0,
    alibi_slopes: Array = None, deterministic: bool = False, return_attn_probs: bool = False,
    *, return_softmax_lse: bool = False, out: Array = None,
) -> Any:  # fmt: skip
    """`cupyattn.sparse_attention` of packed sequences, with `lse` of shape (H, Tq)."""
    arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "out": out}
    arrays.update(_lists(block_count, block_offset, column_count, column_index))
    arrays.update(q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k)
    options = score_options(softmax_scale, softcap, causal, None)
    return _attend(arrays, _RAGGED, options, dropout_p, deterministic, return_softmax_lse)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Array, qkv_dtype: Any = None, headdim_v: int | None = None, cu_seqlens_q: Array = None,
    cu_seqlens_k_new: Array = None, cache_leftpad: Array = None, page_size: int | None = None,
    max_seqlen_k_new: int = 0, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    has_softcap: bool = False, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Array:  # fmt: skip
    """An empty int32 array of `cache_seqlens`' kind. Each kernel plans its own work, on the device."""
    return nothing_like("cache_seqlens", cache_seqlens, INT32)


def compile_flash_attn_varlen_func_from_specs(*args: Any, **options: Any) -> None:
    """vLLM always imports this, and calls it only to warm up FlashAttention 4."""
    raise NotImplementedError(
        "compile_flash_attn_varlen_func_from_specs is for FlashAttention 4, which has no stand-in."
    )


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    """True for versions 2 and 3 on any GPU that cupyattn runs on. Safe to ask where there is none."""
    return fa_version_unsupported_reason(fa_version, device) is None


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    """Why `is_fa_version_supported` is false, or None. `device` is a number, a name or a device object."""
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}, but must be 2, 3 or 4.")
    if fa_version == 4:
        return "cupyattn stands in for versions 2 and 3, not 4."
    number = str(getattr(device, "id", "cuda" if device is None else device)).removeprefix("cuda").lstrip(":")
    if number and not number.isdigit():
        return f"device is {device}, which is not a CUDA GPU."
    try:
        find_target(int(number) if number else import_cupy().cuda.runtime.getDevice())
    except (ImportError, RuntimeError) as error:
        return f"No usable GPU: {error}"
    return None


def _check_features(
    fa_version: int, alibi_slopes: Array, q_v: Array, cp_world_size: int, cp_rank: int, cp_lengths: Array
) -> None:
    if fa_version not in (2, 3):
        raise ValueError(f"fa_version is {fa_version!r}, but must be 2 or 3.")
    if fa_version == 3 and alibi_slopes is not None:
        raise ValueError("alibi_slopes was given with fa_version 3, but needs fa_version 2.")
    if cp_world_size != 1:
        refuse(cp_world_size=cp_world_size)
    if q_v is not None or cp_lengths is not None:
        refuse(q_v=q_v, cp_tot_seqused_k=cp_lengths)
    if cp_rank:
        raise ValueError(f"cp_rank is {cp_rank}, but must be 0 when cp_world_size is 1.")


def _attend(
    arrays: dict[str, Array], form: Form, options: dict[str, Any], dropout_p: float, deterministic: bool,
    return_lse: bool,
) -> Any:  # fmt: skip
    if dropout_p:
        refuse(dropout_p=dropout_p)
    record = AttentionOptions(form, **options, return_lse=return_lse, deterministic=bool(deterministic))
    return run_as(VARLEN_NAMES, ATTENTION, arrays, record)


def _lists(*arrays: Array) -> dict[str, Array]:
    if arrays[0] is None:  # which the planner would take for dense attention
        raise TypeError("block_count must be an int32 or int64 array, but is None.")
    return dict(zip(SPARSE_NAMES, arrays, strict=True))
