"""ColossalAI's decode attention over a pool of slots."""

from __future__ import annotations

import math
import operator

from cupyattn.compat.translate import as_indices, run_as, shape_of
from cupyattn.core.arrays import Array, adopt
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
    library, array = adopt(array)
    if library is None:
        raise TypeError(f"{name} must be a CuPy, NumPy or torch array, but is {type(array).__name__}.")
    dim = shape_of("k and v each", pool, "slots", "kv_heads", "dim")[2]
    if array.ndim == 3 and array.shape[::2] == (count, dim):
        return array
    heads, rest = divmod(math.prod(array.shape), max(count * dim, 1))
    view = None if rest or array.shape[-1] % max(dim, 1) else array.reshape(count, heads, dim)
    if view is None or library.address(view) != library.address(array):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, and cannot be viewed as ({count}, heads, {dim})."
        )
    return view
