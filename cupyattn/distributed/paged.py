"""Attention over a KV cache that is split between ranks."""

from __future__ import annotations

import contextlib
from typing import Any, Literal, overload

import torch

from ..core.arrays import Array
from ..core.checks import flag
from ..ops.attention.functions import paged_attention
from ..ops.merge import merge_states
from .ranks import Ranks, as_tensor, write
from .refusals import refuse_options, refuse_tracers, sendable

_BY_POSITION = "alibi_slopes", "bias", "score_mod", "mask", "mask_mod", "causal", "window", "dropout", "seed"


@overload
def sharded_paged_attention(
    q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
    *, return_lse: Literal[False] = False, **options: Any,
) -> Array: ...  # fmt: skip
@overload
def sharded_paged_attention(
    q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
    *, return_lse: Literal[True], **options: Any,
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def sharded_paged_attention(
    q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
    *, return_lse: bool, **options: Any,
) -> Any: ...  # fmt: skip
@torch.compiler.disable
def sharded_paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lens: Array,
    *,
    group: Any = None,
    q_offsets: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
    check: bool = True,
    **refused: Any,
) -> Any:
    """`paged_attention` where each rank holds part of every sequence's cache. Only states travel.

    Parameters
    ----------
    q : array
        The same on every rank.
    k_cache, v_cache, page_table, kv_lens : array
        This rank's part of each sequence's keys, which may be any of them, or none.
    group : torch.distributed.ProcessGroup, optional
    q_offsets, scale, softcap, sinks, q_scale, k_scale, v_scale, invariant, return_lse, out
        As in `paged_attention`. Options that depend on positions, such as `causal`, are an error.
    check : bool
        As in `ring_attention`.

    Returns
    -------
    out : array
    lse : array
        The whole result, on every rank; `lse` with ``return_lse=True``.
    """
    reason = "depends on positions, which a rank's part does not have"
    refuse_options("sharded_paged_attention", refused, _BY_POSITION, reason)
    refuse_tracers("sharded_paged_attention", "q", q)
    ranks, return_lse = Ranks(group, q), flag("return_lse", return_lse)
    with ranks.sharing_errors() if check else contextlib.nullcontext():
        q, k_cache, v_cache = sendable("q", q), sendable("k_cache", k_cache), sendable("v_cache", v_cache)
        state = paged_attention(
            q, k_cache, v_cache, page_table, kv_lens, q_offsets=q_offsets, scale=scale, softcap=softcap,
            sinks=sinks if ranks.rank == 0 else None, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            invariant=invariant, return_lse=True, out=out,
        )  # fmt: skip
    own_out, own_lse = (as_tensor("out", sendable("out", x)) for x in state)
    if check:
        ranks.agree(q=as_tensor("q", q), out=own_out, scale=scale, softcap=softcap)
    write(state, merge_states(ranks.gather(own_out), ranks.gather(own_lse)))
    return state if return_lse else state[0]
