"""Conventions and edge cases, against values worked out by hand rather than against the reference."""

import math

import pytest
import torch

import cupyattn as ca
from tests.support import reference
from tests.support.probes import (
    assert_rows,
    cache_of_21_keys,
    each_head_count,
    each_query_count,
    ints,
    ramp,
    rows,
    zeros,
)

each_index_dtype = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


@each_query_count
@each_index_dtype
def test_unused_slots_are_not_read(kernels, queries, index_dtype):
    q, cache, length = zeros(1, queries, 1), cache_of_21_keys(), ints([21], index_dtype)
    pages, slots = ints([[3, 1]], index_dtype), ints([[*range(48, 64), *range(16, 21)]], index_dtype)
    assert_rows(kernels.call(ca.paged_attention, q, cache, cache, pages, length, return_lse=True), [10], [21])
    pool = cache.flatten(0, 1)
    assert_rows(
        kernels.call(ca.token_attention, q[:, 0], pool, pool, slots, length, return_lse=True), [10], [21]
    )


@each_head_count
@each_index_dtype
def test_rows_past_the_last_offset_are_empty(kernels, heads, index_dtype):
    q, v = zeros(12, heads), rows([*range(4), *range(5), *[math.nan] * 3])
    q[9:] = math.nan
    result = kernels.call(ca.varlen_attention, q, v, v, ints([0, 4, 9], index_dtype), return_lse=True)
    assert_rows(result, [1.5] * 4 + [2] * 5 + [0] * 3, [4] * 4 + [5] * 5 + [0] * 3)


@each_head_count
@pytest.mark.parametrize(
    ("keys", "options", "means", "counts"),
    [
        (3, {"causal": True}, [0, 0, 0, 0, 0.5, 1], [0, 0, 0, 1, 2, 3]),
        (0, {"causal": True}, [0] * 6, [0] * 6),
        (7, {"causal": True}, [2, 2.5, 3], [5, 6, 7]),
        (6, {"window": (2, 1)}, [0.5, 1, 1.5, 2.5, 3.5, 4], [2, 3, 4, 4, 4, 3]),
        (6, {"window": (0, 0)}, [0, 1, 2, 3, 4, 5], [1] * 6),
        (6, {"window": (1, 5), "causal": True}, [3.5, 4.5], [2, 2]),
        (6, {"window": (1, None)}, [3.5, 4, 4.5], [4, 3, 2]),
    ],
    ids=["few_keys", "no_keys", "bottom_right", "window", "diagonal", "causal_window", "open_window"],
)
def test_diagonal_and_window_edges(kernels, heads, keys, options, means, counts):
    q, v = zeros(1, len(means), heads), ramp(keys)
    assert_rows(kernels.call(ca.attention, q, v, v, **options, return_lse=True), means, counts)


@each_head_count
def test_empty_sequences_do_not_disturb_their_neighbours(kernels, heads):
    v, offsets = rows([math.nan] * 4 + [0, 1, 2]), (ints([0, 2, 2, 5]), ints([0, 0, 4, 7]))
    result = kernels.call(ca.varlen_attention, zeros(5, heads), v, v, *offsets, return_lse=True)
    assert_rows(result, [0, 0, 1, 1, 1], [0, 0, 3, 3, 3])


@each_head_count
def test_no_argument_is_aligned(backend, heads):
    def shifted(tensor, skip):
        buffer = torch.full((tensor.numel() + 16,), math.nan, dtype=tensor.dtype, device=backend.device)
        return buffer[skip : skip + tensor.numel()].view(tensor.shape).copy_(tensor)

    q, k, v = shifted(zeros(1, 9, heads), 1), shifted(ramp(9), 3), shifted(ramp(9), 5)
    assert_rows(backend.call(ca.attention, q, k, v, return_lse=True), [4] * 9, [9] * 9)


def test_sparse_columns_with_no_blocks(kernels):
    def attend(columns):
        index = ca.SparseIndex(ints([[[0]]]), ints([[[[]]]]), ints([[[len(columns)]]]), ints([[[columns]]]))
        v = ramp(8)
        return kernels.call(ca.sparse_attention, zeros(1, 8, 1), v, v, index, causal=True, return_lse=True)

    assert_rows(attend([0, 5]), [0] * 5 + [2.5] * 3, [1] * 5 + [2] * 3)
    assert_rows(attend([]), [0] * 8, [0] * 8)


def test_sparse_keys_count_once_per_listing_and_blocks_are_clipped(kernels):
    index = ca.SparseIndex(ints([[[2]]]), ints([[[[98, 30]]]]), ints([[[3]]]), ints([[[[99, 0, 99]]]]))
    listed = [98, 99, *range(30, 94), 99, 0, 99]
    result = kernels.call(ca.sparse_attention, zeros(1, 1, 1), ramp(100), ramp(100), index, return_lse=True)
    assert_rows(result, [sum(listed) / len(listed)], [len(listed)])


