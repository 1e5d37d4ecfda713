"""Launches the decode kernel, which splits the batch's keys evenly among its blocks (stream-K)."""

from __future__ import annotations

from ...core.problem import Problem
from ...core.views import INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from . import params as params
from . import tiles
from .params import Lengths, Packing

MAX_BLOCKS_PER_GROUP = 8  # that read neighbouring KV heads of the same keys
_LEVELS, _FAN_IN = 2, 32  # as in attention/forward/partial_states.cuh


def choose_tile(program: Program, problem: Problem, typical_queries: int) -> tiles.WarpTile | None:
    """None where the rows are too wide for the card's shared memory."""
    batch, target = problem.batch, program.target
    streams = max(batch.count, 1) * problem.k.shape[2]
    long = streams <= target.processors and streams * batch.capacity >= 256 * target.processors
    rows = problem.group * typical_queries
    return tiles.decode_tile(params.widths(problem), target, rows, long, params.may_be_latent(problem))


def launch_decode(
    program: Program, problem: Problem, tile: tiles.WarpTile, prefilled_from: int | None = None
) -> None:
    """With `prefilled_from`, the prefill just launched takes sequences with that many queries or more."""
    lengths = Lengths() if prefilled_from is None else Lengths(longest=prefilled_from - 1)
    batch, widths, target = problem.batch, params.widths(problem), program.target
    packs_per_kv_head = -(-problem.group // tile.rows)
    packing = Packing.of(problem, tile.rows, -(-problem.group // packs_per_kv_head))

    blocks_per_group = max(size for size in range(1, MAX_BLOCKS_PER_GROUP + 1) if packing.packs % size == 0)
    packs_per_block = packing.packs // blocks_per_group
    resident_groups = tile.blocks_per_processor(widths, target) * target.processors // blocks_per_group
    most_tiles = (
        params.most_token_tiles(problem, packing) * packs_per_block * (-(-batch.capacity // tile.keys) + 2)
    )
    block_groups = min(max(resident_groups, 1), _FAN_IN**_LEVELS, most_tiles)
    kernel = Kernel.of(
        "attention/forward/decode.cu",
        "decode",
        **params.macros(problem, tile.rows, tile.keys),
        **tile.macros(widths, target),
        COST="int" if most_tiles < 2**29 else "i64",
    )
    blocks, rows = block_groups * blocks_per_group, min(packing.tokens, batch.q_rows) * packing.heads
    values = {
        "attention": params.values(problem, packing, lengths),
        "stream_k": {
            "all_block_groups": divisor(block_groups),
            "even_block_groups": divisor(
                _even_block_groups(block_groups, max(batch.count, 1) * packs_per_block)
            ),
            "blocks_per_group": divisor(blocks_per_group),
            "packs_per_block": packs_per_block,
        },
        "beside_prefill": prefilled_from is not None,
        "partials": {
            "states": program.scratch(
                (_LEVELS, 2 * blocks, rows, widths.state_row), sum_dtype(problem.q.dtype)
            ),
            "counters": program.scratch((_LEVELS, 2 * blocks), INT64),
            "slots": 2 * blocks,
            "rows": rows,
        },
    }
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(widths))


def _even_block_groups(most: int, jobs: int) -> int:
    """Nearly `most`. If the jobs turn out equally long, a count that fits them saves splits and merges."""
    even = most // jobs * jobs if jobs <= most else next(n for n in range(most, 0, -1) if jobs % n == 0)
    one_level = min(even, _FAN_IN * jobs)
    return next(count for count in (one_level, even, most) if 100 * count >= 93 * most)
