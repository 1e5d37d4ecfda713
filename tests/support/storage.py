"""Lays packed sequences out in memory in the ways that callers do, with a filler everywhere else."""

import math

import torch

GUARD = 7.0
WILD = 2**31 - 1  # what an unused index holds

# These keep a unit-stride last axis and 16-byte alignment...
ALIGNED_LAYOUTS = ("plain", "sliced", "heads_first")
# ...and these do not.
SCALAR_LAYOUTS = ("shifted", "odd_rows", "spaced", "dim_first")


def place(tensor, layout, filler):
    """A copy of a (..., seq, heads, dim) tensor inside a larger flat buffer, and that buffer."""
    order, room = list(range(tensor.ndim)), list(tensor.shape)  # axes from outermost; their lengths with gaps
    if layout == "sliced":
        room = [n + 1 for n in room[:-1]] + [room[-1] + 16]
    elif layout == "odd_rows":
        room[-1] += 1
    elif layout == "heads_first":
        order[-3], order[-2] = order[-2], order[-3]
    elif layout == "dim_first":
        order.reverse()
    strides, size = [0] * tensor.ndim, 2 if layout == "spaced" else 1
    for axis in reversed(order):
        strides[axis], size = size, size * room[axis]
    margin = 4096 + (layout == "shifted")
    buffer = tensor.new_full((size + 2 * margin,), filler)
    return buffer.as_strided(tensor.shape, strides, margin).copy_(tensor), buffer


def store_packed(rows, lengths, spare_rows, filler):
    """The rows between spare ones, and their offsets."""
    before, after = (rows.new_full((n, *rows.shape[1:]), filler) for n in spare_rows)
    return torch.cat([before, rows, after]), torch.tensor([len(before), *lengths]).cumsum(0)


def store_padded(rows, lengths, spare, filler):
    padded = rows.new_full((len(lengths), max(lengths) + spare, *rows.shape[1:]), filler)
    padded[tuple(x.to(rows.device) for x in _sequences_and_positions(lengths))] = rows
    return padded


def store_paged(k, v, lengths, first_seen, page_size, filler):
    """Two caches with shuffled pages, and a table whose entries before `first_seen` keys are wild too."""
    counts = [math.ceil(n / page_size) for n in lengths]
    pages = sum(counts) + 3
    table = torch.zeros(len(lengths), max(counts) + 2, dtype=torch.int64)
    table[_sequences_and_positions(counts)] = torch.randperm(pages)[: sum(counts)]
    sequence, position = _sequences_and_positions(lengths)
    slots = (table[sequence, position // page_size] * page_size + position % page_size).to(k.device)
    caches = [x.new_full((pages * page_size, *x.shape[1:]), filler).index_copy(0, slots, x) for x in (k, v)]
    if math.isnan(filler):
        starts = torch.arange(table.shape[1]) * page_size
        first, end = torch.tensor(first_seen)[:, None], torch.tensor(lengths)[:, None]
        used = (starts < end) & (starts + page_size > first) & (first < end)
        table = torch.where(used, table, torch.where(torch.rand(table.shape) < 0.5, WILD, -1))
    return *(cache.unflatten(0, (pages, page_size)) for cache in caches), table


def _sequences_and_positions(lengths):
    lengths = torch.tensor(lengths)
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]
