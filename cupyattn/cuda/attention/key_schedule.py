"""How a backward kernel's tiles of keys are shared out among its blocks."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.problem import MAX_LENGTH, Problem
from ...core.views import View
from ...jit.structs import divisor

_FEWEST_STEPS = 4  # of a split, or loading its keys and storing its gradients would take most of its time
_MOST_SPLITS = 32
_MOST_SPARSE_SPLITS = 512  # these share their sums, so they cost no memory
_TAIL_ROUNDS = 3  # of tiles; with two, the longest of them would only just finish with the rest
_FIRST_TILE_ROUNDS = (
    16  # sparse lists mostly all name the first keys, whose tile is about as many times longer
)
_ALTERNATING = 4  # spaces out a head's tiles in time, so that they seldom wait on the semaphore


class KeySchedule(NamedTuple):
    """For tiles of scores that are `rows` queries by `keys` keys."""

    problem: Problem
    rows: int
    keys: int
    tile_map: bool
    splits: int
    tiles: int  # with their splits
    blocks: int

    @classmethod
    def of_key_tiles(
        cls, problem: Problem, rows: int, keys: int, resident_blocks: int, tile_map: bool
    ) -> KeySchedule:
        tiles = _most_key_tiles(problem, keys) * problem.k.shape[2]
        splits = _splits(problem, rows, tiles, resident_blocks, tile_map)
        return cls(
            problem, rows, keys, tile_map, splits, tiles * splits, min(tiles * splits, resident_blocks)
        )

    @classmethod
    def of_sequences(cls, problem: Problem, rows: int, keys: int, resident_blocks: int) -> KeySchedule:
        """For the kernel that streams listed keys, to which a sequence is one tile."""
        splits = _sparse_splits(problem, rows)
        tiles = _most_key_tiles(problem, MAX_LENGTH) * problem.k.shape[2] * splits
        return cls(problem, rows, keys, False, splits, tiles, min(tiles, resident_blocks))

    def values(self, counter: View | None, ordered: bool) -> dict[str, Any]:
        """With `ordered`, the tiles wait for each other on the semaphores."""
        problem, batch = self.problem, self.problem.batch
        if max(self.tiles, -(-batch.q_rows // self.rows) * problem.group) >= MAX_LENGTH:
            raise too_many_rows(problem)
        varies = batch.q_offsets or batch.kv_lens or problem.sparse or self.tile_map or _has_window(problem)
        return {
            "counter": counter if varies or ordered else None,
            "group": divisor(problem.group),
            "kv_heads": problem.k.shape[2],
            "splits": self.splits,
            "alternating": _ALTERNATING if ordered else 1,
            "tail_tiles": _TAIL_ROUNDS * self.blocks * (self.tile_map or _is_triangular(problem)),
            "first_tiles": self.blocks // 2,  # they miss L2, so only half of the blocks take one
        }


def too_many_rows(problem: Problem) -> ValueError:
    return ValueError(
        f"q has shape {problem.q.shape} and k {problem.k.shape}, but for gradients each must have "
        "fewer than 2**30 rows in all heads together."
    )


def _has_window(problem: Problem) -> bool:
    return min(problem.left, problem.right) < MAX_LENGTH


def _is_triangular(problem: Problem) -> bool:
    return problem.right < problem.batch.q_rows and problem.left >= problem.batch.capacity // 2


def _most_key_tiles(problem: Problem, keys: int) -> int:
    batch = problem.batch
    if batch.kv_offsets is None:
        return batch.count * -(-batch.capacity // keys)
    return -(-batch.capacity // keys) + min(batch.count, batch.capacity)  # each may end in a partial tile


def _splits(problem: Problem, rows: int, tiles: int, blocks: int, tile_map: bool) -> int:
    """The fewest splits for each tile of keys that keep nine tenths of the blocks busy to the end."""
    batch = problem.batch
    queries = batch.q_rows // max(batch.count, 1) if batch.q_offsets else batch.q_rows
    steps = -(-min(queries, problem.left + problem.right + rows) // rows) * (1 if tile_map else problem.group)
    uneven = tile_map or _is_triangular(problem)
    splits = 1
    while tiles and splits < _MOST_SPLITS and steps >= 2 * splits * _FEWEST_STEPS:
        # The longest tile, in units of the mean, sets the time unless there are more rounds than that.
        rounds = 4 if batch.q_offsets else 2 if uneven else -(-tiles * splits // blocks)
        # The splits' dK and dV then take no more room than the dQ accumulator.
        if problem.sparse and 2 * splits * batch.capacity <= problem.group * batch.q_rows:
            rounds = _FIRST_TILE_ROUNDS * (2 if problem.invariant else 1)  # whose other tiles wait for it
        if 10 * tiles * splits >= 9 * rounds * blocks:
            break
        splits *= 2
    return splits


def _sparse_splits(problem: Problem, rows: int) -> int:
    """About one for each step, even in a packed sequence that is longer than most.

    The passes for fixed-point sums divide the keys among them too.
    """
    batch = problem.batch
    length = max(batch.q_rows * problem.group, batch.capacity * problem.invariant)
    length = min(8 * length // max(batch.count, 1), length) if batch.q_offsets else length
    splits = 1
    while splits < min(length // rows, _MOST_SPARSE_SPLITS):
        splits *= 2
    return splits
