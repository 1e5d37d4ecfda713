"""Contiguous copies of a paged cache, for a Hopper prefill that reads each key very often.

Gathering small pages, or widening float8, costs that kernel a fifth of its time. A copy does either once.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ...core.problem import Batch, Problem
from ...core.tracing import computed, most
from ...core.views import INT32, VECTOR_BYTES, View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from ..batch import batch_values
from .params import Lengths, strided

_WARPS = 8  # as in attention/forward/copy_pages.cu
_FEWEST_USES = 4096  # of each key
_SPARE_BYTES = 32 << 20  # that the copies may take beyond the size of q and out


def pays(problem: Problem) -> bool:
    """The table's width stands for the lengths, so the memory's limit also rules out mostly empty tables."""
    batch, q, k, v = problem.batch, problem.q, problem.k, problem.v
    queries = batch.q_rows // most(batch.count, 1) if batch.q_offsets else batch.q_rows
    row_bytes = k.shape[2] * (k.shape[3] + v.shape[3]) * q.dtype.itemsize
    sizes = batch.count, queries, batch.capacity, problem.left + problem.right
    return bool(computed(_pays, *sizes, problem.group, row_bytes))


def _pays(count: int, queries: int, keys: int, window: int, group: int, row_bytes: int) -> bool:
    uses = min(queries, keys, window) * group
    copies, q_and_out = count * keys * row_bytes, count * queries * group * row_bytes
    return uses >= _FEWEST_USES and 0 < copies <= q_and_out + _SPARE_BYTES


def on_copies(program: Program, problem: Problem, lengths: Lengths) -> Problem:
    """The problem with K and V in scratch, in the dtype of q. Their scales still apply."""
    batch, dtype = problem.batch, problem.q.dtype
    k, v = (
        program.scratch((batch.count, batch.capacity, *x.shape[2:]), dtype) for x in (problem.k, problem.v)
    )
    kv_lens = program.scratch((batch.count,), INT32)
    sequence_blocks = -(-batch.capacity // _WARPS)
    values = {
        "batch": batch_values(batch),
        "k": _copied_array(problem.k, k),
        "v": _copied_array(problem.v, v),
        "lengths": kv_lens,
        "sequence_blocks": divisor(sequence_blocks),
        "kv_heads": k.shape[2],
        "left": problem.left,
        "min_queries": lengths.shortest,
    }
    kernel = Kernel.of("attention/forward/copy_pages.cu", "copy_pages", STORED=problem.k.dtype, TARGET=dtype)
    program.launch(kernel, batch.count * (1 + sequence_blocks), 32 * _WARPS, values)
    contiguous = Batch(batch.count, batch.q_rows, batch.capacity, batch.q_offsets, kv_lens=kv_lens)
    return replace(problem, batch=contiguous, k=k, v=v)


def _copied_array(cache: View, copy: View) -> dict[str, Any]:
    chunks = copy.shape[3] * copy.dtype.itemsize // VECTOR_BYTES
    return {"cache": strided(cache), "copy": strided(copy), "chunks": divisor(chunks)}
