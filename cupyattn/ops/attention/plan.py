"""Checks the arguments of any attention call, and describes it to a back end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core import index_checks
from ...core.arrays import adopt
from ...core.problem import Dropout, Mod, Problem, SparseLists
from ...core.tracing import least
from ...core.views import (
    BFLOAT16,
    BYTE,
    FLOAT8,
    FLOAT16,
    FLOATS,
    INT64,
    Buffer,
    Shape,
    View,
    contiguous_strides,
    sum_dtype,
)
from ...cpu.attention import forward as cpu_attention
from ...cpu.attention.scores import check_function_indices
from ...cuda.attention import forward as cuda_attention
from ...mods.window import split_off_window
from ...runtime.call import Call
from ..sequences import describe_batch
from .mods import read_mod
from .operands import (
    SPARSE_NAMES,
    cyclic_batch_axis,
    in_pieces,
    leading_shape,
    one_batch_axis,
    read_qkv,
    read_sparse_lists,
)
from .options import AttentionOptions

Views = dict[str, View]


def plan_attention(call: Call, options: AttentionOptions) -> View | tuple[View, ...]:
    """The planner behind every attention function."""
    problems, result = describe_attention(call, options)
    for problem in problems:
        attend(call, problem)
    return result


def attend(call: Call, problem: Problem) -> None:
    call.compute(cpu_attention.attend, cuda_attention.attend, problem)


def describe_attention(
    call: Call, options: AttentionOptions
) -> tuple[list[Problem], View | tuple[View, ...]]:
    """Checks every argument and writes nothing. Returns the work to do, and the call's result."""
    attention = Attention(call, options)
    out = call.output("out", attention.out_axes.shape, attention.out_dtype())
    rows = {"out": attention.out_axes.in_order(out)}
    results = [out]
    for name in ["lse"] * options.return_lse + ["lse_remainder"] * options.with_remainder:
        results.append(call.output(name, attention.lse_axes.shape, sum_dtype(out.dtype)))
        rows[name] = attention.lse_axes.in_order(results[-1])
    has_work = call.computes and any(view.size for view in rows.values())

    def takes_cycles(problem: Problem, part: Views) -> bool:
        return call.program is not None and cuda_attention.takes_cycles(problem, call.program.target)

    parts = attention.problems(rows, {}, {}, takes_cycles=takes_cycles) if has_work else ()
    return [problem for problem, _ in parts], tuple(results) if options.return_lse else out


class ResultAxes(NamedTuple):
    """How the caller sees a result that back ends know as (..., seq, heads) or (..., seq, heads, dim)."""

    shape: Shape
    leading: int  # the number of leading axes
    heads_first: bool
    absent: int | None  # which of the next two axes the arguments did not have

    def in_order(self, view: View) -> View:
        view = view if self.absent is None else view.expand_dims(self.leading + self.absent)
        return view.moveaxis(self.leading, self.leading + 1) if self.heads_first else view


