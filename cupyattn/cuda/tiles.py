"""Every tile choice of the attention kernels."""

from __future__ import annotations

from typing import NamedTuple

from .target import Target

HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256)  # that kernels are compiled for; others are padded with zeros
_BOOKKEEPING_BYTES = 3072  # barriers, descriptions of work, and notes on sparse keys


def padded_dim(dim: int) -> int:
    return next(size for size in HEAD_DIMS if size >= dim)


def _row_bytes(dim: int) -> int:
    return -(-dim // 64) * 128


class HopperTile(NamedTuple):
    rows: int
    keys: int
    stages: int  # of K and of V
    q_stages: int = 1
    q_in_registers: bool = False

    @property
    def threads(self) -> int:
        return 128 + 2 * self.rows

    def shared_bytes(self, dim: int, value_dim: int) -> int:
        keys = self.stages * self.keys * (_row_bytes(dim) + _row_bytes(value_dim))
        return self.q_stages * self.rows * _row_bytes(dim) + keys + _BOOKKEEPING_BYTES


class WarpTile(NamedTuple):
    """For the mma.sync kernels, whose warps share out a tile's rows and its keys."""

    rows: int
    keys: int
    stages: int
    row_warps: int
    key_warps: int = 1

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps

    def shared_bytes(self, dim: int, value_dim: int) -> int:
        keys = self.stages * self.keys * (_row_bytes(dim) + _row_bytes(value_dim))
        return self.rows * _row_bytes(dim) + keys + _BOOKKEEPING_BYTES

    def blocks_per_processor(self, dim: int, value_dim: int, target: Target) -> int:
        by_memory = (target.shared_bytes + 1024) // (self.shared_bytes(dim, value_dim) + 1024)
        return max(min(by_memory, 256 // self.threads), 1)  # 256 threads may use 255 registers each

    def macros(self, dim: int, value_dim: int, target: Target) -> dict[str, int]:
        return {
            "STAGES": self.stages,
            "ROW_WARPS": self.row_warps,
            "KEY_WARPS": self.key_warps,
            "BLOCKS_PER_SM": self.blocks_per_processor(dim, value_dim, target),
            "SHARED_BYTES": self.shared_bytes(dim, value_dim),
        }


def hopper_tile(dim: int, value_dim: int, rows: int, sparse: bool, paged: bool, extras: bool) -> HopperTile:
    """`rows` is about how many one KV head of a sequence has. `extras` are score terms that cost registers."""
    widest = max(dim, value_dim)
    if widest > 192:
        return HopperTile(128, 64 if sparse or extras else 80, 2)
    if widest > 128:
        return (
            HopperTile(128, 64, 3)
            if sparse or extras
            else HopperTile(128, 128 if value_dim <= 128 else 96, 2)
        )
    if sparse:
        return HopperTile(128, 128, 3)
    if widest > 64:
        return HopperTile(128, 128, 2, 2)
    return (
        HopperTile(192, 128, 3, 2) if rows >= 2048 and not (extras or paged) else HopperTile(128, 128, 4, 2)
    )


def prefill_tiles(dim: int, value_dim: int, sparse: bool) -> list[WarpTile]:
    """Best first. The first that fits the card's shared memory is used."""
    if sparse:
        return [WarpTile(64, 64, 2, 4), WarpTile(64, 32, 2, 4), WarpTile(64, 16, 2, 4)]
    if value_dim > 128 or dim > 128:
        return [WarpTile(128, 64, 2, 8), WarpTile(128, 32, 2, 8), WarpTile(64, 32, 2, 4)]
    return [WarpTile(128, 64, 2, 4)]


def decode_tiles(dim: int, value_dim: int, rows: int) -> list[WarpTile]:
    """Likewise. `rows` is a KV head's query heads times the queries of a sequence."""
    row_warps = 1 if rows <= 16 else 2 if rows <= 32 else 4
    widest = max(dim, value_dim)
    keys = 128 if widest <= 64 and row_warps == 1 else 64
    return [
        WarpTile(16 * row_warps, keys, stages, row_warps, min(4 // row_warps, keys // 16))
        for keys, stages in ((keys, 3), (keys, 2), (32, 2))
    ]
