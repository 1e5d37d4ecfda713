"""Lays out the tile map of attention/shared/tile_map.cuh, and launches the kernel that fills it in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ...core.problem import Problem
from ...core.tracing import least, most
from ...core.views import FLOAT16, INT64, View, sum_dtype
from ...jit.compiler import Constant, Kernel
from ...jit.program import Program
from . import params
from .functions import Functions
from .params import Lengths, Packing

_FEWEST_KEYS = 512  # below that, the launch costs more than it can save
_SPARE_BYTES = 32 << 20  # that a map may take beyond the size of q
_MOST_PATCH_LINES = 128  # as in attention/mods/classify_tiles.cu
_BLOCKS_PER_PROCESSOR = 3


def has_map(problem: Problem) -> bool:
    """Whether the tiles of dense keys are classified. Sparse lists say by themselves which ones to take."""
    hides = problem.mask or problem.mask_mod or problem.bias
    return bool(hides) and not problem.sparse and problem.batch.capacity >= _FEWEST_KEYS


def differs_by_head(problem: Problem) -> bool:
    return bool(problem.sparse) or _differs(problem, 1, "h")


def _differs(problem: Problem, axis: int, index: str) -> bool:
    arrays = [view for view in (problem.mask, problem.bias) if view]
    in_function = problem.mask_mod is not None and problem.mask_mod.graph.find(index)
    return bool(in_function) or any(view.varies_along(axis) for view in arrays)


class Layout(NamedTuple):
    sequences: int  # that have lines of their own; 1 if they are packed
    head_sets: int
    lines: int  # of a sequence, or of all the packed ones
    line_words: int
    packed: bool

    @classmethod
    def of(cls, problem: Problem, queries: int, keys: int, head_sets: int, lines_are_keys: bool) -> Layout:
        """For tiles of `queries` by `keys`."""
        batch, packed = problem.batch, problem.batch.q_offsets is not None
        tiles = -(-batch.q_rows // queries), -(-batch.capacity // keys)
        if problem.sparse:  # whose lists tell how long the longest sequence can be
            tiles = problem.sparse.block_count.shape[2], tiles[1]
        lines, bits = tiles[::-1] if lines_are_keys else tiles
        differs = batch.kv_lens or batch.kv_starts or problem.sparse or _differs(problem, 0, "b")
        return cls(
            batch.count if differs and not packed else 1,
            head_sets if differs_by_head(problem) else 1,
            lines + (batch.count + 1) * packed,
            -(-bits // 32),
            packed,
        )

    def fits(self, problem: Problem) -> bool:
        """A packed batch of very many sequences may not, since each could be as long as all together."""
        words = self.sequences * self.head_sets * self.lines * self.line_words
        return 8 * words <= _SPARE_BYTES + problem.q.size * problem.q.dtype.itemsize

    def allocate(self, program: Program) -> tuple[View, dict[str, Any]]:
        """The map's words, and the value of a `TileMap` field."""
        words = program.scratch(self[:4], INT64)
        return words, {
            "words": words,
            "sequence_lines": 1 if self.packed else self.head_sets * self.lines * (self.sequences > 1),
            "head_lines": self.lines * (self.head_sets > 1),
            "line_words": self.line_words,
        }


def classify_tiles(
    program: Program,
    problem: Problem,
    packing: Packing,
    keys: int,
    lengths: Lengths,
    lines_are_keys: bool = False,
) -> dict[str, Any] | None:
    """The value of a `TileMap` field, for tiles of `packing` by `keys`."""
    if not has_map(problem):
        return None
    layout = Layout.of(problem, packing.tokens, keys, packing.packs, lines_are_keys)
    if not layout.fits(problem):
        return None
    _, tile_map = layout.allocate(program)

    # A patch of more lines shares the work on each column of tiles, but leaves fewer blocks.
    # For a function alone, all should run at once: each waits on latency, not on memory.
    wanted = program.target.processors * (8 if problem.mask or problem.bias else _BLOCKS_PER_PROCESSOR)
    maps = layout.sequences * layout.head_sets
    patch_lines = least(most(-(-maps * layout.lines * layout.line_words // wanted), 1), _MOST_PATCH_LINES)
    patches = maps * (-(-layout.lines // patch_lines) + problem.batch.count * layout.packed)
    word_splits = least(-(-4 * wanted // patches), layout.line_words)

    problem = replace(problem, score_mod=None)
    values = {
        "attention": params.values(problem, packing, lengths) | {"tile_map": tile_map},
        "tile_keys": keys,
        "lines_are_keys": lines_are_keys,
        "sequences": layout.sequences,
        "head_sets": layout.head_sets,
        "heads": packing.heads if differs_by_head(problem) else 1,
        "patch_lines": patch_lines,
        "word_splits": word_splits,
    }
    program.launch(_kernel(problem), patches * word_splits, 256, values)
    return tile_map


def _kernel(problem: Problem) -> Kernel:
    """One variant serves both passes, and all head dims, tiles and other options."""
    unused: dict[str, Constant] = dict.fromkeys(
        ("DIM", "VALUE_DIM", "PADDED", "VECTORS", "SOFTCAP", "PRESCALE", "DROPOUT", "EIGHT_BITS", "SCALED"), 0
    )
    fixed: dict[str, Constant] = {
        "ELEMENT": sum_dtype(problem.q.dtype),
        "STORED": FLOAT16,
        "SOURCE": "CONTIGUOUS",
    }
    return Kernel.of(
        "attention/mods/classify_tiles.cu",
        "classify_tiles",
        **params.macros(problem, 1, 1) | unused | fixed | params.mask_macros(problem, by_key=False),
        MASK_BOUNDS=Functions(problem).bounds(),
        ALIGNED_MASK=problem.mask is not None and problem.mask.vectorizes(),
        ALIGNED_BIAS=problem.bias is not None and problem.bias.vectorizes(),
    )
