"""The weights of attention in two passes: a forward pass for each row's lse, then attention/weights.cu."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...core.problem import Problem
from ...core.tracing import least, most
from ...core.views import View, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from ...jit.target import Target
from ...jit.wgmma import wgmma_functions
from ..summation import sum_last_axis
from . import params
from .forward import attend
from .params import Lengths, Packing
from .tile_map import classify_tiles, has_map

VALUE_COLUMNS = 32  # the narrowest values that the forward kernels are compiled for
_CACHED_BYTES = 16 << 20  # of queries, that blocks running together may share through L2
_MOST_SUMMED_HEADS = 8  # of a pack, so that a thread's two rows are of one head
_SHORT_ROWS = 32  # for each KV head; up to so many, a tile for wgmma would be mostly empty
_WAVES, _FEWEST_TILES, _MOST_SPLITS = 3, 8, 32


class WeightsTile(NamedTuple):
    rows: int  # 64 takes wgmma
    key_warps: int
    warp_keys: int
    most_blocks: int  # on a multiprocessor, for want of registers
    in_global_memory: bool = False

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    @property
    def threads(self) -> int:
        return 2 * self.rows * self.key_warps

    def shared_bytes(self, problem: Problem) -> int:
        def tile_bytes(rows: int, view: View) -> int:
            row_bytes = -(-params.widths(problem).dim * view.dtype.itemsize // 128) * 128
            return -(-rows * (32 if self.in_global_memory else row_bytes) // 1024) * 1024

        operands = tile_bytes(self.keys, problem.k) + 2 * tile_bytes(self.rows, problem.q)
        sums = self.rows // 2 * (self.keys + 8) * (4 if problem.q.dtype.itemsize == 2 else 8)
        return max(operands, sums) + (3072 if self.rows == 64 else 2048)  # and the stages of the lse

    def blocks_per_processor(self, problem: Problem, target: Target) -> int:
        return min((target.shared_bytes + 1024) // (self.shared_bytes(problem) + 1024), self.most_blocks)


def write_weights(program: Program, problem: Problem, weights: View) -> None:
    """`weights` is (B, H, Lq, capacity)."""
    _launch(program, _with_lse(program, problem), weights, False, Lengths())


def write_mass(program: Program, problem: Problem, mass: View) -> None:
    """`mass` is (B, H, capacity). A single query's weights are their own sums."""
    sums = problem.batch.q_offsets is not None or problem.batch.q_rows > 1
    problem = _with_lse(program, problem)
    for lengths in _divide_batch(problem, program.target):
        _launch(program, problem, mass.expand_dims(2), sums, lengths)


