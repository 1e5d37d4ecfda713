"""The op of attention with its gradient rule, and the planner of its backward pass."""

from __future__ import annotations

import math
from typing import Any

from ...core.arrays import Array
from ...core.environment import loaded
from ...core.problem import Gradients, Problem
from ...core.tracing import most
from ...core.views import View, sum_dtype
from ...cpu.attention import backward as cpu
from ...cuda.attention import backward as cuda
from ...runtime.call import Call
from ...runtime.entry import run
from ...runtime.registry import Arrays, Autocast, Gradient, Op
from ..summation import clear, step, sum_into, temporary
from .operands import as_seq_heads_dim, unpack
from .options import AttentionOptions
from .plan import Attention, Views, plan_attention

_SPARE_BYTES = 32 << 20  # for staged gradients, beyond the size of their arrays


def forward(arrays: Arrays, options: AttentionOptions, wrt: tuple[str, ...]) -> tuple[Any, tuple[Array, ...]]:
    form = options.form
    if form.keys != ("packed" if form.packed else "dense"):
        raise NotImplementedError(
            f"{wrt[0]} requires a gradient, but attention over a cache has none, because the cache may be "
            "overwritten before the backward pass. Train on dense or packed keys, or use torch.no_grad()."
        )
    refuse_eight_bits(arrays, options, wrt)
    may_be_huge = arrays.get("bias") is not None or options.score_mod is not None
    saving = options._replace(return_lse=True, with_remainder=may_be_huge)
    saved = run(ATTENTION, arrays, saving)
    if options.with_remainder:  # this call is itself the forward pass of a transform
        return saved, saved
    return saved[:2] if options.return_lse else saved[0], saved


def refuse_eight_bits(arrays: Arrays, options: AttentionOptions, wrt: tuple[str, ...]) -> None:
    float8 = "float8" in str(getattr(next(iter(arrays.values())), "dtype", ""))
    if wrt and (options.precision or float8):
        what = f"precision={options.precision!r}" if options.precision else "a float8 q"
        raise NotImplementedError(
            f"{wrt[0]} requires a gradient, but attention with {what} has none. Train in 16 bits, or use "
            "torch.no_grad()."
        )


def backward(
    arrays: Arrays, options: AttentionOptions, wrt: tuple[str, ...], saved: tuple[Array, ...],
    grad_out: Array, grad_lse: Array = None, *_: Array,
) -> tuple[Array, ...]:  # fmt: skip
    """`saved` is `(out, lse)`, and with a bias or a score function the lse's remainder.

    Without a remainder it may be the state of more keys than these, and then this is their share.
    """
    torch = loaded.torch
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
    """Back ends write dQ, dK and dV for each sequence, and add to the other gradients.

    Those of an array that sequences share are written for a few sequences at a time, and added to a total.
    """
    form, out, lse = attention.form, rows["out"], rows["lse"]
    targets = unpack(wanted)
    if not form.packed:
        targets |= {name: as_seq_heads_dim(targets[name], form.layout) for name in "qkv" if name in targets}
    count = 1 if form.packed else math.prod(attention.sequences)
    qkv = {"q": attention.q, "k": attention.k, "v": attention.v}
    staged = {
        name: view
        for name, view in qkv.items()
        if name not in targets or targets[name].size != count * math.prod(view.shape[-3:])
    }
    tables = [view.name for view in attention.score_mod.arrays] if attention.score_mod else []
    totals = {
        name: clear(call, view if view.dtype == lse.dtype else temporary(call, view.shape, lse.dtype))
        for name in (*staged, "bias", "sinks", "alibi_slopes", *tables)
        if (view := targets.get(name))
    }
    if "d_out" not in rows:
        rows["d_out"] = clear(call, temporary(call, out.shape[-1:], out.dtype)).broadcast_to(out.shape)
    each = {f"d_{n}": totals[n].broadcast_to(view.shape) for n, view in attention.each.items() if n in totals}
    keys: Views = {}
    for name in qkv:
        if name in targets:
            (rows if name == "q" else keys)[f"d_{name}"] = totals.get(name, targets[name])

    def describe(problem: Problem, part: Views, stages: Views) -> Gradients:
        d_q, d_k, d_v = (stages.get(name) or part[f"d_{name}"] for name in qkv)
        d_tables = (*map(totals.get, tables), *[part.get("d_alibi_slopes")] * call.has("alibi_slopes"))
        d_bias, d_sinks = part.get("d_bias"), totals.get("sinks")
        return Gradients(problem, part["d_out"], part.get("d_lse"), d_q, d_k, d_v, d_bias, d_sinks, d_tables)

    def takes_cycles(problem: Problem, part: Views) -> bool:
        if call.program is None or staged:
            return False
        return cuda.takes_cycles(describe(problem, part, {}), call.program.target)

    limit = _most_sequences(attention, [*staged.values()])
    for problem, part in attention.problems(rows, keys, each, limit, takes_cycles):
        with step(call):
            stages = {name: temporary(call, part[name].shape, out.dtype) for name in staged}
            call.compute(cpu.differentiate, cuda.differentiate, describe(problem, part, stages))
            for name, stage in stages.items():
                if name in totals:
                    sum_into(call, stage, part[f"d_{name}"].without_broadcast(0), adds=True)
    for name, total in totals.items():
        if total.dtype != targets[name].dtype:
            sum_into(call, total, targets[name])


def _most_sequences(attention: Attention, staged: list[View]) -> int | None:
    """That one problem may have, so that its staged gradients take little more room than their arrays."""
    if not staged or attention.form.packed or (attention.sinks and attention.sinks.ndim > 1):
        return None
    # dQ is summed in an accumulator of twice its size.
    staged = [*staged, *[attention.q] * 2 * any(view is attention.q for view in staged)]
    room = sum(view.without_broadcast(*range(view.ndim)).size for view in staged)
    room += _SPARE_BYTES // attention.q.dtype.itemsize
    return most(room // most(sum(math.prod(view.shape[-3:]) for view in staged), 1), 1)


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
