"""Reads the index arguments that say where each sequence's queries and keys are."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ..core.problem import MAX_LENGTH, Batch
from ..core.views import Shape, View
from ..runtime.call import Call


class Form(NamedTuple):
    """How a function lays out its arguments.

    The fields from `lse_heads_first` to `kv_len` serve the stand-ins.
    """

    keys: Literal["dense", "packed", "paged", "tokens"] = "dense"
    packed: bool = False  # whether the queries are, under q_offsets
    layout: str = "shd"
    lse_heads_first: bool = False
    appended: int = 0  # keys that kv_lens does not count yet
    table_end: int | None = None  # the column at which every row of a right-aligned table ends
    kv_len: int | None = None  # of every paged sequence, in place of kv_lens
    keys_only: bool = False  # the function takes no values
    per_sequence: bool = False  # the seed and the sinks may differ by sequence, as under torch.vmap
    first_head: int = 0  # the number that dropout gives to head 0, where ranks share out the heads

    def checked(self) -> Form:
        if self.layout not in ("shd", "hsd"):
            raise ValueError(f"layout is {self.layout!r}, but must be 'shd' or 'hsd'.")
        return self


def describe_batch(call: Call, form: Form, leading: Shape, q: View, k: View) -> Batch:
    """From q_offsets, kv_offsets, kv_lens, kv_starts and page_table or token_table, as far as given.

    `q` and `k` have the axes (..., seq, heads, dim), and `leading` is the batch's shape unless it is packed.
    """
    batch = Batch(count=math.prod(leading), q_rows=q.shape[-3], capacity=k.shape[-3], appended=form.appended)
    if form.packed:
        batch.q_offsets = _offsets(call, "q_offsets")
        batch.count = batch.q_offsets.shape[0] - 1
        leading = (batch.count,)

    def one_per_sequence(view: View, length: int = batch.count) -> View:
        if view.shape[0] != length:
            source = ("q_offsets describes" if form.packed else f"{q.name} has") + f" {batch.count}"
            raise ValueError(
                f"{view.name} has shape {view.shape}, but {source} sequences, so it needs {length}."
            )
        return view

    if call.has("kv_offsets"):
        batch.kv_offsets = one_per_sequence(_offsets(call, "kv_offsets"), batch.count + 1)
    elif form.keys == "packed":
        batch.kv_offsets = batch.q_offsets
    elif form.keys == "dense" and not form.packed:
        if call.has("kv_lens"):
            batch.kv_lens = call.indices("kv_lens").broadcast_to(leading, "the leading axes")
    elif form.kv_len is None:
        batch.kv_lens = one_per_sequence(expect_axes(call.indices("kv_lens"), "batch"))
    if call.has("kv_starts"):
        batch.kv_starts = one_per_sequence(expect_axes(call.indices("kv_starts"), "batch"))

    if form.keys in ("paged", "tokens"):
        name = "page_table" if form.keys == "paged" else "token_table"
        table = one_per_sequence(expect_axes(call.indices(name), "batch", "entries"))
        if form.table_end is not None:
            if not 0 <= form.table_end <= table.shape[1]:
                raise ValueError(
                    f"{name} has shape {table.shape}, so no row can end at column {form.table_end}."
                )
            table, batch.right_aligned = table.narrow(1, 0, form.table_end), True
        batch.page_table, batch.pages, batch.page_size = table, k.shape[0], max(k.shape[1], 1)
        batch.capacity = min(
            table.shape[1] * k.shape[1], MAX_LENGTH - 1 if form.kv_len is None else form.kv_len
        )
    elif form.keys == "dense" and form.packed:
        one_per_sequence(k)

    for view, lengths in ((q, (batch.count, *q.shape[-3:-1])), (k, (k.shape[-3], batch.pages // 2))):
        if any(length >= MAX_LENGTH for length in lengths):
            raise ValueError(
                f"{view.name} has shape {view.shape}, but the limits are 2**30 - 1 rows, "
                "as many sequences and heads, and 2**31 - 1 pages."
            )
    return batch


def expect_axes(view: View, *axes: str) -> View:
    if view.ndim != len(axes):
        raise ValueError(f"{view.name} has shape {view.shape}, but needs the axes ({', '.join(axes)}).")
    return view


def _offsets(call: Call, name: str) -> View:
    view = call.indices(name)
    if view.ndim != 1 or view.size == 0:
        raise ValueError(f"{name} has shape {view.shape}, but needs (batch + 1,): running totals from 0.")
    return view
