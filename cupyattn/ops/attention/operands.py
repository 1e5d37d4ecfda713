"""Reads the arrays that attention and the builders of sparse indexes have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ...core import index_checks
from ...core.problem import SPARSE_BLOCK, Batch, SparseLists
from ...core.views import FLOAT8, FLOATS, View, broadcast_shapes, collapse
from ...runtime.call import Call
from ..sequences import Form, expect_axes

SPARSE_NAMES = tuple(f"index.{field}" for field in SparseLists._fields)


def unpack(views: dict[str, View]) -> dict[str, View]:
    """With the slices of "qkv" or "kv", the packed arrays of the stand-ins, under their letters."""
    return views | {
        letter: views[name].select(-3, i)._replace(name=letter)
        for name in {"qkv", "kv"} & set(views)
        for i, letter in enumerate(name)
    }


def _read_as_given(call: Call, form: Form, float8_queries: bool) -> tuple[View, View, View]:
    if form.keys_only:
        q = call.array("q")
        k = call.array("k", (q.dtype, FLOAT8))
        return q, k, k.narrow(-1, 0, 0)._replace(name="v") if k.ndim else k
    if call.has("qkv") or call.has("kv"):
        first = call.array(call.leader, (*FLOATS, FLOAT8))
        views = unpack({name: call.array(name, like=first) for name in ("q", "qkv", "kv") if call.has(name)})
        return views["q"], views["k"], views["v"]
    names = ("k_cache", "v_cache") if call.has("k_cache") or form.keys == "paged" else ("k", "v")
    q = call.array("q", (*FLOATS, FLOAT8) if float8_queries else FLOATS)
    k = call.array(names[0], (*FLOATS, FLOAT8))
    if k.dtype != FLOAT8 or q.dtype == FLOAT8:
        return q, call.array(names[0], like=q), call.array(names[1], like=q)
    if form.keys not in ("paged", "tokens"):
        raise TypeError(
            f"{k.name} has dtype {k.dtype}, which beside q's {q.dtype} is only for caches that are read by "
            "a table."
        )
    return q, k, call.array(names[1], like=k)


def read_qkv(call: Call, form: Form, float8_queries: bool = False) -> tuple[View, View, View]:
    """From q, k and v, or k_cache and v_cache, or qkv or kv. Each has the axes (..., seq, heads, dim)."""
    q, k, v = _read_as_given(call, form, float8_queries)
    given = {view.name: view.shape for view in (q, k, v)}

    if form.keys == "tokens":
        q = expect_axes(q, "batch", "heads", "dim").expand_dims(1)
        k, v = (expect_axes(x, "slots", "kv_heads", "dim").expand_dims(1) for x in (k, v))
    elif form.packed or form.keys == "paged":
        q = expect_axes(q, *(["tokens"] if form.packed else ["batch", "seq"]), "heads", "dim")
        outer = {"packed": ["tokens"], "paged": ["pages", "page_size"], "dense": ["batch", "seq"]}[form.keys]
        k, v = (expect_axes(x, *outer, "kv_heads", "dim") for x in (k, v))
    else:
        q, k, v = (as_seq_heads_dim(x, form.layout) for x in (q, k, v))

    def mismatch(view: View, other: View, rule: str) -> ValueError:
        return ValueError(
            f"{view.name} has shape {given[view.name]} and {other.name} has shape {given[other.name]}, "
            f"but {rule}."
        )

    if k.shape[-1] != q.shape[-1] or q.shape[-1] == 0:
        raise mismatch(k, q, "they need the same head dim (the last axis), of at least 1")
    first = -3 if form.keys == "dense" and not form.packed else 0
    if v.shape[first:-1] != k.shape[first:-1]:
        raise mismatch(v, k, "they need the same keys and heads")
    if q.shape[-2] and (k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]):
        raise mismatch(k, q, f"q's {q.shape[-2]} heads must be a multiple of {k.name}'s {k.shape[-2]}")
    return q, k, v


def as_seq_heads_dim(view: View, layout: str) -> View:
    if view.ndim < 2:
        raise ValueError(f"{view.name} has shape {view.shape}, but needs the axes (..., seq, heads, dim).")
    if view.ndim == 2:
        return view.expand_dims(1)
    return view.moveaxis(-3, -2) if layout == "hsd" else view


def leading_shape(q: View, k: View, v: View, form: Form) -> tuple[int, ...]:
    leading = q.shape[:-3]
    for view in (k, v) if form.keys == "dense" and not form.packed else ():
        try:
            leading = broadcast_shapes(leading, view.shape[:-3])
        except ValueError:
            raise ValueError(
                f"{view.name} has the leading axes {view.shape[:-3]}, which do not broadcast with {leading}."
            ) from None
    return leading


def read_sparse_lists(call: Call, batch: Batch, sequences: tuple[int, ...], heads: int) -> SparseLists:
    views = [call.indices(name) for name in SPARSE_NAMES]
    for view, tail in zip(views, (2, 3, 2, 3), strict=True):
        if view.ndim < tail:
            raise ValueError(f"{view.name} has shape {view.shape}, but needs {tail + 1} axes.")
    groups, needed = views[0].shape[-1], -(-batch.q_rows // SPARSE_BLOCK)
    if batch.q_offsets is None and groups < needed:
        raise ValueError(
            f"{views[0].name} has shape {views[0].shape}, but {batch.q_rows} queries need {needed} lists "
            f"on its last axis, one for each {SPARSE_BLOCK}."
        )
    for i, view in enumerate(views):
        tail_shape = view.shape[-1:] if i % 2 else ()
        if view.shape[-1 - i % 2] != groups:
            raise ValueError(
                f"{view.name} has shape {view.shape}, but {views[0].name} has {groups} lists a head."
            )
        view = view.select(0, 0) if not sequences and view.ndim == 3 + i % 2 and view.shape[0] == 1 else view
        views[i] = view.broadcast_to((*sequences, heads, groups, *tail_shape))
    if any(view.on_host for view in views) or (batch.q_offsets and batch.q_offsets.on_host):
        named = dict(zip(SPARSE_NAMES, views, strict=True))
        for count, part in one_batch_axis(named, sequences):
            index_checks.check_sparse(SparseLists(*part.values()), Batch(**{**vars(batch), "count": count}))
    return SparseLists(*views)


def one_batch_axis(
    views: dict[str, View], sequences: tuple[int, ...]
) -> Iterator[tuple[int, dict[str, View]]]:
    """Back ends know one batch axis. Where strides allow no single one, loop over all but the longest."""
    if len(sequences) == 1:
        yield sequences[0], dict(views)
        return
    tail = next(iter(views.values())).ndim - len(sequences)
    merged = collapse(list(views.values()), len(sequences))
    lengths = merged[0].shape[: merged[0].ndim - tail]
    longest = lengths.index(max(lengths))
    merged = [view.moveaxis(longest, len(lengths) - 1) for view in merged]
    for index in itertools.product(*map(range, merged[0].shape[: len(lengths) - 1])):
        part = merged
        for i in index:
            part = [view.select(0, i) for view in part]
        yield lengths[longest], dict(zip(views, part, strict=True))


def in_pieces(
    batches: Iterator[tuple[int, dict[str, View]]], most: int | None
) -> Iterator[tuple[int, dict[str, View]]]:
    """Cuts those of `one_batch_axis` that have more than `most` sequences."""
    for count, views in batches:
        if most is None or count <= most:
            yield count, views
            continue
        for piece in range(-(-count // most)):  # so a plan fixes only their number
            length = min(most, count - piece * most)
            yield length, {name: view.narrow(0, piece * most, length) for name, view in views.items()}


def cyclic_batch_axis(views: dict[str, View], sequences: tuple[int, ...]) -> dict[str, View] | None:
    """One batch axis where only a bias or a mask is in the way, since it repeats along the outer axes.

    Such an array gets a shorter axis, one cycle of it. That is the case of (batch, window) in Swin.
    """
    axes, count, merged = len(sequences), math.prod(sequences), {}
    for name, view in views.items():
        cycle = view
        if name in ("bias", "mask", "d_bias") and any(view.strides[:axes]):
            outermost = next(axis for axis in range(axes) if view.strides[axis])
            cycle = view.without_broadcast(*range(outermost))
        [merged[name]] = collapse([cycle], axes)
        if merged[name].ndim != view.ndim - axes + 1:
            return None
    return merged if any(view.shape[0] < count for view in merged.values()) else None
