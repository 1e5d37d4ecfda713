"""Launches the prefill kernels."""

from __future__ import annotations

import math
from typing import Any

from ..problem import MAX_LENGTH, SPARSE_BLOCK, Problem
from ..views import INT64, View
from . import attention_params as params
from . import tiles
from .attention_params import Lengths, Packing
from .compiler import Kernel
from .mask_summary import skips_tiles, summarize_mask
from .program import Program
from .tensor_map import PANEL, TensorMap, mappable
from .wgmma import wgmma_functions

CACHED_BYTES = 16 << 20  # of K and V that blocks running together may share through L2
MAX_PACKED_HEADS = 16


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
    packing = Packing.of(problem, tile.rows, _packed_heads(problem))
    shared_bytes, processors = tile.shared_bytes(widths), program.target.processors
    paired = _can_pair(problem, packing, processors)
    kernel = Kernel.of(
        "attention/prefill_sm90.cu",
        "prefill_sm90",
        **params.macros(problem, tile.rows, tile.keys, skips_tiles(problem)),
        STAGES=tile.stages,
        Q_IN_REGISTERS=tile.q_in_registers,
        PAIRED=paired,
        STAGED_OUTPUT=tile.stages_output(widths),
        STAGED_ENTRIES=bool(tile.staged_entries),
        SHARED_BYTES=shared_bytes,
        WGMMA_FUNCTIONS=wgmma_functions(q.dtype, tile.keys, widths.value_dim),
    )
    box_keys = tile.keys // 2 if paired else _box_keys(problem, tile.keys)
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
        "attention/prefill_sm80.cu",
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
    batch, widths = problem.batch, params.widths(problem)
    max_tiles = params.most_token_tiles(problem, packing) * packing.units
    if max_tiles >= MAX_LENGTH:
        raise ValueError(f"q has shape {problem.q.shape}, which makes {max_tiles} tiles; the limit is 2**30.")
    varies = (
        batch.q_offsets
        or batch.kv_lens
        or problem.sparse
        or skips_tiles(problem)
        or min(problem.left, problem.right) < batch.capacity
    )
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


def _can_pair(problem: Problem, packing: Packing, blocks: int) -> bool:
    """Whether blocks that take tiles in rotation always meet, two by two, the very same keys."""
    batch = problem.batch
    if batch.q_offsets or batch.kv_lens or batch.kv_starts or batch.page_table or problem.sparse:
        return False
    if min(problem.left, problem.right) < MAX_LENGTH or skips_tiles(problem):
        return False
    per_kv_head = -(-batch.q_rows // packing.tokens) * packing.units_per_kv_head
    return per_kv_head * problem.k.shape[2] * batch.count > blocks and per_kv_head % 2 == blocks % 2 == 0


def _box_keys(problem: Problem, tile_keys: int) -> int:
    """The keys that one TMA copy can take: consecutive in memory, and whole periods of the swizzle."""
    batch = problem.batch
    if problem.sparse:
        return SPARSE_BLOCK
    if batch.page_table is None:
        return tile_keys
    keys = 0 if batch.kv_starts or batch.right_aligned else math.gcd(batch.page_size, tile_keys)
    return keys if keys % 8 == 0 else 0
