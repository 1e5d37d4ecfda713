"""Every tile choice of the forward attention kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...jit.target import Target

HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256, 512, 576)  # that are compiled for; others are padded with zeros
MAX_VALUE_DIM = 512
_BOOKKEEPING_BYTES = 3072  # barriers, descriptions of work, and the positions of sparse keys
_LENGTHS_BYTES = 9216  # decode's copy of the lengths


def padded_dim(dim: int) -> int:
    return next(size for size in HEAD_DIMS if size >= dim)


class Widths(NamedTuple):
    """The padded head dims, and the bytes of an element."""

    dim: int
    value_dim: int
    itemsize: int = 2  # of q
    stored_size: int = 2  # of k and v

    @property
    def widest(self) -> int:
        return max(self.dim, self.value_dim)

    @property
    def sum_size(self) -> int:
        return max(self.itemsize, 4)

    @property
    def state_row(self) -> int:
        """The numbers in a StateRow of attention/forward/partial_states.cuh."""
        return self.value_dim + 8

    @property
    def fewest_column_warps(self) -> int:
        """With as many, a thread's sums take at most 128 registers."""
        return next(count for count in (1, 2, 4) if self.value_dim * self.sum_size <= 1024 * count)


def tile_bytes(rows: int, columns: int, itemsize: int = 2) -> int:
    return rows * -(-columns * itemsize // 128) * 128


def _whole_kib(nbytes: int) -> int:
    return -(-nbytes // 1024) * 1024


class Entries(NamedTuple):
    """The bias and the mask that pass through shared memory, as in attention/forward/staged_entries.cuh."""

    itemsizes: tuple[int, ...] = ()
    shifted: bool = False  # their rows are not whole aligned chunks

    def shared_bytes(self, rows: int, keys: int) -> int:
        if self.shifted:  # a row has one more chunk, and its start
            return _whole_kib(sum(rows * (keys * itemsize + 20) for itemsize in self.itemsizes))
        return sum(tile_bytes(rows, keys, itemsize) for itemsize in self.itemsizes)


class HopperTile(NamedTuple):
    rows: int
    keys: int
    stages: int  # of K and of V
    q_in_registers: bool = False
    staged: Entries = Entries()
    transposes: bool = False  # float8 V, which lands in stages of its own

    @property
    def threads(self) -> int:
        return 128 + 2 * self.rows

    def stages_output(self, widths: Widths) -> bool:
        """Whether there is room to pass the output through shared memory, a panel at a time."""
        return self._input_bytes(widths) + 128 * self.rows <= Target.of(90).shared_bytes

    def shared_bytes(self, widths: Widths) -> int:
        return self._input_bytes(widths) + 128 * self.rows * self.stages_output(widths)

    def _input_bytes(self, widths: Widths) -> int:
        size = widths.itemsize
        keys, values = (tile_bytes(self.keys, dim, size) for dim in widths[:2])
        if size == 1:
            values = tile_bytes(widths.value_dim, self.keys, size) + values * self.transposes
        return (
            tile_bytes(self.rows, widths.dim, size)
            + self.stages * (keys + values)
            + self.staged.shared_bytes(self.rows, self.keys)
            + _BOOKKEEPING_BYTES
        )


class WarpTile(NamedTuple):
    """For the mma.sync kernels, whose warps split a tile's rows, its keys and its columns."""

    rows: int
    keys: int
    row_warps: int
    key_warps: int = 1
    column_warps: int = 1
    decodes: bool = False
    most_threads: int = 256  # on a multiprocessor; this many may use 255 registers each
    latent: bool = False  # MLA: V may be the first columns of K
    in_global_memory: bool = False  # q, k and v stay in global memory

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps * self.column_warps

    def shared_bytes(self, widths: Widths) -> int:
        queries = tile_bytes(self.rows, widths.dim, widths.itemsize)
        keys, values = (tile_bytes(self.keys, dim, widths.stored_size) for dim in widths[:2])
        if self.in_global_memory:
            queries, keys, values = (_whole_kib(32 * rows) for rows in (self.rows, self.keys, self.keys))
        scores = self.rows * self.keys * widths.sum_size * self.column_warps * (self.column_warps > 1)
        values = max(keys if self.latent else values, self.state_bytes(widths))
        return queries + scores + keys + values + _LENGTHS_BYTES * self.decodes + _BOOKKEEPING_BYTES

    def state_bytes(self, widths: Widths) -> int:
        """In a decode, the warps' states take the place of V."""
        return _whole_kib(self.key_warps * self.rows * widths.state_row * widths.sum_size) * self.decodes

    def fits(self, widths: Widths, target: Target) -> bool:
        alternates = self.state_bytes(widths) <= tile_bytes(self.keys, widths.dim, widths.stored_size)
        return self.shared_bytes(widths) <= target.shared_bytes and (alternates or not self.latent)

    def blocks_per_processor(self, widths: Widths, target: Target) -> int:
        by_memory = (target.shared_bytes + 1024) // (self.shared_bytes(widths) + 1024)
        return max(min(by_memory, self.most_threads // self.threads), 1)

    def macros(self, widths: Widths, target: Target) -> dict[str, int]:
        return {
            "ROW_WARPS": self.row_warps,
            "KEY_WARPS": self.key_warps,
            "COLUMN_WARPS": self.column_warps,
            "LATENT": self.latent,
            "IN_GLOBAL_MEMORY": self.in_global_memory,
            "BLOCKS_PER_SM": self.blocks_per_processor(widths, target),
            "SHARED_BYTES": self.shared_bytes(widths),
        }


def hopper_tile(
    widths: Widths, source: str, entries: Entries | None, invariant: bool, dropout: bool, tall: bool
) -> HopperTile:
    """If `tall`, it has three consumers where they fit.

    `entries` is None unless a bias or a mask is read for each pair, and empty if that cannot be staged.
    If `invariant`, the number of keys depends on neither its contents nor `tall` nor paging.
    """
    if entries is not None:
        roomy = widths.widest <= 128 and 0 < sum(entries.itemsizes) <= 2 and not invariant
        tile = HopperTile(128, 128 if roomy else 64, 2, staged=entries)
        return tile if tile.shared_bytes(widths) <= Target.of(90).shared_bytes else HopperTile(128, 64, 2)
    if widths.widest > 192:
        return HopperTile(128, 64, 2)
    if source == "SPARSE":
        return HopperTile(128, 64 if widths.widest > 128 else 128, 3)
    float8 = widths.stored_size == 1
    plain_loads = source == "CONTIGUOUS" and not float8 and widths.widest <= 128
    tall &= plain_loads
    if dropout and plain_loads and not invariant:  # its hash makes padded keys dear
        return HopperTile(192 if tall else 128, 64, 4, q_in_registers=widths.widest <= 64 and not tall)
    if tall and widths.value_dim == 32 and widths.dim > 64:
        return HopperTile(192, 128, 3)
    if tall and widths.widest > 64 and not invariant:
        return HopperTile(192, 64, 4)
    if widths.widest > 64:
        stages = 3 if float8 and widths.widest <= 128 else 2  # one is being widened
        return HopperTile(128, 128 if widths.value_dim <= 128 else 96, stages)
    if tall:
        return HopperTile(192, 96, 4)
    return HopperTile(128, 96 if invariant else 128, 4, q_in_registers=True)


def tall_pace(tall: HopperTile, usual: HopperTile) -> float:
    """As in tile_cost.py. A third consumer gains a tenth, unless it leaves room for only half the keys."""
    return 1.05 if 2 * tall.keys <= usual.keys else 0.9


def eight_bit_tile(
    widths: Widths, source: str, entries: Entries | None, transposes: bool, tall: bool
) -> HopperTile:
    """As `hopper_tile`, for eight-bit products."""
    if entries is not None:
        roomy = widths.widest <= 128 and 0 < sum(entries.itemsizes) <= 2
        tile = HopperTile(128, 128 if roomy else 64, 2, False, entries, transposes)
        return (
            tile
            if tile.shared_bytes(widths) <= Target.of(90).shared_bytes
            else tile._replace(staged=Entries())
        )
    if widths.widest > 128:
        return HopperTile(128, 96, 2, transposes=transposes)
    if tall and source == "CONTIGUOUS":  # a consumer's softmax takes twice as long as its products
        keys = 128 if widths.widest <= 64 else 96
        return HopperTile(192, keys, 3 if transposes else 4, transposes=transposes)
    return HopperTile(128, 128, 3, True, transposes=transposes)


# By itemsize and the widest head dim, as a power of two.
# With 32 rows to a warp, K and V are read, and split, half as often.
_TUNED = {
    2: {64: [WarpTile(128, 128, 4)], 128: [WarpTile(128, 64, 4)], 256: [WarpTile(128, 96, 8)]},
    4: {64: [WarpTile(128, 32, 4)], 128: [WarpTile(256, 32, 8), WarpTile(128, 32, 4)]},
}
# For 16 bits, by the widest head dim: dropout's hash has no registers beside 128 keys.
_WITH_DROPOUT = {32: WarpTile(128, 64, 4, most_threads=384), 64: WarpTile(128, 64, 4)}
# For 16 bits, by the widest head dim: a tile with less padding, and its pace as in tile_cost.py.
_SMALL = {
    64: (WarpTile(64, 64, 4, most_threads=512), 1.15),
    128: (WarpTile(64, 64, 4, most_threads=384), 1.1),
    192: (WarpTile(64, 64, 4), 0.95),
    256: (WarpTile(64, 32, 4), 1.2),
}


def small_prefill_tile(widths: Widths, target: Target) -> tuple[WarpTile, float] | None:
    """With its pace, if the card holds two."""
    if target.arch < 80 or widths[2:] != (2, 2) or widths.widest > 256:
        return None
    tile, pace = _SMALL[-(-widths.widest // 64) * 64]
    return (tile, pace) if tile.blocks_per_processor(widths, target) > 1 else None


@functools.cache
def prefill_tile(
    widths: Widths, target: Target, sparse: bool, latent: bool, dropout: bool = False
) -> WarpTile:
    """The best that fits the card."""

    def choices() -> Iterator[WarpTile]:
        columns = widths.fewest_column_warps
        if not sparse and target.arch >= 80:
            if dropout and widths[2:] == (2, 2) and widths.widest in _WITH_DROPOUT:
                yield _WITH_DROPOUT[widths.widest]
            yield from _TUNED.get(widths.itemsize, {}).get(max(64, 1 << (widths.widest - 1).bit_length()), ())
        most_keys = 32 if widths.itemsize > 2 or target.arch < 80 else 64
        for rows, keys in ((128, 64), (128, 32), (64, 64), (64, 32), (32, 32), (32, 16), (16, 16)):
            if rows * columns <= 128 and keys <= most_keys and (rows <= 64 or not sparse):
                yield WarpTile(
                    rows, keys, rows // 16, 1, columns, latent=latent and columns > 1 and not sparse
                )
        yield WarpTile(32, 16, 2, 1, columns, in_global_memory=True)

    return next(tile for tile in choices() if tile.fits(widths, target))


def decode_tile(
    widths: Widths, target: Target, rows: int, long: bool, latent: bool, many: bool = False
) -> WarpTile | None:
    """Likewise, if any does. `rows` is a KV head's query heads times the queries of a sequence.

    Where a few `long` sequences may be split many ways, a block of twice the size halves the splits. At the
    widest head dims, a multiprocessor has room for only one block of either size. With `many` sequences,
    each may be short, and a third block hides more of the time between one and the next.
    """
    if many and rows <= 16 and widths == Widths(128, 128) and target.arch == 90:
        return WarpTile(16, 64, 1, 4, decodes=True, most_threads=384)
    columns = widths.fewest_column_warps
    row_warps = min(1 if rows <= 16 else 2 if rows <= 32 else 4, 4 // columns)
    key_warps = 4 // row_warps // columns
    row_bytes = widths.widest * (widths.stored_size if widths.itemsize == 2 else widths.itemsize)
    keys = max(128 if row_bytes <= 256 else 64 if row_bytes <= 512 else 32, 16 * key_warps)
    if (
        widths.stored_size == 1 and row_bytes == 128 and key_warps == 4
    ):  # as many bytes at a time as in 16 bits
        keys = 256
    if target.arch < 80:
        keys = min(keys, 32 * key_warps)
    most_threads = 512 if widths.widest <= 64 and widths.itemsize == 2 and row_warps == 1 else 256
    if row_warps == 4 and widths.value_dim == 256:  # more blocks would need over 64 MiB for their states
        most_threads = 128
    usual = WarpTile(16 * row_warps, keys, row_warps, key_warps, columns, True, most_threads)
    doubled = usual._replace(keys=2 * keys, key_warps=2 * key_warps)
    choices = [doubled, usual] if long or row_bytes > 384 else [usual]
    choices += [WarpTile(16, 16 * count, 1, count, columns, decodes=True) for count in (2, 1)]
    if latent and columns > 1:  # with more warps to the columns, the states fit in a tile of K
        shapes = [(32, 64, 2, 1) if rows > 16 else (16, 64, 1, 2), (16, 64, 1, 1), (16, 32, 1, 1)]
        choices[:0] = [WarpTile(*shape, column_warps=4, decodes=True, latent=True) for shape in shapes]
    return next((tile for tile in choices if tile.fits(widths, target)), None)
