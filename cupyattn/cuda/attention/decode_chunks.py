"""An invariant decode, whose keys are split at the fixed positions of attention/forward/key_chunks.cuh."""

from __future__ import annotations

from ...core.problem import Problem
from ...core.tracing import computed, least, most
from ...core.views import INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from ...jit.target import Target
from . import params, prefill_sm80, tiles
from .params import Lengths, Packing

_STATE_BYTES = 56 << 20


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    if not problem.invariant or problem.sparse or lengths != Lengths():
        return False
    tile, widths = _choose_tile(problem, target), params.widths(problem)
    query_tiles, chunks, rows = _sizes(problem, tile)
    state_bytes = rows * widths.state_row * widths.sum_size
    heads = problem.q.shape[0] * problem.batch.q_rows * problem.group
    sizes = heads, problem.batch.count, query_tiles, chunks, state_bytes
    return bool(computed(_pays, *sizes, target.processors))


def _pays(
    heads: int, sequences: int, query_tiles: int, chunks: int, state_bytes: int, processors: int
) -> bool:
    """Whether a prefill would leave much of the card idle. `heads` counts the rows of one KV head."""
    if chunks < 3 or heads > 64 * sequences or query_tiles * chunks * state_bytes > _STATE_BYTES:
        return False
    return 2 * query_tiles <= processors


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    widths, target, tile = params.widths(problem), program.target, _choose_tile(problem, program.target)
    query_tiles, chunks, rows = _sizes(problem, tile)
    kernel = Kernel.of(
        "attention/forward/decode_chunks.cu",
        "decode_chunks",
        **params.macros(problem, tile.rows, tile.keys),
        **tile.macros(widths, target),
    )
    # Most chunks of a wide table may be empty, and each block would have to find that out.
    resident = tile.blocks_per_processor(widths, target) * target.processors
    blocks_per_tile = least(chunks, most(4 * resident // query_tiles, 1))
    values = {
        "attention": params.values(problem, _packing(problem, tile), lengths),
        "partials": {
            "states": program.scratch(
                (query_tiles, chunks, rows, widths.state_row), sum_dtype(problem.q.dtype)
            ),
            "counters": program.scratch((query_tiles,), INT64),
            "slots": chunks,
            "rows": rows,
        },
        "blocks_per_tile": divisor(blocks_per_tile),
    }
    program.launch(kernel, query_tiles * blocks_per_tile, tile.threads, values, tile.shared_bytes(widths))


def _choose_tile(problem: Problem, target: Target) -> tiles.WarpTile:
    """The keys and the column warps decide the order of the sums, so they are the prefill's."""
    tile = prefill_sm80.choose_tile(problem, target)
    row_warps = min(tile.row_warps, 4 // tile.column_warps)
    return tile._replace(rows=16 * row_warps, row_warps=row_warps)


def _packing(problem: Problem, tile: tiles.WarpTile) -> Packing:
    packs_per_kv_head = -(-problem.group // tile.rows)
    return Packing.of(problem, tile.rows, -(-problem.group // packs_per_kv_head))


def _sizes(problem: Problem, tile: tiles.WarpTile) -> tuple[int, int, int]:
    """At most: the tiles of queries, and for each of them the chunks and the rows."""
    batch, packing = problem.batch, _packing(problem, tile)
    chunk_keys = params.chunk_tiles(problem, tile.keys) * tile.keys
    query_tiles = params.most_token_tiles(problem, packing) * packing.packs
    return query_tiles, -(-batch.capacity // chunk_keys), least(packing.tokens, batch.q_rows) * packing.heads
