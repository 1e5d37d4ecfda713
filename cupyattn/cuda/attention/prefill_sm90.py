"""Hopper's prefill kernel, which loads by TMA and multiplies by wgmma."""

from __future__ import annotations

import math
import operator
from typing import Any

from ...core.problem import SPARSE_BLOCK, Problem
from ...core.tracing import computed
from ...core.views import FLOAT8, FLOAT16, FLOAT32, View
from ...jit.compiler import Constant, Kernel
from ...jit.program import Program
from ...jit.target import Target
from ...jit.tensor_map import PANEL, TensorMap, mappable
from ...jit.wgmma import wgmma_functions
from . import copy_pages, params, split_keys, tile_cost, tiles
from .functions import distance_term
from .params import HALF_CHUNK_BYTES, Lengths, Packing, has_half_chunks
from .prefill import packed_heads, schedule, tiles_vary
from .tile_map import differs_by_head, has_map

LONG_QUERIES = 512  # with fewer to a sequence, packing fewer heads would leave more rows empty
_MOST_CACHE_BYTES = 16 * (2**32 - 1)  # as attention/forward/small_pages.cuh counts them
RUN_KEYS = 1024, 4096  # whose eight-bit products the tensor cores sum: where V is off centre, and elsewhere


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    return takes_by_tma(problem, target) or (takes_dtype(problem, target) and has_half_chunks(problem))


def takes_by_tma(problem: Problem, target: Target) -> bool:
    if problem.batch.page_table and any(_span(view) >= _MOST_CACHE_BYTES for view in (problem.k, problem.v)):
        return False
    return takes_dtype(problem, target) and problem.out.vectorizes() and all(map(mappable, _mapped(problem)))


def takes_dtype(problem: Problem, target: Target) -> bool:
    """Whether it takes the problem's dtypes and head dims, whatever their layout."""
    widths = params.widths(problem)
    if widths.stored_size == 1 and (problem.sparse or problem.invariant):  # mma.sync sums in another order
        return False
    return target.arch == 90 and widths.itemsize <= 2 and widths.widest <= 256


def splits_keys(problem: Problem, target: Target) -> bool:
    """Whether it would take the problem and split its keys, in tiles that are over a quarter full."""
    if not takes(problem, target, Lengths()):
        return False
    batch, packing = problem.batch, _packing(problem, choose_tile(problem, target.processors).rows)
    longest = batch.q_rows - (batch.count - 1 if batch.q_offsets else 0)
    return 4 * longest > packing.tokens and _splits(problem, packing, target.processors)


def choose_tile(problem: Problem, processors: int) -> tiles.HopperTile:
    """A tall tile has three consumers, which keep the exponential unit busier but have fewer registers."""
    widths, source, entries = params.widths(problem), params.source(problem), _entries(problem)
    needs_registers = problem.score_mod or has_half_chunks(problem)
    if widths.itemsize == 1:
        options = problem.mask_mod, problem.softcap, problem.dropout
        may_be_tall = not needs_registers and not (widths.widest > 64 and any(options))
        is_tall = may_be_tall and tile_cost.is_long(problem, processors)
        return tiles.eight_bit_tile(widths, source, entries, problem.q.dtype == FLOAT8, is_tall)

    choice = widths, source, entries, problem.invariant, problem.dropout is not None
    usual, tall = tiles.hopper_tile(*choice, tall=False), tiles.hopper_tile(*choice, tall=True)
    if usual == tall or needs_registers:
        return usual
    pace = tiles.tall_pace(tall, usual)
    return tall if tile_cost.is_cheaper(problem, processors, tall[:2], pace, than=usual[:2]) else usual


