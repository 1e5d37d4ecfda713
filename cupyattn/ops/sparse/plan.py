"""Checks the arguments of the functions that build and expand sparse indexes."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from ...core import index_checks
from ...core.checks import finite, flag
from ...core.pattern import Budget, Estimate, Groups
from ...core.problem import MAX_LENGTH, SPARSE_BLOCK, Batch, SparseLists
from ...core.views import BOOL, INT32, Shape, View
from ...cpu import sparse as cpu
from ...cuda import sparse as cuda
from ...runtime.call import Call
from ...runtime.registry import NoOptions, Op
from ..attention.operands import SPARSE_NAMES, leading_shape, one_batch_axis, read_qkv, read_sparse_lists
from ..sequences import Form, describe_batch, expect_axes

_MINFERENCE = {"verticals": (30, 30), "slashes": (50, 100)}  # the least count, and the lines forced in


class EstimateOptions(NamedTuple):
    """A count is an option if it is one number, and otherwise an array of the call."""

    form: Form = Form()
    verticals: int | None = None
    slashes: int | None = None
    scale: float | None = None

    def checked(self) -> EstimateOptions:
        return self._replace(
            verticals=None if self.verticals is None else length("verticals", self.verticals),
            slashes=None if self.slashes is None else length("slashes", self.slashes),
            scale=None if self.scale is None else finite("scale", self.scale),
        )


class PatternOptions(NamedTuple):
    q_len: int
    kv_len: int
    causal: bool = False

    def checked(self) -> PatternOptions:
        return PatternOptions(
            length("q_len", self.q_len), length("kv_len", self.kv_len), flag("causal", self.causal)
        )


def gpu_first(arrays: dict[str, Any]) -> dict[str, Any]:
    """A call's first array decides where it runs. Of index arguments, any may be the one on a GPU."""
    leader: dict[str, Any] = {}
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) or getattr(array, "is_cpu", False) is True:
            leader = leader or {name: array}
        elif hasattr(array, "__dlpack_device__"):
            return {name: array, **arrays}
    return {**(leader or {"host": np.empty(0)}), **arrays}


def plan_estimate(call: Call, options: EstimateOptions) -> SparseLists:
    form = options.form
    q, k, _ = read_qkv(call, form)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    leading = leading_shape(q, k, k, form)
    batch = describe_batch(call, form, leading, q, k)
    index_checks.check_batch(batch)
    sequences = (batch.count,) if form.packed else leading or (1,)
    heads = (*sequences, q.shape[-2])

    columns = index_checks.key_columns(batch) if form.packed else None
    q_lens = index_checks.query_lengths(batch) if form.packed else None
    q_len = batch.q_rows if q_lens is None else int(q_lens.max(initial=0))
    kv_len = batch.capacity if columns is None else int((columns[1] - columns[0]).max(initial=0))
    budgets = {
        name: _budget(call, name, count, heads, kv_len)
        for name, count in (("verticals", options.verticals), ("slashes", options.slashes))
    }
    blocks = min(budgets["slashes"].capacity, count_blocks(kv_len))
    index = empty_index(call, (*heads, count_blocks(q_len)), blocks, budgets["verticals"].capacity)
    if not call.computes or not index.block_count.size:
        return index

    each = {view.name: view for view in index}
    each.update({name: b.counts for name, b in budgets.items() if isinstance(b.counts, View)})
    if not form.packed:
        each.update({view.name: view.broadcast_to(sequences + view.shape[-3:]) for view in (q, k)})
    for count, part in one_batch_axis(each, sequences):
        groups = Groups(Batch(**{**vars(batch), "count": count}), causal=True)
        estimate = Estimate(
            *(part.get("q", q.expand_dims(0)), part.get("k", k.expand_dims(0)), scale),
            *(budget._replace(counts=part.get(name, budget.counts)) for name, budget in budgets.items()),
        )
        lists = SparseLists(*[part[name] for name in SPARSE_NAMES])
        call.compute(cpu.list_estimate, cuda.list_estimate, estimate, groups, lists)
    return index


