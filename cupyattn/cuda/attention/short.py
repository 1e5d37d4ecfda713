"""What the two kernels for short sequences share: the calls that they suit, their tiles and their grid."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple

from ...core.problem import Problem
from ...core.tracing import computed
from ...core.views import BFLOAT16, FLOAT16, FLOAT32
from ...jit.compiler import Constant
from ...jit.structs import divisor
from ...jit.target import Target
from . import params

_KEYS = 16, 32, 64, 80, 128  # of a tile; 80 is for the 77 tokens of a text prompt
_DTYPES = FLOAT16, BFLOAT16, FLOAT32
_MOST_ROWS = 64
_MOST_BLOCKS = 16  # that a multiprocessor of every card can hold
_REGISTERS = 1 << 16  # of a multiprocessor


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    blocks: int  # on a multiprocessor
    shared_bytes: int

    def macros(self, problem: Problem, piece_bytes: int) -> dict[str, Constant]:
        return {
            "VECTORS": True,
            **params.mask_macros(problem, by_key=False),  # its entries stay in registers anyway
            "PIECE_BYTES": piece_bytes,
            "PACKED": problem.batch.q_offsets is not None,
            "WARPS": self.warps,
            "STAGES": self.stages,
            "BLOCKS_PER_SM": self.blocks,
            "SHARED_BYTES": self.shared_bytes,
        }


def tile_shape(problem: Problem, target: Target) -> tuple[int, int] | None:
    """The rows and keys of a tile, if the sequences are short, and enough to fill the card."""
    batch, dtype = problem.batch, problem.q.dtype
    if problem.sparse or batch.page_table or batch.kv_starts or batch.right_aligned or not problem.v.size:
        return None
    if dtype != problem.k.dtype or dtype not in (_DTYPES if target.arch >= 80 else (FLOAT16,)):
        return None
    if batch.q_offsets and not batch.kv_offsets:
        return None
    sizes = batch.count, batch.q_rows, problem.q.shape[2], target.processors
    if batch.q_offsets:
        keys = int(computed(_packed_keys, *sizes, batch.capacity))
    else:  # in two steps, since often only the keys change from call to call
        keys = int(computed(_fills_card, *sizes)) and int(computed(_dense_keys, batch.q_rows, batch.capacity))
    return (min(keys, _MOST_ROWS), keys) if keys else None


def _fills_card(count: int, queries: int, heads: int, processors: int) -> bool:
    return count * heads * -(-queries // _MOST_ROWS) >= processors


def _dense_keys(queries: int, keys: int) -> int:
    if keys > _KEYS[-1]:
        return 0
    size = _KEYS[bisect.bisect_left(_KEYS, keys)]
    return size if 4 * queries >= min(size, _MOST_ROWS) else 0


def _packed_keys(count: int, queries: int, heads: int, processors: int, keys: int) -> int:
    """The host knows only the sums of the lengths."""
    rows = max(queries, keys)
    size = 32 if rows <= 24 * count else 64 if rows <= 64 * count else 0
    return size if 8 * queries >= size * count and count * heads >= processors else 0


def fit(
    rows: int, keys: int, warps: int, registers: int, sizes: tuple[int, int], target: Target
) -> Tile | None:
    """`registers` are a thread's, and `sizes` the shared memory with one stage and with two."""

    def tile(stages: int) -> Tile:
        by_memory = (target.shared_bytes + 1024) // (sizes[stages - 1] + 1024)
        by_registers = max(_REGISTERS // (32 * warps * min(registers, 256)), 1)
        return Tile(rows, keys, warps, stages, min(by_memory, by_registers, _MOST_BLOCKS), sizes[stages - 1])

    # A second stage is worth as much as twice the blocks. Turing has no asynchronous copies to fill it.
    one, two = tile(1), tile(2)
    return two if target.arch >= 80 and 0 < one.blocks <= 2 * two.blocks else one if one.blocks else None


def schedule(problem: Problem, tile: Tile, target: Target, heads: int, splits: int) -> dict[str, Any]:
    """The `ShortSchedule` of attention/short/tile_scheduler.cuh."""
    batch, columns = problem.batch, heads * splits
    periods = [view.shape[0] if view else 1 for view in (problem.bias, problem.mask)]
    # With a multiple of this many slices, a block always meets the same entries of the bias.
    period = periods[0] if periods[0] < batch.count else periods[1] if periods[1] < batch.count else 1
    jobs = -(-batch.q_rows // tile.rows) if batch.q_offsets else batch.count // period
    slices = period * computed(_slices, columns * period, jobs, tile.blocks * target.processors)
    return {
        "columns": divisor(columns),
        "splits": divisor(splits),
        "slices": slices,
        "slice_rows": -(-batch.q_rows // slices),
        "bias_period": divisor(periods[0]),
        "mask_period": divisor(periods[1]),
    }


def blocks(schedule: dict[str, Any]) -> int:
    return schedule["columns"]["value"] * schedule["slices"]


def _slices(columns: int, jobs: int, resident_blocks: int) -> int:
    """The fewest that nearly fill whole waves of blocks."""
    for waves in range(1, 5):
        slices = waves * resident_blocks // columns
        if 10 * slices * columns >= 9 * waves * resident_blocks:
            break
    return min(max(slices, 1), jobs)
