"""FlashAttention-3's ``flash_attn_interface``."""

import pytest
import torch

from cupyattn.compat import flash_attn_interface as hopper
from tests.support import reference

from .data import assert_sequences, ints, paged, queries, random, totals


def test_dense_and_packed_heads(kind):
    q, kv = queries(2, 70, 4, 64, device=kind.device), random(2, 2, 70, 2, 64, device=kind.device)
    options = {"window_size": (9, -1), "return_attn_probs": True}
    for result in (
        kind.call(hopper.flash_attn_func, q, *kv, 0.25, True, **options),
        kind.call(
            hopper.flash_attn_qkvpacked_func, torch.cat([q, *kv], 2), 0.25, True, num_heads_q=4, **options
        ),
    ):
        assert_sequences(result, q, kv.transpose(0, 1), scale=0.25, causal=True, window=(9, None))


def test_gradients_of_a_packed_qkv():
    qkv, incoming = torch.randn(2, 9, 3, 2, 8).double().requires_grad_(), torch.randn(2, 9, 2, 8).double()
    outs = (
        hopper.flash_attn_qkvpacked_func(qkv, causal=True),
        reference.attention(*qkv.unbind(2), causal=True)[0],
    )
    torch.testing.assert_close(*(torch.autograd.grad(out, qkv, incoming) for out in outs))


@pytest.mark.parametrize(
    ("used_q", "used_k"), [(None, None), ([2, 0, 7], None), (None, [3, 4, 0]), ([2, 3, 6], [5, 1, 8])]
)
def test_only_the_used_rows_of_a_sequence_count(kind, used_q, used_k):
    q_lens, kv_lens = [4, 3, 7], [6, 4, 9]
    q, kv = queries(14, 4, 64, device=kind.device), random(2, 19, 2, 64, device=kind.device)
    qs, kvs = q.split(q_lens), kv.split(kv_lens, 1)
    for b, n in enumerate(used_k or ()):
        kvs[b][:, n:] = torch.nan
    out = kind.call(
        hopper.flash_attn_varlen_func, q, *kv, totals(q_lens), totals(kv_lens), 7, 9,
        used_q, used_k and ints(used_k), causal=True,
    )  # fmt: skip
    for b, (rows, m, n) in enumerate(
        zip(out.split(q_lens), used_q or q_lens, used_k or kv_lens, strict=True)
    ):
        if m:
            reference.assert_attention(rows[:m], qs[b][:m], *kvs[b][:, :n], causal=True)
        assert not rows[m:].any()


@pytest.mark.parametrize("table", ["page_table", "cache_batch_idx", None])
@pytest.mark.parametrize("kv_lens", [[20, 5], 7])
def test_packed_queries_over_a_cache(kind, table, kv_lens):
    q, caches = queries(4, 4, 64, device=kind.device), random(2, 3, 24, 2, 64, device=kind.device)
    rows = [2, 0] if table == "cache_batch_idx" else [0, 1]
    sequences = [caches[:, row, :n] for row, n in zip(rows, torch.tensor(kv_lens).expand(2), strict=True)]
    *caches, entries = paged(sequences, 16) if table == "page_table" else (*caches, ints(rows))
    result = kind.call(
        hopper.flash_attn_with_kvcache, q, *caches, cache_seqlens=kv_lens, cu_seqlens_q=totals([1, 3]),
        cu_seqlens_k_new=totals([20, 5]), max_seqlen_q=3, causal=True, return_softmax_lse=True,
        **({table: entries} if table else {}),
    )  # fmt: skip
    assert_sequences(result, q.split([1, 3]), sequences, causal=True)


def test_a_query_sees_only_its_own_chunk():
    q, (k, v) = 3 * torch.randn(1, 7, 2, 8), torch.randn(2, 1, 10, 2, 8)
    visible = torch.arange(3, 10)[:, None] // 4 == torch.arange(10) // 4
    options = {"attention_chunk": 4, "causal": True}
    for out in (
        hopper.flash_attn_func(q, k, v, **options),
        hopper.flash_attn_varlen_func(q[0], k[0], v[0], [0, 7], [0, 10], 7, 10, **options)[None],
        hopper.flash_attn_with_kvcache(q, k, v, cache_seqlens=[10], **options),
    ):
        reference.assert_attention(out, q, k, v, mask=visible, causal=True)


def test_appending_and_combining():
    q, (k, v), caches = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 6, 2, 8), torch.zeros(2, 2, 2, 9, 2, 8)
    states = [
        hopper.flash_attn_with_kvcache(
            q, *caches[i], k[:, part], v[:, part], cache_seqlens=0, return_softmax_lse=True
        )
        for i, part in enumerate((slice(2), slice(2, 6)))
    ]
    outs, lses = (torch.stack(parts) for parts in zip(*states, strict=True))
    reference.assert_attention(hopper.flash_attn_combine(outs, lses.transpose(-1, -2)), q, k, v)
    assert (
        hopper.flash_attn_combine(outs, lses.transpose(-1, -2), out_dtype=torch.half)[0].dtype == torch.half
    )


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"qv": torch.ones(1)}, NotImplementedError, "qv"),
        ({"k": torch.ones(1), "rotary_seqlens": [0]}, NotImplementedError, "rotary_seqlens"),
        ({"k": torch.ones(1), "cu_seqlens_k_new": [0, 1]}, NotImplementedError, "cu_seqlens_k_new"),
        ({"page_table": [[7]]}, IndexError, "page_table"),
    ],
)
def test_mistakes_have_upstreams_names(options, error, name):
    q = torch.zeros(1, 2, 1, 8)
    with pytest.raises(error, match=name):
        hopper.flash_attn_with_kvcache(q, q, q, **options)
