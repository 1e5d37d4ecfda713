"""The forward kernel for many sequences with few keys."""

from __future__ import annotations

from ...core.problem import Problem
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from . import params, prefill_sm90, short
from .params import Lengths, Packing
from .tiles import tile_bytes


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    """Not an invariant problem, whose rows need the bits that a prefill gives them in any other batch."""
    tile = choose_tile(problem, target) if lengths == Lengths() and not problem.invariant else None
    return (
        tile is not None
        and params.piece_bytes(problem) > 0
        and not _suits_hoppers_tiles(problem, target, tile)
    )


def _suits_hoppers_tiles(problem: Problem, target: Target, tile: short.Tile) -> bool:
    """Over half full, and with no bias or mask to read, those run at the pace of memory too."""
    if tile.keys <= 64 or problem.bias or problem.mask:
        return False
    return problem.batch.q_rows * problem.group > 64 and prefill_sm90.takes_by_tma(problem, target)


def choose_tile(problem: Problem, target: Target) -> short.Tile | None:
    if not (shape := short.tile_shape(problem, target)) or (widths := params.widths(problem)).widest > 256:
        return None
    rows, keys = shape
    stage = tile_bytes(rows + keys, widths.dim, widths.itemsize)
    stage += tile_bytes(keys, widths.value_dim, widths.itemsize)
    registers = 72 + (widths.value_dim + keys * (2 if problem.bias else 1)) // 2
    registers += 24 * (problem.batch.q_offsets is not None) + 32 * (widths.itemsize > 2)
    return short.fit(rows, keys, rows // 16, registers, (stage, 2 * stage), target)


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    tile, batch = choose_tile(problem, program.target), problem.batch
    assert tile is not None
    macros = params.macros(problem, tile.rows, tile.keys) | tile.macros(problem, params.piece_bytes(problem))
    splits = 1 if batch.q_offsets else -(-batch.q_rows // tile.rows)
    schedule = short.schedule(problem, tile, program.target, problem.q.shape[2], splits)
    values = {
        "attention": params.values(problem, Packing.of(problem, tile.rows, 1), lengths),
        "schedule": schedule,
    }
    kernel = Kernel.of("attention/short/short_forward.cu", "short_forward", **macros)
    program.launch(kernel, short.blocks(schedule), 32 * tile.warps, values, tile.shared_bytes)
