"""What the backward kernels share: the passes around them, and attention/backward/params.cuh."""

from __future__ import annotations

import math
from typing import Any

from ...core.problem import MAX_LENGTH, Gradients
from ...core.views import INT32, VECTOR_BYTES, View, sum_dtype
from ...jit.compiler import Constant, Kernel
from ...jit.program import Program
from ...jit.structs import divisor, indices, scalar
from ...jit.tensor_map import mappable
from . import params
from .functions import Functions
from .key_schedule import KeySchedule, too_many_rows
from .params import Lengths, Packing, strided
from .tables import TableSum
from .tile_map import classify_tiles

_THREADS = 256


class Passes:
    """Call `before`, launch the main kernels with `macros` and `values`, and call `after`.

    Those add to the dQ accumulator in the order of `interleaved_sum` if `interleaved`, or else row by row.
    If it is None there is no accumulator: the kernel finds the rows' terms and writes dQ itself. A kernel
    that `sums_bias` is left to sum the bias's gradient.
    """

    def __init__(
        self, program: Program, gradients: Gradients, interleaved: bool | None, sums_bias: bool = False
    ) -> None:
        problem = gradients.problem
        self.program, self.gradients, self.problem = program, gradients, problem
        self.interleaved, self.accumulates = bool(interleaved), interleaved is not None
        outer, length, heads, _ = problem.q.shape
        dims = params.widths(problem)
        # The threads that share a row.
        self.lanes = 8 if interleaved or dims.widest <= 64 else 16 if dims.widest <= 128 else 32
        if max(outer * length * heads, math.prod(problem.k.shape[:3])) >= MAX_LENGTH:
            raise too_many_rows(problem)

        real, shape = sum_dtype(problem.q.dtype), (outer, heads, length)
        # For key tiles, and for the kernel that streams keys.
        self.counters = program.scratch((2,), INT32) if self.accumulates else None
        self.rows: dict[str, Any] = {
            "deltas": program.scratch(shape, real) if self.accumulates or gradients.d_sinks else None,
            "order": self.row_order(problem.q),
        }
        if self.accumulates:
            self.rows |= {
                "shifts": program.scratch(shape, real),
                "remainders": problem.lse_remainder and program.scratch(shape, real),
                "sums": program.scratch((-(-math.prod(shape) // 8) * 8, -(-dims.dim // 32) * 32), real),
                "semaphores": program.scratch(shape, INT32) if problem.invariant else None,
            }
        # A broadcast gradient, such as that of a sum, would otherwise rule out the fast kernels.
        d_out = gradients.d_out
        readable = mappable(d_out) or (params.has_half_chunks(problem) and params.widest_piece(d_out))
        self.copies_d_out = self.accumulates and not readable and d_out.size > 0
        self.d_out = program.scratch(d_out.shape, d_out.dtype) if self.copies_d_out else d_out

        self.tables = [view and TableSum(program, view, problem.invariant) for view in gradients.d_tables]
        self.bias, d_bias = None, gradients.d_bias
        self.leaves_bias = sums_bias or needs_own_bias_pass(gradients)
        if d_bias and d_bias.size and not self.leaves_bias:
            self.bias = TableSum(program, d_bias, problem.invariant, direct=not _is_broadcast(d_bias))
        self.functions = Functions(problem)
        self.gradient_macros = self.functions.gradient_macros(self.tables, self.bias)

    def row_order(self, view: View) -> dict[str, int]:
        """The `RowOrder` of scratch for each row of q, or of k."""
        _, length, heads, _ = view.shape
        return {"sequence_rows": 0 if self.problem.batch.q_offsets else heads * length, "head_rows": length}

    def macros(self, schedule: KeySchedule) -> dict[str, Constant]:
        return {
            **params.macros(self.problem, schedule.rows, schedule.keys, schedule.tile_map),
            **self.gradient_macros,
            "REMAINDER": self.problem.lse_remainder is not None,
            "LISTED_BLOCKS": False,
        }

    def values(
        self, schedule: KeySchedule, d_k: View, d_v: View, tile_map: Any = None, streams_keys: bool = False
    ) -> dict[str, Any]:
        """`tile_map` is the value of that field."""
        problem = schedule.problem
        attention = params.values(problem, Packing.of(problem, schedule.rows, 1), Lengths())
        return {
            "attention": attention | {"tile_map": tile_map, "captured": self.functions.captured.values()},
            "d_out": strided(self.d_out),
            "d_k": strided(d_k),
            "d_v": strided(d_v),
            "rows": self.rows,
            "schedule": schedule.values(
                self.counters and self.counters.select(0, streams_keys),
                problem.invariant and not streams_keys,
            ),
            "scale": scalar(problem.scale),
        }

    def classify_tiles(self, schedule: KeySchedule) -> dict[str, Any] | None:
        packing = Packing.of(self.problem, schedule.rows, 1)
        return classify_tiles(
            self.program, self.problem, packing, schedule.keys, Lengths(), lines_are_keys=True
        )

    def split_gradients(self, splits: int) -> list[View]:
        """Where a kernel writes dK and dV if each key tile has `splits`. Call `add_splits` after it."""
        totals = [self.gradients.d_k, self.gradients.d_v]
        if splits == 1:
            return totals
        return [
            self.program.scratch((*x.shape[:2], x.shape[2] * splits, x.shape[3]), x.dtype) for x in totals
        ]

    def add_splits(self, splits: int, parts: list[View]) -> None:
        totals = self.gradients.d_k, self.gradients.d_v
        if splits > 1:
            values = {
                "splits": [strided(view) for view in parts],
                "totals": [strided(view) for view in totals],
                "dims": [view.shape[3] for view in totals],
                "count": splits,
            }
            self._launch_on_rows("add_splits", values, *totals)

    def before(self) -> None:
        if not self.accumulates:
            return
        problem, gradients = self.problem, self.gradients
        values = {
            "out": strided(problem.out),
            "d_out": strided(gradients.d_out),
            "lse": strided(problem.lse),
            "lse_remainder": strided(problem.lse_remainder),
            "d_lse": strided(gradients.d_lse),
            "d_out_copy": strided(self.d_out) if self.copies_d_out else None,
            "rows": self.rows,
            "counters": self.counters,
            "value_dim": problem.v.shape[3],
            "shift_per_lse": 1.0 if params.prescales(problem) else 1 / math.log(2),
        }
        self._launch_on_rows("prepare_rows", values, problem.out, gradients.d_out)

    def after(self) -> None:
        problem, gradients = self.problem, self.gradients
        d_q = gradients.d_q
        values: dict[str, Any] = {
            "d_q": strided(d_q),
            "rows": self.rows,
            "dim": d_q.shape[3],
            "scale": problem.scale,
        }
        if self.accumulates:
            self._launch_on_rows("finish_rows", values, d_q)
        for table in filter(None, (*self.tables, self.bias)):
            table.finish()
        if gradients.d_sinks and problem.sinks:
            each = gradients.d_sinks.ndim == 2
            d_sinks = gradients.d_sinks if each else gradients.d_sinks.expand_dims(0)
            values = {
                "lse": strided(problem.lse),
                "d_sinks": strided(d_sinks),
                "sinks": params.sinks(problem),
                "rows": self.rows,
                "heads": d_q.shape[2],
                "sequences": 1 if each else d_q.shape[0],
                "q_offsets": indices(problem.batch.q_offsets if each else None),
                "lse_remainder": strided(problem.lse_remainder),
            }
            self.program.launch(self._kernel("sum_sinks", VECTOR_BYTES), d_sinks.size, 1024, values)

    def _launch_on_rows(self, entry: str, values: dict[str, Any], *arrays: View) -> None:
        outer, length, heads, _ = arrays[0].shape
        count = outer * length * heads
        grid = {"heads": divisor(heads), "rows": divisor(length), "count": count}
        kernel = self._kernel(entry, params.widest_piece(*arrays))
        self.program.launch(kernel, -(-count // (_THREADS // self.lanes)), _THREADS, {"grid": grid, **values})

    def _kernel(self, entry: str, piece_bytes: int) -> Kernel:
        dtype, widths = self.problem.q.dtype, params.widths(self.problem)
        return Kernel.of(
            "attention/backward/passes.cu",
            entry,
            ELEMENT=dtype,
            DIM=widths.dim,
            VALUE_DIM=widths.value_dim,
            WIDTH=max(piece_bytes // dtype.itemsize, 1),
            LANES=self.lanes,
            INTERLEAVED_SUMS=self.interleaved,
        )


def needs_own_bias_pass(gradients: Gradients) -> bool:
    """For repeatable sums over a broadcast bias. Exact sums would take twenty times its size."""
    problem, d_bias = gradients.problem, gradients.d_bias
    return bool(d_bias and d_bias.size and problem.invariant and not problem.sparse and _is_broadcast(d_bias))


def _is_broadcast(view: View) -> bool:
    return any(length > 1 and not stride for length, stride in zip(view.shape, view.strides, strict=True))
