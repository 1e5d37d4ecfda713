"""The mma.sync backward kernel, which takes all dense keys on every card."""

from __future__ import annotations

from ...core.problem import Gradients
from ...jit.target import Target
from .backward_passes import Passes
from .key_schedule import KeySchedule
from .step_sm80 import Needs, choose_tile, launch_kernel
from .tile_map import has_map

INTERLEAVED_SUMS = True


def takes(gradients: Gradients, target: Target) -> bool:
    return not gradients.problem.sparse


def launch(passes: Passes) -> None:
    problem, target = passes.problem, passes.program.target
    tile = choose_tile(Needs.of(problem, keeps_keys=True), target)
    resident_blocks = tile.blocks * target.processors
    schedule = KeySchedule.of_key_tiles(problem, tile.rows, tile.keys, resident_blocks, has_map(problem))
    d_k, d_v = parts = passes.split_gradients(schedule.splits)
    values = passes.values(schedule, d_k, d_v, passes.classify_tiles(schedule))
    launch_kernel(
        passes, "backward_sm80.cu", "backward_sm80", tile, schedule.blocks, passes.macros(schedule), values
    )
    passes.add_splits(schedule.splits, parts)
