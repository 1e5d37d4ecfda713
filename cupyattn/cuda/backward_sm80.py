"""Launches the mma.sync backward kernels, which take every problem on every card."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ..problem import Gradients
from . import attention_params as params
from .backward_passes import Passes
from .compiler import Kernel
from .program import Program
from .target import Target
from .tiles import Widths

_WARPS = 8  # on a multiprocessor, so that each thread may have 255 registers
_KEPT_BYTES = 128 << 10  # of dK and dV: half of those registers
_BOOKKEEPING_BYTES = 3072  # the walk, and the positions of sparse keys
_SHAPES = ((128, 128), (64, 128), (64, 64), (32, 64), (32, 32), (16, 32), (16, 16))


class Tile(NamedTuple):
    rows: int
    keys: int
    blocks: int = 1  # on a multiprocessor
    remote: bool = False  # q, k, v and d_out stay in global memory

    def shared_bytes(self, widths: Widths) -> int:
        def size(rows: int, row_bytes: int) -> int:
            return -(-rows * row_bytes // 1024) * 1024

        def tile(rows: int, columns: int) -> int:
            return size(rows, -(-columns * widths.itemsize // 128) * 128)

        def inputs(rows: int) -> int:
            return sum(size(rows, 32) if self.remote else tile(rows, dim) for dim in widths[:2])

        queries = inputs(self.rows) + size(self.rows, 2 * widths.sum_size + 8)
        return inputs(self.keys) + queries + tile(self.keys, 2 * self.rows) + _BOOKKEEPING_BYTES

    def fits(self, widths: Widths, target: Target) -> bool:
        kept = self.keys * (widths.dim + widths.value_dim) * widths.sum_size
        memory = self.blocks * (self.shared_bytes(widths) + 1024) - 1024
        return kept <= _KEPT_BYTES and memory <= target.shared_bytes


@functools.cache
def choose_tile(widths: Widths, target: Target, prefetches: bool) -> Tile:
    """The largest that fits. Where a kernel waits for its loads, a second block fills the gaps."""
    narrow = widths.itemsize == 2 and widths.widest <= 64
    choices = [Tile(*shape) for shape in _SHAPES[0 if narrow else 1 :]]
    if not prefetches:
        choices = [Tile(64, 64, blocks=2)] * (widths.widest * widths.itemsize <= 256) + choices[-5:]
    return next(tile for tile in [*choices, Tile(32, 32, remote=True)] if tile.fits(widths, target))


def launch(program: Program, gradients: Gradients) -> None:
    problem, target = gradients.problem, program.target
    tile = choose_tile(params.widths(problem), target, not problem.sparse)
    passes = Passes(program, gradients, tile.rows, tile.keys, tile.blocks * target.processors, woven=True)
    passes.before()
    kernel = (
        ("sparse_sm80.cu", "sparse_backward") if problem.sparse else ("backward_sm80.cu", "backward_sm80")
    )
    _launch(passes, *kernel, tile, passes.blocks, passes.values())
    if gradients.d_bias and gradients.d_bias.size:
        _launch_for_bias(passes)
    passes.after()


def _launch_for_bias(passes: Passes) -> None:
    tile = choose_tile(params.widths(passes.problem), passes.program.target, False)
    d_bias, values = passes.gradients.d_bias, passes.values()
    assert d_bias is not None
    axes = zip(d_bias.shape, d_bias.strides, (1, 1, tile.rows, tile.keys), strict=True)
    blocks = math.prod(-(-length // step) for length, stride, step in axes if stride)
    values["walk"]["parts"] = 1
    _launch(passes, "bias_sm80.cu", "bias_backward", tile, blocks, values)


def _launch(passes: Passes, file: str, entry: str, tile: Tile, blocks: int, values: dict[str, Any]) -> None:
    problem, warps = passes.problem, _WARPS // tile.blocks
    vectors = all(view.vectorizes() for view in (problem.q, problem.k, problem.v, passes.d_out))
    shared_bytes = tile.shared_bytes(params.widths(problem))
    kernel = Kernel.of(
        f"backward/{file}",
        entry,
        **params.macros(problem, tile.rows, tile.keys) | {"VECTORS": vectors},
        WARPS=warps,
        BLOCKS_PER_SM=tile.blocks,
        REMOTE=tile.remote,
        SHARED_BYTES=shared_bytes,
    )
    passes.program.launch(kernel, blocks, 32 * warps, values, shared_bytes)
