import os

import pytest
import torch

import cupyattn as ca
from cupyattn.compat import flash_attn
from tests.support.gradient_cases import differentiate

from .data import assert_sequences, paged, queries, random, totals

# Upstream's arguments, and the reference's.
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3, "deterministic": True}, {"causal": True, "scale": 0.3}),
    ({"window_size": (7, -1)}, {"window": (7, None)}),
    ({"window_size": [-5, 2], "softcap": 4.0}, {"window": (None, 2), "softcap": 4.0}),
    ({"window_size": (3, 9), "causal": True}, {"window": (3, 0)}),
]
each_option = pytest.mark.parametrize(("theirs", "ours"), OPTIONS)


def with_probs(kind, function, *args, **options):
    out, lse, dropped = kind.call(function, *args, **options, return_attn_probs=True)
    assert dropped.numel() == 0
    assert torch.equal(out, kind.call(function, *args, **options))
    return out, lse


@each_option
def test_batched_functions(kind, theirs, ours):
    qkv = random(2, 70, 3, 4, 64, device=kind.device)
    result = with_probs(kind, flash_attn.flash_attn_qkvpacked_func, qkv, **theirs)
    assert_sequences(result, qkv[:, :, 0], qkv[:, :, 1:].transpose(1, 2), **ours)

    q, kv = queries(2, 45, 4, 64, device=kind.device), random(2, 31, 2, 2, 64, device=kind.device)
    for function, keys in (
        (flash_attn.flash_attn_func, kv.unbind(2)),
        (flash_attn.flash_attn_kvpacked_func, [kv]),
    ):
        assert_sequences(with_probs(kind, function, q, *keys, **theirs), q, kv.transpose(1, 2), **ours)


@each_option
def test_varlen_functions(kind, theirs, ours):
    q_lens, kv_lens = [5, 0, 70, 3], [40, 9, 66, 0]
    qkv = random(78, 3, 4, 64, device=kind.device)
    result = with_probs(kind, flash_attn.flash_attn_varlen_qkvpacked_func, qkv, totals(q_lens), 70, **theirs)
    own_keys = [part[:, 1:].unbind(1) for part in qkv.split(q_lens)]
    assert_sequences(result, qkv[:, 0].split(q_lens), own_keys, **ours)

    q, kv = queries(78, 4, 64, device=kind.device), random(115, 2, 2, 64, device=kind.device)
    sequences = [part.unbind(1) for part in kv.split(kv_lens)]
    *caches, table = paged(sequences, 256)
    for function, keys, more in (
        (flash_attn.flash_attn_varlen_func, kv.unbind(1), {}),
        (flash_attn.flash_attn_varlen_func, caches, {"block_table": table}),
        (flash_attn.flash_attn_varlen_kvpacked_func, [kv], {}),
    ):
        result = with_probs(
            kind, function, q, *keys, totals(q_lens), totals(kv_lens), 70, 66, **theirs, **more
        )
        assert_sequences(result, q.split(q_lens), sequences, **ours)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_training_gives_the_native_gradients(kind, varlen, packing, dropout, monkeypatch):
    monkeypatch.setattr(os, "urandom", bytes)  # the entropy of arrays that torch does not seed
    qkv = random(*([140] if varlen else [2, 70]), 3, 4, 64, device=kind.device)
    q, k, v = qkv.unbind(-3)
    arrays = {"kvpacked_": {"q": q, "kv": qkv[..., 1:, :, :]}, "qkvpacked_": {"qkv": qkv}}
    arrays = arrays.get(packing, {"q": q, "k": k, "v": v})
    theirs = {"dropout_p": dropout, "causal": True, "deterministic": True}
    ours = {"q": q, "k": k, "v": v, "dropout": dropout, "causal": True, "invariant": True}
    if varlen:
        ours["q_offsets"] = totals([50, 90]).to(kind.device)
        for side in [""] if "qkv" in packing else ["_q", "_k"]:
            theirs |= {f"cu_seqlens{side}": ours["q_offsets"], f"max_seqlen{side}": 90}

    def train(function, arguments, wrt):
        torch.manual_seed(1)
        out, pullback = differentiate(kind, function, arguments, wrt)
        gradients = pullback(torch.linspace(-1, 1, 64).to(out).expand_as(out))
        assert [x.shape for x in gradients] == [arguments[name].shape for name in wrt]
        return out, torch.cat([x.reshape(*q.shape[:-2], -1) for x in gradients], dim=-1)

    actual = train(getattr(flash_attn, f"flash_attn_{varlen}{packing}func"), arrays | theirs, tuple(arrays))
    expected = train(ca.varlen_attention if varlen else ca.attention, ours, tuple("qkv"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=4e-3)  # `invariant` may pick another kernel


def test_a_loss_on_lse_has_a_gradient():
    qkv = torch.randn(2, 5, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: flash_attn.flash_attn_qkvpacked_func(x, return_attn_probs=True)[:2], qkv, fast_mode=True
    )


def test_window_size_may_be_a_tensor_as_in_upstreams_tests():
    q, kv = queries(2, 9, 4, 64, device="cpu"), random(2, 31, 2, 2, 64, device="cpu")
    result = flash_attn.flash_attn_kvpacked_func(
        q, kv, window_size=torch.tensor([7, 2]), return_attn_probs=True
    )
    assert_sequences(result[:2], q, kv.transpose(1, 2), window=(7, 2))


def test_the_offsets_of_packed_qkv_have_their_own_name():
    with pytest.raises(IndexError, match=r"cu_seqlens\[1\] is 5"):
        flash_attn.flash_attn_varlen_qkvpacked_func(torch.ones(4, 3, 1, 8), totals([5]), 5)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(backend, shape):
    q, kv = queries(2, 20, 4, 64, device=backend.device), random(2, 31, 2, 2, 64, device=backend.device)
    slopes = torch.rand(shape, device=backend.device)
    result = with_probs(backend, flash_attn.flash_attn_kvpacked_func, q, kv, causal=True, alibi_slopes=slopes)
    each = [{"alibi_slopes": own} for own in slopes.expand(2, 4)]
    assert_sequences(result, q, kv.transpose(1, 2), each, causal=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"window_size": 5}, TypeError, "window_size is 5"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size is"),
        ({"softcap": "1"}, TypeError, "softcap must be"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale must be"),
        ({"kv": torch.ones(4, 3, 1, 8)}, ValueError, "kv has shape .* needs 2"),
        ({"kv": torch.ones(4, 1, 8)}, ValueError, "kv has shape .* axes"),
        ({"cu_seqlens_k": None}, TypeError, "cu_seqlens_k must be"),
        ({"cu_seqlens_k": totals([5])}, IndexError, r"cu_seqlens_k\[1\] is 5"),
    ],
)
def test_mistakes_get_upstreams_names(changes, error, message):
    arguments = {"q": torch.ones(4, 1, 8), "kv": torch.ones(4, 2, 1, 8), "max_seqlen_q": 4, "max_seqlen_k": 4}
    arguments.update(cu_seqlens_q=totals([4]), cu_seqlens_k=totals([4]))
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_varlen_kvpacked_func(**{**arguments, **changes})
