"""Attention over listed keys. Every key that no query of its KV head sees is NaN."""

import pytest
import torch

import cupyattn as ca
from tests.support import reference
from tests.support.cases import MEDIUM, Case, check, draw_lengths, each_size
from tests.support.gradient_cases import examine_gradients
from tests.support.sparse_lists import PATTERNS, Lists, count_listings


@each_size
@pytest.mark.parametrize("causal", [False, True], ids=["open", "causal"])
def test_related_and_unrelated_lists(kernels, size, causal):
    """A tile holds two or three row groups, and may share the keys that they have in common."""
    lists = [Lists(pattern, full=full) for pattern in PATTERNS for full in (False, True)]
    lists = lists if kernels.on_gpu else lists[::3]
    check(kernels, *[Case("dense", [(450, 1500)] * 2, lists=x, causal=causal, **size) for x in lists])


@each_size
def test_list_lengths(kernels, size):
    capacities = [
        (0, 0),
        (1, 0),
        (2, 0),
        (5, 0),
        (40, 0),
        (0, 1),
        (0, 63),
        (0, 64),
        (0, 65),
        (1, 129),
        (35, 600),
    ]
    lists = [Lists("different", *pair, full=True) for pair in capacities] + [Lists("different", 40, 600)]
    check(kernels, *[Case("dense", [(130, 3000)], lists=x, **size) for x in lists])


@each_size
def test_sequence_lengths(kernels, size):
    pairs = [(1, 1), (1, 1024), (63, 5), (64, 64), (65, 63), (129, 129), (300, 100), (193, 2049), (70, 0)]
    cases = [Case("dense", [pair], lists=Lists(), causal=c, **size) for pair in pairs for c in (False, True)]
    check(kernels, *cases)


@each_size
def test_ragged_batches(kernels, size):
    lengths = draw_lengths(37, [0, 1, 5, 64, 65, 130, 260], [0, 3, 64, 100, 333, 700])
    check(
        kernels,
        Case("ragged", lengths, lists=Lists(), **size),
        Case("ragged", lengths[:9], lists=Lists("band"), causal=True, spare_rows=(70, 200), **size),
        Case("ragged", lengths[9:20], lists=Lists("pairs"), index_dtype=torch.int64, sinks=True, **size),
    )


@each_size
def test_listed_keys_that_the_mask_hides(kernels, size):
    settings = {"heads": (2, 2), "lists": Lists(full=True), **size}
    cases = [Case("dense", [(400, 700)], window=w, **settings) for w in ((0, 0), (100, 0), (30, 200))]
    check(kernels, *cases, Case("dense", [(640, 640)], causal=True, **settings))


def test_grouped_heads_and_many_tiles(kernels):
    cases = [
        Case("dense", [(150, 900)], h, lists=Lists(), **MEDIUM) for h in ((1, 1), (6, 2), (8, 1), (5, 5))
    ]
    cases += [
        Case("dense", [(1023, 1100)] * 4, (16, 4), lists=Lists(pattern, 4, 40), causal=True, **MEDIUM)
        for pattern in ("different", "band", "same")
    ]
    check(kernels, *cases)


@pytest.mark.parametrize("leading", [(), (2, 3)], ids=str)
def test_one_index_serves_every_sequence_and_head(kernels, leading):
    q, k, v = (torch.randn(*leading, n, 2, 64, device=kernels.device).half() for n in (100, 300, 300))
    lists = (
        [[1, 1, 9]],
        [[[10], [250], [-1]]],
        [[2, 0, 9]],
        [[[299, 3], [-1, -1], [-1, -1]]],
    )  # one group spare
    mask = torch.zeros(100, 300, dtype=torch.bool, device=kernels.device)
    mask[:64, 10:74] = mask[:64, 299] = mask[:64, 3] = mask[64:, 250:] = True
    index = ca.SparseIndex(*[torch.tensor([x]) for x in lists])
    result = kernels.call(ca.sparse_attention, q, k, v, index, return_lse=True)
    reference.assert_attention(result, q, k, v, mask=mask)


@pytest.mark.parametrize(
    "blocks",
    [
        [65, 255, 193],  # each reaches one key into a tile
        [128, 192, 320],  # a whole tile, and half of one
        [100, 164, 228],  # a whole tile between two parts
        [100, 164, 229],  # the same but for one key
        [128, 192, 255],  # a whole tile, but one key twice
        [128, 192, 130],
    ],
    ids=str,
)
def test_gradients_of_blocks_that_nearly_fill_a_tile(backend, blocks):
    def examine(kind, inputs):
        index = inputs.arguments["index"]
        index.block_offset[...] = torch.tensor(blocks)
        inputs.per_sequence[0]["listings"] = count_listings([x[0] for x in index], *inputs.case.lengths[0])
        examine_gradients(kind, inputs)

    check(backend, Case("dense", [(130, 400)], (2, 1), lists=Lists(full=True), poison=False), examine=examine)
