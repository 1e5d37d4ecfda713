"""Which of two tiles suits a prefill's lengths. A tile takes as long for its padding as for true scores."""

from __future__ import annotations

import math
from typing import NamedTuple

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
    sizes = _Prefill(packs, heads, batch.q_rows, batch.capacity, problem.left, problem.right, processors)
    return bool(computed(_is_cheaper, *tile, pace, *than, *sizes))


def is_long(problem: Problem, processors: int) -> bool:
    """Whether the sequences are long on average, and enough to fill the card."""
    batch = problem.batch
    rows = batch.q_rows * packed_heads(problem) // (most(batch.count, 1) if batch.q_offsets else 1)
    all_rows = problem.q.shape[0] * batch.q_rows * problem.q.shape[2]
    return rows * least(all_rows // (128 * processors), 1) >= _LONG_ROWS


class _Prefill(NamedTuple):
    packs: int  # of heads that share a tile, in all sequences
    heads: int  # in a pack
    q_len: int
    kv_len: int
    left: int
    right: int
    processors: int

    def scores(self, rows: int, keys: int) -> float:
        """How many the busiest multiprocessor computes in such tiles, padding included."""
        tokens = rows // self.heads
        rounds = self.packs * -(-self.q_len // tokens) / self.processors
        # The keys that the first and the last tile of queries meet. A window starts anywhere in a tile.
        last = min(self.kv_len, self.left + self.right + tokens + keys // 2)
        first = min(last, max(self.kv_len - self.q_len + self.right + tokens, 1))
        first, last = -(-first // keys) * keys, -(-last // keys) * keys
        if first == last:
            return rows * math.ceil(rounds) * last
        # Unequal tiles are dealt out longest first, and end about half a tile apart.
        return rows * max((rounds + 0.5) * (first + last) / 2, last)


def _is_cheaper(rows: int, keys: int, pace: float, other_rows: int, other_keys: int, *sizes: int) -> bool:
    """Takes bare numbers, since a plan calls it anew for each set of lengths."""
    prefill = _Prefill(*sizes)
    return pace * prefill.scores(rows, keys) < prefill.scores(other_rows, other_keys)
