"""The kernel that sums the gradient of a broadcast bias in a fixed order."""

from __future__ import annotations

import math

from .backward_passes import Passes
from .functions import Functions
from .key_schedule import KeySchedule
from .params import strided
from .step_sm80 import Needs, choose_tile, launch_kernel


def launch(passes: Passes) -> None:
    problem, gradients = passes.problem, passes.gradients
    assert gradients.d_bias is not None
    tile = choose_tile(Needs.of(problem, keeps_keys=False), passes.program.target)
    axes = zip(gradients.d_bias.shape, gradients.d_bias.strides, (1, 1, tile.rows, tile.keys), strict=True)
    blocks = math.prod(-(-length // step) for length, stride, step in axes if stride)
    schedule = KeySchedule(problem, tile.rows, tile.keys, tile_map=False, splits=1, tiles=1, blocks=blocks)
    macros = passes.macros(schedule) | Functions(problem).gradient_macros((), None)  # the tables are done
    values = passes.values(schedule, gradients.d_k, gradients.d_v) | {"d_bias": strided(gradients.d_bias)}
    launch_kernel(passes, "bias_sm80.cu", "bias_backward", tile, blocks, macros, values)
