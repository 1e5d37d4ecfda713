"""ColossalAI's decode attention over a pool of slots."""

from __future__ import annotations

import math
import operator

from cupyattn.compat.any_kind import as_array, namespace
from cupyattn.compat.translate import as_indices, run_as, shape_of
from cupyattn.core.arrays import Array, is_tensor
from cupyattn.ops.attention.gradients import ATTENTION
from cupyattn.ops.attention.options import AttentionOptions
from cupyattn.ops.sequences import Form

_NAMES = {
    "out": "attn_out",
    "token_table": "kv_cache_loc",
    "kv_lens": "kv_cache_seq_len",
    "alibi_slopes": "alibi",
}


def token_attention_fwd(
    q: Array, k: Array, v: Array, attn_out: Array, kv_cache_loc: Array, kv_cache_start_loc: Array,
    kv_cache_seq_len: Array, max_len_in_batch: int, alibi: Array = None,
) -> None:  # fmt: skip
    """`cupyattn.token_attention` into `attn_out`, with table rows that end at column `max_len_in_batch`.

    `q` and `attn_out` are viewed as (B, H, D). `kv_cache_start_loc` lays out a scratch that is not needed.
    """
    try:
        form = Form("tokens", table_end=operator.index(max_len_in_batch))
    except TypeError:
        raise TypeError(f"max_len_in_batch must be an integer, but is {max_len_in_batch!r}.") from None
    table = as_indices("kv_cache_loc", kv_cache_loc)
    count = shape_of("kv_cache_loc", table, "batch", "entries")[0]
    arrays = {
        "q": _by_head("q", q, count, k),
        "k": k,
        "v": v,
        "token_table": table,
        "kv_lens": kv_cache_seq_len,
        "alibi_slopes": alibi,
        "out": _by_head("attn_out", attn_out, count, v),
    }
    run_as(_NAMES, ATTENTION, arrays, AttentionOptions(form))


class Llama2TokenAttentionForwards:
    @staticmethod
    def token_attn(
        q: Array, k: Array, v: Array, attn_out: Array, kv_cache_loc: Array, kv_cache_start_loc: Array,
        kv_cache_seq_len: Array, max_len_in_batch: int, other_kv_index: int,
    ) -> None:  # fmt: skip
        """`token_attention_fwd` without ALiBi. Unused slots are never loaded, so `other_kv_index` is idle."""
        token_attention_fwd(
            q, k, v, attn_out, kv_cache_loc, kv_cache_start_loc, kv_cache_seq_len, max_len_in_batch
        )


def _by_head(name: str, array: Array, count: int, pool: Array) -> Array:
    """The same memory with the axes (batch, heads, dim). Models also pass (batch, heads * dim)."""
    array = as_array(name, array)
    dim = shape_of("k and v each", pool, "slots", "kv_heads", "dim")[2]
    if array.ndim == 3 and array.shape[::2] == (count, dim):
        return array
    heads, rest = divmod(math.prod(array.shape), max(count * dim, 1))
    view = None if rest or array.shape[-1] % max(dim, 1) else _viewed(array, (count, heads, dim))
    if view is None:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, and cannot be viewed as ({count}, heads, {dim})."
        )
    return view


def _viewed(array: Array, shape: tuple[int, ...]) -> Array:
    """None if it would take a copy."""
    try:
        if is_tensor(array):
            return array.view(shape)
    except RuntimeError:
        return None
    view = array.reshape(shape)
    return view if view.size == 0 or namespace(array).may_share_memory(view, array) else None
