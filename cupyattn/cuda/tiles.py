"""Every tile choice of the attention kernels."""

from __future__ import annotations

from typing import NamedTuple

from .target import Target

HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)  # that kernels are compiled for; others are padded with zeros
_BOOKKEEPING_BYTES = 3072  # barriers, descriptions of work, and notes on sparse keys
_LENGTHS_BYTES = 9216  # decode's copy of the lengths


def padded_dim(dim: int) -> int:
    return next(size for size in HEAD_DIMS if size >= dim)


def state_row_floats(value_dim: int) -> int:
    """The size of StateRow in attention/partial_states.cuh."""
    return value_dim + 8


def _row_bytes(dim: int) -> int:
    return -(-dim // 64) * 128


class HopperTile(NamedTuple):
    rows: int
    keys: int
    stages: int  # of K and of V
    q_in_registers: bool = False

    @property
    def threads(self) -> int:
        return 128 + 2 * self.rows

    def stages_output(self, dim: int, value_dim: int) -> bool:
        """Whether there is room to pass the output through shared memory, a panel at a time."""
        return self._input_bytes(dim, value_dim) + 128 * self.rows <= Target.of(90).shared_bytes

    def shared_bytes(self, dim: int, value_dim: int) -> int:
        return self._input_bytes(dim, value_dim) + 128 * self.rows * self.stages_output(dim, value_dim)

    def _input_bytes(self, dim: int, value_dim: int) -> int:
        keys = self.stages * self.keys * (_row_bytes(dim) + _row_bytes(value_dim))
        return self.rows * _row_bytes(dim) + keys + _BOOKKEEPING_BYTES


class WarpTile(NamedTuple):
    """For the mma.sync kernels, whose warps share out a tile's rows and its keys."""

    rows: int
    keys: int
    row_warps: int
    key_warps: int = 1
    decodes: bool = False
    most_threads: int = 256  # on a multiprocessor; this many may use 255 registers each

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    def shared_bytes(self, dim: int, value_dim: int) -> int:
        rest = self.keys * _row_bytes(value_dim)
        if self.decodes:  # the warps' states take V's place
            states = self.key_warps * self.rows * state_row_floats(value_dim) * 4
            rest = max(rest, -(-states // 1024) * 1024) + _LENGTHS_BYTES
        return (self.rows + self.keys) * _row_bytes(dim) + rest + _BOOKKEEPING_BYTES

    def blocks_per_processor(self, dim: int, value_dim: int, target: Target) -> int:
        by_memory = (target.shared_bytes + 1024) // (self.shared_bytes(dim, value_dim) + 1024)
        return max(min(by_memory, self.most_threads // self.threads), 1)

    def macros(self, dim: int, value_dim: int, target: Target) -> dict[str, int]:
        return {
            "ROW_WARPS": self.row_warps,
            "KEY_WARPS": self.key_warps,
            "BLOCKS_PER_SM": self.blocks_per_processor(dim, value_dim, target),
            "SHARED_BYTES": self.shared_bytes(dim, value_dim),
        }


def hopper_tile(dim: int, value_dim: int, rows: int, sparse: bool, paged: bool, extras: bool) -> HopperTile:
    """`rows` is about how many a sequence has per KV head. `extras` are score terms that cost registers."""
    widest = max(dim, value_dim)
    if widest > 192:
        return HopperTile(128, 64, 2)
    if extras or (sparse and widest > 128):
        return HopperTile(128, 64, 3)
    if widest > 128:
        return HopperTile(128, 128 if value_dim <= 128 else 96, 2)
    if sparse:
        return HopperTile(128, 128, 3)
    if widest > 64:
        return HopperTile(128, 128, 2)
    if rows >= 2048 and not paged:  # a third team keeps the exponential unit busier
        return HopperTile(192, 96, 4)
    return HopperTile(128, 128, 4, q_in_registers=True)


def prefill_tiles(dim: int, value_dim: int, sparse: bool) -> list[WarpTile]:
    """Best first. The first that fits the card's shared memory is used."""
    widest = max(dim, value_dim)
    if sparse:
        return [WarpTile(64, 64, 4)]
    if widest > 128:
        return [WarpTile(128, 64, 8), WarpTile(128, 32, 8)]
    return [WarpTile(128, 128 if widest <= 64 else 64, 4)]


def decode_tiles(dim: int, value_dim: int, rows: int, long: bool) -> list[WarpTile]:
    """Likewise. `rows` is a KV head's query heads times the queries of a sequence.

    Where a few `long` sequences may be split many ways, a block of twice the size halves the pieces. At the
    widest head dims, a multiprocessor has room for only one block of either size.
    """
    widest = max(dim, value_dim)
    row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
    most_threads = 512 if widest <= 64 and row_warps == 1 else 256
    usual = WarpTile(
        16 * row_warps, 128 if widest <= 128 else 64, row_warps, 4 // row_warps, True, most_threads
    )
    doubled = usual._replace(keys=2 * usual.keys, key_warps=2 * usual.key_warps)
    smallest = WarpTile(16, 32, 1, 2, decodes=True)
    return [doubled, usual, smallest] if long or widest > 192 else [usual, smallest]