def plan_lines(call: Call, options: PatternOptions) -> SparseLists:
    q_len, kv_len = options.q_len, options.kv_len
    verticals, slashes = read_lines(call, "verticals", "slashes")
    count, heads = verticals.shape[:2]
    groups = Groups(Batch(count, q_len, kv_len), options.causal)
    blocks, columns = min(slashes.shape[2], count_blocks(kv_len)), min(verticals.shape[2], kv_len)
    index = empty_index(call, (count, heads, count_blocks(q_len)), blocks, columns)
    list_lines(call, verticals, slashes, kv_len, groups, index)
    return index


def plan_block_mask(call: Call, options: NoOptions) -> SparseLists:
    mask = expect_axes(call.mask("block_mask"), "batch", "heads", "query_blocks", "key_blocks")
    if max(mask.shape[2:]) > MAX_LENGTH // SPARSE_BLOCK:
        raise ValueError(f"block_mask has shape {mask.shape}, but a sequence has at most 2**24 blocks.")
    index = empty_index(call, mask.shape[:3], mask.shape[3], 0)
    call.compute(cpu.list_blocks, cuda.list_blocks, mask, index)
    return index


def plan_mask(call: Call, options: PatternOptions) -> View:
    q_len, kv_len = options.q_len, options.kv_len
    counts = call.indices(SPARSE_NAMES[0])
    if counts.ndim < 3:
        raise ValueError(f"{counts.name} has shape {counts.shape}, but needs (batch, heads, lists).")
    sequences, heads = counts.shape[:-2], counts.shape[-2]
    lists = read_sparse_lists(call, Batch(0, q_len, kv_len), sequences, heads)
    mask = call.empty("mask", (*sequences, heads, q_len, kv_len), BOOL)
    for _, part in one_batch_axis({view.name: view for view in (*lists, mask)}, sequences):
        piece = SparseLists(*[part[name] for name in SPARSE_NAMES])
        call.compute(cpu.fill_mask, cuda.fill_mask, piece, part["mask"])
    return mask


def list_lines(
    call: Call, verticals: View, slashes: View, limit: int, groups: Groups, index: SparseLists
) -> None:
    """Lines from `limit` on are ignored."""
    if not index.block_count.size:
        return
    call.compute(cpu.list_lines, cuda.list_lines, verticals, slashes, limit, groups, index)


def read_lines(call: Call, *names: str) -> list[View]:
    """Arrays of lines, broadcast to the same sequences and heads."""
    views = [expect_axes(call.indices(name), "batch", "heads", "lines") for name in names]
    shared = [next((v.shape[axis] for v in views if v.shape[axis] != 1), 1) for axis in (0, 1)]
    for view in views:
        if view.shape[2] >= MAX_LENGTH:
            raise ValueError(
                f"the number of {view.name} is {view.shape[2]}, but must be from 0 to 2**30 - 1."
            )
    return [view.broadcast_to((*shared, view.shape[2]), "(batch, heads, lines)") for view in views]


def empty_index(call: Call, lists: Shape, blocks: int, columns: int) -> SparseLists:
    shapes = lists, (*lists, blocks), lists, (*lists, columns)
    return SparseLists(*[call.empty(n, shape, INT32) for n, shape in zip(SPARSE_NAMES, shapes, strict=True)])


def count_blocks(tokens: int) -> int:
    return -(-tokens // SPARSE_BLOCK)


def length(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but is {type(value).__name__}.")
    if not 0 <= int(value) < MAX_LENGTH:
        raise ValueError(f"{name} is {value}, but must be from 0 to 2**30 - 1.")
    return int(value)


def _budget(call: Call, name: str, count: Any, heads: Shape, kv_len: int) -> Budget:
    counts: View | int
    if call.has(name):
        view = call.indices(name)
        index_checks.check_range(view, 0, MAX_LENGTH - 1, "it is a number of lines")
        counts = view.broadcast_to(heads, "(batch, heads)")
        most = int(view.numpy().max(initial=0)) if view.on_host else kv_len
    else:
        counts = most = length(name, count)
    least, forced = _MINFERENCE[name]
    return Budget(counts, least, forced, min(max(most, least), kv_len))


ESTIMATE = Op("estimate", plan_estimate, EstimateOptions)
LINES = Op("lines", plan_lines, PatternOptions)
BLOCK_MASK = Op("block_mask", plan_block_mask)
MASK = Op("mask", plan_mask, PatternOptions)
