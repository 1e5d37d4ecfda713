"""What the prefill kernels share: the packing of heads, and the tile scheduler's parameters."""

from __future__ import annotations

import math
from typing import Any

from ...core.problem import MAX_LENGTH, Problem
from ...core.tracing import least, most
from ...core.views import INT64
from ...jit.program import Program
from . import params, split_keys
from .params import Lengths, Packing
from .tile_map import classify_tiles, has_map

CACHED_BYTES = 16 << 20  # of K and V that blocks running together may share through L2
MAX_PACKED_HEADS = 16


def packed_heads(problem: Problem) -> int:
    """A power of two, so that no row of a tile is wasted. Sparse lists differ from head to head."""
    return 1 if problem.sparse else math.gcd(problem.group, MAX_PACKED_HEADS)


def schedule(
    program: Program,
    problem: Problem,
    packing: Packing,
    lengths: Lengths,
    tile_keys: int,
    resident_blocks: int,
    splits: bool = False,
) -> tuple[int, dict[str, Any]]:
    """The number of blocks, and the parameters that both kernels have."""
    widths = params.widths(problem)
    max_tiles = params.most_token_tiles(problem, packing) * packing.packs
    if max_tiles >= MAX_LENGTH:
        raise ValueError(f"q has shape {problem.q.shape}, which makes {max_tiles} tiles; the limit is 2**30.")
    varies = tiles_vary(problem)
    slots, states = 0, None
    if splits:
        slots, states = split_keys.allocate(program, problem, packing.heads * packing.tokens, resident_blocks)
        max_tiles = most(max_tiles, slots)
    counts = splits or (varies and max_tiles > resident_blocks)
    tile_schedule = {
        "counter": program.scratch((1,), INT64) if counts else None,
        "max_tiles": max_tiles,
        "split_states": states,
        "slots": slots,
        "cached_keys": CACHED_BYTES // ((widths.dim + widths.value_dim) * widths.stored_size)
        if varies
        else 0,
    }
    # More than a `Folded` of key_chunks.cuh for each warp, a producer's included.
    blocks = least(max_tiles, resident_blocks)
    room = blocks, packing.heads * packing.tokens * 3 // 2, widths.value_dim + 64, widths.sum_size
    folded = program.scratch(room) if params.chunk_tiles(problem, tile_keys) else None
    return blocks, {
        "attention": params.values(problem, packing, lengths)
        | {"tile_map": classify_tiles(program, problem, packing, tile_keys, lengths), "folded": folded},
        "schedule": tile_schedule,
    }


def tiles_vary(problem: Problem) -> bool:
    """Whether some tiles of queries may meet other keys than the rest."""
    batch = problem.batch
    if batch.q_offsets or batch.kv_lens or batch.kv_starts or problem.sparse or has_map(problem):
        return True
    return min(problem.left, problem.right) < MAX_LENGTH
