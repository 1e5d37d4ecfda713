"""FlashAttention's cache call: rotate, append and attend, planned as one call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.host_checks import on_every_call
from ..core.problem import Batch
from ..core.views import FLOAT8, FLOATS, View
from ..ops.attention.options import AttentionOptions, Window
from ..ops.attention.plan import attend, describe_attention
from ..ops.cache import append, describe_append
from ..ops.rotary import check_rotation, rotate
from ..ops.sequences import Form, expect_axes
from ..ops.summation import temporary
from ..runtime.call import Call
from ..runtime.registry import Autocast, Op
from .any_kind import as_array, namespace
from .translate import FLASH_NAMES, as_indices, run_as, shape_of

_NAMES = {**FLASH_NAMES, "k_new": "k", "v_new": "v", "kv_lens": "cache_seqlens", "kv_starts": "cache_leftpad"}
_ANY_FORM = Form()
_ROW_NAMES = {**_NAMES, "page_table": "cache_batch_idx"}


class CacheOptions(NamedTuple):
    appended: int = 0  # the new tokens of each sequence
    kv_len: int | None = None  # of every paged sequence, in place of cache_seqlens
    interleaved: bool = True
    return_lse: bool = False
    scale: float | None = None
    softcap: float | None = None
    causal: bool = False
    window: Window | None = None
    invariant: bool = False
    k_scale: float | None = None
    v_scale: float | None = None
    score_mod: str | None = None
    mask_mod: str | None = None
    q_scale: float | None = None

    def checked(self) -> CacheOptions:
        given = self.for_attention(_ANY_FORM)
        if (normal := given.checked()) is given:
            return self
        return self._replace(
            **{name: getattr(normal, name) for name in self._fields if name in normal._fields}
        )

    def for_attention(self, form: Form) -> AttentionOptions:
        return AttentionOptions(
            form, self.scale, self.softcap, self.causal, self.window, self.return_lse, self.invariant,
            q_scale=self.q_scale, k_scale=self.k_scale, v_scale=self.v_scale, mask_mod=self.mask_mod,
        )  # fmt: skip


def attend_cache(
    q: Array, k_cache: Array, v_cache: Array, k: Array, v: Array, rotary_cos: Array, rotary_sin: Array,
    cache_seqlens: Any, cache_batch_idx: Array, cache_leftpad: Array, block_table: Array,
    options: dict[str, Any], interleaved: bool, alibi_slopes: Array, num_splits: int, return_lse: bool,
    mask_mod: Any = None, **more: Array,
) -> Any:  # fmt: skip
    """`options` are those of `score_options`, and `more` are other arrays of `describe_attention`."""
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table cannot be combined with cache_batch_idx or cache_leftpad.")
    if (k is not None or v is not None) and cache_seqlens is None:
        raise ValueError("k and v were given without cache_seqlens, which says where they go in the cache.")
    if (rotary_cos is not None or rotary_sin is not None) and k is None:
        raise ValueError("rotary_cos and rotary_sin were given without k and v, the new tokens to rotate.")
    packed = more.get("q_offsets") is not None
    if packed:
        count = shape_of("cu_seqlens_q", as_indices("cu_seqlens_q", more["q_offsets"]), "batch + 1")[0] - 1
    else:
        count = shape_of("q", q, "batch", "seq", "heads", "dim")[0]
    rows, room = shape_of("k_cache", k_cache, "batch or pages", "slots", "kv_heads", "dim")[:2]
    appended = 0 if k is None else shape_of("k", k, "batch", "seq", "kv_heads", "dim")[1]

    table = as_indices("block_table", block_table)
    if cache_batch_idx is not None:  # a table whose one page is a whole row of the cache
        cache_batch_idx = as_indices("cache_batch_idx", cache_batch_idx)
        shape_of("cache_batch_idx", cache_batch_idx, "batch")
        table = as_array("cache_batch_idx", cache_batch_idx)[:, None]
    if table is not None:
        room *= shape_of("block_table", table, "batch", "entries")[1]
    used = room if cache_seqlens is None else None  # one length for all needs no array on the device
    if getattr(cache_seqlens, "ndim", 1) == 0 and not isinstance(cache_seqlens, np.integer):
        cache_seqlens = as_array("cache_seqlens", cache_seqlens)  # one length for all, which is not read back
        cache_seqlens = namespace(cache_seqlens).broadcast_to(cache_seqlens, (count,))
    elif isinstance(cache_seqlens, (int, np.integer)):
        if not 0 <= int(cache_seqlens) <= room - appended:
            raise IndexError(f"cache_seqlens is {cache_seqlens}, but must be from 0 to {room - appended}.")
        used, cache_seqlens = int(cache_seqlens) + appended, None
    if table is None:
        v_shape = shape_of("v_cache", v_cache, "batch", "slots", "kv_heads", "dim")
        if rows < count or v_shape[:2] != (rows, room):
            raise ValueError(
                f"k_cache has shape {tuple(k_cache.shape)} and v_cache has shape {tuple(v_cache.shape)}, but "
                f"they need the same rows and slots, and a row for each of q's {count} sequences."
            )
        if count != rows or used not in (None, room):
            k_cache, v_cache = as_array("k_cache", k_cache), as_array("v_cache", v_cache)
            k_cache, v_cache = k_cache[:count, :used], v_cache[:count, :used]
        used = used if packed else None

    arrays = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "k_new": k, "v_new": v,
        "rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "page_table": table, "kv_lens": cache_seqlens,
        "kv_starts": cache_leftpad, "alibi_slopes": alibi_slopes, **more,
    }  # fmt: skip
    names = _NAMES if cache_batch_idx is None else _ROW_NAMES
    options["invariant"] = bool(num_splits == 1)  # one split is how upstream's callers ask for that
    record = CacheOptions(appended, used, bool(interleaved), return_lse, **options)
    return run_as(names, _KVCACHE, arrays, record, ("out",), mask_mod)


def _plan(call: Call, options: CacheOptions) -> View | tuple[View, ...]:
    keys: Any = "paged" if call.has("page_table") else "dense"
    form = Form(
        keys, call.has("q_offsets"), lse_heads_first=True, appended=options.appended, kv_len=options.kv_len
    )
    problems, result = describe_attention(call, options.for_attention(form))
    if call.has("k_new") or call.has("v_new"):
        if call.array("k_cache", (*FLOATS, FLOAT8)).dtype == FLOAT8:
            raise NotImplementedError("k and v cannot be appended to a float8 cache here. Use append_kv.")
        q = call.array("q")
        k, v, k_cache, v_cache = (call.array(x, like=q) for x in ("k_new", "v_new", "k_cache", "v_cache"))
        if k.shape[0] != q.shape[0]:
            raise ValueError(f"k has shape {k.shape}, but q has {q.shape[0]} sequences.")
        cos = call.array("rotary_cos") if call.has("rotary_cos") or call.has("rotary_sin") else None
        sin = cos and call.array("rotary_sin", like=cos)
        batch = describe_append(call, form, [(k, k_cache), (v, v_cache)])
        if cos and sin:
            queries_advance = options.causal or options.window != (None, None) or options.mask_mod is not None
            q, k = _rotated(call, batch, q, k, cos, sin, options.interleaved, queries_advance)
            problems = [replace(problem, q=q) for problem in problems]
        append(call, batch, [(k, k_cache), (v, v_cache)])
    for problem in problems:
        attend(call, problem)
    return result


def _rotated(
    call: Call, batch: Batch, q: View, k: View, cos: View, sin: View, interleaved: bool, queries_advance: bool
) -> tuple[View, View]:
    """New token i is at position cache_seqlens + i, and so is query i if `queries_advance`."""
    length, pairs = expect_axes(cos, "positions", "pairs").shape
    if sin.shape != cos.shape or length < batch.capacity:
        raise ValueError(
            f"rotary_cos has shape {cos.shape} and rotary_sin has shape {sin.shape}, but they need the same "
            f"shape, with a row for each of the {batch.capacity} positions in the cache."
        )
    check_rotation([q], cos)
    first = batch.capacity - batch.appended if batch.kv_lens is None else 0
    steps = (int(queries_advance or q.shape[1] == 1), 1)
    if batch.kv_lens is None:
        _check_position(first + steps[0] * (q.shape[1] - 1), length)
    else:
        _check_positions(batch.kv_lens, steps[0] * (q.shape[1] - 1), length)

    q_member, k_member = ((x, temporary(call, x.shape, x.dtype)) for x in (q, k))
    launches = [([q_member], steps[0]), ([k_member], 1)]
    if (q.shape[1], steps[0]) == (k.shape[1], 1):
        launches = [([q_member, k_member], 1)]
    for members, step in launches:
        tokens = members[0][0].shape[:2]
        # Token i sees the tables from row i * step on, so a whole sequence shares one position.
        shape = (tokens[1], max(length - first - step * (tokens[1] - 1), 0), pairs)
        views = [
            t.restride(shape, (step * t.strides[0], *t.strides), first * t.strides[0]) for t in (cos, sin)
        ]
        positions = batch.kv_lens and batch.kv_lens.expand_dims(1).broadcast_to(tokens)
        rotate(call, members, views[0], views[1], positions, interleaved)
    return q_member[1], k_member[1]


@on_every_call
def _check_positions(kv_lens: View, advance: int, length: int) -> None:
    _check_position(kv_lens.numpy().max(initial=0) + advance, length)


def _check_position(last: int, length: int) -> None:
    if last >= length:
        raise IndexError(f"rotary_cos has {length} rows, but a query is at position {last}.")


_KVCACHE = Op("flash_attn_kvcache", _plan, CacheOptions, autocast=Autocast(("q", "k_new", "v_new"), "lower"))
