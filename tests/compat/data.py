"""Inputs for the stand-ins' tests, and the check of a result in FlashAttention's layout."""

import itertools
import math

import torch

from tests.support.reference import assert_attention

UNUSED = 2**31 - 1  # an index that must not be followed


def queries(*shape, device, dtype=torch.float16):
    """Scores are several units apart, so a wrong or missing key shows."""
    return 3 * torch.randn(*shape, dtype=dtype, device=device)


def random(*shape, device, dtype=torch.float16):
    return torch.randn(*shape, dtype=dtype, device=device)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def totals(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def store(sequences, caches):
    """Puts each sequence's (k, v) on shuffled pages, the last page among them, and returns the table."""
    pages, size = caches[0].shape[:2]
    counts = [-(-len(k) // size) for k, _ in sequences]
    shuffled = torch.cat([torch.tensor([pages - 1]), torch.randperm(pages - 1)])[: sum(counts)]
    table = torch.full((len(counts), max(counts) + 1), UNUSED, dtype=torch.int32)
    for row, own, sequence in zip(table, shuffled.split(counts), sequences, strict=True):
        row[: len(own)] = own
        for cache, values in zip(caches, sequence, strict=True):
            padded = values.new_full((len(own) * size, *values.shape[1:]), math.nan)
            padded[: len(values)] = values
            cache[own.to(cache.device)] = padded.unflatten(0, (len(own), size))
    return table


def paged(sequences, size):
    """(k_cache, v_cache, table), with NaN in every unused slot."""
    k = sequences[0][0]
    pages = sum(len(k) // size + 1 for k, _ in sequences) + 2
    caches = k.new_full((2, pages, size, *k.shape[1:]), math.nan)
    return *caches, store(sequences, caches)


def assert_sequences(result, qs, sequences, each=None, **options):
    """`result` is `(out, lse)`, with the heads before the queries in `lse`, for a batch or for packed rows.

    `each` has more options for each sequence.
    """
    out, lse = result
    assert lse.is_contiguous() and lse.shape == (*out.shape[:-3], out.shape[-2], out.shape[-3])
    lse = lse.transpose(-1, -2)
    if out.ndim == 3:
        out, lse = (x.split([len(q) for q in qs]) for x in (out, lse))
    for b, (q, (k, v)) in enumerate(zip(qs, sequences, strict=True)):
        assert_attention((out[b], lse[b]), q, k, v, f"sequence {b}", **options, **(each[b] if each else {}))