@each_query_count
@pytest.mark.parametrize("sign", [-1, 1])
def test_scores_beyond_half_precision(kernels, queries, sign):
    q, k = zeros(1, queries, 1) + 128, zeros(1, 4, 1) + sign * 128
    result = kernels.call(ca.attention, q, k, ramp(4), scale=1 / 8, return_lse=True)
    assert_rows(result, [1.5], lse=[sign * 131072 + math.log(4)], lse_error=0.05)


@pytest.mark.parametrize("keys", [40, 2001])
@each_query_count
def test_huge_scores_keep_their_counts_when_keys_are_split(backend, queries, keys):
    q, v, mean = zeros(1, queries, 1), ramp(keys), (keys - 1) / 2
    for low in (-1e9, torch.finfo(torch.float32).min):
        result = backend.call(ca.attention, q, v, v, bias=torch.full((keys,), low), return_lse=True)
        assert_rows(result, [mean], lse=[low], lse_error=-1e-6 * low)
    result = backend.call(ca.attention, q + 128, 0 * v + 128, v, scale=1 / 8, return_lse=True)
    assert_rows(result, [mean], lse=[131072 + math.log(keys)], lse_error=0.05)


@each_query_count
def test_the_lowest_finite_bias_hides_nothing(backend, queries):
    def attend(*bias):
        v = ramp(4)
        return backend.call(
            ca.attention, zeros(1, queries, 1), v, v, bias=torch.tensor(bias), return_lse=True
        )

    low = torch.finfo(torch.float32).min
    assert_rows(attend(low, low, 0, 0), [2.5], [2])
    assert_rows(attend(low, low, low, low), [1.5], lse=[low], lse_error=-1e-6 * low)
    assert_rows(attend(low, low, -math.inf, -math.inf), [0.5], lse=[low], lse_error=-1e-6 * low)
    assert_rows(attend(*[-math.inf] * 4), [0], [0])


@each_head_count
def test_a_sink_is_a_key_without_a_value(kernels, heads):
    def attend(sink):
        v, sinks = rows([[3, 9]]), torch.full((heads,), sink)
        return kernels.call(ca.attention, zeros(1, 3, heads), v, v, causal=True, sinks=sinks, return_lse=True)

    assert_rows(attend(math.log(2)), [0, 1, 3], [2, 3, 4])
    assert_rows(attend(-math.inf), [0, 3, 6], [0, 1, 2])
    assert_rows(attend(200.0), [0, 0, 0], lse=[200] * 3, lse_error=1e-4)
    assert_rows(attend(-200.0), [0, 3, 6], lse=[-200, 0, math.log(2)], lse_error=1e-4)


@pytest.mark.parametrize(("queries", "keys"), [(1, 40_000), (1, 8191), (30, 5001), (1300, 5001)])
def test_every_key_of_a_long_sequence_counts_once(kernels, queries, keys):
    """Feature d marks the keys with j % 64 == d, so one key more or less moves it by over a rounding."""
    v = (torch.arange(keys)[:, None] % 64 == torch.arange(64)).half()
    out, lse = kernels.call(ca.attention, zeros(queries), v, v, causal=True, return_lse=True)
    counts = torch.arange(1, keys + 1, dtype=torch.float64)[-queries:]
    shares = v.double().cumsum(0)[-queries:] / counts[:, None]
    reference.assert_close(out.cpu(), shares, shares * 2**-10, axes=("row", "key % 64"))
    reference.assert_close(lse.cpu(), counts.log(), 1e-5, "lse")


@each_query_count
@pytest.mark.parametrize("step", [-1, 1], ids=["falling", "rising"])
def test_the_highest_score_keeps_moving(kernels, queries, step):
    """Scores span 3000, so every tile and split must be rescaled, and most must vanish without a NaN."""
    q, k = zeros(1, queries, 1), zeros(1, 2000, 1)
    q[..., 0], k[0, :, 0, 0] = 1.5, step * torch.arange(2000)
    v = torch.randn(1, 2000, 1, 64).half()
    out, lse = kernels.call(ca.attention, q, k, v, scale=1.0, return_lse=True)
    exact, exact_lse = reference.attention(q, k, v, scale=1.0)
    reference.assert_close(out.cpu(), exact, 2**-10 * v.abs().max().item())
    reference.assert_close(lse.cpu(), exact_lse, 1e-5 + 1e-6 * exact_lse.abs(), "lse")
