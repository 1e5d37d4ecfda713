"""ColossalAI's rotary embedding of packed tokens."""

from __future__ import annotations

from cupyattn.compat.translate import run_as
from cupyattn.core.arrays import Array
from cupyattn.ops.cache import append, describe_append
from cupyattn.ops.rotary import check_rotation, rotate
from cupyattn.ops.sequences import Form, expect_axes
from cupyattn.ops.summation import temporary
from cupyattn.runtime.call import Call
from cupyattn.runtime.registry import NoOptions, Op

_NAMES = {"page_table": "block_tables", "kv_lens": "kv_lengths"}


def rotary_embedding(
    q: Array, k: Array, cos: Array, sin: Array, k_cache: Array = None, block_tables: Array = None,
    kv_lengths: Array = None,
) -> None:  # fmt: skip
    """Rotate the halves of `q` and `k`, both (T, heads, D), in place. Token t takes row t of the tables.

    With `k_cache`, (blocks, Hk, block_size, D), token t is the newest of sequence t. Its rotated key goes to
    the cache instead, and `k` is left as it was.
    """
    if k_cache is not None and (block_tables is None or kv_lengths is None):
        raise ValueError("k_cache was given, so block_tables and kv_lengths must say where the keys go.")
    arrays = {"q": q, "k": k, "cos": cos, "sin": sin}
    arrays.update(k_cache=k_cache, page_table=block_tables, kv_lens=kv_lengths)
    run_as(_NAMES, _ROTARY, arrays, written=("q", "k") if k_cache is None else ("q",))


def _plan(call: Call, options: NoOptions) -> None:
    q = expect_axes(call.array("q"), "tokens", "heads", "dim")
    k = expect_axes(call.array("k", like=q), "tokens", "kv_heads", "dim")
    tokens, pairs = q.shape[0], q.shape[2] // 2
    if k.shape[2] != q.shape[2] or q.shape[2] % 2:
        raise ValueError(f"k has shape {k.shape} and q has shape {q.shape}, but they need one even head dim.")
    tables = [call.array("cos"), call.array("sin", like=call.array("cos"))]
    for table in tables:
        if table.ndim != 2 or table.shape[0] < tokens or table.shape[1] < pairs:
            raise ValueError(f"{table.name} has shape {table.shape}, but needs at least {(tokens, pairs)}.")
    cos, sin = (table.narrow(0, 0, tokens).narrow(1, 0, pairs).expand_dims(1) for table in tables)
    check_rotation([q, k], cos)
    if not call.has("k_cache"):
        rotate(call, [(q, call.writes(q)), (k, call.writes(k))], cos, sin, None, False)
        return
    cache = expect_axes(call.array("k_cache", like=q), "blocks", "kv_heads", "block_size", "dim").moveaxis(
        1, 2
    )
    batch = describe_append(call, Form("paged"), [(k.expand_dims(1), cache)])
    rotated = temporary(call, k.shape, k.dtype)
    rotate(call, [(q, call.writes(q)), (k, rotated)], cos, sin, None, False)
    append(call, batch, [(rotated.expand_dims(1), cache)])


_ROTARY = Op("colossalai_rotary", _plan)
