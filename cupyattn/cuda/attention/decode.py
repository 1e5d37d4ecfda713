"""Launches the decode kernel, which splits the batch's keys evenly among its blocks (stream-K)."""

from __future__ import annotations

from ...core.problem import Problem
from ...core.views import INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from ...jit.target import Target
from . import params, tiles
from .params import Lengths, Packing

DECODE_ROWS = 64  # a sequence with no more rows per KV head is bound by memory
MAX_BLOCKS_PER_GROUP = 8  # that read neighbouring KV heads of the same keys
_LEVELS, _FAN_IN = 2, 32  # as in attention/forward/partial_states.cuh


def divide_batch(problem: Problem, target: Target) -> list[Lengths]:
    """A packed batch that may mix long and short sequences gets a launch for each kind, in that order."""
    short = Lengths(longest=_most_queries(problem))
    if problem.batch.q_offsets and not takes(problem, target, Lengths()) and takes(problem, target, short):
        return [Lengths(shortest=short.longest + 1), short]
    return [Lengths()]


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    """Not an invariant problem, since how a row's keys are split depends on the whole batch."""
    batch = problem.batch
    self_attention = batch.q_offsets and batch.kv_offsets is batch.q_offsets
    if problem.invariant or problem.sparse or self_attention or lengths.shortest > 1:
        return False
    suits = lengths != Lengths() or _all_short(problem) or _needs_split_keys(problem, target)
    return suits and _choose_tile(problem, target, lengths) is not None


def _most_queries(problem: Problem) -> int:
    return max(DECODE_ROWS // problem.group, 1)


def _all_short(problem: Problem) -> bool:
    """In a packed batch this is wrong if some sequences have no query, which costs only speed."""
    batch, short = problem.batch, _most_queries(problem)
    return batch.q_rows < batch.count + short if batch.q_offsets else batch.q_rows <= short


def _needs_split_keys(problem: Problem, target: Target) -> bool:
    """Whether a prefill has too few tiles of queries to occupy the card, and keys enough to split."""
    batch = problem.batch
    rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    return rows <= 32 * target.processors and batch.capacity >= max(1024, 4 * batch.q_rows)


def _choose_tile(problem: Problem, target: Target, lengths: Lengths) -> tiles.WarpTile | None:
    """None where the rows are too wide for the card's shared memory."""
    batch = problem.batch
    mean = batch.q_rows // max(batch.count, 1) if batch.q_offsets else batch.q_rows
    typical_queries = mean if mean <= lengths.longest else 1
    streams = max(batch.count, 1) * problem.k.shape[2]
    long = streams <= target.processors and streams * batch.capacity >= 256 * target.processors
    rows = problem.group * typical_queries
    return tiles.decode_tile(params.widths(problem), target, rows, long, params.may_be_latent(problem))


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    """If `lengths` leaves sequences out, the prefill that takes those has just been launched."""
    tile = _choose_tile(problem, program.target, lengths)
    assert tile is not None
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
        "beside_prefill": lengths != Lengths(),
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
