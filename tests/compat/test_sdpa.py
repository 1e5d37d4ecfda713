"""The stand-in for torch's attention against torch's own in float64, and the patch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import bias

from cupyattn.compat import patch_sdpa, scaled_dot_product_attention

TORCHS = functional.scaled_dot_product_attention


def torchs(q, k, v, mask=None, causal=False, **options):
    """Torch refuses a mask beside `is_causal`, or one with fewer than two axes."""
    shown = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    shown = shown.tril() if causal else shown
    if mask is not None:
        shown = mask & shown if mask.dtype == torch.bool else mask.where(shown, -torch.inf)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return TORCHS(q, k, v, shown, **options)


def with_gradients(out, leaves):
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


@settings(max_examples=120)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from([None, 0.7]))
def test_any_call_is_torchs(data, causal, gqa, scale):
    def broadcast(shape, least=0):
        kept = shape[data.draw(st.integers(0, len(shape) - least)) :]
        return tuple(data.draw(st.sampled_from([n, n, 1])) for n in kept)

    queries, keys = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 5))
    leading = tuple(data.draw(st.lists(st.integers(1, 3), max_size=3)))
    if gqa:
        axes = [(*broadcast(leading), data.draw(st.sampled_from(n))) for n in ([6], [1, 2, 6], [2, 3])]
    else:
        axes = [broadcast(leading) for _ in "qkv"]
    rows = (queries, 4), (keys, 4), (keys, 3)
    leaves = [
        torch.randn(*a, *b, dtype=torch.float64, requires_grad=True) for a, b in zip(axes, rows, strict=True)
    ]
    scores = (*torch.broadcast_shapes(axes[0], (*axes[1][:-1], 1) if gqa else axes[1]), queries, keys)
    mask = data.draw(st.sampled_from([None, torch.bool, torch.float64]))
    if mask is not None:
        values = torch.randn(broadcast(scores), dtype=torch.float64)
        mask = values > -0.5 if mask == torch.bool else values.requires_grad_()
    actual = scaled_dot_product_attention(*leaves, mask, 0.0, causal, scale, gqa)
    expected = torchs(*leaves, mask, causal, scale=scale, enable_gqa=gqa)
    leaves += [mask] if mask is not None and mask.requires_grad else []
    torch.testing.assert_close(with_gradients(actual, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize(("queries", "keys"), [(70, 200), (200, 70)])
def test_every_kind_of_array_counts_from_the_top_left(kind, queries, keys):
    q, k, v = (torch.randn(2, h, n, 64).bfloat16() for h, n in ((4, queries), (2, keys), (2, keys)))
    actual = scaled_dot_product_attention(kind(3 * q), kind(k), kind(v), is_causal=True, enable_gqa=True)
    expected = torchs((3 * q).double(), k.double(), v.double(), causal=True, enable_gqa=True)
    assert (kind.tensor(actual).cpu().double() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("causal", [False, True])
def test_the_result_lies_in_memory_as_the_query_does(causal):
    q, k = (torch.randn(2, n, heads, 8, requires_grad=True).transpose(1, 2) for n, heads in ((3, 4), (5, 2)))
    mask = torch.randn(4, 3, 5, requires_grad=True)
    expected = with_gradients(torchs(q, k, k, mask, causal, enable_gqa=True), [q, k, mask])
    for query in (q, q.contiguous()):
        out = scaled_dot_product_attention(query, k, k, mask, is_causal=causal, enable_gqa=True)
        assert out.stride() == query.stride()
        torch.testing.assert_close(with_gradients(out, [q, k, mask]), expected)


@pytest.mark.parametrize("mask_shape", [None, (3, 5), (1, 1, 1, 5), (2, 4, 3, 5)])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_order_of_multihead_attention_needs_no_copy(mask_shape, compiled):
    """Its arrays lie as (seq, batch, heads, dim). A mask of each sequence's own rules that order out."""
    shapes = (3, 2, 4, 8), (5, 2, 2, 8), (5, 2, 2, 8)
    leaves = [torch.randn(shape, requires_grad=True).permute(1, 2, 0, 3) for shape in shapes]
    mask = mask_shape and torch.randn(mask_shape)
    attend = scaled_dot_product_attention
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else attend
    results = with_gradients(attend(*leaves, mask, enable_gqa=True), leaves)
    torch.testing.assert_close(results, with_gradients(torchs(*leaves, mask, enable_gqa=True), leaves))
    if mask_shape != (2, 4, 3, 5):
        assert [x.stride() for x in results] == [x.stride() for x in (leaves[0], *leaves)]