def _divide_batch(problem: Problem, target: Target) -> list[Lengths]:
    """A packed batch on a cache may have decodes beside a prefill, which want a smaller tile."""
    batch, short = problem.batch, Lengths(longest=max(_SHORT_ROWS // problem.group, 1))
    mixed = batch.q_offsets and batch.page_table and batch.count > 1
    if mixed and choose_tile(problem, target, short) != choose_tile(problem, target, Lengths()):
        return [Lengths(shortest=short.longest + 1), short]
    return [Lengths()]


def _with_lse(program: Program, problem: Problem) -> Problem:
    """Runs attention with a few of K's own columns as values, which costs no more reads from memory."""
    count, rows, heads, dim = problem.q.shape
    columns = min(dim, VALUE_COLUMNS)

    def one_per_row() -> View:
        return program.scratch((count, heads, rows), sum_dtype(problem.q.dtype)).moveaxis(1, 2)

    problem = replace(
        problem,
        v=problem.k.narrow(3, 0, columns),
        out=program.scratch((count, rows, heads, columns), problem.q.dtype),
        lse=one_per_row(),
        lse_remainder=one_per_row() if problem.bias or problem.score_mod else None,
    )
    attend(program, problem)
    return problem


def _launch(program: Program, problem: Problem, result: View, sums: bool, lengths: Lengths) -> None:
    batch, target = problem.batch, program.target
    queries = batch.q_rows // batch.count if batch.q_offsets else batch.q_rows  # of a typical sequence
    queries = least(queries, lengths.longest)
    tile = choose_tile(problem, target, lengths)
    packing = _packing(problem, tile.rows, queries, _MOST_SUMMED_HEADS if sums else tile.rows)
    per_processor = tile.blocks_per_processor(problem, target)
    streams, key_tiles = batch.count * packing.packs, -(-batch.capacity // tile.keys)

    # Where the keys make too few blocks for the card, several share the queries of each tile of keys.
    wanted = _WAVES * per_processor * target.processors // (streams * key_tiles)
    allowed = most(least(2 * wanted, queries // (packing.tokens * _FEWEST_TILES), _MOST_SPLITS), 1)
    # Not in a divided batch, where the sum of the splits would also read the other launch's sequences.
    splits = 1 << (allowed.bit_length() - 1) if lengths == Lengths() else 1
    written = result
    if sums and splits > 1:
        written = program.scratch((*result.shape[:2], splits, batch.capacity), result.dtype)

    stream_bytes = most(queries, 1) * packing.heads * problem.q.shape[3] * problem.q.dtype.itemsize
    cached = most(_CACHED_BYTES // stream_bytes, 1)
    # A long sequence's blocks should start together, not scattered among those that have nothing to do.
    sections = -(-streams // (least(cached, packing.packs) if lengths.shortest > 1 else cached))
    section_size = -(-streams // sections)
    mapped = sums and has_map(problem) and not batch.q_offsets and problem.group % packing.heads == 0
    tile_map = mapped and classify_tiles(program, problem, packing, tile.keys, Lengths(), lines_are_keys=True)
    kernel = Kernel.of(
        "attention/weights.cu",
        "weigh_keys",
        **params.macros(problem, tile.rows, tile.keys, mapped),
        SUMS=sums,
        RESULT=result.dtype,
        REMAINDERS=problem.lse_remainder is not None,
        KEY_WARPS=tile.key_warps,
        IN_GLOBAL_MEMORY=tile.in_global_memory,
        BLOCKS_PER_SM=per_processor,
        SHARED_BYTES=tile.shared_bytes(problem),
        WGMMA=tile.rows == 64,
        WGMMA_FUNCTIONS=wgmma_functions(problem.q.dtype, tile.warp_keys) if tile.rows == 64 else "",
    )
    values = {
        "attention": params.values(problem, packing, lengths) | {"tile_map": tile_map or None},
        "result": params.strided(written),
        "section_size": divisor(section_size),
        "splits": divisor(splits),
        "key_tiles": divisor(key_tiles),
        "streams": streams,
        "early_blocks": 0 if mapped else per_processor * target.processors,
    }
    blocks = sections * section_size * splits * key_tiles
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(problem))
    if written is not result:
        sum_last_axis(program, written.moveaxis(2, -1), result.select(2, 0), adds=False)


def choose_tile(problem: Problem, target: Target, lengths: Lengths) -> WeightsTile:
    """The best that fits the card."""
    batch, widths = problem.batch, params.widths(problem)
    longest = least(batch.q_rows - batch.count + 1 if batch.q_offsets else batch.q_rows, lengths.longest)
    half = widths.itemsize == widths.stored_size == 2

    arrays = problem.bias or problem.mask
    terms = arrays or problem.score_mod or problem.mask_mod
    plain = not terms and params.has_vector_rows(problem)  # the others need more registers

    def choices() -> Iterator[WeightsTile]:
        if target.arch == 90 and half and widths.dim <= 256 and longest * problem.group > _SHORT_ROWS:
            yield WeightsTile(64, 1, 64, 3) if arrays else WeightsTile(64, 2, 128 if plain else 64, 2)
        if half and plain and widths.dim <= 128 and target.arch >= 80:
            yield WeightsTile(16, 4, 32, 5)
        for key_warps in (4, 2, 1):
            yield WeightsTile(16, key_warps, 16, 3)
        yield WeightsTile(16, 4, 16, 3, in_global_memory=True)

    return next(tile for tile in choices() if tile.blocks_per_processor(problem, target))


def _packing(problem: Problem, rows: int, queries: int, most_heads: int) -> Packing:
    """A power of two of heads. Many queries want no empty rows, and a few want their keys read only once."""
    if queries >= 64:
        return Packing.of(problem, rows, math.gcd(problem.group, _MOST_SUMMED_HEADS))
    return Packing.of(problem, rows, min(1 << (problem.group - 1).bit_length(), most_heads))
