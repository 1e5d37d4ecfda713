import math

import pytest
import torch

from cupyattn.compat import colossalai
from tests.support.reference import assert_attention
from tests.support.rotation import assert_rotated

from .data import UNUSED, ints, queries, random

token_attn = colossalai.Llama2TokenAttentionForwards.token_attn


def slot_pool(lengths, heads, dim, device):
    """A pool that is half NaN, a wide right-aligned table of shuffled slots, and each sequence's (k, v)."""
    sequences, longest = [random(2, n, heads, dim, device=device) for n in lengths], max(lengths)
    pool = torch.full((2, 2 * sum(lengths), heads, dim), math.nan, dtype=torch.float16, device=device)
    table = torch.full((len(lengths), longest + 9), UNUSED)
    shuffled = torch.randperm(2 * sum(lengths))[: sum(lengths)]
    for row, slots, kv in zip(table, shuffled.split(lengths), sequences, strict=True):
        row[longest - len(slots) : longest] = slots
        pool[:, slots.to(device)] = kv
    return pool, table, sequences


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "dim"),
    [([2048, 2048], 32, 32, 128), *[([70, 1, 0, 133], 8, 2, dim) for dim in (16, 32, 64, 128)]],
)
def test_token_attn(kind, lengths, heads, kv_heads, dim):
    lengths = lengths if kind.on_gpu else [min(n, 133) for n in lengths]
    pool, table, sequences = slot_pool(lengths, kv_heads, dim, kind.device)
    q = queries(len(lengths), heads, dim, device=kind.device)
    out = torch.full_like(q, math.nan)
    assert (
        kind.call(token_attn, q, *pool, out, table, ints(lengths), ints(lengths), max(lengths), UNUSED)
        is None
    )
    for b, kv in enumerate(sequences):
        assert_attention(out[b, None], q[b, None], *kv)


@pytest.mark.parametrize("shape", [(3, 4, 64), (3, 256), (3, 1, 4, 64), (3, 1, 256)])
def test_token_attention_fwd_views_its_arguments_and_takes_alibi(kind, shape):
    lengths, slopes = [40, 7, 99], torch.rand(4, device=kind.device)
    pool, table, sequences = slot_pool(lengths, 4, 64, kind.device)
    q = queries(3, 1, 4, 64, device=kind.device)
    out = torch.full_like(q, math.nan)
    arguments = (q.view(shape), *pool, out.view(shape), table, None, ints(lengths), 99)
    assert kind.call(colossalai.token_attention_fwd, *arguments, alibi=slopes) is None
    for b, kv in enumerate(sequences):
        assert_attention(out[b], q[b], *kv, alibi_slopes=slopes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"max_len_in_batch": 4}, ValueError, "kv_cache_loc has shape .* column 4"),
        ({"kv_cache_loc": None}, TypeError, "kv_cache_loc must be"),
        ({"max_len_in_batch": 2.0}, TypeError, "max_len_in_batch"),
        ({"kv_cache_seq_len": ints([1, 3])}, IndexError, r"kv_cache_seq_len\[1\] is 3"),
        ({"attn_out": torch.ones(2, 1, 8).double()}, TypeError, "attn_out has dtype"),
        ({"attn_out": torch.ones(2, 9)}, ValueError, "attn_out .* cannot be viewed"),
        ({"attn_out": torch.ones(2, 2, 2, 8).transpose(1, 2)}, ValueError, "attn_out .* cannot be viewed"),
    ],
)
def test_token_mistakes_get_upstreams_names(changes, error, message):
    arguments = dict(zip(["q", "k", "v", "attn_out"], torch.ones(4, 2, 1, 8), strict=True))
    arguments.update(
        kv_cache_loc=ints([[0, 1, 0]] * 2), kv_cache_start_loc=None, kv_cache_seq_len=ints([1, 2])
    )
    with pytest.raises(error, match=message):
        colossalai.token_attention_fwd(**{**arguments, "max_len_in_batch": 2, **changes})


@pytest.mark.parametrize(("kv_heads", "table_shape"), [(32, (256, 32)), (3, (300, 64))])
def test_rotary_embedding_is_in_place(kind, kv_heads, table_shape):
    before, (cos, sin) = torch.randn(256, 32 + kv_heads + 1, 64), torch.randn(2, *table_shape)
    fused = before.to(kind.device, copy=True)
    assert kind.call(colossalai.rotary_embedding, fused[:, :32], fused[:, 32:-1], cos, sin) is None
    assert_rotated(fused[:, :-1], before[:, :-1], cos[:256, :32], sin[:256, :32])
    assert torch.equal(fused[:, -1].cpu(), before[:, -1])


def test_rotary_embedding_with_a_cache_leaves_k_alone(kind):
    before, (cos, sin) = torch.randn(3, 6, 64), torch.randn(2, 3, 32)
    fused = before.to(kind.device, copy=True)
    cache = torch.full((5, 2, 8, 64), math.nan, device=kind.device)
    tables, lengths = ints([[-1, 4], [2, -1], [-1, 0]]), ints([9, 8, 12])
    kind.call(colossalai.rotary_embedding, fused[:, :4], fused[:, 4:], cos, sin, cache, tables, lengths)
    assert_rotated(fused[:, :4], before[:, :4], cos, sin)
    assert torch.equal(fused[:, 4:].cpu(), before[:, 4:])
    assert_rotated(cache[[4, 2, 0], :, [0, 7, 3]], before[:, 4:], cos, sin)
    assert cache.isfinite().sum() == 3 * 2 * 64


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cos": torch.ones(1, 4)}, ValueError, "cos has shape"),
        ({"k": torch.ones(3, 1, 8)}, ValueError, "same tokens"),
        ({"kv_lengths": None}, ValueError, "kv_lengths"),
        ({"kv_lengths": ints([1, 0])}, IndexError, r"kv_lengths\[1\] is 0"),
        ({"block_tables": ints([[0], [2]])}, IndexError, r"block_tables\[1, 0\] is 2"),
    ],
)
def test_rotary_mistakes_are_named_before_anything_is_written(changes, error, message):
    (q, k), cache, table = torch.ones(2, 2, 1, 8), torch.zeros(2, 1, 4, 8), torch.ones(2, 4)
    arguments = {"q": q, "k": k, "cos": table, "sin": table, "k_cache": cache}
    arguments.update(block_tables=ints([[0], [1]]), kv_lengths=ints([1, 4]))
    with pytest.raises(error, match=message):
        colossalai.rotary_embedding(**{**arguments, **changes})
    assert (q == 1).all() and not cache.any()
