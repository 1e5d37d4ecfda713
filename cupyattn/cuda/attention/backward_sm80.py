"""Launches the mma.sync backward kernels, which take every problem on every card."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ...core.problem import Gradients, Problem
from ...core.views import FLOAT64, INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from . import params
from .backward_passes import Passes
from .tiles import Widths

_WARPS = 8  # on a multiprocessor, so that each thread may have 255 registers
_KEPT_BYTES = 128 << 10  # of dK and dV: half of those registers
_SPARSE = "sparse_sm80.cu", "sparse_backward"
_SHAPES = ((64, 128), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16))


class Needs(NamedTuple):
    """What the choice of a tile depends on."""

    widths: Widths
    dropout: bool
    keeps_keys: bool  # as the dense kernel does; the others wait for new keys in every step

    @classmethod
    def of(cls, problem: Problem, keeps_keys: bool) -> Needs:
        return cls(params.widths(problem), problem.dropout is not None, keeps_keys)


class Tile(NamedTuple):
    rows: int
    keys: int
    blocks: int = 1  # on a multiprocessor
    in_global_memory: bool = False  # q, k, v and d_out stay in global memory

    def shared_bytes(self, needs: Needs) -> int:
        widths = needs.widths

        def tile(rows: int, columns: int) -> int:
            return rows * -(-columns * widths.itemsize // 128) * 128

        inputs = sum(
            1024 if self.in_global_memory else tile(rows, dim)
            for rows in (self.rows, self.keys)
            for dim in widths[:2]
        )
        terms = self.rows * (2 * widths.sum_size + 8 * needs.dropout) // 1024 * 1024 + 1024  # with the work
        # With their scales; or else the padding of the bias's totals.
        positions = 0 if needs.keeps_keys else 256 * widths.sum_size
        return inputs + terms + tile(self.keys, 2 * self.rows) + positions

    def fits(self, needs: Needs, target: Target) -> bool:
        kept = self.keys * sum(needs.widths[:2]) * needs.widths.sum_size if needs.keeps_keys else 0
        memory = self.blocks * (self.shared_bytes(needs) + 1024) - 1024
        return self.blocks * kept <= _KEPT_BYTES and memory <= target.shared_bytes


@functools.cache
def choose_tile(needs: Needs, target: Target) -> Tile:
    """The largest that fits. Where two blocks of that size do, each fills the other's waits."""
    shapes = _SHAPES if needs.keeps_keys else _SHAPES[1:]
    choices = [
        Tile(*shapes[0], blocks=2),
        *[Tile(*shape) for shape in shapes],
        Tile(32, 32, in_global_memory=True),
    ]
    return next(tile for tile in choices if tile.fits(needs, target))


def launch(program: Program, gradients: Gradients) -> None:
    problem, target = gradients.problem, program.target
    tile = choose_tile(Needs.of(problem, not problem.sparse), target)
    passes = Passes(
        program, gradients, tile.rows, tile.keys, tile.blocks * target.processors, interleaved=True
    )
    passes.before()
    if not problem.sparse:
        _launch(passes, "backward_sm80.cu", "backward_sm80", tile, passes.blocks, passes.values())
    elif problem.invariant:
        _launch_in_fixed_point(passes, tile)
    else:
        _launch(passes, *_SPARSE, tile, passes.blocks, passes.values(), FIXED_POINT=False)
    if gradients.d_bias and gradients.d_bias.size:
        _launch_for_bias(passes)
    passes.after()


def _launch_in_fixed_point(passes: Passes, tile: Tile) -> None:
    """The sparse kernel, among the passes of attention/backward/fixed_sums.cu."""
    program, problem, widths = passes.program, passes.problem, params.widths(passes.problem)
    outer, length, heads, _ = problem.k.shape
    keys, words = outer * length * heads, (widths.dim + widths.value_dim) * (1 + (widths.itemsize > 2))
    values = passes.values()
    values["fixed"] = {
        "words": program.scratch((-(-keys // 8) * 8, words), INT64),
        "scales": program.scratch((keys, 2), sum_dtype(problem.q.dtype)),
        "bounds": program.scratch((1 + problem.batch.count, heads * passes.splits, 3), FLOAT64),
        "order": passes.row_order(problem.k),
    }

    # Each block scans the whole batch. An odd number of them meets the splits evenly.
    blocks = min(passes.tiles, 4 * program.target.processors + 1)

    def launch_pass(entry: str) -> None:
        kernel = Kernel.of(
            "attention/backward/fixed_sums.cu", entry, **params.macros(problem, tile.rows, tile.keys)
        )
        program.launch(kernel, blocks, 256, values | {"schedule": values["schedule"] | {"counter": None}})

    launch_pass("bound_sums")
    launch_pass("start_sums")
    _launch(passes, *_SPARSE, tile, passes.blocks, values, FIXED_POINT=True)
    launch_pass("finish_sums")


def _launch_for_bias(passes: Passes) -> None:
    tile = choose_tile(Needs.of(passes.problem, False), passes.program.target)
    d_bias, values = passes.gradients.d_bias, passes.values()
    assert d_bias is not None
    axes = zip(d_bias.shape, d_bias.strides, (1, 1, tile.rows, tile.keys), strict=True)
    blocks = math.prod(-(-length // step) for length, stride, step in axes if stride)
    values["schedule"]["splits"] = 1
    _launch(passes, "bias_sm80.cu", "bias_backward", tile, blocks, values)


def _launch(
    passes: Passes, file: str, entry: str, tile: Tile, blocks: int, values: dict[str, Any], **macros: bool
) -> None:
    problem, warps = passes.problem, _WARPS // tile.blocks
    arrays = problem.q, problem.k, problem.v, passes.d_out, passes.d_k, passes.d_v
    vectors = all(view.vectorizes() for view in arrays)
    shared_bytes = tile.shared_bytes(Needs.of(problem, entry == "backward_sm80"))
    kernel = Kernel.of(
        f"attention/backward/{file}",
        entry,
        **params.macros(problem, tile.rows, tile.keys) | {"VECTORS": vectors},
        WARPS=warps,
        BLOCKS_PER_SM=tile.blocks,
        IN_GLOBAL_MEMORY=tile.in_global_memory,
        SHARED_BYTES=shared_bytes,
        **macros,
    )
    passes.program.launch(kernel, blocks, 32 * warps, values, shared_bytes)
