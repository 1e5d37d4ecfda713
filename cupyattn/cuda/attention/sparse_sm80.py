"""The mma.sync backward kernel that gathers the keys of sparse lists. It takes any lists on every card."""

from __future__ import annotations

from typing import Any

from ...core.problem import Gradients, Problem
from ...core.views import FLOAT64, INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.target import Target
from ..summation import clear, sum_last_axis
from . import params
from .backward_passes import Passes
from .key_schedule import KeySchedule
from .step_sm80 import Needs, choose_tile, launch_kernel

INTERLEAVED_SUMS = False


def takes(gradients: Gradients, target: Target) -> bool:
    return gradients.problem.sparse is not None


def launch(passes: Passes, rest: Problem | None = None) -> None:
    """With `rest`, it takes only that problem's lists, and adds to another kernel's dK and dV."""
    program, problem = passes.program, rest or passes.problem
    tile = choose_tile(Needs.of(problem, keeps_keys=False), program.target)
    schedule = KeySchedule.of_sequences(
        problem, tile.rows, tile.keys, tile.blocks * program.target.processors
    )
    parts = totals = [passes.gradients.d_k, passes.gradients.d_v]
    if not problem.invariant:
        parts = [clear(program, program.scratch(view.shape, sum_dtype(view.dtype))) for view in totals]
    elif rest:
        parts = [program.scratch(view.shape, view.dtype) for view in totals]

    macros, values = passes.macros(schedule), passes.values(schedule, parts[0], parts[1], streams_keys=True)
    if problem.invariant:
        values["fixed"] = _fixed_sums(passes, schedule)
        _launch_pass(passes, schedule, "bound_sums", values)
        _launch_pass(passes, schedule, "start_sums", values)
    macros["FIXED_POINT"] = problem.invariant
    launch_kernel(passes, "sparse_sm80.cu", "sparse_backward", tile, schedule.blocks, macros, values)
    if problem.invariant:
        _launch_pass(passes, schedule, "finish_sums", values)
    for part, total in zip(parts, totals, strict=True):
        if part is not total and total.size:
            sum_last_axis(program, part.expand_dims(-1), total, adds=rest is not None)


def _fixed_sums(passes: Passes, schedule: KeySchedule) -> dict[str, Any]:
    """The value of a `FixedSums` field."""
    program, problem, widths = passes.program, passes.problem, params.widths(passes.problem)
    outer, length, heads, _ = problem.k.shape
    keys, words = outer * length * heads, (widths.dim + widths.value_dim) * (1 + (widths.itemsize > 2))
    return {
        "words": program.scratch((-(-keys // 8) * 8, words), INT64),
        "scales": program.scratch((keys, 2), sum_dtype(problem.q.dtype)),
        "bounds": program.scratch((1 + problem.batch.count, heads * schedule.splits, 3), FLOAT64),
        "order": passes.row_order(problem.k),
    }


def _launch_pass(passes: Passes, schedule: KeySchedule, entry: str, values: dict[str, Any]) -> None:
    # Each block scans the whole batch. An odd number of them meets the splits evenly.
    blocks = min(schedule.tiles, 4 * passes.program.target.processors + 1)
    kernel = Kernel.of("attention/backward/fixed_sums.cu", entry, **passes.macros(schedule))
    passes.program.launch(kernel, blocks, 256, values | {"schedule": values["schedule"] | {"counter": None}})
