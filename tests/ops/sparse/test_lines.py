"""lines_to_index, block_mask_to_index and SparseIndex.to_mask."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import reference
from tests.support.patterns import every_list, keys_of


def assert_lists_the_lines(index, verticals, slashes, q_len, kv_len, causal=False):
    assert index.block_count.shape == (*verticals.shape[:2], -(-q_len // 64))
    for (b, h, group), blocks, columns in every_list(index):
        first = kv_len - q_len + 64 * group
        keys = keys_of(blocks, columns, kv_len)
        assert len(keys) == len(set(keys)), "a key is listed twice"
        assert all(0 <= entry < kv_len for entry in blocks + columns)

        distances = [s for s in slashes[b, h].tolist() if s < kv_len]
        on_diagonals = {p - s for p in range(first, first + 64) for s in distances} & set(range(kv_len))
        end = min(first + 64, kv_len) if causal else kv_len
        on_verticals = {j for j in verticals[b, h].tolist() if 0 <= j < end}
        assert on_diagonals | on_verticals <= set(keys), "a line is lost"
        assert set(columns) <= on_verticals
        if blocks:  # no block is idle, and none could be saved by starting elsewhere
            assert all(on_diagonals & set(range(start, start + 64)) for start in blocks)
            assert len(blocks) == fewest_blocks(on_diagonals)


def fewest_blocks(keys):
    count, covered = 0, 0
    for key in sorted(keys):
        if key >= covered:
            count, covered = count + 1, key + 64
    return count


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (200, 200), (70, 900), (500, 130), (2150, 2150)])
def test_lines_are_listed_once_each(backend, q_len, kv_len, causal):
    verticals = torch.randint(-5, kv_len + 5, (2, 2, 150))
    slashes = torch.randint(-q_len // 4, kv_len + 70, (2, 2, 12), dtype=torch.int32)
    index = backend.call(ca.lines_to_index, verticals, slashes, q_len, kv_len, causal=causal)
    assert_lists_the_lines(index, verticals, slashes, q_len, kv_len, causal)


@settings(max_examples=40)
@given(
    verticals=st.lists(st.integers(-3, 400), max_size=40),
    slashes=st.lists(st.integers(-400, 400), max_size=8),
    q_len=st.integers(0, 300),
    kv_len=st.integers(0, 400),
    causal=st.booleans(),
)
def test_any_lines(backend, verticals, slashes, q_len, kv_len, causal):
    lines = [torch.tensor([[x]], dtype=torch.int64) for x in (verticals, slashes)]
    index = backend.call(ca.lines_to_index, *lines, q_len, kv_len, causal=causal)
    assert_lists_the_lines(index, *lines, q_len, kv_len, causal)


def test_lines_beyond_32_bits_do_not_wrap(backend):
    lines = torch.tensor([[[2**32 + 5, -(2**32) + 5, 2**31 - 1, -(2**31), -(2**63)]]])
    index = backend.call(ca.lines_to_index, lines, lines, 100, 100)
    assert not index.block_count.any() and not index.column_count.any()


def test_lines_may_be_strided_broadcast_or_lists(kind):
    verticals = torch.randint(300, (2, 20, 3), device=kind.device).transpose(1, 2)[..., ::2]
    slashes = torch.tensor([[[170, 0]]]).expand(2, 3, 2)
    index = kind.call(ca.lines_to_index, verticals, [[[170, 0]]], 300, 300)
    assert_lists_the_lines(index, verticals, slashes, 300, 300)
    index = kind.call(ca.lines_to_index, [[[170, 0]]], verticals, 300, 300)
    assert_lists_the_lines(index, slashes, verticals, 300, 300)


def test_gpu_builders_equal_numpy(gpu_kind):
    lines = torch.randint(9000, (2, 3, 700)), torch.randint(-500, 9000, (2, 3, 300))
    for build, args in (
        (ca.lines_to_index, (*lines, 5000, 8700)),
        (ca.block_mask_to_index, (torch.rand(2, 3, 40, 100) < 0.4,)),
    ):
        for got, expected in zip(gpu_kind.call(build, *args), build(*args), strict=True):
            assert torch.equal(got.cpu(), expected)


@pytest.mark.parametrize(
    ("verticals", "out", "lse"),
    [([0, 5], [0] * 5 + [2.5] * 3, [0] * 5 + [math.log(2)] * 3), ([], [0] * 8, [-math.inf] * 8)],
)
def test_an_empty_list_of_diagonals(kind, verticals, out, lse):
    lines = [torch.tensor([[x]], dtype=torch.int32) for x in (verticals, [])]
    index = kind.call(ca.lines_to_index, *lines, 8, 8)
    v = torch.arange(8.0).half().reshape(1, 8, 1, 1).repeat(1, 1, 1, 64)
    result = kind.call(ca.sparse_attention, 0 * v, v, v, index, causal=True, return_lse=True)
    assert result[0][0, :, 0].tolist() == [[x] * 64 for x in out]
    assert result[1].flatten().tolist() == pytest.approx(lse, abs=1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_sparse_attention_is_attention_under_the_mask(backend, causal):
    q, k, v = (torch.randn(2, n, heads, 128).half() for n, heads in ((200, 4), (700, 2), (700, 2)))
    lines = torch.randint(700, (2, 4, 90)), torch.randint(-100, 700, (2, 4, 3))
    index = backend.call(ca.lines_to_index, *lines, 200, 700)
    mask = backend.call(ca.SparseIndex.to_mask, index, 200, 700).cpu()
    assert 0.1 < mask.float().mean() < 0.5
    result = backend.call(ca.sparse_attention, 3 * q, k, v, index, causal=causal, return_lse=True)
    reference.assert_attention(tuple(x.cpu() for x in result), 3 * q, k, v, mask=mask, causal=causal)


@pytest.mark.parametrize("shape", [(2, 3, 4, 70), (1, 1, 1, 1), (1, 2, 3, 0), (0, 2, 3, 4)])
def test_a_block_mask_comes_back_from_its_index(kind, shape):
    block_mask = (torch.rand(shape[::-1], device=kind.device) < 0.5).permute(3, 2, 1, 0)
    index = kind.call(ca.block_mask_to_index, block_mask)
    assert index.block_offset.shape == shape and index.column_index.shape == (*shape[:3], 0)
    for at, blocks, columns in every_list(index):
        assert blocks == (64 * block_mask[tuple(at)].nonzero().flatten()).tolist() and not columns
    q_len, kv_len = 64 * shape[2] - 9, max(64 * shape[3] - 30, 0)
    expected = block_mask.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :q_len, :kv_len]
    assert torch.equal(kind.call(ca.SparseIndex.to_mask, index, q_len, kv_len), expected)


def handmade_index(first_block=90, column_count=2):
    unused = 2**31 - 1
    parts = [2, 0], [[first_block, 10], [unused] * 2], [1, column_count], [[20, unused], [99, 3]]
    return ca.SparseIndex(*[torch.tensor([[part]]) for part in parts])


def test_the_mask_of_unordered_overlapping_and_clipped_lists(kind):
    expected = torch.zeros(1, 1, 70, 100, dtype=torch.bool)
    expected[..., :64, 10:74] = expected[..., :64, 90:] = expected[..., 64:, [3, 99]] = True
    assert torch.equal(kind.call(ca.SparseIndex.to_mask, handmade_index(), 70, 100).cpu(), expected)


@pytest.mark.parametrize(("offset", "count"), [(-1, 3), (100, -1), (2**32, 2**31 - 1)])
def test_bad_entries_on_the_gpu_mark_nothing(gpu_kind, offset, count):
    expected = torch.zeros(1, 1, 70, 100, dtype=torch.bool)
    expected[..., :64, 10:74] = True
    mask = gpu_kind.call(ca.SparseIndex.to_mask, handmade_index(offset, count), 70, 100)
    assert torch.equal(mask.cpu(), expected)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "verticals has shape", lambda: ca.lines_to_index([1], [[[0]]], 8, 8)),
        (ValueError, "slashes has shape", lambda: ca.lines_to_index([[[1]]] * 2, [[[0]]] * 3, 8, 8)),
        (TypeError, "slashes has dtype", lambda: ca.lines_to_index([[[1]]], [[[0.5]]], 8, 8)),
        (TypeError, "slashes must be", lambda: ca.lines_to_index([[[1]]], None, 8, 8)),
        (TypeError, "q_len must be an integer", lambda: ca.lines_to_index([[[1]]], [[[0]]], 8.0, 8)),
        (ValueError, "kv_len is -1", lambda: ca.lines_to_index([[[1]]], [[[0]]], 8, -1)),
        (TypeError, "block_mask has dtype", lambda: ca.block_mask_to_index(np.ones((1, 1, 2, 2)))),
        (ValueError, "block_mask has shape", lambda: ca.block_mask_to_index(np.ones((2, 2), bool))),
        (ValueError, "129 queries need 3 lists", lambda: handmade_index().to_mask(129, 100)),
        (IndexError, "index.block_offset", lambda: handmade_index(first_block=100).to_mask(70, 100)),
        (IndexError, "index.column_count", lambda: handmade_index(column_count=3).to_mask(70, 100)),
    ],
)
def test_mistakes_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()
