"""The gradient rule of dense, ragged and sparse attention, and the planner of its backward pass."""

from __future__ import annotations

import math
import sys
from typing import Any

from .arrays import Array
from .attention_plan import Attention, Views, plan_attention
from .call import Call
from .cpu import attention_backward as cpu
from .cuda import backward as cuda
from .entry import run
from .gradients import RULES, Arrays, Function, Rule
from .operands import SPARSE_NAMES, as_seq_heads_dim, unpack
from .options import NO_EXTRAS, Extras, flag
from .problem import Gradients
from .sequences import Form
from .summation import clear, sum_into, temporary
from .views import Shape, View, sum_dtype


def add_gradients(*functions: Function) -> None:
    """Let `vjp` take these functions, which run `plan_attention`."""
    others = RULES[plan_attention].functions if plan_attention in RULES else ()
    # The caches are listed so that `forward` gets to say why they have no gradient.
    parameters = ("q", "k", "v", "qkv", "kv", "bias", "sinks", "k_cache", "v_cache")
    RULES[plan_attention] = Rule(forward, backward, parameters, (*others, *functions))


def forward(arrays: Arrays, options: tuple, wrt: tuple[str, ...]) -> tuple[Any, tuple[Array, ...]]:
    """`options` are those of `plan_attention`."""
    form, return_lse = options[0], flag("return_lse", options[5])
    if form.keys != ("packed" if form.packed else "dense"):
        raise NotImplementedError(
            f"{wrt[0]} requires a gradient, but attention over a cache has none, because the cache may be "
            "overwritten before the backward pass. Train on dense or packed keys, or use torch.no_grad()."
        )
    extras = options[6:]
    if arrays.get("bias") is not None:
        extras = ((extras[0] if extras else NO_EXTRAS)._replace(with_remainder=True),)
    saved = run(plan_attention, arrays, *options[:5], True, *extras)
    return saved[:2] if return_lse else saved[0], saved


def backward(
    arrays: Arrays, options: tuple, wrt: tuple[str, ...], saved: tuple[Array, ...], grad_out: Array,
    grad_lse: Array = None,
) -> tuple[Array, ...]:  # fmt: skip
    """`saved` is `(out, lse)`, and with a bias the lse's remainder.

    Without a bias it may be the state of more keys than these, and then this is their share.
    """
    extras = options[6] if len(options) > 6 else NO_EXTRAS
    torch = sys.modules.get("torch")
    if extras.deterministic or (torch and torch.are_deterministic_algorithms_enabled()):
        extras = extras._replace(invariant=True)
    results = {"saved_out": saved[0], "saved_lse": saved[1], "grad_out": grad_out, "grad_lse": grad_lse}
    if len(saved) > 2:
        results["saved_remainder"] = saved[2]
    return run(plan_attention_backward, arrays | results, *options[:5], extras, wrt)


def plan_attention_backward(
    call: Call, form: Form, scale: Any, softcap: Any, causal: Any, window: Any, extras: Extras,
    wrt: tuple[str, ...],
) -> tuple[View, ...]:  # fmt: skip
    attention = Attention(call, form, scale, softcap, causal, window, extras)
    rows = _read_results(call, attention)
    wanted = {view.name: call.empty(view.name, view.shape, view.dtype) for view in map(call.array, wrt)}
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
    if call.has("bias"):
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
    added_to = call.has(SPARSE_NAMES[0]) and not attention.invariant
    d_k, d_v = (
        clear(call, written(name, shape, lse)) if added_to else written(name, shape, out)
        for name, shape in (("k", leading + attention.k.shape[-3:]), ("v", leading + attention.v.shape[-3:]))
    )
    d_bias, d_sinks = (
        clear(call, written(name, targets[name].shape, lse)) if name in targets else None
        for name in ("bias", "sinks")
    )
    if "d_out" not in rows:
        rows["d_out"] = clear(call, temporary(call, out.shape[-1:], out.dtype)).broadcast_to(out.shape)
    each = {"d_bias": d_bias.broadcast_to(attention.each["bias"].shape)} if d_bias else {}
    for problem, part in attention.problems(rows | {"d_q": d_q}, {"d_k": d_k, "d_v": d_v}, each):
        incoming, outgoing = (part["d_out"], part.get("d_lse")), (part["d_q"], part["d_k"], part["d_v"])
        gradients = Gradients(problem, *incoming, *outgoing, part.get("d_bias"), d_sinks)
        call.compute(cpu.differentiate, cuda.differentiate, gradients)
    for source, target in sums:
        sum_into(call, source, target)
