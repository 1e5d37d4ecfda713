"""Launches rowwise/cache.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.problem import MAX_LENGTH, Batch
from ..core.tracing import least, most
from ..core.views import View
from ..jit.compiler import Kernel
from ..jit.program import Program
from ..jit.structs import divisor, per_head
from .batch import batch_values
from .rows import vector_width

WARPS = 4  # of a block
DEPTH = 2  # loads that a thread has in flight, for each of K and V
_BUSY_WARPS = 32  # per multiprocessor
_SEQUENCES_PER_TOKEN = 16  # that a warp may have to scan for each token that it copies
_PIECES = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def append(program: Program, batch: Batch, copies: Sequence[tuple[View, View, View | float]]) -> None:
    width = vector_width([view for copy in copies for view in copy[:2]])
    described = [_copy_values(*copy, width) for copy in copies]
    slices = -(-max(copy["pieces"] for copy in described) // (32 * DEPTH))
    source, cache, _ = copies[0]
    tokens = source.shape[0] * source.shape[1]
    if tokens * slices >= MAX_LENGTH or slices * 32 * DEPTH >= MAX_LENGTH:
        raise ValueError(f"{source.name} has shape {source.shape}, which is too much for one call. Split it.")
    tokens_per_warp = 1
    if batch.q_offsets is not None:  # each warp scans the offsets, so in a large call it takes several tokens
        rounds = tokens * slices // (program.target.processors * _BUSY_WARPS)
        tokens_per_warp = most(least(rounds, batch.count // _SEQUENCES_PER_TOKEN), 1)
    values = {
        "batch": batch_values(batch),
        "copies": described,
        "tokens": tokens,
        "tokens_per_warp": tokens_per_warp,
    }
    values.update(slices=divisor(slices), rows=divisor(source.shape[1]))
    piece = _PIECES[width * source.dtype.itemsize]
    encoding = {} if source.dtype == cache.dtype else {"ENCODED": source.dtype}
    kernel = Kernel.of("rowwise/cache.cu", "append", PIECE=piece, DEPTH=DEPTH, **encoding)
    warps = -(-tokens // tokens_per_warp) * slices
    program.launch(kernel, -(-warps // WARPS), 32 * WARPS, values)


def _copy_values(source: View, cache: View, scale: View | float, width: int) -> dict[str, Any]:
    def strides(view: View) -> list[int]:
        return [stride * view.dtype.itemsize for stride in (*view.strides[:3], view.strides[3] * width)]

    heads, pieces = source.shape[2], source.shape[3] // width
    return {
        "source": source,
        "cache": cache,
        "source_strides": strides(source),
        "cache_strides": strides(cache),
        "head_pieces": divisor(pieces),
        "pieces": heads * pieces,
        **({"scales": per_head(scale)} if isinstance(scale, View) else {"scale": scale}),
    }