def test_the_order_in_memory_changes_neither_dropout_nor_an_error():
    q, results = torch.randn(5, 2, 3, 4).permute(1, 2, 0, 3), []
    for x in (q, q.contiguous()):
        torch.manual_seed(0)
        results.append(scaled_dot_product_attention(x, x, x, dropout_p=0.5))
        with pytest.raises(ValueError, match=r"attn_mask.*\(2, 3, 5, 5\)"):
            scaled_dot_product_attention(x, x, x, torch.zeros(5, 7))
    torch.testing.assert_close(*results)


def test_numbers_may_be_tensors():
    def attend(scale):
        return scaled_dot_product_attention(q, q, q, scale=scale)

    q = torch.randn(2, 3, 8)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for scale in (torch.tensor(0.7), torch.tensor(2.0)):
        torch.testing.assert_close([attend(scale), compiled(scale)], [TORCHS(q, q, q, scale=scale)] * 2)
    assert not scaled_dot_product_attention(q, q, q, dropout_p=torch.tensor(1.0)).any()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_counts_from_the_top_left_at_other_lengths():
    def inputs(queries, keys):
        return torch.randn(2, queries, 8), torch.randn(2, keys, 8), torch.randn(queries, keys)

    traced = torch.jit.trace(
        lambda q, k, mask: scaled_dot_product_attention(q, k, k, mask, is_causal=True), inputs(5, 5)
    )
    for q, k, mask in (inputs(9, 9), inputs(3, 7), inputs(7, 3)):
        torch.testing.assert_close(traced(q, k, mask), torchs(q, k, k, mask, causal=True))


def test_an_empty_batch_broadcasts():
    q, k, v = torch.zeros(0, 5, 4), torch.zeros(0, 2, 4), torch.zeros(2, 3)
    assert scaled_dot_product_attention(q, k, v).shape == (0, 5, 3)


def test_torchs_causal_biases():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    for make, diagonal in ((bias.causal_upper_left, 0), (bias.causal_lower_right, 4)):
        expected = torchs(q, k, k, torch.ones(3, 7, dtype=torch.bool).tril(diagonal))
        torch.testing.assert_close(scaled_dot_product_attention(q, k, k, make(3, 7)), expected)


def test_jagged_tensors():
    rows = torch.randn(9, 2, 8, requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 9])).transpose(1, 2)
    actual = scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).values()
    each = [torchs(*[part.transpose(0, 1)] * 3, causal=True).transpose(0, 1) for part in rows.split([2, 7])]
    torch.testing.assert_close(with_gradients(actual, rows), with_gradients(torch.cat(each), rows))


def test_dropout_follows_torchs_seed():
    def weights(rate, seed):
        torch.manual_seed(seed)
        return scaled_dot_product_attention(torch.zeros(64, 1), torch.zeros(64, 1), torch.eye(64), None, rate)

    assert torch.equal(weights(0.75, 1), weights(0.75, 1))
    assert not torch.equal(weights(0.75, 1), weights(0.75, 2))
    assert weights(0.75, 1).unique().tolist() == [0, 1 / 16]
    assert not weights(1.0, 1).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": torch.zeros(2, 5, 8)}, ValueError, "key has 2 heads.*enable_gqa=True"),
        ({"value": torch.zeros(3, 5, 8), "enable_gqa": True}, ValueError, "value has 3 heads.*divisor"),
        ({"value": torch.zeros(4, 6, 8), "is_causal": True}, ValueError, "value"),
        ({"key": torch.zeros(4, 5, 8).double()}, TypeError, "key has dtype float64.*query"),
        ({"query": torch.zeros(8)}, ValueError, "query has shape"),
        ({"query": [[0.0]]}, TypeError, "query must be"),
        ({"attn_mask": torch.zeros(3, 4)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(3, 3), "is_causal": True}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(3, 5, dtype=torch.int64)}, TypeError, "attn_mask has dtype.*bool"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"scale": torch.ones(2)}, TypeError, "scale must be a number"),
        ({"scale": torch.ones((), requires_grad=True)}, NotImplementedError, "scale requires a gradient"),
        ({"is_causal": "yes"}, TypeError, "is_causal"),
    ],
)
def test_errors_have_torchs_names(change, error, message):
    arguments = {"query": torch.zeros(4, 3, 8), "key": torch.zeros(4, 5, 8), "value": torch.zeros(4, 5, 8)}
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(**arguments | change)


def state():
    return functional.scaled_dot_product_attention, torch.backends.mha.get_fastpath_enabled()


def test_the_patch_holds_until_its_last_use_ends():
    first, second = patch_sdpa(), patch_sdpa()
    first.close()
    first.close()
    assert state() == (scaled_dot_product_attention, False)
    second.close()
    assert state() == (TORCHS, True)
    with pytest.raises(KeyError), patch_sdpa():
        raise KeyError
    assert state() == (TORCHS, True)
