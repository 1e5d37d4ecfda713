"""The mma.sync prefill kernel, which takes every problem on every card."""

from __future__ import annotations

from ...core.problem import Problem
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from . import params, prefill_sm90, tile_cost, tiles
from .params import Lengths, Packing
from .prefill import packed_heads, schedule
from .tile_map import has_map


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    return True


def choose_tile(problem: Problem, target: Target) -> tiles.WarpTile:
    if problem.invariant and prefill_sm90.takes_dtype(problem, target):
        # Another layout of the same call runs there. The same keys to a tile give the same bits.
        return tiles.WarpTile(64, prefill_sm90.choose_tile(problem, target.processors).keys, 4)
    widths = params.widths(problem)
    dropout = bool(problem.dropout) and not problem.invariant  # an invariant call keeps one tile
    usual = tiles.prefill_tile(widths, target, bool(problem.sparse), params.may_be_latent(problem), dropout)
    small = tiles.small_prefill_tile(widths, target)
    needs_registers = problem.bias or problem.score_mod or (problem.mask and not params.has_key_mask(problem))
    if small is None or needs_registers or problem.invariant or problem.sparse:
        return usual
    tile, pace = small
    return tile if tile_cost.is_cheaper(problem, target.processors, tile[:2], pace, than=usual[:2]) else usual


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    tile = choose_tile(problem, program.target)
    widths, target = params.widths(problem), program.target
    packing = Packing.of(problem, tile.rows, packed_heads(problem))
    per_processor = tile.blocks_per_processor(widths, target)
    kernel = Kernel.of(
        "attention/forward/prefill_sm80.cu",
        "prefill_sm80",
        **params.macros(problem, tile.rows, tile.keys, has_map(problem)),
        **tile.macros(widths, target),
        SPLIT_KEYS=False,
    )
    blocks, values = schedule(
        program, problem, packing, lengths, tile.keys, per_processor * target.processors
    )
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(widths))
