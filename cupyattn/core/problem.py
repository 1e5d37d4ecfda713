"""The checked description of an attention call, which both back ends take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .views import View

if TYPE_CHECKING:
    from ..mods.graph import Graph

SPARSE_BLOCK = 64  # the query rows that share a sparse list, and the keys in one of its blocks
MAX_LENGTH = 2**30  # of any sequence, so that sums of two positions fit the kernels' 32-bit integers

State = tuple[View, View]  # (out, lse)
Side = tuple[View, View, View | None, View | None]  # a state, and its gradients if they are wanted
Incoming = tuple[View | None, View | None]  # the gradients of a state; None stands for zeros


class SparseLists(NamedTuple):
    """With R = ceil(Lq / 64), or more: counts are (B, H, R) and lists are (B, H, R, capacity)."""

    block_count: View
    block_offset: View
    column_count: View
    column_index: View


class Dropout(NamedTuple):
    rate: float
    seed: View  # int64, one for each sequence of the whole call
    first_head: int = 0


class Mod(NamedTuple):
    """A score or mask function, with the arrays and the numbers that its graph refers to.

    On the host the numbers are Python's. On the GPU each is a view whose address is the number's bits: those
    of a float32, or of a float64 if q is, or an integer's two's complement. So one plan serves all values.
    """

    graph: Graph
    arrays: tuple[View, ...] = ()
    numbers: tuple[Any, ...] = ()


@dataclass
class Batch:
    """Where each of `count` sequences has its queries and its keys.

    Sequence b's queries are q[b], or with `q_offsets` the rows q[0, q_offsets[b] : q_offsets[b + 1]].

    Its keys are the columns [start, end) of a row of `capacity` columns. Column c is k[b, c]; with
    `kv_offsets` it is k[0, c]; with `page_table` it is k[page_table[b, c // page_size], c % page_size].

    ====================  ==================================================================
    none of the below     [0, capacity)
    `kv_offsets`          [kv_offsets[b], kv_offsets[b + 1]); with a table, as many from 0
    `kv_lens`             [0, kv_lens[b] + appended)
    with `kv_starts`      [kv_starts[b], kv_lens[b] + appended), or to the capacity
    with `right_aligned`  [capacity - kv_lens[b], capacity)
    ====================  ==================================================================
    """

    count: int
    q_rows: int  # of each sequence, or of all together if they are packed
    capacity: int
    q_offsets: View | None = None
    kv_offsets: View | None = None
    kv_lens: View | None = None
    kv_starts: View | None = None
    appended: int = 0
    right_aligned: bool = False
    page_table: View | None = None
    pages: int = 0
    page_size: int = 1


@dataclass
class Problem:
    """Options act in the order of the fields. Query i of a sequence sits at position Lk - Lq + i."""

    batch: Batch
    q: View  # (B, Lq, H, D), or (1, Tq, H, D) if packed
    k: View  # (B, Lk, Hkv, D), (1, Tk, Hkv, D) if packed, or (pages, page_size, Hkv, D)
    v: View  # likewise, with Dv
    out: View  # like q, with Dv; 16-bit if q is float8
    lse: View | None  # like out, without Dv
    scale: float
    softcap: float | None = None
    # (B, H, Lq, capacity), by key position. For the GPU's kernels of short sequences, the first length may
    # be a divisor of B, after which the entries repeat.
    bias: View | None = None
    score_mod: Mod | None = None  # ALiBi and then the user's function, where the bias is not -inf
    mask: View | None = None  # like bias
    mask_mod: Mod | None = None
    left: int = MAX_LENGTH  # key j is visible from position p if p - left <= j <= p + right
    right: int = MAX_LENGTH
    sinks: View | None = None  # (H,) or (B, H)
    sparse: SparseLists | None = None
    dropout: Dropout | None = None
    # Float8 arrays hold value / scale. A plain number for Q or K is part of `scale`.
    q_scales: View | None = None  # (B, Hkv)
    k_scales: View | None = None
    v_scales: View | None = None
    v_scale: float = 1.0
    may_quantise: bool = False  # 16-bit q, k and v, to eight bits
    invariant: bool = False
    # Like lse: what rounding took from it, which beside a huge bias is all of log(sum). The GPU's backward
    # pass gets it whenever there is a bias or a user's score function, except in ring attention.
    lse_remainder: View | None = None
    # To dropout and to the functions, sequence i is number first_sequence + i * sequence_step of the call.
    first_sequence: int = 0
    sequence_step: int = 1

    @property
    def group(self) -> int:
        """The query heads per KV head."""
        return self.q.shape[2] // self.k.shape[2]


@dataclass
class Gradients:
    """The backward pass of a problem that is not paged, whose `out` and `lse` hold the forward results.

    A back end writes all of `d_q`, `d_k` and `d_v`, with zeros for padding. They are contiguous on their last
    axis and never broadcast. It adds to `d_bias`, `d_sinks` and `d_tables`, which have the dtype of `lse`,
    and sums over their axes that have stride 0.
    """

    problem: Problem
    d_out: View  # like out, with any strides
    d_lse: View | None
    d_q: View
    d_k: View
    d_v: View
    d_bias: View | None = None
    d_sinks: View | None = None
    d_tables: tuple[View | None, ...] = ()  # for each of `score_mod.arrays`