class Attention:
    """The checked inputs of a call, or of its backward pass.

    The call's arrays are those that `read_qkv` and `describe_batch` read, the four of SPARSE_NAMES,
    alibi_slopes, bias, mask, sinks, seed, q_scale, k_scale, v_scale, and those that `read_mod` reads.
    """

    def __init__(self, call: Call, options: AttentionOptions) -> None:
        self.call, self.options, self.form = call, options, options.form
        form = options.form
        self.q, self.k, self.v = q, k, v = read_qkv(call, form, float8_queries=not call.has(SPARSE_NAMES[0]))
        leading = leading_shape(q, k, v, form)
        self.heads = q.shape[-2]
        self.left, self.right = options.window_sides()
        self.scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale

        self.batch = describe_batch(call, form, leading, q, k)
        index_checks.check_batch(self.batch, self.left)
        self.sequences = (self.batch.count,) if form.packed else leading
        self.each = self._per_sequence_arrays()  # whose first axes are `sequences`
        each = self.sequences if form.per_sequence and len(self.sequences) == 1 else ()
        self.sinks = self._per_head("sinks", each) if call.has("sinks") else None
        self.scale *= self._float8_scale("q_scale", options.q_scale, q)
        self.scale *= self._float8_scale("k_scale", options.k_scale, k)
        self.v_scale = self._float8_scale("v_scale", options.v_scale, v)
        self.dropout = self._dropout(options.dropout)
        if options.precision:
            self._check_plain_keys("precision")
        self.score_mod = read_mod(call, "score_mod", options.score_mod, q)
        self.mask_mod = read_mod(call, "mask_mod", options.mask_mod, q)
        if self.mask_mod:
            self._take_window_from(self.mask_mod)
        if self.dropout or options.score_mod or options.mask_mod:
            # Never read: its offsets number the sequences, however they are dealt out to problems.
            self.each["order"] = View("", BYTE, self.sequences, contiguous_strides(self.sequences), Buffer(0))
        if call.download and any(mod and mod.arrays for mod in (self.score_mod, self.mask_mod)):
            self._check_function_indices()

        self.out_axes = self._result_axes(leading, form.layout == "hsd", v.shape[-1:])
        self.lse_axes = self._result_axes(leading, form.layout == "hsd" or form.lse_heads_first, ())

    def out_dtype(self) -> np.dtype:
        if self.q.dtype != FLOAT8:
            return self.q.dtype
        return self.call.array("out", (BFLOAT16, FLOAT16)).dtype if self.call.has("out") else BFLOAT16

    def problems(
        self,
        rows: Views,
        keys: Views,
        each: Views,
        most: int | None = None,
        takes_cycles: Callable[[Problem, Views], bool] | None = None,
    ) -> Iterator[tuple[Problem, Views]]:
        """Each with its part of every array. `rows`, such as out and lse, go with q, and `keys` with k.

        A problem has at `most` so many sequences. `takes_cycles` says whether the back end takes one whose
        bias or mask repeats.
        """
        indexed, shared = self.each | each, {}
        for name, view in ({"q": self.q} | rows).items():
            if self.form.packed:
                shared[name] = view.expand_dims(0)
            else:
                indexed[name] = view.broadcast_to(self.sequences + view.shape[-2 if "lse" in name else -3 :])
        for name, view in ({"k": self.k, "v": self.v} | keys).items():
            if self.form.keys == "dense":
                indexed[name] = view.broadcast_to(self.sequences + view.shape[-3:])
            else:
                shared[name] = view.expand_dims(0) if self.form.keys == "packed" else view
        if takes_cycles and len(self.sequences) > 1 and (part := cyclic_batch_axis(indexed, self.sequences)):
            problem = self._problem(self.batch.count, part | shared)
            if takes_cycles(problem, part):
                yield problem, part | shared
                return
        for count, part in in_pieces(one_batch_axis(indexed, self.sequences), most):
            part |= shared
            yield self._problem(count, part), part

    def _problem(self, count: int, part: Views) -> Problem:
        score_mod, order = self.score_mod, part.get("order")
        if score_mod and "alibi_slopes" in part:
            score_mod = score_mod._replace(arrays=(*score_mod.arrays, part["alibi_slopes"]))
        return Problem(
            batch=replace(self.batch, count=count, kv_lens=part.get("kv_lens")),
            q=part["q"],
            k=part["k"],
            v=part["v"],
            out=part["out"],
            lse=part.get("lse"),
            scale=self.scale,
            softcap=self.options.softcap,
            bias=part.get("bias"),
            score_mod=score_mod,
            mask=part.get("mask"),
            mask_mod=self.mask_mod,
            left=self.left,
            right=self.right,
            sinks=self.sinks,
            sparse=SparseLists(*[part[name] for name in SPARSE_NAMES]) if SPARSE_NAMES[0] in part else None,
            dropout=self.dropout,
            q_scales=part.get("q_scale"),
            k_scales=part.get("k_scale"),
            v_scales=part.get("v_scale"),
            v_scale=self.v_scale,
            may_quantise=self.options.precision is not None,
            invariant=self.options.invariant,
            lse_remainder=part.get("lse_remainder"),
            first_sequence=order.offset if order else 0,
            sequence_step=order.strides[0] if order else 1,
        )

    def _per_sequence_arrays(self) -> Views:
        call, batch, sparse = self.call, self.batch, self.call.has(SPARSE_NAMES[0])
        views = {} if batch.kv_lens is None else {"kv_lens": batch.kv_lens}
        if call.has("alibi_slopes"):
            views["alibi_slopes"] = self._per_head("alibi_slopes", self.sequences)
        for name, read in (("bias", call.array), ("mask", call.mask)):
            if not call.has(name):
                continue
            if self.form.packed or self.form.keys == "tokens":
                raise ValueError(
                    f"{name} is only for attention, and for paged_attention and sparse_attention without "
                    f"offsets. Here, write it as a {'score' if name == 'bias' else 'mask'}_mod."
                )
            shape = (*self.sequences, self.heads, batch.q_rows, batch.capacity)
            views[name] = read(name).broadcast_to(shape, "(..., heads, queries, keys)")
        if sparse:
            views |= {view.name: view for view in read_sparse_lists(call, batch, self.sequences, self.heads)}
        return views

    def _per_head(self, name: str, leading: Shape) -> View:
        view = self.call.constants(name)
        if view.shape[-1:] != (self.heads,):
            raise ValueError(
                f"{name} has shape {view.shape}, but needs one value for each of {self.heads} heads."
            )
        return view.broadcast_to((*leading, self.heads))

    def _float8_scale(self, name: str, number: float | None, array: View) -> float:
        """The scale if it is one number. An array is added to `each`, and the number is 1."""
        if number is None and not self.call.has(name):
            return 1.0
        if array.dtype != FLOAT8:
            raise ValueError(f"{name} is only for a float8 array, but {array.name} has dtype {array.dtype}.")
        if number is not None:
            return number
        shape = (*self.sequences, self.k.shape[-2])
        self.each[name] = self.call.constants(name).broadcast_to(shape, "(batch, kv_heads)")
        return 1.0

    def _check_plain_keys(self, option: str) -> None:
        if self.form.keys in ("paged", "tokens") or self.call.has(SPARSE_NAMES[0]):
            raise ValueError(f"{option} is only for dense and ragged attention, with no table and no lists.")

    def _dropout(self, rate: float) -> Dropout | None:
        if not rate:
            return None
        self._check_plain_keys("dropout")
        seed = self.call.word("seed")
        count = self.batch.count
        if self.form.per_sequence and seed.dtype == INT64:
            return Dropout(rate, seed.broadcast_to((count,)), self.form.first_head)
        if seed.dtype != INT64 or seed.size != 1:
            raise ValueError(f"seed has dtype {seed.dtype} and shape {seed.shape}, but must be one int64.")
        return Dropout(rate, seed.restride((count,), (0,)))

    def _take_window_from(self, mask_mod: Mod) -> None:
        left, right, rest = split_off_window(mask_mod.graph)
        self.left = self.left if left is None else least(self.left, left)
        self.right = self.right if right is None else least(self.right, right)
        self.mask_mod = None if rest is None else mask_mod._replace(graph=rest)

    def _check_function_indices(self) -> None:
        """On host copies of the arrays. Only an index that depends on the score needs those of q and k."""
        by_score = self.score_mod is not None and self.score_mod.graph.indexes_by_score()
        unread = {self.v.name} if by_score else {self.q.name, self.k.name, self.v.name}
        arrays = {}
        for name, slot in self.call.slots.items():
            library, arrays[name] = adopt(self.call.objects[slot])
            if library and (name in unread or name == "out" or name.startswith(("saved_", "grad_"))):
                dtype, shape, *_ = library.layout(name, arrays[name])
                arrays[name] = np.broadcast_to(np.zeros((), dtype), shape)
            elif library:
                arrays[name] = library.to_numpy(arrays[name])
        on_host = Attention(Call(arrays), self.options)
        for problem, _ in on_host.problems({"out": on_host.q}, {}, {}) if self.heads else ():
            check_function_indices(problem)

    def _result_axes(self, leading: Shape, heads_first: bool, dim: Shape) -> ResultAxes:
        axes = [self.heads, self.q.shape[-3]] if heads_first else [self.q.shape[-3], self.heads]
        absent = None
        if self.form.keys == "tokens":
            absent = int(heads_first)
        elif self.call.has("k") and all(
            self.call.array(name, (*FLOATS, FLOAT8)).ndim == 2 for name in "qkv" if self.call.has(name)
        ):
            absent = int(not heads_first)
        if absent is not None:
            del axes[absent]
        return ResultAxes((*leading, *axes, *dim), len(leading), heads_first, absent)