def launch(
    program: Program,
    problem: Problem,
    lengths: Lengths,
    scales: dict[str, Any] | None = None,
    v_transposed: View | None = None,
) -> None:
    """The last two are for a problem from quantise.py."""
    given = problem  # copies of a float8 cache still need its scales
    if problem.batch.page_table and _loads_slowly(problem, program.target) and copy_pages.pays(problem):
        problem = copy_pages.on_copies(program, problem, lengths)
    q, k, v = _mapped(problem)
    widths, tile = params.widths(problem), choose_tile(problem, program.target.processors)
    shared_bytes, processors = tile.shared_bytes(widths), program.target.processors
    packing = _packing(problem, tile.rows)
    splits = _splits(problem, packing, processors)
    paired = _paired_packing(problem, packing, processors, splits)
    packing = paired or packing
    box_keys = _box_keys(problem, tile.keys // 2 if paired else tile.keys)
    gathers = has_half_chunks(problem)
    fixed: dict[str, Constant] = {"VECTORS": True, "PIECE_BYTES": HALF_CHUNK_BYTES} if gathers else {}
    fixed["SCALED"] = given.k.dtype == FLOAT8
    kernel = Kernel.of(
        "attention/forward/prefill_sm90.cu",
        "prefill_sm90",
        **params.macros(problem, tile.rows, tile.keys, has_map(problem)) | fixed,
        STAGES=tile.stages,
        Q_IN_REGISTERS=tile.q_in_registers,
        PAIRED=paired is not None,
        ONE_HEAD=packing.heads == 1 and distance_term(problem) is not None,
        SPLIT_KEYS=splits,
        EVICT_FIRST=splits and _reads_keys_once(problem, packing, paired is not None),
        SMALL_PAGES=box_keys == 0,
        STAGED_OUTPUT=tile.stages_output(widths),
        STAGED_ENTRIES=bool(tile.staged.itemsizes),
        SHIFTED_ENTRIES=tile.staged.shifted,
        TRANSPOSES=tile.transposes,
        SHARED_BYTES=shared_bytes,
        WGMMA_FUNCTIONS=wgmma_functions(
            FLOAT16 if widths.stored_size < widths.itemsize else q.dtype, tile.keys, widths.value_dim
        ),
    )
    blocks, values = schedule(program, problem, packing, lengths, tile.keys, processors, splits)
    if not gathers:
        values |= {
            "q_map": TensorMap(q, (1, 64 // packing.heads, packing.heads, PANEL)),
            "k_map": TensorMap(k, (1, box_keys or 1, 1, PANEL)),
            "v_map": TensorMap(v, (1, box_keys or 1, 1, PANEL)),
            "box_keys": box_keys,
        }
    if v_transposed:
        values |= {
            "v_map": TensorMap(v_transposed, (1, widths.value_dim // (2 if paired else 1), 1, PANEL)),
            "scales": scales,
        }
    if widths.itemsize == 1:
        values["runs"] = _runs(program, problem, tile, blocks)
    program.launch(kernel, blocks, tile.threads, values, shared_bytes)
    if splits:
        split_keys.merge(program, given, packing, blocks, values["schedule"]["split_states"])


def _loads_slowly(problem: Problem, target: Target) -> bool:
    """Whether the producer would have to widen every tile, or gather it."""
    keys = choose_tile(problem, target.processors).keys
    return problem.k.dtype != problem.q.dtype or not _box_keys(problem, keys)


def _entries(problem: Problem) -> tiles.Entries | None:
    """Those that can be staged, which may be none. None if no array is read for each pair."""
    by_key = params.has_key_mask(problem)
    arrays = [view for view in (problem.bias, None if by_key else problem.mask) if view]
    if not arrays:  # for one query any mask is one of keys, which must not change an invariant call's tile
        return tiles.Entries() if by_key and problem.invariant else None
    shifted = not all(view.vectorizes() for view in arrays)
    if problem.sparse or (shifted and any(view.strides[3] != 1 for view in arrays)):
        return tiles.Entries()
    return tiles.Entries(tuple(view.dtype.itemsize for view in arrays), shifted)


def _packing(problem: Problem, rows: int) -> Packing:
    """A distance term is far cheaper in tiles of one head, and long sequences fill those too."""
    batch, heads = problem.batch, packed_heads(problem)
    if heads > 1 and distance_term(problem) is not None:
        heads = 1 if batch.q_rows >= LONG_QUERIES * (batch.count if batch.q_offsets else 1) else heads
    return Packing.of(problem, rows, heads)


def _runs(program: Program, problem: Problem, tile: tiles.HopperTile, blocks: int) -> dict[str, Any]:
    """The value of a `Runs` field, as in attention/forward/runs.cuh."""
    short, long = (keys // tile.keys for keys in RUN_KEYS)
    needed = computed(operator.gt, problem.batch.capacity, short * tile.keys)
    floats = tile.rows * (params.widths(problem).value_dim + 8)
    return {
        "states": program.scratch((blocks * needed, floats), FLOAT32),
        "fewest_tiles": short,
        "most_tiles": long,
    }


def _splits(problem: Problem, packing: Packing, blocks: int) -> bool:
    """The producer of three consumers has no registers for it."""
    return packing.heads * packing.tokens == 128 and split_keys.may_pay(problem, packing, blocks)


def _reads_keys_once(problem: Problem, packing: Packing, paired: bool) -> bool:
    return problem.batch.q_rows <= packing.tokens and packing.packs_per_kv_head <= 1 + paired


def _span(cache: View) -> int:
    """The bytes from a head's first row to its last."""
    pages, rows = ((n - 1) * stride for n, stride in zip(cache.shape[:2], cache.strides, strict=False))
    return (pages + rows) * cache.dtype.itemsize


def _mapped(problem: Problem) -> tuple[View, View, View]:
    return (
        problem.q.without_broadcast(0),
        problem.k.without_broadcast(0, 2),
        problem.v.without_broadcast(0, 2),
    )


def _paired_packing(problem: Problem, packing: Packing, blocks: int, splits: bool) -> Packing | None:
    """One with which tiles 2i and 2i + 1 always meet the very same keys, if there are enough to gain."""
    batch, group = problem.batch, problem.group
    if problem.sparse or (has_map(problem) and differs_by_head(problem)) or blocks % 2:
        return None
    if has_half_chunks(problem) or not _box_keys(problem, PANEL):  # only TMA can multicast
        return None
    if not splits and params.most_token_tiles(problem, packing) * packing.packs <= blocks:
        return None
    if not tiles_vary(problem) and -(-batch.q_rows // packing.tokens) * packing.packs_per_kv_head % 2 == 0:
        return packing
    if group % 2:
        return None
    # The same queries, with the other half of the heads.
    halved = Packing.of(problem, packing.heads * packing.tokens, math.gcd(group // 2, packing.heads))
    sequences = batch.count if batch.q_offsets else 1
    return halved if computed(_fill_tiles, batch.q_rows, sequences, halved.tokens) else None


def _fill_tiles(q_rows: int, sequences: int, tokens: int) -> bool:
    """Whether tiles of as many tokens leave few more rows empty than tiles of half as many."""
    return q_rows >= LONG_QUERIES * sequences or (sequences == 1 and -q_rows % tokens < tokens // 2)


def _box_keys(problem: Problem, tile_keys: int) -> int:
    """The keys that one TMA copy can take: consecutive in memory, and whole periods of the swizzle."""
    batch = problem.batch
    if problem.sparse:
        return SPARSE_BLOCK
    if batch.page_table is None:
        return tile_keys
    keys = 0 if batch.kv_starts or batch.right_aligned else math.gcd(batch.page_size, tile_keys)
    return keys if keys % 8 == 0 else 0
