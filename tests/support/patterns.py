"""Plain readings of what a sparse index and its lines mean."""

import torch
from einops import einsum

import cupyattn as ca


def listed(index, b, h, group):
    """The block offsets and the columns of one list."""
    block_count, block_offset, column_count, column_index = (part[b, h, group] for part in index)
    return block_offset[:block_count].tolist(), column_index[:column_count].tolist()


def keys_of(blocks, columns, kv_len):
    """Each key, once for each listing."""
    return [key for start in blocks for key in range(start, min(start + 64, kv_len))] + columns


def every_list(index):
    """Yields `(b, h, group), blocks, columns`, and checks what the builders promise of each list."""
    index = [part.cpu() for part in index]
    assert all(part.dtype == torch.int32 for part in index)
    for at in torch.ones_like(index[0]).nonzero().tolist():
        blocks, columns = listed(index, *at)
        for entries, padded in ((blocks, index[1]), (columns, index[3])):
            assert entries == sorted(entries)
            assert not padded[tuple(at)][len(entries) :].any()
        yield at, blocks, columns


def assert_same_lists(index, expected):
    """The lists may have room for different numbers of entries."""
    for got, wanted in zip(every_list(index), every_list(expected), strict=True):
        assert got == wanted


def random_lines(shape, low, high, descending=False):
    """Distinct and sorted for each head."""
    lines = torch.rand(*shape[:-1], high - low).argsort()[..., : shape[-1]] + low
    return lines.sort(descending=descending).values.int()


def line_sums(q, k, scale=None):
    """For one sequence, the weight of each key and of each distance in the last 64 queries: (H, Lk) each."""
    kv_len, rows = len(k), min(64, len(q), len(k))
    keys = k.double().repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    scores = einsum(q[-rows:].double(), keys, "i h d, j h d -> h i j") * (scale or q.shape[-1] ** -0.5)
    distances = torch.arange(kv_len - rows, kv_len)[:, None] - torch.arange(kv_len)
    weights = scores.masked_fill(distances < 0, -torch.inf).softmax(dim=-1)
    by_distance = torch.zeros_like(weights[:, 0])
    by_distance.index_add_(1, distances.clamp(min=0).flatten(), weights.flatten(1))
    return weights.sum(dim=1), by_distance


def clear_choice(sums, forced, spare=30):
    """Counts for which no rounding can change the best lines, and those lines, padded with the length."""
    heads, length = sums.shape
    if length < forced + spare:
        return [length] * heads, torch.arange(length).expand(heads, length)
    sums, order = sums[:, forced:].sort(descending=True)
    ratios, places = (sums[:, 8 : spare - 1] / sums[:, 9:spare]).max(dim=1)
    assert (ratios > 1.001).all()
    counts = forced + places + 9
    lines = torch.cat([torch.arange(forced).expand(heads, forced), order[:, :spare] + forced], dim=1)
    return counts.tolist(), lines.masked_fill(torch.arange(forced + spare) >= counts[:, None], length)


def expected_estimate(q, k, scale=None):
    """Per-head counts for one sequence, and the index that they must give."""
    by_key, by_distance = line_sums(q, k, scale)
    (verticals, keys), (slashes, distances) = clear_choice(by_key, 30), clear_choice(by_distance, 100)
    return verticals, slashes, ca.lines_to_index(keys[None], distances[None], len(q), len(k), causal=True)
