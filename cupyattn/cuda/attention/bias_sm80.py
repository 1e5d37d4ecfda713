"""The kernel that sums the gradient of a broadcast bias in a fixed order."""

from __future__ import annotations

import math

from ...core.tracing import least, most
from ..summation import clear, sum_last_axis
from .backward_passes import Passes
from .functions import Functions
from .key_schedule import KeySchedule
from .params import strided
from .step_sm80 import Needs, choose_tile, launch_kernel

_WAVES = 4  # of blocks, so that the last one's idle multiprocessors matter little


def launch(passes: Passes) -> None:
    program, problem, gradients = passes.program, passes.problem, passes.gradients
    d_bias = gradients.d_bias
    assert d_bias is not None
    tile = choose_tile(Needs.of(problem, keeps_keys=False), program.target)
    axes = list(zip(d_bias.shape, d_bias.strides, (1, 1, tile.rows, tile.keys), strict=True))
    tiles = math.prod(-(-length // step) for length, stride, step in axes if stride)
    terms = math.prod(length for length, stride, _ in axes[:2] if not stride)
    slices = most(least(_WAVES * program.target.processors // tiles, terms), 1)
    totals = d_bias.without_broadcast(0, 1, 2, 3)
    copies = clear(program, program.scratch((slices, *totals.shape), totals.dtype)) if slices > 1 else None

    schedule = KeySchedule(problem, tile.rows, tile.keys, tile_map=False, splits=1, tiles=1, blocks=1)
    macros = passes.macros(schedule) | Functions(problem).gradient_macros((), None)  # the tables are done
    values = passes.values(schedule, gradients.d_k, gradients.d_v) | {
        "d_bias": strided(copies.select(0, 0) if copies else d_bias),
        "d_bias_slice": totals.size,
        "d_bias_slices": slices,
    }
    launch_kernel(passes, "bias_sm80.cu", "bias_backward", tile, tiles * slices, macros, values)
    if copies:
        sum_last_axis(program, copies.moveaxis(0, -1), totals, adds=True)
