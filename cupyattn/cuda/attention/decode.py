"""Launches the decode kernel, which splits the batch's keys evenly among its blocks (stream-K)."""

from __future__ import annotations

from ...core.problem import Problem
from ...core.tracing import computed, least, most
from ...core.views import INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from . import params, prefill_sm90, split_keys, stream_k, tiles
from .params import Lengths, Packing

DECODE_ROWS = 64  # a sequence with no more rows per KV head is bound by memory
MAX_BLOCKS_PER_GROUP = 8  # that read neighbouring KV heads of the same keys


def divide_batch(problem: Problem, target: Target) -> list[Lengths]:
    """A packed batch that may mix long and short sequences gets a launch for each kind, in that order."""
    short = Lengths(longest=_most_queries(problem))
    mixed = problem.batch.q_offsets and problem.batch.count > 1
    if mixed and not takes(problem, target, Lengths()) and takes(problem, target, short):
        return [Lengths(shortest=short.longest + 1), short]
    return [Lengths()]


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    """Not an invariant problem, since how a row's keys are split depends on the whole batch."""
    batch = problem.batch
    self_attention = batch.q_offsets and batch.kv_offsets is batch.q_offsets
    if problem.invariant or problem.sparse or self_attention or lengths.shortest > 1:
        return False
    count = batch.count if batch.q_offsets else 0
    short = lengths != Lengths() or computed(_all_short, count, batch.q_rows, _most_queries(problem))
    rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    if not (short and count > 1) and prefill_sm90.splits_keys(problem, target):
        return False
    sizes = batch.q_rows, rows, batch.capacity, target.processors
    suits = short or (batch.capacity >= split_keys.FEWEST_KEYS and computed(_needs_split_keys, *sizes))
    return bool(suits) and _choose_tile(problem, target, lengths) is not None


def _most_queries(problem: Problem) -> int:
    return max(DECODE_ROWS // problem.group, 1)


def _all_short(packed_count: int, q_rows: int, short: int) -> bool:
    """In a packed batch this is wrong if some sequences have no query, which costs only speed."""
    return q_rows < packed_count + short if packed_count else q_rows <= short


def _needs_split_keys(q_rows: int, rows: int, capacity: int, processors: int) -> bool:
    """Whether a prefill has too few tiles of queries to occupy the card, and keys enough to split."""
    return rows <= 32 * processors and capacity >= 4 * q_rows


def _choose_tile(problem: Problem, target: Target, lengths: Lengths) -> tiles.WarpTile | None:
    """None where the rows are too wide for the card's shared memory."""
    batch, count = problem.batch, most(problem.batch.count, 1)
    mean = batch.q_rows // count if batch.q_offsets else batch.q_rows
    rows = problem.group * computed(_typical_queries, mean, lengths.longest)
    long = bool(computed(_few_and_long, count * problem.k.shape[2], batch.capacity, target.processors))
    many = count * problem.k.shape[2] >= 64 * target.processors
    return tiles.decode_tile(params.widths(problem), target, rows, long, params.may_be_latent(problem), many)


def _typical_queries(mean: int, longest: int) -> int:
    return mean if mean <= longest else 1


def _few_and_long(streams: int, capacity: int, processors: int) -> bool:
    return streams <= processors and streams * capacity >= 256 * processors


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    """If `lengths` leaves sequences out, the prefill that takes those has just been launched."""
    tile = _choose_tile(problem, program.target, lengths)
    assert tile is not None
    batch, widths, target = problem.batch, params.widths(problem), program.target
    packs_per_kv_head = -(-problem.group // tile.rows)
    packing = Packing.of(problem, tile.rows, -(-problem.group // packs_per_kv_head))

    resident = tile.blocks_per_processor(widths, target) * target.processors
    split = stream_k.split(problem, packing, tile.keys, resident, MAX_BLOCKS_PER_GROUP)
    kernel = Kernel.of(
        "attention/forward/decode.cu",
        "decode",
        **params.macros(problem, tile.rows, tile.keys),
        **tile.macros(widths, target),
        COST=split.cost_type,
        EVICT_FIRST=tile.latent and target.arch >= 80 and packs_per_kv_head == 1,
    )
    blocks, rows = split.blocks, least(packing.tokens, batch.q_rows) * packing.heads
    values = {
        "attention": params.values(problem, packing, lengths),
        "stream_k": split.values,
        "beside_prefill": lengths != Lengths(),
        "partials": {
            "states": program.scratch(
                (stream_k.LEVELS, 2 * blocks, rows, widths.state_row), sum_dtype(problem.q.dtype)
            ),
            "counters": program.scratch((stream_k.LEVELS, 2 * blocks), INT64),
            "slots": 2 * blocks,
            "rows": rows,
        },
    }
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(widths))
