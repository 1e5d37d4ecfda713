"""vertical_slash_index."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import reference
from tests.support.patterns import assert_same_lists, every_list, expected_estimate, keys_of, listed


def plant(q_len, kv_len, keys, distances):
    """One sequence in which head h has the vertical keys[h] and the diagonal distances[h]."""
    k = torch.randn(kv_len, len(keys), 128).sign()
    q = torch.zeros(q_len, len(keys), 128)
    for h, (key, distance) in enumerate(zip(keys, distances, strict=True)):
        q[-64:, h] = k[key, h] + k[kv_len - 64 - distance : kv_len - distance, h]
    return q.bfloat16(), k.bfloat16()


def sequence(index, b, q_len):
    """One sequence's lists. Those past its queries must be empty."""
    groups = -(-q_len // 64)
    assert not any(part[b, :, groups:].any() for part in index)
    return ca.SparseIndex(*[part[b : b + 1, :, :groups] for part in index])


def assert_has_only(index, q_len, kv_len, keys, distances):
    """Its lines are the forced ones and, for each head, those given."""
    verticals = torch.tensor([[[*range(30), key] for key in keys]])
    slashes = torch.tensor([[[*range(100), distance] for distance in distances]])
    assert_same_lists(index, ca.lines_to_index(verticals, slashes, q_len, kv_len, causal=True))


def test_planted_lines_are_found(kind):
    keys, distances = [700, 1024, 2047], [1000, 1445, 300]  # the second diagonal crosses key 1024
    q, k = plant(2500, 2500, keys, distances)
    index = kind.call(ca.vertical_slash_index, q[None], k[None], verticals=31, slashes=101)
    assert isinstance(index, ca.SparseIndex)
    assert_has_only(index, 2500, 2500, keys, distances)


def test_planted_lines_are_found_in_a_ragged_batch(backend):
    cases = [(900, 900, [40, 500], [700, 200]), (100, 1500, [1100, 31], [333, 1400])]
    qs, ks = zip(*[plant(*case) for case in cases], strict=True)
    unused = torch.full((7, 2, 128), torch.nan).bfloat16()
    q, k = torch.cat([*qs, unused]), torch.cat([ks[0], unused, ks[1], unused])
    offsets = {
        "q_offsets": torch.tensor([0, 900, 900, 1000]),
        "kv_offsets": torch.tensor([0, 900, 907, 2407]),
    }
    index = backend.call(ca.vertical_slash_index, q, k, verticals=31, slashes=101, **offsets)
    assert not any(part[1].any() for part in index)
    for b, case in zip((0, 2), cases, strict=True):
        assert_has_only(sequence(index, b, case[0]), *case)


def test_a_count_for_each_head(backend):
    q, k = plant(600, 600, [100, 100], [300, 300])
    counts = {"verticals": torch.tensor([31, 0]), "slashes": [100, 101]}
    index = backend.call(ca.vertical_slash_index, q, k, **counts)
    assert_has_only(index, 600, 600, [100, 0], [0, 300])


@pytest.mark.parametrize(
    ("dtype", "dim", "q_len", "kv_len", "step"),
    [
        (torch.bfloat16, 128, 130, 3333, 1),
        (torch.bfloat16, 80, 5, 1025, 1),
        (torch.float16, 64, 700, 300, 1),
        (torch.float16, 20, 64, 1100, 2),
        (torch.bfloat16, 512, 70, 200, 1),
        (torch.float32, 200, 64, 200, 1),
        (torch.float32, 33, 63, 1100, 1),
        (torch.float64, 300, 100, 200, 3),
    ],
)
def test_the_highest_sums_are_kept(backend, dtype, dim, q_len, kv_len, step):
    q, k = (torch.randn(n, h, dim * step).to(dtype) for n, h in ((q_len, 4), (kv_len, 2)))
    scale = 1.5 * dim**-0.5
    verticals, slashes, expected = expected_estimate(q[..., ::step], k[..., ::step], scale)
    q, k = (x.to(backend.device)[..., ::step] for x in (q, k))
    index = backend.call(ca.vertical_slash_index, q, k, verticals=verticals, slashes=slashes, scale=scale)
    assert_same_lists(index, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_turing_keeps_the_highest_sums(gpu_kind, force_arch, dtype):
    force_arch(75)
    q, k = torch.randn(70, 2, 192).to(dtype), torch.randn(300, 1, 192).to(dtype)
    verticals, slashes, expected = expected_estimate(q, k)
    index = gpu_kind.call(ca.vertical_slash_index, q, k, verticals=verticals, slashes=slashes)
    assert_same_lists(index, expected)


def test_a_long_sequence_of_keys(backend):
    q, k = torch.randn(64, 2, 128).bfloat16(), torch.randn(70001, 1, 128).bfloat16()
    verticals, slashes, expected = expected_estimate(q, k)
    index = backend.call(ca.vertical_slash_index, q, k, verticals=verticals, slashes=slashes)
    assert_same_lists(index, expected)


@settings(max_examples=15)
@given(lengths=st.lists(st.tuples(st.integers(1, 200), st.integers(1, 1300)), min_size=1, max_size=3))
def test_any_ragged_batch(backend, lengths):
    torch.manual_seed(0)
    qs, ks = ([torch.randn(pair[i], 2 - i, 128).bfloat16() for pair in lengths] for i in (0, 1))
    verticals, slashes, expected = zip(*map(expected_estimate, qs, ks), strict=True)
    q_offsets, kv_offsets = ([0, *itertools.accumulate(map(len, arrays))] for arrays in (qs, ks))
    options = {"verticals": list(verticals), "slashes": list(slashes)}
    options.update(q_offsets=q_offsets, kv_offsets=kv_offsets)
    index = backend.call(ca.vertical_slash_index, torch.cat(qs), torch.cat(ks), **options)
    assert index.block_count.shape == (len(qs), 2, -(-max(map(len, qs)) // 64))
    for b, q in enumerate(qs):
        assert_same_lists(sequence(index, b, len(q)), expected[b])


def test_leading_axes_broadcast(backend):
    q, k = torch.randn(3, 1, 70, 2, 128).bfloat16(), torch.randn(2, 400, 1, 128).bfloat16()
    index = backend.call(ca.vertical_slash_index, q, k, verticals=40, slashes=102)
    for a, b in itertools.product(range(3), range(2)):
        alone = backend.call(ca.vertical_slash_index, q[a, 0], k[b], verticals=40, slashes=102)
        assert all(torch.equal(part[a, b], one[0]) for part, one in zip(index, alone, strict=True))


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_small_counts_keep_the_first_keys_and_the_nearest_diagonals(backend, fill):
    q = torch.full((1, 500, 1, 128), fill).bfloat16()
    index = backend.call(ca.vertical_slash_index, q, q, verticals=0, slashes=1)
    lines = (torch.arange(count).reshape(1, 1, -1) for count in (30, 50))
    assert_same_lists(index, ca.lines_to_index(*lines, 500, 500, causal=True))


def test_of_equal_sums_the_first_are_kept(backend):
    """The second head has room for more verticals than it may keep."""
    q, k = torch.zeros(1, 1, 2, 128).bfloat16(), torch.zeros(1, 5000, 1, 128).bfloat16()
    index = backend.call(ca.vertical_slash_index, q, k, verticals=[1500, 700], slashes=1200)
    verticals, slashes = (torch.arange(count).repeat(1, 2, 1) for count in (1500, 1200))
    verticals[0, 1, 700:] = 5000
    assert_same_lists(index, ca.lines_to_index(verticals, slashes, 1, 5000, causal=True))


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 5, 5), (1, 0, 5), (1, 5, 0)])
def test_zero_sized_axes(backend, batch, q_len, kv_len):
    q, k = torch.ones(batch, q_len, 2, 128).bfloat16(), torch.ones(batch, kv_len, 2, 128).bfloat16()
    index = backend.call(ca.vertical_slash_index, q, k, verticals=40, slashes=110)
    assert index.block_count.shape == (batch, 2, -(-q_len // 64))
    assert not index.block_count.any() and not index.column_count.any()


def test_sparse_attention_is_attention_under_the_mask(kind):
    q, k, v = (torch.randn(1, 800, heads, 128).bfloat16() for heads in (2, 1, 1))
    tracked = q.clone().requires_grad_(kind.name.startswith("torch"))
    index = kind.call(ca.vertical_slash_index, tracked, k, verticals=100, slashes=103)
    for _, blocks, columns in every_list(index):
        keys = keys_of(blocks, columns, 800)
        assert len(keys) == len(set(keys))
    mask = kind.call(ca.SparseIndex.to_mask, index, 800, 800).cpu()
    assert mask.diagonal(dim1=2, dim2=3).all() and not mask[..., -1, :].all()
    out = kind.call(ca.sparse_attention, q, k, v, index, causal=True)
    reference.assert_attention(out.cpu(), q, k, v, mask=mask, causal=True)


@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
@pytest.mark.parametrize("bad", [-1, 100, 901, 2**31 - 1, 2**32 + 900])
def test_bad_offsets_on_the_gpu_give_empty_lists(gpu_kind, name, bad):
    q, k = (torch.cat([x, x[:300]]) for x in plant(600, 600, [100], [300]))
    offsets = {"q_offsets": torch.tensor([0, 600, 900]), "kv_offsets": torch.tensor([0, 600, 900])}
    offsets[name][2] = bad
    index = gpu_kind.call(ca.vertical_slash_index, q, k, verticals=31, slashes=101, **offsets)
    assert not any(part[1].any() for part in index)
    assert_has_only(sequence(index, 0, 600), 600, 600, [100], [300])
    with ca.checked(), pytest.raises(IndexError, match=name):
        gpu_kind.call(ca.vertical_slash_index, q, k, verticals=31, slashes=101, **offsets)


@pytest.mark.gpu
def test_a_graph_replays_with_other_offsets_and_the_same_bits():
    q, k = (torch.randn(3000, heads, 128, device="cuda").bfloat16() for heads in (4, 2))
    offsets = torch.tensor([0, 1000, 3000], device="cuda")

    def build():
        return ca.vertical_slash_index(q, k, verticals=200, slashes=[110, 120, 130, 140], q_offsets=offsets)

    before = build()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = build()
    offsets[1] = 2500
    graph.replay()
    assert all(map(torch.equal, captured, build()))
    assert not torch.equal(captured.block_count, before.block_count)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_a_million_tokens():
    tokens, key, distance = 2**20, 123_456, 777_777
    q, k, v = (torch.randn(1, tokens, h, 128, device="cuda", dtype=torch.bfloat16) for h in (2, 1, 1))
    q[0, -64:, 1] = k[0, key] + k[0, -64 - distance : -distance, 0]
    index = ca.vertical_slash_index(q, k, verticals=1000, slashes=200)
    out = ca.sparse_attention(q, k, v, index, causal=True)
    for row, h in itertools.product([0, 63, 64, 70_001, 2**19, 900_000, tokens - 1], range(2)):
        keys = [j for j in keys_of(*listed(index, 0, h, row // 64), tokens) if j <= row]
        assert len(keys) == len(set(keys)) and {0, row} <= set(keys)
        assert h == 0 or {j for j in (key, row - distance) if 0 <= j <= row} <= set(keys)
        one = np.s_[0, row : row + 1, h : h + 1]
        reference.assert_attention(out[one], q[one], k[0, keys], v[0, keys], what=f"row {row}, head {h}")
    del q, k, v, index, out
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "k has shape", {"k": np.zeros((9, 2, 4))}),
        (ValueError, "multiple", {"k": np.zeros((9, 3, 8))}),
        (TypeError, "k has dtype", {"k": np.zeros((9, 2, 8), np.float32)}),
        (TypeError, "verticals must be an integer", {"verticals": 0.5}),
        (TypeError, "verticals must be an integer", {"verticals": None}),
        (ValueError, "slashes is -1", {"slashes": -1}),
        (IndexError, r"slashes\[1\] is -1", {"slashes": [1, -1, 1, 1]}),
        (ValueError, "verticals has shape", {"verticals": [1, 2, 3]}),
        (ValueError, "scale is", {"scale": np.inf}),
        (ValueError, "without q_offsets", {"kv_offsets": [0, 9]}),
        (IndexError, "q_offsets", {"q_offsets": [0, 10]}),
    ],
)
def test_mistakes_are_named(error, message, changes):
    arguments = {"q": np.zeros((9, 4, 8)), "k": np.zeros((9, 2, 8)), "verticals": 1, "slashes": 1}
    with pytest.raises(error, match=message):
        ca.vertical_slash_index(**{**arguments, **changes})
