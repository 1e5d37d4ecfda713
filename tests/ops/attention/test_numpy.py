"""What only the NumPy back end has: blocks of its own."""

import tracemalloc

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.cpu.attention import blocks as attention_blocks
from tests.support.cases import Case, check, every_form, unpacked_forms
from tests.support.kinds import KINDS
from tests.support.sparse_lists import Lists

NUMPY = KINDS["numpy"]
OPTIONS = {"softcap": 4.0, "alibi_slopes": "bh", "window": (220, 9), "sinks": True}


def test_options_across_many_small_blocks(monkeypatch):
    monkeypatch.setattr(attention_blocks, "_BLOCK_ROWS", 48)
    monkeypatch.setattr(attention_blocks, "_BLOCK_ELEMENTS", 1)
    options = {"dtype": torch.float64, "dim": 8, **OPTIONS}
    long_lists = Case("dense", [(130, 400)] * 2, lists=Lists("different", 7, 300), **options)
    check(NUMPY, *every_form(**options), *unpacked_forms(bias="bhqk", mask="bqk", **options), long_lists)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_invariant_rows_have_the_same_bits_in_any_call(dtype):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, 300, heads, 24)).astype(dtype) for heads in (6, 2, 2))
    options = {"window": (200, 0), "softcap": 9.0, "sinks": [1.0] * 6, "invariant": True, "return_lse": True}
    whole = ca.attention(q, k, v, **options)
    order = rng.permutation(60)
    pages = [x[1].reshape(60, 5, 2, 24)[np.argsort(order)] for x in (k, v)]
    for first, last in ((0, 1), (7, 140), (140, 300), (257, 258), (299, 300)):
        rows = q[1, first:last]
        for state in (
            ca.attention(rows, k[1, :last], v[1, :last], **options),
            ca.paged_attention(rows, *pages, [order], [last], q_offsets=[0, len(rows)], **options),
        ):
            for actual, expected in zip(state, whole, strict=True):
                np.testing.assert_array_equal(actual, expected[1, first:last])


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
