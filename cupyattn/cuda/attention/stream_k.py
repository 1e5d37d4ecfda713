"""The parameters of attention/forward/stream_k.cuh, which splits a batch's keys evenly among blocks."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ...core.problem import Problem
from ...core.tracing import computed, least, most
from ...jit.structs import divisor
from . import params
from .params import Packing

LEVELS, _FAN_IN = 2, 32  # as in attention/forward/partial_states.cuh


class Split(NamedTuple):
    blocks: int
    blocks_per_group: int
    cost_type: str  # the macro COST
    values: dict[str, Any]  # of a StreamK


def split(
    problem: Problem, packing: Packing, tile_keys: int, resident_blocks: int, most_per_group: int
) -> Split:
    batch = problem.batch
    blocks_per_group = max(size for size in range(1, most_per_group + 1) if packing.packs % size == 0)
    packs_per_block = packing.packs // blocks_per_group
    most_tiles = (
        params.most_token_tiles(problem, packing) * packs_per_block * (-(-batch.capacity // tile_keys) + 2)
    )
    block_groups = least(min(max(resident_blocks // blocks_per_group, 1), _FAN_IN**LEVELS), most_tiles)
    values = {
        "all_block_groups": divisor(block_groups),
        "even_block_groups": divisor(
            computed(_even_block_groups, block_groups, most(batch.count, 1) * packs_per_block)
        ),
        "blocks_per_group": divisor(blocks_per_group),
        "packs_per_block": packs_per_block,
    }
    return Split(
        block_groups * blocks_per_group, blocks_per_group, "int" if most_tiles < 2**29 else "i64", values
    )


@functools.lru_cache(4096)  # a plan calls it for each new batch
def _even_block_groups(limit: int, jobs: int) -> int:
    """Nearly `limit`. If the jobs turn out equally long, a count that fits them saves splits and merges."""
    even = limit // jobs * jobs if jobs <= limit else next(n for n in range(limit, 0, -1) if jobs % n == 0)
    one_level = min(even, _FAN_IN * jobs)
    return next(count for count in (one_level, even, limit) if 100 * count >= 93 * limit)
