"""``flash_attn.bert_padding`` and ``flash_attn.layers.rotary``."""

import pytest
import torch

from cupyattn.compat import flash_attn
from cupyattn.compat.flash_attn import bert_padding
from cupyattn.compat.flash_attn.layers import rotary
from cupyattn.compat.flash_attn.ops.triton.rotary import apply_rotary
from tests.support.rotation import assert_rotated, random_tables, rotated

from .data import ints, random


def test_unpad_attend_and_pad(kind):
    values = torch.tensor([[1, 3, torch.nan], [2, 4, 9]]).half()[..., None, None].repeat(1, 1, 1, 64)
    v, indices, totals, longest, lengths = bert_padding.unpad_input(
        kind(values), kind(ints([[1, 1, 0], [1] * 3]))
    )
    assert (indices.tolist(), totals.tolist(), longest, lengths.tolist()) == (
        [0, 1, 3, 4, 5],
        [0, 2, 5],
        3,
        [2, 3],
    )
    assert kind.tensor(totals).dtype == kind.tensor(lengths).dtype == torch.int32
    out = flash_attn.flash_attn_varlen_func(0 * v, v, v, totals, totals, longest, longest)
    assert kind.tensor(bert_padding.pad_input(out, indices, 2, 3))[..., 0, 0].tolist() == [
        [2, 2, 0],
        [5, 5, 5],
    ]


def test_unused_tokens_and_concatenated_samples(backend):
    x = backend(torch.arange(8.0).view(2, 4))
    tokens, _, totals, longest, used = bert_padding.unpad_input(
        x, [[1, 0, 0, 0], [0] * 4], [[0, 1, 0, 0], [0, 0, 0, 1]]
    )
    assert (tokens.tolist(), totals.tolist(), longest, used.tolist()) == ([0, 1, 7], [0, 2, 3], 2, [1, 0])
    tokens, _, totals, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, [[1, 2, 0, 0], [2, 0, 0, 0]]
    )
    assert (tokens.tolist(), totals.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


def test_padding_has_gradients_and_names_its_mistakes():
    x, mask = (
        torch.randn(2, 3, 4, requires_grad=True),
        torch.tensor([[False, True, True], [True, False, False]]),
    )
    tokens, indices, *_ = bert_padding.unpad_input(x, mask)
    incoming = torch.randn(2, 3, 4)
    bert_padding.pad_input(tokens, indices, 2, 3).backward(incoming)
    assert torch.equal(x.grad, incoming * mask[..., None])
    with pytest.raises(ValueError, match="attention_mask has shape"):
        bert_padding.unpad_input(x, mask.T)
    with pytest.raises(ValueError, match="indices has 1 entries"):
        bert_padding.pad_input(tokens, [0], 2, 3)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("offsets", [3, [4, 0, 9], ints([4, 0, 9])], ids=repr)
def test_each_token_takes_its_own_row(kind, offsets, packed, inplace):
    lengths = [5, 0, 10] if packed else [5] * 3
    starts = torch.as_tensor(offsets).expand(3)
    rows = torch.cat([start + torch.arange(length) for start, length in zip(starts, lengths, strict=True)])
    x, (cos, sin) = random(*((15,) if packed else (3, 5)), 2, 64, device=kind.device), random_tables(19, 16)
    given = x.clone()
    out = kind.call(
        rotary.apply_rotary_emb,
        given,
        cos,
        sin,
        False,
        inplace,
        offsets,
        ints([0, 5, 5, 15]) if packed else None,
    )
    assert_rotated(out.view(15, 2, 64), x.view(15, 2, 64), cos[rows], sin[rows])
    assert torch.equal(given, out if inplace else x)


def test_rows_of_no_sequence_stay_as_they_are(backend):
    x, angles = random(6, 2, 64, device=backend.device), torch.arange(4.0)[:, None].repeat(1, 16)
    out = backend.call(rotary.apply_rotary_emb, x, angles.cos(), angles.sin(), cu_seqlens=[0, 4])
    assert torch.equal(out[4:], x[4:])
    assert_rotated(out[:4], x[:4], angles.cos(), angles.sin())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("own_tables", [False, True])
@pytest.mark.parametrize("heads", [(3, 2), (8,)])
def test_q_and_k_are_rotated_in_place_and_v_is_not(heads, own_tables, training):
    x, for_q = torch.randn(2, 5, *heads, 8, dtype=torch.float64, requires_grad=training), random_tables(7, 3)
    for_k = random_tables(7, 3) if own_tables else for_q
    qkv = 1 * x
    out = rotary.apply_rotary_emb_qkv_(qkv, *for_q, *(for_k if own_tables else (None, None)), True, 2, 4)
    q, k, v = x.view(2, 5, -1, 8).split([2, 2, 2] if len(heads) == 2 else [4, 2, 2], 2)
    turned = [rotated(y, cos[2:], sin[2:], True) for y, (cos, sin) in ((q, for_q), (k, for_k))]
    expected = torch.cat([*turned, v], 2).view_as(x)
    assert out is qkv
    torch.testing.assert_close(out, expected)
    if training:
        incoming = torch.randn_like(x)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, incoming) for y in (out, expected)))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: (1 * x)[None].unbind()[0]], ids=["leaf", "unbind"])
