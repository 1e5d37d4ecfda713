"""Checks the arguments of any attention call, and describes it to a back end."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import index_checks
from .call import Call
from .cpu import attention as cpu_attention
from .cuda import attention as cuda_attention
from .problem import MAX_LENGTH, SPARSE_BLOCK, Batch, Problem, SparseLists
from .sequences import Form, describe_batch, expect_axes
from .views import View, collapse, sum_dtype

SPARSE_NAMES = tuple(f"index.{field}" for field in SparseLists._fields)


def plan_attention(call: Call, *options: Any) -> View | tuple[View, View]:
    """The planner behind every attention function. The options are those of `describe_attention`."""
    problems, result = describe_attention(call, *options)
    for problem in problems:
        attend(call, problem)
    return result


def attend(call: Call, problem: Problem) -> None:
    if call.program is None:
        cpu_attention.attend(problem)
    else:
        cuda_attention.attend(call.program, problem)


def describe_attention(
    call: Call,
    form: Form,
    scale: Any,
    softcap: Any,
    causal: Any,
    window: Any,
    return_lse: Any,
) -> tuple[list[Problem], View | tuple[View, View]]:
    """Checks every argument and writes nothing. Returns the work to do, and the call's result.

    The call's arrays are q, k and v (or k_cache and v_cache), those that `describe_batch` reads, the four of
    SPARSE_NAMES, alibi_slopes, bias, mask, sinks and out.
    """
    q, k, v = _read_qkv(call, form)
    leading = _leading_shape(q, k, v, form)
    heads = q.shape[-2]
    left, right = _window(window, _flag("causal", causal))
    scale = q.shape[-1] ** -0.5 if scale is None else _finite("scale", scale)
    softcap = None if softcap is None else _finite("softcap", softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap is {softcap}, but must be positive. Pass None for no cap.")

    batch = describe_batch(call, form, leading, q, k)
    index_checks.check_batch(batch, left)
    sequences = (batch.count,) if form.packed else leading
    each = _per_sequence_arrays(call, form, batch, sequences, heads)  # by name, with the axes `sequences`
    sinks = _per_head(call, "sinks", (heads,)) if call.has("sinks") else None
    lists = _sparse_lists(call, batch, sequences, heads) if call.has(SPARSE_NAMES[0]) else ()
    each.update({view.name: view for view in lists})

    results = _outputs(call, form, leading, q, v, _flag("return_lse", return_lse))
    problems = []
    if results.out.size or (results.lse and results.lse.size):
        rows = {"q": q, "out": results.out, "lse": results.lse}
        keys = {"k": k, "v": v}
        shared = {}  # not indexed by sequence
        for views, by_sequence in ((rows, not form.packed), (keys, form.keys == "dense")):
            for name, view in views.items():
                if view is not None and by_sequence:
                    tail = view.shape[-2:] if name == "lse" else view.shape[-3:]
                    each[name] = view.broadcast_to(sequences + tail)
                elif view is not None:
                    shared[name] = view if views is keys and form.keys != "packed" else view.expand_dims(0)
        for count, part in _one_batch_axis(each, sequences):
            part.update(shared)
            piece = Batch(**{**vars(batch), "count": count, "kv_lens": part.get("kv_lens")})
            sparse = SparseLists(*[part[name] for name in SPARSE_NAMES]) if lists else None
            problem = Problem(
                *(piece, part["q"], part["k"], part["v"], part["out"], part.get("lse"), scale, softcap),
                *(part.get("alibi_slopes"), part.get("bias"), part.get("mask"), left, right, sinks, sparse),
            )
            problems.append(problem)
    return problems, results.returned


def _read_qkv(call: Call, form: Form) -> tuple[View, View, View]:
    """Each with the axes (..., seq, heads, dim)."""
    names = ("k_cache", "v_cache") if call.has("k_cache") or form.keys == "paged" else ("k", "v")
    q = call.array("q")
    k, v = call.array(names[0], like=q), call.array(names[1], like=q)
    given = {view.name: view.shape for view in (q, k, v)}
    if form.layout not in ("shd", "hsd"):
        raise ValueError(f"layout is {form.layout!r}, but must be 'shd' or 'hsd'.")

    if form.keys == "tokens":
        q = expect_axes(q, "batch", "heads", "dim").expand_dims(1)
        k, v = (expect_axes(x, "slots", "kv_heads", "dim").expand_dims(1) for x in (k, v))
    elif form.packed or form.keys == "paged":
        q = expect_axes(q, *(["tokens"] if form.packed else ["batch", "seq"]), "heads", "dim")
        outer = {"packed": ["tokens"], "paged": ["pages", "page_size"], "dense": ["batch", "seq"]}[form.keys]
        k, v = (expect_axes(x, *outer, "kv_heads", "dim") for x in (k, v))
    else:
        q, k, v = (_as_seq_heads_dim(x, form.layout) for x in (q, k, v))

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


def _as_seq_heads_dim(view: View, layout: str) -> View:
    if view.ndim < 2:
        raise ValueError(f"{view.name} has shape {view.shape}, but needs the axes (..., seq, heads, dim).")
    if view.ndim == 2:
        return view.expand_dims(1)
    return view.moveaxis(-3, -2) if layout == "hsd" else view


def _leading_shape(q: View, k: View, v: View, form: Form) -> tuple[int, ...]:
    leading = q.shape[:-3]
    for view in (k, v) if form.keys == "dense" and not form.packed else ():
        try:
            leading = leading if leading == view.shape[:-3] else np.broadcast_shapes(leading, view.shape[:-3])
        except ValueError:
            raise ValueError(
                f"{view.name} has the leading axes {view.shape[:-3]}, which do not broadcast with {leading}."
            ) from None
    return leading


def _per_sequence_arrays(
    call: Call, form: Form, batch: Batch, sequences: tuple[int, ...], heads: int
) -> dict[str, View]:
    views = {} if batch.kv_lens is None else {"kv_lens": batch.kv_lens}
    if call.has("alibi_slopes"):
        views["alibi_slopes"] = _per_head(call, "alibi_slopes", (*sequences, heads))
    for name, read in (("bias", call.array), ("mask", call.mask)):
        if not call.has(name):
            continue
        if form.packed or form.keys == "tokens" or call.has(SPARSE_NAMES[0]):
            raise ValueError(f"{name} is only for attention, and for paged_attention with a 4-D q.")
        shape = (*sequences, heads, batch.q_rows, batch.capacity)
        views[name] = read(name).broadcast_to(shape, "(..., heads, queries, keys)")
    return views


def _per_head(call: Call, name: str, shape: tuple[int, ...]) -> View:
    view = call.constants(name)
    if view.shape[-1:] != shape[-1:]:
        raise ValueError(f"{name} has shape {view.shape}, but needs one value for each of {shape[-1]} heads.")
    return view.broadcast_to(shape)


def _sparse_lists(call: Call, batch: Batch, sequences: tuple[int, ...], heads: int) -> SparseLists:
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
        for count, part in _one_batch_axis(named, sequences):
            index_checks.check_sparse(SparseLists(*part.values()), Batch(**{**vars(batch), "count": count}))
    return SparseLists(*views)


class _Outputs(NamedTuple):
    out: View  # (..., seq, heads, dim)
    lse: View | None  # (..., seq, heads)
    returned: View | tuple[View, View]


def _outputs(call: Call, form: Form, leading: tuple[int, ...], q: View, v: View, with_lse: bool) -> _Outputs:
    rows, heads = q.shape[-3:-1]

    def allocate(name: str, heads_first: bool, dim: tuple[int, ...], dtype: np.dtype) -> tuple[View, View]:
        axes = [heads, rows] if heads_first else [rows, heads]
        absent = None  # an axis that the arguments did not have
        if form.keys == "tokens":
            absent = int(heads_first)
        elif all(call.array(x).ndim == 2 for x in "qkv" if call.has(x)) and call.has("k"):
            absent = int(not heads_first)
        if absent is not None:
            del axes[absent]
        given = call.output(name, (*leading, *axes, *dim), dtype)
        view = given if absent is None else given.expand_dims(len(leading) + absent)
        return given, view.moveaxis(len(leading), len(leading) + 1) if heads_first else view

    given_out, out = allocate("out", form.layout == "hsd", v.shape[-1:], q.dtype)
    if not with_lse:
        return _Outputs(out, None, given_out)
    given_lse, lse = allocate("lse", form.layout == "hsd" or form.lse_heads_first, (), sum_dtype(q.dtype))
    return _Outputs(out, lse, (given_out, given_lse))


def _one_batch_axis(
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


def _window(window: Any, causal: bool) -> tuple[int, int]:
    if isinstance(window, numbers.Integral):
        raise TypeError(
            f"window is {window}, but must be a pair (left, right). For the last {window} keys, "
            f"the query's own included, write window=({int(window) - 1}, 0)."
        )
    sides = (None, None) if window is None else window
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right).")
    if not all(side is None or isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(f"window is {window!r}, but each side must be an integer or None.")
    left, right = (MAX_LENGTH if side is None else min(int(side), MAX_LENGTH) for side in sides)
    if left < 0 or right < 0:
        raise ValueError(f"window is {window!r}, but its sides must not be negative. None leaves one open.")
    return left, 0 if causal else right


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {type(value).__name__}.")
    if not abs(float(value)) < 1e38 or math.isnan(value):
        raise ValueError(f"{name} is {value}, but must be finite in float32.")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)
