"""Masks with the structure that lets a kernel skip tiles, and masks over paged keys."""

import math

import pytest
import torch

from tests.support.cases import Case, Inputs


def check_mask(kind, case, mask, name="mask"):
    """`mask` is (queries, keys), or (sequences, 1, queries, keys)."""
    inputs = Inputs(case, kind.device)
    mask = mask.to(kind.device)
    inputs.arguments[name] = array = mask if name == "mask" else torch.where(mask, 0.0, -math.inf)
    for b, options in enumerate(inputs.per_sequence):
        options[name] = (array[b] if array.ndim == 4 else array)[..., : inputs.kv_lens[b]]
    inputs.judge(inputs.run(kind))


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("queries", [3, 520])
def test_whole_tiles_are_hidden(backend, name, queries):
    rows, keys = torch.arange(520)[-queries:, None], torch.arange(784)
    for mask in (
        rows // 128 == keys // 128,
        rows // 100 == keys // 150,
        (rows == 519) & (keys % 256 == 255),  # a tile's last entry alone is visible
        (rows % 256 == 0) & (keys == 0),
        (rows >= 256) & (keys // 256 != 1),
        (rows < 0) & (keys < 0),
    ):
        check_mask(backend, Case("dense", [(queries, 784)], (2, 1), sinks=queries == 3), mask, name)


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_tree_of_drafts_over_paged_keys(backend, page_size):
    """Each draft token sees the sequence so far, itself and its ancestors."""
    drafts, kv_lens = 15, [400, 15, 77]
    tree = torch.eye(drafts, dtype=torch.bool)
    for node in range(1, drafts):
        tree[node] |= tree[(node - 1) // 2]
    case = Case("paged", [(drafts, n) for n in kv_lens], page_size=page_size)
    mask = torch.ones(len(kv_lens), 1, drafts, Inputs(case, "cpu").capacity, dtype=torch.bool)
    for own, n in zip(mask, kv_lens, strict=True):
        own[..., n - drafts : n] = tree
    check_mask(backend, case, mask)
