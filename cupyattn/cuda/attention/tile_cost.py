"""Which of two tiles suits a prefill's lengths. A tile takes as long for its padding as for true scores."""

from __future__ import annotations

import math

from ...core.problem import Problem
from ...core.tracing import computed, least, most
from .prefill import packed_heads
from .tile_map import has_map

_LONG_ROWS = 2048  # of a sequence; from here on padding matters little

Shape = tuple[int, int]  # a tile's rows and keys


def is_cheaper(problem: Problem, processors: int, tile: Shape, pace: float, than: Shape) -> bool:
    """`pace` is the time that a score takes in `tile`, over that in the other."""
    batch, heads = problem.batch, packed_heads(problem)
    if pace < 1 and tile[0] <= than[0] and tile[1] <= than[1]:
        return True
    if batch.q_offsets or batch.kv_lens or batch.kv_starts or batch.page_table or has_map(problem):
        return pace < 1 and is_long(problem, processors)  # only the device knows the lengths
    packs = batch.count * problem.q.shape[2] // heads
    if tile[0] > than[0] and packs * -(-batch.q_rows * heads // than[0]) <= processors:
        return False  # said without the keys, since often only they change from call to call
    sizes = packs, heads, batch.q_rows, batch.capacity, problem.left, problem.right, processors
    return bool(computed(_is_cheaper, *tile, pace, *than, *sizes))


def is_long(problem: Problem, processors: int) -> bool:
    """Whether the sequences are long on average, and enough to fill the card."""
    batch = problem.batch
    rows = batch.q_rows * packed_heads(problem) // (most(batch.count, 1) if batch.q_offsets else 1)
    all_rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    return rows * least(all_rows // (128 * processors), 1) >= _LONG_ROWS


def _is_cheaper(rows: int, keys: int, pace: float, other_rows: int, other_keys: int, *sizes: int) -> bool:
    return pace * _scores(rows, keys, *sizes) < _scores(other_rows, other_keys, *sizes)


def _scores(
    rows: int,
    keys: int,
    packs: int,
    heads: int,
    q_len: int,
    kv_len: int,
    left: int,
    right: int,
    processors: int,
) -> float:
    """How many the busiest multiprocessor computes, padding included."""
    tokens = rows // heads
    rounds = packs * -(-q_len // tokens) / processors
    # The keys that the first and the last tile of queries meet.
    last = min(kv_len, left + right + tokens + keys // 2)  # a window starts anywhere in a tile
    first = min(last, max(kv_len - q_len + right + tokens, 1))
    first, last = -(-first // keys) * keys, -(-last // keys) * keys
    if first == last:
        return rows * math.ceil(rounds) * last
    # Unequal tiles are dealt out longest first, and end about half a tile apart.
    return rows * max((rounds + 0.5) * (first + last) / 2, last)
