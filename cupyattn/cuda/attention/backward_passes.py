"""What the backward kernels share: the passes around them, and attention/backward/params.cuh."""

from __future__ import annotations

import math
from typing import Any

from ...core.problem import MAX_LENGTH, Gradients, Problem
from ...core.views import INT32, View, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor, per_head
from ...jit.tensor_map import mappable
from . import params
from .params import Lengths, Packing, strided

_THREADS = 256
_FEWEST_STEPS = 4  # of a split, or loading its keys and storing its gradients would take most of its time
_MOST_SPLITS = 32
_MOST_SPARSE_SPLITS = 512  # these share their sums, so they cost no memory
_TAIL_ROUNDS = 3  # of tiles; with two, the longest of them would only just finish with the rest
_ALTERNATING = 4  # spaces out a head's tiles in time, so that they seldom wait on the semaphore


class Passes:
    """For a main kernel whose tiles of scores are `rows` queries by `keys` keys.

    It adds to the dQ accumulator in the order of `interleaved_sum` if `interleaved`, or else row by row.
    Call `before`, launch that kernel on `blocks` blocks with `values()`, and call `after`.
    """

    def __init__(
        self,
        program: Program,
        gradients: Gradients,
        rows: int,
        keys: int,
        resident_blocks: int,
        interleaved: bool = False,
    ) -> None:
        problem = gradients.problem
        self.program, self.gradients, self.problem, self.tile_rows = program, gradients, problem, rows
        self.interleaved = interleaved
        outer, length, heads, _ = problem.q.shape
        dims = params.widths(problem)
        # The threads that share a row.
        self.lanes = 8 if interleaved or dims.widest <= 64 else 16 if dims.widest <= 128 else 32
        tiles = _most_key_tiles(problem, MAX_LENGTH if problem.sparse else keys) * problem.k.shape[2]
        self.splits = (
            _sparse_splits(problem, rows)
            if problem.sparse
            else _splits(problem, rows, tiles, resident_blocks)
        )
        self.adds_splits = self.splits > 1 and not problem.sparse
        tiles *= self.splits
        steps = -(-length // rows) * problem.group
        if max(outer * length * heads, math.prod(problem.k.shape[:3]), tiles, steps) >= MAX_LENGTH:
            raise ValueError(
                f"q has shape {problem.q.shape} and k {problem.k.shape}, but for gradients each must have "
                "fewer than 2**30 rows in all heads together."
            )
        self.tiles, self.blocks = tiles, min(tiles, resident_blocks)
        self.uses_semaphores = problem.invariant and not problem.sparse
        varies = problem.batch.q_offsets or problem.batch.kv_lens or problem.sparse or _has_window(problem)
        self.counter = program.scratch((1,), INT32) if varies or self.uses_semaphores else None

        real, shape = sum_dtype(problem.q.dtype), (outer, heads, length)
        self.rows = {
            "shifts": program.scratch(shape, real),
            "deltas": program.scratch(shape, real),
            "sums": program.scratch((-(-math.prod(shape) // 8) * 8, -(-dims.dim // 32) * 32), real),
            "semaphores": program.scratch(shape, INT32) if self.uses_semaphores else None,
            "order": self.row_order(problem.q),
        }
        # A broadcast gradient, such as that of a sum, would otherwise rule out the fast kernels.
        d_out = gradients.d_out
        self.copies_d_out = not mappable(d_out) and d_out.size > 0
        self.d_out = program.scratch(d_out.shape, d_out.dtype) if self.copies_d_out else d_out
        self.d_k, self.d_v = self._per_split(gradients.d_k), self._per_split(gradients.d_v)

    def row_order(self, view: View) -> dict[str, int]:
        """The `RowOrder` of scratch for each row of q, or of k."""
        _, length, heads, _ = view.shape
        return {"sequence_rows": 0 if self.problem.batch.q_offsets else heads * length, "head_rows": length}

    def values(self) -> dict[str, Any]:
        problem = self.problem
        return {
            "attention": params.values(problem, Packing.of(problem, self.tile_rows, 1), Lengths()),
            **{name: strided(getattr(self, name)) for name in ("d_out", "d_k", "d_v")},
            "d_bias": strided(self.gradients.d_bias),
            "rows": self.rows,
            "schedule": {
                "counter": self.counter,
                "group": divisor(problem.group),
                "kv_heads": problem.k.shape[2],
                "splits": self.splits,
                "alternating": _ALTERNATING if self.uses_semaphores else 1,
                "tail_tiles": _TAIL_ROUNDS * self.blocks * _is_triangular(problem),
            },
            "scale": {"as_double": problem.scale, "as_float": problem.scale},
        }

    def before(self) -> None:
        problem, gradients = self.problem, self.gradients
        prescales = params.macros(problem, 0, 0)["PRESCALE"]
        values = {
            "out": strided(problem.out),
            "d_out": strided(gradients.d_out),
            "lse": strided(problem.lse),
            "d_lse": strided(gradients.d_lse),
            "d_out_copy": strided(self.d_out) if self.copies_d_out else None,
            "rows": self.rows,
            "counter": self.counter,
            "value_dim": problem.v.shape[3],
            "shift_per_lse": 1.0 if prescales else 1 / math.log(2),
        }
        self._launch_on_rows("prepare_rows", values, problem.out, gradients.d_out)

    def after(self) -> None:
        problem, gradients = self.problem, self.gradients
        d_q, totals = gradients.d_q, (gradients.d_k, gradients.d_v)
        values: dict[str, Any] = {
            "d_q": strided(d_q),
            "rows": self.rows,
            "dim": d_q.shape[3],
            "scale": problem.scale,
        }
        self._launch_on_rows("finish_rows", values, d_q)
        if self.adds_splits:
            values = {
                "splits": [strided(self.d_k), strided(self.d_v)],
                "totals": [strided(view) for view in totals],
                "dims": [view.shape[3] for view in totals],
                "count": self.splits,
            }
            self._launch_on_rows("add_splits", values, *totals)
        if gradients.d_sinks and problem.sinks:
            values = {
                "lse": strided(problem.lse),
                "d_sinks": strided(gradients.d_sinks),
                "sinks": per_head(problem.sinks.expand_dims(0)),
                "rows": self.rows,
                "sequences": d_q.shape[0],
                "lse_remainder": strided(problem.lse_remainder),
            }
            self.program.launch(self._kernel("sum_sinks", True), d_q.shape[2], 1024, values)

    def _per_split(self, view: View) -> View:
        outer, length, heads, dim = view.shape
        return (
            self.program.scratch((outer, length, heads * self.splits, dim), view.dtype)
            if self.adds_splits
            else view
        )

    def _launch_on_rows(self, entry: str, values: dict[str, Any], *arrays: View) -> None:
        outer, length, heads, _ = arrays[0].shape
        count = outer * length * heads
        grid = {"heads": divisor(heads), "rows": divisor(length), "count": count}
        kernel = self._kernel(entry, all(view.vectorizes() for view in arrays))
        self.program.launch(kernel, -(-count // (_THREADS // self.lanes)), _THREADS, {"grid": grid, **values})

    def _kernel(self, entry: str, vectors: bool) -> Kernel:
        dtype, widths = self.problem.q.dtype, params.widths(self.problem)
        return Kernel.of(
            "attention/backward/passes.cu",
            entry,
            ELEMENT=dtype,
            DIM=widths.dim,
            VALUE_DIM=widths.value_dim,
            VECTORS=vectors,
            LANES=self.lanes,
            INTERLEAVED_SUMS=self.interleaved,
            BIASED=self.problem.bias is not None,
        )


def _has_window(problem: Problem) -> bool:
    return min(problem.left, problem.right) < MAX_LENGTH


def _is_triangular(problem: Problem) -> bool:
    return problem.right < problem.batch.q_rows and problem.left >= problem.batch.capacity // 2


def _most_key_tiles(problem: Problem, keys: int) -> int:
    batch = problem.batch
    if batch.kv_offsets is None:
        return batch.count * -(-batch.capacity // keys)
    return -(-batch.capacity // keys) + min(batch.count, batch.capacity)  # each may end in a partial tile


def _splits(problem: Problem, rows: int, tiles: int, blocks: int) -> int:
    """The fewest splits for each tile of keys that keep nine tenths of the blocks busy to the end."""
    batch = problem.batch
    queries = batch.q_rows // max(batch.count, 1) if batch.q_offsets else batch.q_rows
    steps = -(-min(queries, problem.left + problem.right + rows) // rows) * problem.group
    splits = 1
    while tiles and splits < _MOST_SPLITS and steps >= 2 * splits * _FEWEST_STEPS:
        # The longest tile, in units of the mean, sets the time unless there are more rounds than that.
        rounds = 4 if batch.q_offsets else 2 if _is_triangular(problem) else -(-tiles * splits // blocks)
        if 10 * tiles * splits >= 9 * rounds * blocks:
            break
        splits *= 2
    return splits


def _sparse_splits(problem: Problem, rows: int) -> int:
    """About one for each step, even in a packed sequence that is longer than most.

    The passes for fixed-point sums divide the keys among them too.
    """
    batch = problem.batch
    length = max(batch.q_rows * problem.group, batch.capacity * problem.invariant)
    length = min(8 * length // max(batch.count, 1), length) if batch.q_offsets else length
    splits = 1
    while splits < min(length // rows, _MOST_SPARSE_SPLITS):
        splits *= 2
    return splits
