"""Copies of arrays whose rows are not whole aligned 16-byte pieces, for calls that are bound by arithmetic.

The fast kernels take only such rows. A copy's added columns are zeros, which change no product.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...core.problem import Gradients, Problem
from ...core.tracing import computed, most
from ...core.views import FLOAT8, VECTOR_BYTES, View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from ..rows import launch_thread_groups, vector_width
from . import prefill_sm90
from .params import has_half_chunks, has_vector_rows

_THREADS = 256
_ROWS = 8  # of a thread, as in rowwise/copy.cu
_FEWEST_USES = 256  # of each query and each key
_FEWEST_USES_IF_GATHERED = 4096  # where Hopper's kernels can read the rows in place
_FEWEST_PAIRS = 1 << 16  # for each multiprocessor; with fewer, the launches would cost more than they save


def pays(problem: Problem, target: Target) -> bool:
    batch = problem.batch
    if batch.page_table or problem.k.dtype == FLOAT8 or not problem.v.size or has_vector_rows(problem):
        return False
    count = most(batch.count, 1)
    queries = batch.q_rows // count if batch.q_offsets else batch.q_rows
    keys = batch.capacity // count if batch.kv_offsets else batch.capacity
    streams = count * problem.k.shape[2]
    gathers = has_half_chunks(problem) and prefill_sm90.takes_dtype(problem, target)
    fewest_uses = _FEWEST_USES_IF_GATHERED if gathers else _FEWEST_USES
    return bool(computed(_is_heavy, streams, queries * problem.group, keys, fewest_uses, target.processors))


def _is_heavy(streams: int, rows: int, keys: int, fewest_uses: int, processors: int) -> bool:
    return min(rows, keys) >= fewest_uses and streams * rows * keys >= _FEWEST_PAIRS * processors


@contextlib.contextmanager
def forward(program: Program, problem: Problem) -> Iterator[Problem]:
    """The problem on copies, if that pays. The output is copied back at the end."""
    if not pays(problem, program.target):
        yield problem
        return
    with _copied_out(program, problem.out) as out:
        yield _with_copies(program, problem, out)


@contextlib.contextmanager
def backward(program: Program, gradients: Gradients) -> Iterator[Gradients]:
    """Likewise, with the gradients of q, k and v."""
    problem = gradients.problem
    if not pays(problem, program.target):
        yield gradients
        return
    with (
        _copied_out(program, gradients.d_q) as d_q,
        _copied_out(program, gradients.d_k) as d_k,
        _copied_out(program, gradients.d_v) as d_v,
    ):
        problem = _with_copies(program, problem, copy_in(program, problem.out))
        d_out = copy_in(program, gradients.d_out)
        yield replace(gradients, problem=problem, d_out=d_out, d_q=d_q, d_k=d_k, d_v=d_v)


def copy_in(program: Program, view: View) -> View:
    """The view itself, if its rows are aligned. What it repeats is copied once."""
    if view.vectorizes():
        return view
    source = view.without_broadcast(0, 2)
    target = _padded_like(program, source)
    _copy(program, source, target)
    return target.broadcast_to((*view.shape[:3], target.shape[3]))


def _with_copies(program: Program, problem: Problem, out: View) -> Problem:
    q, k, v = (copy_in(program, view) for view in (problem.q, problem.k, problem.v))
    return replace(problem, q=q, k=k, v=v, out=out)


@contextlib.contextmanager
def _copied_out(program: Program, view: View) -> Iterator[View]:
    source = view if view.vectorizes() else _padded_like(program, view)
    yield source
    if source is not view:
        _copy(program, source, view)


def _padded_like(program: Program, view: View) -> View:
    piece = VECTOR_BYTES // view.dtype.itemsize
    shape = *view.shape[:3], -(-view.shape[3] // piece) * piece
    return program.scratch(shape, view.dtype)._replace(name=view.name)


def _copy(program: Program, source: View, target: View) -> None:
    width = vector_width((source, target))
    rows = -(-target.size // (target.shape[3] * _ROWS))
    kernel = Kernel.of("rowwise/copy.cu", "copy_rows", ELEMENT=source.dtype, WIDTH=width)
    values = {"columns": source.shape[3], "row_step": rows}
    operands = {"source": source, "target": target}
    launch_thread_groups(
        program, kernel, _THREADS, operands, 3, values, target.shape[3] // width, most_rows=rows
    )
