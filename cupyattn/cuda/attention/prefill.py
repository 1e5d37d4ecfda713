"""Launches the prefill kernels."""

from __future__ import annotations

import math
from typing import Any

from ...core.problem import MAX_LENGTH, SPARSE_BLOCK, Problem
from ...core.views import INT64, View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.tensor_map import PANEL, TensorMap, mappable
from ...jit.wgmma import wgmma_functions
from . import params as params
from . import tiles
from .mask_summary import skips_tiles, summarize_mask
from .params import Lengths, Packing

CACHED_BYTES = 16 << 20  # of K and V that blocks running together may share through L2
MAX_PACKED_HEADS = 16
PAIRED_QUERIES = 512  # with fewer to a sequence, packing half as many heads would leave more rows empty


def launch_prefill(program: Program, problem: Problem, lengths: Lengths) -> None:
    widths = params.widths(problem)
    has_wgmma = (
        program.target.arch == 90 and widths.itemsize == widths.stored_size == 2 and widths.widest <= 256
    )
    mapped = problem.q.without_broadcast(0), *[x.without_broadcast(0, 2) for x in (problem.k, problem.v)]
    if has_wgmma and problem.out.vectorizes() and all(map(mappable, mapped)):
        _launch_sm90(program, problem, lengths, *mapped)
    elif has_wgmma and problem.invariant:  # the same keys to a tile give the same bits
        _launch_sm80(program, problem, lengths, tiles.WarpTile(64, _hopper_tile(problem).keys, 4))
    else:
        tile = tiles.prefill_tile(widths, program.target, bool(problem.sparse), params.may_be_latent(problem))
        _launch_sm80(program, problem, lengths, tile)


def _hopper_tile(problem: Problem) -> tiles.HopperTile:
    batch = problem.batch
    rows = batch.q_rows * _packed_heads(problem) // (max(batch.count, 1) if batch.q_offsets else 1)
    arrays = [view for view in (problem.bias, problem.mask) if view]
    staged = tuple(view.dtype.itemsize for view in arrays) * all(view.vectorizes() for view in arrays)
    entries = staged if arrays or problem.alibi_slopes else None
    return tiles.hopper_tile(params.widths(problem), rows, params.source(problem), entries, problem.invariant)


def _launch_sm90(program: Program, problem: Problem, lengths: Lengths, q: View, k: View, v: View) -> None:
    widths, tile = params.widths(problem), _hopper_tile(problem)
    shared_bytes, processors = tile.shared_bytes(widths), program.target.processors
    paired = _paired_packing(problem, tile.rows, processors)
    packing = paired or Packing.of(problem, tile.rows, _packed_heads(problem))
    kernel = Kernel.of(
        "attention/forward/prefill_sm90.cu",
        "prefill_sm90",
        **params.macros(problem, tile.rows, tile.keys, skips_tiles(problem)),
        STAGES=tile.stages,
        Q_IN_REGISTERS=tile.q_in_registers,
        PAIRED=paired is not None,
        STAGED_OUTPUT=tile.stages_output(widths),
        STAGED_ENTRIES=bool(tile.staged_entries),
        SHARED_BYTES=shared_bytes,
        WGMMA_FUNCTIONS=wgmma_functions(q.dtype, tile.keys, widths.value_dim),
    )
    box_keys = _box_keys(problem, tile.keys // 2 if paired else tile.keys)
    blocks, values = _scheduled(program, problem, packing, lengths, tile.keys, processors)
    values |= {
        "q_map": TensorMap(q, (1, 64 // packing.heads, packing.heads, PANEL)),
        "k_map": TensorMap(k, (1, box_keys or 1, 1, PANEL)),
        "v_map": TensorMap(v, (1, box_keys or 1, 1, PANEL)),
        "box_keys": box_keys,
    }
    program.launch(kernel, blocks, tile.threads, values, shared_bytes)


def _launch_sm80(program: Program, problem: Problem, lengths: Lengths, tile: tiles.WarpTile) -> None:
    widths, target = params.widths(problem), program.target
    packing = Packing.of(problem, tile.rows, _packed_heads(problem))
    per_processor = tile.blocks_per_processor(widths, target)
    kernel = Kernel.of(
        "attention/forward/prefill_sm80.cu",
        "prefill_sm80",
        **params.macros(problem, tile.rows, tile.keys, skips_tiles(problem)),
        **tile.macros(widths, target),
    )
    blocks, values = _scheduled(
        program, problem, packing, lengths, tile.keys, per_processor * target.processors
    )
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(widths))


def _packed_heads(problem: Problem) -> int:
    """A power of two, so that no row of a tile is wasted. Sparse lists differ from head to head."""
    return 1 if problem.sparse else math.gcd(problem.group, MAX_PACKED_HEADS)


def _scheduled(
    program: Program,
    problem: Problem,
    packing: Packing,
    lengths: Lengths,
    tile_keys: int,
    resident_blocks: int,
) -> tuple[int, dict[str, Any]]:
    """The number of blocks, and the parameters that both kernels have."""
    widths = params.widths(problem)
    max_tiles = params.most_token_tiles(problem, packing) * packing.packs
    if max_tiles >= MAX_LENGTH:
        raise ValueError(f"q has shape {problem.q.shape}, which makes {max_tiles} tiles; the limit is 2**30.")
    varies = _tiles_vary(problem)
    schedule = {
        "counter": program.scratch((1,), INT64) if varies and max_tiles > resident_blocks else None,
        "max_tiles": max_tiles,
        "cached_keys": CACHED_BYTES // ((widths.dim + widths.value_dim) * widths.stored_size)
        if varies
        else 0,
    }
    return min(max_tiles, resident_blocks), {
        "attention": params.values(problem, packing, lengths)
        | {"summary": summarize_mask(program, problem, tile_keys)},
        "schedule": schedule,
    }


def _paired_packing(problem: Problem, rows: int, blocks: int) -> Packing | None:
    """One with which tiles 2i and 2i + 1 always meet the very same keys, if there are enough to gain."""
    batch, group = problem.batch, problem.group
    if problem.sparse or skips_tiles(problem) or blocks % 2:
        return None
    packing = Packing.of(problem, rows, _packed_heads(problem))
    if params.most_token_tiles(problem, packing) * packing.packs <= blocks:
        return None
    if not _tiles_vary(problem) and -(-batch.q_rows // packing.tokens) * packing.packs_per_kv_head % 2 == 0:
        return packing
    if group % 2 == 0 and batch.q_rows >= PAIRED_QUERIES * (batch.count if batch.q_offsets else 1):
        # The same queries, with the other half of the heads.
        return Packing.of(problem, rows, math.gcd(group // 2, MAX_PACKED_HEADS))
    return None


def _tiles_vary(problem: Problem) -> bool:
    """Whether some tiles of queries may meet other keys than the rest."""
    batch = problem.batch
    if batch.q_offsets or batch.kv_lens or batch.kv_starts or problem.sparse or skips_tiles(problem):
        return True
    return min(problem.left, problem.right) < MAX_LENGTH


def _box_keys(problem: Problem, tile_keys: int) -> int:
    """The keys that one TMA copy can take: consecutive in memory, and whole periods of the swizzle."""
    batch = problem.batch
    if problem.sparse:
        return SPARSE_BLOCK
    if batch.page_table is None:
        return tile_keys
    keys = 0 if batch.kv_starts or batch.right_aligned else math.gcd(batch.page_size, tile_keys)
    return keys if keys % 8 == 0 else 0
