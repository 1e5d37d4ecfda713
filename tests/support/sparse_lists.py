"""Random sparse indices, and their meaning as a count for each query and key."""

import math
from typing import NamedTuple

import torch

from .storage import WILD

PATTERNS = ("different", "same", "pairs", "prefixes", "last_differs", "same_heads", "band")


class Lists(NamedTuple):
    """Lists are unsorted and unaligned, repeat keys, and run past the end; only "band" is tidy."""

    pattern: str = "different"  # how the lists of neighbouring row groups, or heads, are related
    blocks: int = 3  # the capacities
    columns: int = 70
    full: bool = False  # whether every count is the capacity


def draw_lists(lists, lengths, heads):
    """The four tensors of an index. Whatever is not in use is wild."""
    q_lens, kv_lens = torch.tensor(lengths).T[..., None, None]
    group = torch.arange(max(math.ceil(q_lens.max() / 64), 1))
    leader = {"same": 0 * group, "last_differs": 0 * group, "prefixes": 0 * group, "pairs": (group + 1) // 2}
    leader = leader.get(lists.pattern, group)  # the group whose lists each one copies
    index = []
    for capacity, width in ((lists.blocks, 64), (lists.columns, 1)):
        shape = (len(lengths), 1 if lists.pattern == "same_heads" else heads, len(group))
        slot = torch.arange(capacity)
        counts = torch.randint(capacity if lists.full else 0, capacity + 1, shape)
        counts = counts if lists.pattern == "prefixes" else counts[:, :, leader]
        fresh = torch.randint(1 << 30, (*shape, capacity)) % kv_lens.clamp(min=1)[..., None]
        entries = fresh[:, :, leader]
        if lists.pattern == "last_differs":
            entries = torch.where(slot == counts[..., None] - 1, fresh, entries)
        elif lists.pattern == "band" and width == 64:  # ascending aligned blocks, up to the diagonal
            end = ((kv_lens - q_lens + 64 * group + 127) // 64).clamp(min=0).minimum((kv_lens + 63) // 64)
            counts = end.clamp(max=capacity).expand(shape)
            entries = 64 * ((end - counts)[..., None] + slot)
        counts = (counts * (kv_lens > 0)).expand(-1, heads, -1)
        in_use = 64 * group < q_lens
        listed = in_use[..., None] & (slot < counts[..., None])
        index += [torch.where(in_use, counts, WILD), torch.where(listed, entries, WILD)]
    return index


def count_listings(index, q_len, kv_len):
    """From one sequence's lists, how many times each key is listed, as (heads, queries, keys)."""
    device = index[0].device
    listings = torch.zeros(*index[0].shape, kv_len + 1, device=device)  # the last column collects the rest
    for counts, entries, width in ((*index[:2], 64), (*index[2:], 1)):
        listed = torch.arange(entries.shape[-1], device=device) < counts[..., None]
        keys = torch.where(listed, entries, kv_len).long()[..., None] + torch.arange(width, device=device)
        keys = keys.flatten(-2).clamp(max=kv_len)
        listings.scatter_add_(-1, keys, torch.ones(keys.shape, device=device))
    return listings[:, torch.arange(q_len, device=device) // 64, :kv_len]
