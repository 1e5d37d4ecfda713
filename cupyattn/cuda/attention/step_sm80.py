"""What the mma.sync backward kernels share: the choice of a tile, and the launch."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ...core.problem import Problem
from ...jit.compiler import Constant, Kernel
from ...jit.target import Target
from . import params
from .backward_passes import Passes
from .tiles import Widths, tile_bytes

_WARPS = 8  # on a multiprocessor, so that each thread may have 255 registers
_KEPT_BYTES = 128 << 10  # of dK and dV: half of those registers
_WIDEST_KEPT_BYTES = 136 << 10  # the same for 32 keys of 576 and 512 columns
_KEPT_D_Q_BYTES = 72 << 10
_SHAPES = ((64, 128), (64, 64), (32, 64), (64, 32), (32, 32), (16, 32), (16, 16))


class Needs(NamedTuple):
    """What the choice of a tile depends on."""

    widths: Widths
    row_bytes: int  # of RowTerms, for each query
    keeps_keys: bool  # as the dense kernel does; the others wait for new keys in every step

    @classmethod
    def of(cls, problem: Problem, keeps_keys: bool) -> Needs:
        widths, terms = params.widths(problem), 2 + (problem.lse_remainder is not None)
        return cls(widths, terms * widths.sum_size + 8 * (problem.dropout is not None), keeps_keys)


class Tile(NamedTuple):
    rows: int
    keys: int
    blocks: int = 1  # on a multiprocessor
    in_global_memory: bool = False  # q, k, v and d_out stay in global memory

    def shared_bytes(self, needs: Needs) -> int:
        widths = needs.widths

        inputs = sum(
            1024 if self.in_global_memory else tile_bytes(rows, dim, widths.itemsize)
            for rows in (self.rows, self.keys)
            for dim in widths[:2]
        )
        terms = (self.rows * needs.row_bytes + 255) // 1024 * 1024 + 1024  # with the work
        # With their scales; or else the padding of the bias's totals.
        positions = 0 if needs.keeps_keys else 256 * widths.sum_size
        return inputs + terms + tile_bytes(self.keys, 2 * self.rows, widths.itemsize) + positions

    def fits(self, needs: Needs, target: Target) -> bool:
        widths = needs.widths
        kept, limit = self.rows * widths.dim, _KEPT_D_Q_BYTES
        if needs.keeps_keys:
            kept, limit = (
                self.keys * sum(widths[:2]),
                _KEPT_BYTES if widths.widest <= 256 else _WIDEST_KEPT_BYTES,
            )
        memory = self.blocks * (self.shared_bytes(needs) + 1024) - 1024
        return self.blocks * kept * widths.sum_size <= limit and memory <= target.shared_bytes


@functools.cache
def choose_tile(needs: Needs, target: Target) -> Tile:
    """The largest that fits. Two blocks come first, since each fills the other's waits."""
    shapes = _SHAPES if needs.keeps_keys else _SHAPES[1:]
    pairs = [shapes[0]]
    if needs.keeps_keys and needs.widths.itemsize == 2 and needs.widths.widest <= 64:
        pairs.append((32, 128))  # on an A100, two of the largest leave no room for dropout's terms
    choices = [
        *[Tile(*shape, blocks=2) for shape in pairs],
        *[Tile(*shape) for shape in shapes],
        *[Tile(size, size, in_global_memory=True) for size in (32, 16)],
    ]
    return next(tile for tile in choices if tile.fits(needs, target))


def launch_kernel(
    passes: Passes,
    file: str,
    entry: str,
    tile: Tile,
    blocks: int,
    macros: dict[str, Constant],
    values: dict[str, Any],
) -> None:
    problem, warps = passes.problem, _WARPS // tile.blocks
    arrays = problem.q, problem.k, problem.v, passes.d_out, values["d_k"]["data"], values["d_v"]["data"]
    shared_bytes = tile.shared_bytes(Needs.of(problem, entry == "backward_sm80"))
    kernel = Kernel.of(
        f"attention/backward/{file}",
        entry,
        **macros | {"VECTORS": all(view.vectorizes() for view in arrays)},
        WARPS=warps,
        BLOCKS_PER_SM=tile.blocks,
        IN_GLOBAL_MEMORY=tile.in_global_memory,
        SHARED_BYTES=shared_bytes,
    )
    passes.program.launch(kernel, blocks, 32 * warps, values, shared_bytes)