def test_in_place_where_autograd_allows_no_write(view):
    x, (cos, sin) = torch.randn(2, 5, 2, 8, dtype=torch.float64, requires_grad=True), random_tables(5, 4)
    twin, given, incoming = x.detach().clone().requires_grad_(), view(x), torch.randn_like(x)
    rotary.apply_rotary_emb(given, cos, sin, inplace=True).backward(incoming)
    (expected := rotated(twin, cos, sin)).backward(incoming)
    torch.testing.assert_close((given, x.grad), (expected, twin.grad))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_other_forms(interleaved):
    x, (cos, sin) = torch.randn(2, 5, 2, 8), random_tables(5, 4)
    assert_rotated(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), x, cos, sin, interleaved)
    assert_rotated(
        apply_rotary(x, cos, sin, interleaved=interleaved, conjugate=True), x, cos, -sin, interleaved
    )
    assert_rotated(rotary.rotate_half(x, interleaved), x, 0 * cos, 0 * sin + 1, interleaved)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module(scale_base):
    module = rotary.RotaryEmbedding(8, base=100, scale_base=scale_base).half()
    qkv = torch.randn(2, 5, 3, 2, 8)
    positions, pairs = torch.arange(3.0, 8)[:, None], torch.arange(4) / 4
    angles = positions / 100**pairs
    decay = ((pairs + 0.4) / 1.4) ** ((positions - 4) / scale_base) if scale_base else torch.tensor(1)
    q, k = (
        rotated(qkv[:, :, i], angles.cos() * f, angles.sin() * f) for i, f in enumerate((decay, 1 / decay))
    )
    expected = torch.stack([q.float(), k.float(), qkv[:, :, 2]], 2)
    with torch.inference_mode():
        torch.testing.assert_close(module(qkv.clone(), seqlen_offset=3), expected)
    q, kv = module(qkv[:, :, 0].clone().requires_grad_(), qkv[:, :, 1:].clone(), ints([3, 3]), 8)
    torch.testing.assert_close((q, kv), (expected[:, :, 0], expected[:, :, 1:]))


@pytest.mark.parametrize("offsets", [2, -1, [0, 2]])
def test_tables_that_are_too_short(offsets):
    x = torch.ones(2, 5, 2, 8)
    with pytest.raises(IndexError, match="seqlen_offsets"):
        rotary.apply_rotary_emb(x, *random_tables(6, 4), inplace=True, seqlen_offsets=offsets)
    assert (x == 1).all()
