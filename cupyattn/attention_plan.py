"""Checks the arguments of any attention call, and describes it to a back end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from . import index_checks
from .call import Call
from .cpu import attention as cpu_attention
from .cuda import attention as cuda_attention
from .operands import SPARSE_NAMES, leading_shape, one_batch_axis, read_qkv, read_sparse_lists
from .options import NO_EXTRAS, Extras, dropout_rate, finite, flag, positive, window_sides
from .problem import Batch, Dropout, Problem, SparseLists
from .sequences import Form, describe_batch
from .views import BYTE, FLOAT8, INT64, Buffer, Shape, View, contiguous_strides, sum_dtype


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
    extras: Extras = NO_EXTRAS,
) -> tuple[list[Problem], View | tuple[View, View]]:
    """Checks every argument and writes nothing. Returns the work to do, and the call's result.

    The call's arrays are q, k and v (or k_cache and v_cache), those that `describe_batch` reads, the four of
    SPARSE_NAMES, alibi_slopes, bias, mask, sinks, seed, k_scale, v_scale and out.
    """
    q, k, v = read_qkv(call, form)
    leading = leading_shape(q, k, v, form)
    heads = q.shape[-2]
    left, right = window_sides(window, flag("causal", causal))
    scale = q.shape[-1] ** -0.5 if scale is None else finite("scale", scale)
    softcap = None if softcap is None else positive("softcap", softcap, " Pass None for no cap.")
    invariant = flag("invariant", extras.invariant)

    batch = describe_batch(call, form, leading, q, k)
    index_checks.check_batch(batch, left)
    sequences = (batch.count,) if form.packed else leading
    each = _per_sequence_arrays(call, form, batch, sequences, heads)  # by name, with the axes `sequences`
    sinks = _per_head(call, "sinks", (heads,)) if call.has("sinks") else None
    lists = read_sparse_lists(call, batch, sequences, heads) if call.has(SPARSE_NAMES[0]) else ()
    each.update({view.name: view for view in lists})
    k_scale = _cache_scale(call, "k_scale", extras.k_scale, k, sequences, each)
    v_scale = _cache_scale(call, "v_scale", extras.v_scale, v, sequences, each)
    dropout = _dropout(call, form, extras.dropout)
    if dropout:  # an array that is never read, whose offsets are the sequences' numbers in the call
        each["numbers"] = View("numbers", BYTE, sequences, contiguous_strides(sequences), Buffer(0))

    results = _outputs(call, form, leading, q, v, flag("return_lse", return_lse))
    if not results.out.size and not (results.lse and results.lse.size):
        return [], results.returned

    indexed, shared = _sort_operands(form, sequences, q, k, v, results)
    problems = []
    for count, part in one_batch_axis(each | indexed, sequences):
        part |= shared
        problem = Problem(
            batch=replace(batch, count=count, kv_lens=part.get("kv_lens")),
            q=part["q"],
            k=part["k"],
            v=part["v"],
            out=part["out"],
            lse=part.get("lse"),
            scale=scale * k_scale,
            softcap=softcap,
            alibi_slopes=part.get("alibi_slopes"),
            bias=part.get("bias"),
            mask=part.get("mask"),
            left=left,
            right=right,
            sinks=sinks,
            sparse=SparseLists(*[part[name] for name in SPARSE_NAMES]) if lists else None,
            dropout=dropout and Dropout(*dropout, part["numbers"].offset, part["numbers"].strides[0]),
            k_scales=part.get("k_scale"),
            v_scales=part.get("v_scale"),
            v_scale=v_scale,
            invariant=invariant,
        )
        problems.append(problem)
    return problems, results.returned


def _sort_operands(
    form: Form, sequences: Shape, q: View, k: View, v: View, results: _Outputs
) -> tuple[dict[str, View], dict[str, View]]:
    """Those that are indexed by sequence, with the axes `sequences`, and those that all sequences share."""
    rows = {"q": q, "out": results.out} | ({"lse": results.lse} if results.lse else {})
    indexed, shared = {}, {}
    for name, view in rows.items():
        if form.packed:
            shared[name] = view.expand_dims(0)
        else:
            indexed[name] = view.broadcast_to(sequences + view.shape[-2 if name == "lse" else -3 :])
    for name, view in (("k", k), ("v", v)):
        if form.keys == "dense":
            indexed[name] = view.broadcast_to(sequences + view.shape[-3:])
        else:
            shared[name] = view.expand_dims(0) if form.keys == "packed" else view
    return indexed, shared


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


def _cache_scale(
    call: Call, name: str, number: Any, cache: View, sequences: Shape, each: dict[str, View]
) -> float:
    """The scale if it is one number. Otherwise it is added to `each`, and the number is 1."""
    if number is None and not call.has(name):
        return 1.0
    if cache.dtype != FLOAT8:
        raise ValueError(f"{name} is only for a float8 cache, but {cache.name} has dtype {cache.dtype}.")
    if number is not None:
        return positive(name, number)
    each[name] = call.constants(name).broadcast_to((*sequences, cache.shape[-2]), "(batch, kv_heads)")
    return 1.0


def _dropout(call: Call, form: Form, rate: Any) -> tuple[float, View] | None:
    if not (rate := dropout_rate(rate)):
        return None
    if form.keys in ("paged", "tokens") or call.has(SPARSE_NAMES[0]):
        raise ValueError("dropout is only for dense and ragged attention, not for caches or sparse lists.")
    seed = call.indices("seed")
    if seed.dtype != INT64 or seed.size != 1:
        raise ValueError(f"seed has dtype {seed.dtype} and shape {seed.shape}, but must be one int64.")
    return rate, seed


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
