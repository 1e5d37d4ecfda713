"""What only the NumPy back end has: every dtype and head dim, and blocks of its own."""

import tracemalloc

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.cpu import attention_blocks

from ..kinds import KINDS
from .cases import Case, check, every_form, sparse_forms, unpacked_forms
from .sparse_lists import Lists

NUMPY = KINDS["numpy"]
OPTIONS = {"softcap": 4.0, "alibi_slopes": "bh", "window": (220, 9), "sinks": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_keep_their_accuracy(dtype):
    check(NUMPY, *every_form(dtype=dtype, dim=24), *sparse_forms(dtype=dtype, dim=24, causal=True))


def test_head_dims_past_256():
    check(NUMPY, Case("paged", [(3, 100), (3, 7)], (4, 1), dim=576, value_dim=512))


def test_options_across_many_small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "_BLOCK_ROWS", 48)
    monkeypatch.setattr(attention_blocks, "_BLOCK_ELEMENTS", 1)
    options = {"dtype": torch.float64, "dim": 8, **OPTIONS}
    long_lists = Case("dense", [(130, 400)] * 2, lists=Lists("different", 7, 300), **options)
    check(NUMPY, *every_form(**options), *unpacked_forms(bias="bhqk", mask="bqk", **options), long_lists)


def test_memory_is_linear_in_the_length():
    def peak_bytes(length):
        x = np.ones((length, 8), np.float32)
        tracemalloc.start()
        try:
            ca.attention(x, x, x, causal=True, mask=np.ones(length, bool), alibi_slopes=[0.001])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short, long = peak_bytes(4096), peak_bytes(8192)
    assert long < 1.5 * short and long < 64 << 20  # the scores would take 256 MiB


def test_a_cache_is_not_copied():
    cache = np.broadcast_to(np.ones((16, 8, 64), np.float16), (2**30, 16, 8, 64))  # 16 TiB if it were
    out = ca.paged_attention(np.ones((1, 1, 8, 64), np.float16), cache, cache, [[2**30 - 1, 5]], [20])
    assert (out == 1).all()
