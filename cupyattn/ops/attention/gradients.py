"""The op of attention with its gradient rule, and the planner of its backward pass."""

from __future__ import annotations

import math
import sys
from typing import Any

from ...core.arrays import Array
from ...core.problem import Gradients
from ...core.views import Shape, View, sum_dtype
from ...cpu.attention import backward as cpu
from ...cuda.attention import backward as cuda
from ...runtime.call import Call
from ...runtime.entry import run
from ...runtime.registry import Arrays, Autocast, Gradient, Op
from ..summation import clear, sum_into, temporary
from .operands import as_seq_heads_dim, unpack
from .options import AttentionOptions
from .plan import Attention, Views, plan_attention


def forward(arrays: Arrays, options: AttentionOptions, wrt: tuple[str, ...]) -> tuple[Any, tuple[Array, ...]]:
    form = options.form
    if form.keys != ("packed" if form.packed else "dense"):
        raise NotImplementedError(
            f"{wrt[0]} requires a gradient, but attention over a cache has none, because the cache may be "
            "overwritten before the backward pass. Train on dense or packed keys, or use torch.no_grad()."
        )
    may_be_huge = arrays.get("bias") is not None or options.score_mod is not None
    saving = options._replace(return_lse=True, with_remainder=may_be_huge)
    saved = run(ATTENTION, arrays, saving)
    if options.with_remainder:  # this call is itself the forward pass of a transform
        return saved, saved
    return saved[:2] if options.return_lse else saved[0], saved


def backward(
    arrays: Arrays, options: AttentionOptions, wrt: tuple[str, ...], saved: tuple[Array, ...],
    grad_out: Array, grad_lse: Array = None, *_: Array,
) -> tuple[Array, ...]:  # fmt: skip
    """`saved` is `(out, lse)`, and with a bias or a score function the lse's remainder.

    Without a remainder it may be the state of more keys than these, and then this is their share.
    """
    torch = sys.modules.get("torch")
    repeats = (
        options.invariant or options.deterministic or (torch and torch.are_deterministic_algorithms_enabled())
    )
    results = {"saved_out": saved[0], "saved_lse": saved[1], "grad_out": grad_out, "grad_lse": grad_lse}
    if len(saved) > 2:
        results["saved_remainder"] = saved[2]
    return run(ATTENTION_BACKWARD, arrays | results, options._replace(invariant=bool(repeats), wrt=wrt))


def plan_attention_backward(call: Call, options: AttentionOptions) -> tuple[View, ...]:
    attention = Attention(call, options)
    rows = _read_results(call, attention)
    wanted = {
        view.name: call.empty(view.name, view.shape, view.dtype) for view in map(call.array, options.wrt)
    }
    if call.computes and rows["lse"].size:
        _differentiate(call, attention, rows, wanted)
    elif call.computes:
        for view in wanted.values():
            clear(call, view)
    return tuple(wanted.values())


def _read_results(call: Call, attention: Attention) -> Views:
    """The forward results, and those of their gradients that were given."""
    rows, dtype = {}, attention.q.dtype
    for result, axes, dtypes in (
        ("out", attention.out_axes, (dtype,)),
        ("lse", attention.lse_axes, (sum_dtype(dtype),)),
    ):
        for key, name in ((result, f"saved_{result}"), (f"d_{result}", f"grad_{result}")):
            if key == result or call.has(name):
                view = call.array(name, dtypes)
                if view.shape != axes.shape:
                    raise ValueError(
                        f"{name} has shape {view.shape}, but must have {result}'s, {axes.shape}."
                    )
                rows[key] = axes.in_order(view)
    if call.has("saved_remainder"):
        rows["lse_remainder"] = attention.lse_axes.in_order(call.array("saved_remainder", like=rows["lse"]))
    return rows


def _differentiate(call: Call, attention: Attention, rows: Views, wanted: Views) -> None:
    """Back ends write where the caller's gradients go, or else to temporaries that are then summed."""
    form, out, lse = attention.form, rows["out"], rows["lse"]
    targets = unpack(wanted)
    if not form.packed:
        targets |= {name: as_seq_heads_dim(targets[name], form.layout) for name in "qkv" if name in targets}
    sums: list[tuple[View, View]] = []

    def written(name: str, shape: Shape, like: View) -> View:
        target = targets.get(name)
        if target and target.dtype == like.dtype and target.size == math.prod(shape):
            return target
        view = temporary(call, shape, like.dtype)
        sums.extend([(view, target)] if target else [])
        return view

    leading = () if form.packed else attention.sequences
    d_q = written("q", leading + attention.q.shape[-3:], out)
    d_k = written("k", leading + attention.k.shape[-3:], out)
    d_v = written("v", leading + attention.v.shape[-3:], out)
    tables = [view.name for view in attention.score_mod.arrays] if attention.score_mod else []
    totals = {
        name: clear(call, written(name, targets[name].shape, lse))
        for name in ("bias", "sinks", "alibi_slopes", *tables)
        if name in targets
    }
    if "d_out" not in rows:
        rows["d_out"] = clear(call, temporary(call, out.shape[-1:], out.dtype)).broadcast_to(out.shape)
    each = {f"d_{n}": totals[n].broadcast_to(view.shape) for n, view in attention.each.items() if n in totals}
    for problem, part in attention.problems(rows | {"d_q": d_q}, {"d_k": d_k, "d_v": d_v}, each):
        incoming, outgoing = (part["d_out"], part.get("d_lse")), (part["d_q"], part["d_k"], part["d_v"])
        d_tables = [*map(totals.get, tables), *[part.get("d_alibi_slopes")] * call.has("alibi_slopes")]
        gradients = Gradients(
            problem, *incoming, *outgoing, part.get("d_bias"), totals.get("sinks"), tuple(d_tables)
        )
        call.compute(cpu.differentiate, cuda.differentiate, gradients)
    for source, target in sums:
        sum_into(call, source, target)


_QKV = "q", "k", "v", "qkv", "kv"
ATTENTION = Op(
    "attention",
    plan_attention,
    AttentionOptions,
    # The caches are listed so that `forward` gets to say why they have no gradient.
    Gradient((*_QKV, "alibi_slopes", "bias", "score_mod", "sinks", "k_cache", "v_cache"), backward, forward),
    Autocast(_QKV, "lower"),
)
ATTENTION_BACKWARD = Op("attention_backward", plan_attention_backward, AttentionOptions)
