"""Writing to a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import index_checks
from .arrays import Array
from .call import Call
from .cpu import cache as cpu_cache
from .cuda import cache as cuda_cache
from .dispatch import run
from .problem import Batch
from .sequences import Form, describe_batch, expect_axes
from .views import View


def append_kv(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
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
        Written in place. Any page size works.
    k, v : array, shapes (B, Lq, Hkv, D) and (B, Lq, Hkv, Dv), or (Tq, Hkv, D) and (Tq, Hkv, Dv)
        The new tokens, in the caches' dtype. The second form needs `q_offsets`.
    page_table : int array or list, shape (B, max_pages)
        Key ``j`` of sequence ``b`` is at ``[page_table[b, j // page_size], j % page_size]``.
    kv_lens : int array or list, shape (B,)
        Each sequence's number of keys, the new ones included, as `paged_attention` takes it.
    q_offsets : int array or list, shape (B + 1,), optional
        Sequence ``b`` has the new tokens ``q_offsets[b]:q_offsets[b + 1]``.
    k_scale, v_scale
        Reserved for float8 caches. Anything but None raises ``NotImplementedError``.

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
    if k_scale is not None or v_scale is not None:
        name = "k_scale" if k_scale is not None else "v_scale"
        raise NotImplementedError(f"append_kv with {name} is not implemented yet.")
    arrays = {
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "q_offsets": q_offsets,
    }
    run(plan_append, arrays)


def plan_append(call: Call) -> None:
    form = Form("paged", packed=call.has("q_offsets"))
    k_cache = call.array("k_cache")
    v_cache, k, v = (call.array(name, like=k_cache) for name in ("v_cache", "k", "v"))
    copies = [(k, k_cache), (v, v_cache)]
    append(call, describe_append(call, form, copies), copies)


def describe_append(call: Call, form: Form, copies: Sequence[tuple[View, View]]) -> Batch:
    """Check each `(tokens, cache)` and declare the caches written. The tokens are the batch's queries."""
    k, k_cache = copies[0]
    for new, cache in copies:
        expect_axes(cache, "pages", "page_size", "kv_heads", "dim")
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
    if batch.q_offsets is not None:  # first, because the counts come from them
        index_checks.check_offsets(batch.q_offsets, batch.q_rows)
    if batch.kv_lens and batch.kv_lens.on_host and (counts := index_checks.query_lengths(batch)) is not None:
        most = batch.capacity - batch.appended
        index_checks.check_range(batch.kv_lens, counts - batch.appended, most, "it counts the new tokens too")
    index_checks.check_batch(batch, left=0)  # only the pages of the new tokens are used
    for _, cache in copies:
        call.writes(cache)
    return batch


def append(call: Call, batch: Batch, copies: Sequence[tuple[View, View]]) -> None:
    copies = [(new.expand_dims(0) if new.ndim == 3 else new, cache) for new, cache in copies if new.size]
    if not copies:
        return
    if call.program is None:
        cpu_cache.append(batch, copies)
    else:
        cuda_cache.append(call.program, batch, copies)
