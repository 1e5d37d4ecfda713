"""Sparse attention's backward pass on Hopper.

The blocks become a tile map for the dense kernel. Single columns would touch nearly every tile, so they go to
the kernel that gathers them.
"""

from __future__ import annotations

from dataclasses import replace

from ...core.problem import SPARSE_BLOCK, Gradients, Problem
from ...core.views import BYTE
from ...jit.compiler import Kernel
from ...jit.target import Target
from ..summation import clear
from . import backward_sm90, sparse_sm80
from .backward_passes import Passes
from .params import strided
from .tile_map import Layout

INTERLEAVED_SUMS = False
_WARPS = 4  # as in attention/backward/map_blocks.cu


def takes(gradients: Gradients, target: Target) -> bool:
    problem = gradients.problem
    has_blocks = problem.sparse is not None and problem.sparse.block_offset.size > 0
    return has_blocks and backward_sm90.takes_arrays(gradients, target) and _layout(problem).fits(problem)


def launch(passes: Passes) -> None:
    program, problem, lists = passes.program, passes.problem, passes.problem.sparse
    assert lists is not None
    schedule = backward_sm90.plan_schedule(passes, tile_map=True)
    words, tile_map = _layout(problem).allocate(program)
    outer, length, kv_heads, _ = problem.k.shape
    listed_keys = clear(program, program.scratch((outer, kv_heads, length), BYTE))
    clear(program, words)

    kernel = Kernel.of("attention/backward/map_blocks.cu", "map_blocks", **passes.macros(schedule))
    values = passes.values(schedule, passes.gradients.d_k, passes.gradients.d_v, tile_map)
    blocks = problem.batch.count * problem.q.shape[2] * -(-lists.block_count.shape[2] // _WARPS)
    program.launch(kernel, blocks, 32 * _WARPS, values | {"listed_keys": strided(listed_keys)})
    backward_sm90.launch_with_map(passes, schedule, tile_map, listed_keys)

    if lists.column_index.size:
        columns = lists._replace(block_offset=lists.block_offset.narrow(3, 0, 0))
        sparse_sm80.launch(passes, replace(problem, sparse=columns))


def _layout(problem: Problem) -> Layout:
    keys = backward_sm90.choose_tile(problem).keys
    return Layout.of(problem, SPARSE_BLOCK, keys, problem.q.shape[2], lines_are_keys=True)
