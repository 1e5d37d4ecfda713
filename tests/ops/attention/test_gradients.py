"""What the planner and the rule add to the backward kernels: shapes, choices of `wrt`, and autograd."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.cpu.attention import blocks as attention_blocks
from cupyattn.ops.attention import gradients as attention_gradients
from cupyattn.runtime import dispatch
from tests.support import reference
from tests.support.cases import SMALL, Case, Inputs, sparse_forms
from tests.support.gradient_cases import check_gradients, differentiate, training_forms
from tests.support.kinds import KINDS
from tests.support.sparse_lists import Lists

NUMPY = KINDS["numpy"]
OPTIONS = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": "bh", "window": (120, 9), "sinks": True}
HUGE = [-1e9, torch.finfo(torch.float32).min, 1e9]
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def doubles(device, *shapes):
    return [torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes]


def assert_matches_autograd(kind, function, expected, arguments, wrt, used=(True, True)):
    """In float64, where two right answers agree closely. `expected` is `function` written out in torch."""
    result, pullback = differentiate(kind, function, {**arguments, "return_lse": True}, wrt)
    leaves = {name: arguments[name].detach().requires_grad_() for name in wrt}
    state = expected(**{**arguments, **leaves})
    torch.testing.assert_close(result, state)
    incoming = [torch.randn_like(x) * use for x, use in zip(result, used, strict=True)]
    exact = torch.autograd.grad(state, list(leaves.values()), incoming)
    actual = pullback(*[x if use else None for x, use in zip(incoming, used, strict=True)])
    torch.testing.assert_close(actual, exact, rtol=0, atol=1e-11)


def broadcasting_reference(q, k, v, **options):
    q = q.expand(*torch.broadcast_shapes(*[x.shape[:-3] for x in (q, k, v)]), -1, -1, -1)
    return reference.attention(q, k, v, **options)


def test_every_function(kind):
    check_gradients(kind, *training_forms(causal=True, **SMALL), *sparse_forms(**SMALL))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_all_options_across_many_small_blocks(monkeypatch, dtype):
    monkeypatch.setattr(attention_blocks, "_BLOCK_ROWS", 48)
    monkeypatch.setattr(attention_blocks, "_BLOCK_ELEMENTS", 1)
    options = {"dtype": dtype, "dim": 8, "value_dim": 5, **OPTIONS}
    cases = training_forms(dropout=0.25, invariant=True, **options)
    masked = [replace(case, bias="bhqk", mask="bqk") for case in cases[:3]]
    long_lists = Case("dense", [(130, 400)] * 2, lists=Lists("different", 7, 300), **options)
    check_gradients(NUMPY, *masked, cases[3], long_lists, sparse_forms(**options)[1])


@pytest.mark.parametrize("axes", ["bhqk", "qk", "bk", "hk", "bhq", "h"])
def test_a_bias_that_broadcasts(backend, axes):
    cases = training_forms(bias=axes, bias_dtype=torch.float16, sinks=True, return_lse=False, **SMALL)
    check_gradients(backend, *cases[:2])


@pytest.mark.parametrize("huge", HUGE)
@pytest.mark.parametrize("sinks", [0, 1])
def test_keys_that_share_a_huge_bias_share_the_gradient(kind, huge, sinks):
    """Four equal scores, of which the last may be a sink. Values count from 0, and gradients come in as 1."""
    keys, x = 4 - sinks, torch.zeros(1, 4, 2, 64, dtype=torch.float16, device=kind.device)
    q, k, v = x[:, :1].clone(), x[:, :keys].clone(), x[:, :keys].clone()
    q[..., 0] = 8
    k[..., 1] = v[..., 0] = torch.arange(keys, device=kind.device)[:, None]
    arguments = {"q": q, "k": k, "v": v, "bias": torch.full((2, 1, keys), huge, device=kind.device)}
    arguments["sinks"] = torch.full((2,), huge if sinks else -math.inf, device=kind.device)
    state, pullback = differentiate(kind, ca.attention, arguments | {"return_lse": True}, tuple(arguments))
    d_q, d_k, d_v, d_bias, d_sinks = pullback(*map(torch.ones_like, state))

    d_scores = [1 / 16, 5 / 16, 9 / 16] if sinks else [-1 / 8, 1 / 8, 3 / 8, 5 / 8]  # (v - out + 1) / 4
    for actual, expected in (
        (state[0][..., 0], 0.75 if sinks else 1.5),
        (d_q[..., 1], 23 / 128 if sinks else 11 / 32),
        (d_k[..., 0].mT, d_scores),
        (d_v, 1 / 4),
        (d_bias, d_scores),
        (d_sinks, sinks / 16),
    ):
        assert (actual.cpu() - torch.tensor(expected)).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("dtype", "dim", "error"), [(torch.float16, 64, 3e-3), (torch.float64, 16, 1e-6)], ids=str
)
@pytest.mark.parametrize(("queries", "keys"), [(150, 200), (5, 1100)])
def test_rows_with_a_huge_bias_among_others(backend, dtype, dim, error, queries, keys):
    """Float32 rounds such a row's scores to its bias, and float64 still holds them to 1e-7 beside 1e9."""
    shapes = (2, queries, 4, dim), (2, keys, 2, dim), (2, keys, 2, dim), (2, 4, queries, keys), (4,)
    q, k, v, bias, sinks = (x.to(dtype) for x in doubles(backend.device, *shapes))
    wide = torch.promote_types(dtype, torch.float32)
    levels = torch.tensor([0, *HUGE], dtype=wide, device=backend.device)
    bias = bias + levels[torch.randint(4, (2, 4, queries, 1), device=backend.device)]
    sinks[1:] = -math.inf
    arguments = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks.to(wide)}
    options = {"causal": True, "return_lse": True}
    result, pullback = differentiate(backend, ca.attention, arguments | options, tuple(arguments))

    q, k, v, bias, sinks = leaves = [x.detach().double().requires_grad_() for x in arguments.values()]
    scores = torch.einsum("bihd,bjhd->bhij", q, k.repeat_interleave(2, dim=2)) * dim**-0.5 + bias
    rounding = (scores.to(wide) - scores).detach()
    scores = (scores + rounding).masked_fill(torch.ones_like(scores).triu(keys - queries + 1) > 0, -math.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(2, 4, queries, 1)], dim=-1)
    scores = scores - scores.detach().amax(-1, keepdim=True)  # or logsumexp's own gradient loses the sum
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1)[..., :-1], v.repeat_interleave(2, dim=2))
    incoming = [torch.randn_like(x) for x in result]
    exact = torch.autograd.grad((out, scores.logsumexp(-1).mT), leaves, [x.double() for x in incoming])
    for name, actual, expected in zip(arguments, pullback(*incoming), exact, strict=True):
        reference.assert_close(actual, expected, error * expected.abs().max().clamp(min=1), f"d_{name}")


def test_a_huge_bias_that_is_wider_than_the_lse():
    x = np.zeros((4, 8), np.float32)
    out, pullback = ca.vjp(ca.attention, x[:1], x, x, bias=np.full(4, -1e30), wrt="v")
    np.testing.assert_allclose(pullback(out + 1)[0], 1 / 4)


@pytest.mark.parametrize(
    "leading",
    [((), (), ()), ((3,), (), (1,)), ((1,), (3,), ()), ((2, 1), (3,), (2, 1, 1)), ((2, 3, 2), (3, 1), (2,))],
    ids=str,
)
def test_leading_axes_broadcast(backend, leading):
    tails = (5, 4, 16), (9, 2, 16), (9, 2, 16)
    shapes = [a + b for a, b in zip(leading, tails, strict=True)] + [(*leading[1], 1, 5, 9), (4,)]
    arguments = dict(zip(("q", "k", "v", "bias", "sinks"), doubles(backend.device, *shapes), strict=True))
    assert_matches_autograd(backend, ca.attention, broadcasting_reference, arguments, list(arguments))


@pytest.mark.parametrize("leading", [((7,), (), ()), ((), (7,), (1,)), ((2, 5), (2, 1), (5,))], ids=str)
def test_shared_arrays_are_differentiated_for_a_few_sequences_at_a_time(backend, monkeypatch, leading):
    monkeypatch.setattr(attention_gradients, "_SPARE_BYTES", 5000)
    monkeypatch.setattr(dispatch, "_plans", {})
    test_leading_axes_broadcast(backend, leading)


def test_those_sequences_keep_their_dropout_and_their_numbers(backend, monkeypatch):
    def gradients(keys):
        options = {"dropout": 0.3, "seed": 5, "score_mod": lambda score, b, h, i, j: score * (b + 1)}
        _, pullback = differentiate(backend, ca.attention, {"q": q, "k": keys, "v": v} | options, ("q", "k"))
        return pullback(torch.ones_like(q))

    monkeypatch.setattr(dispatch, "_plans", {})
    q, k, v = doubles(backend.device, (7, 5, 4, 16), (9, 2, 16), (9, 2, 16))
    monkeypatch.setattr(attention_gradients, "_most_sequences", lambda *_: None)
    d_q, d_k = gradients(k.repeat(7, 1, 1, 1))
    monkeypatch.setattr(attention_gradients, "_most_sequences", lambda *_: 3)
    torch.testing.assert_close(gradients(k), (d_q, d_k.sum(0)), rtol=0, atol=1e-11)


@pytest.mark.parametrize("wrt", [("v", "q"), ("k",), ("sinks",), ("bias",)], ids=str)
def test_only_some_arguments(kind, wrt):
    arrays = doubles(kind.device, (2, 5, 4, 16), (9, 2, 16), (2, 9, 2, 16), (5, 9), (4,))
    arguments = dict(zip(("q", "k", "v", "bias", "sinks"), arrays, strict=True))
    assert_matches_autograd(kind, ca.attention, reference.attention, arguments, wrt)


@pytest.mark.parametrize("used", [(True, False), (False, True)], ids=["out", "lse"])
def test_a_result_that_is_not_used(backend, used):
    arguments = dict(zip("qkv", doubles(backend.device, (5, 4, 16), (9, 2, 16), (9, 2, 16)), strict=True))
    assert_matches_autograd(backend, ca.attention, reference.attention, arguments, tuple("qkv"), used)


def test_heads_before_seq_and_two_axes(backend):
    def heads_first(q, k, v, layout):
        out, lse = reference.attention(*[x.transpose(-3, -2) for x in (q, k, v)])
        return out.transpose(-3, -2), lse.mT

    def one_head(q, k, v, layout):
        return tuple(x[:, 0] for x in reference.attention(q[:, None], k[:, None], v[:, None]))

    for expected, shapes, layout in (
        (heads_first, [(2, 4, 5, 16), (2, 9, 16), (2, 2, 9, 16)], "hsd"),
        (one_head, [(5, 16), (9, 16), (9, 16)], "hsd"),
        (one_head, [(5, 16), (9, 16), (9, 16)], "shd"),
    ):
        arguments = dict(zip("qkv", doubles(backend.device, *shapes), strict=True), layout=layout)
        assert_matches_autograd(backend, ca.attention, expected, arguments, tuple("qkv"))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 0, 2, 16), (2, 7, 2, 16), (7, 2, 16)],
        [(0, 5, 2, 16), (7, 2, 16), (7, 2, 16)],
        [(2, 5, 2, 16), (2, 0, 2, 16), (0, 2, 16)],
    ],
    ids=["queries", "sequences", "keys"],
)
def test_zero_sized_axes_give_zeros(backend, shapes):
    arguments = dict(zip(("q", "k", "v", "sinks"), doubles(backend.device, *shapes, (2,)), strict=True))
    out, pullback = differentiate(backend, ca.attention, arguments, tuple(arguments))
    for gradient, argument in zip(pullback(torch.ones_like(out)), arguments.values(), strict=True):
        assert gradient.shape == argument.shape and not gradient.any()


@each_device
def test_gradcheck(device):
    q, k, v, _, sinks = leaves = doubles(device, (2, 3, 2, 4), (5, 1, 4), (2, 5, 1, 3), (2, 1, 5), (2,))
    options = {"softcap": 2.0, "alibi_slopes": [0.5, 0.1], "window": (2, 1), "return_lse": True}
    lists = ca.SparseIndex([[[1]]], [[[[2]]]], [[[2]]], [[[[0, 3]]]])

    def dense(q, k, v, bias, sinks):
        return ca.attention(q, k, v, bias=bias, sinks=sinks, kv_lens=[5, 2], dropout=0.3, seed=1, **options)

    def ragged(q, k, v, sinks):
        return ca.varlen_attention(q[0], k, v[0], [0, 1, 3], [0, 2, 5], sinks=sinks, **options)

    def sparse(q, k, v):
        return ca.sparse_attention(q, k, v, lists, **options)

    for leaf in leaves:
        leaf.requires_grad_()
    for function, arguments in ((dense, leaves), (ragged, (q, k, v, sinks)), (sparse, (q, k, v))):
        assert torch.autograd.gradcheck(function, arguments, fast_mode=device == "cuda", nondet_tol=1e-12)


@each_device
def test_attention_split_over_keys_and_merged_has_the_gradient_of_the_whole(device):
    """The first queries see none of the later keys, so their second state is empty."""
    q, k, v = leaves = [x.requires_grad_() for x in doubles(device, (2, 9, 4, 16), *[(2, 9, 2, 16)] * 2)]
    mask = torch.ones(9, 9, dtype=torch.bool, device=device).tril()
    early = ca.attention(q, k[:, :4], v[:, :4], mask=mask[:, :4], return_lse=True)
    late = ca.attention(q, k[:, 4:], v[:, 4:], causal=True, return_lse=True)
    merged, whole = ca.merge_state(*early, *late), reference.attention(q, k, v, causal=True)
    incoming = [torch.randn_like(x) for x in whole]
    actual, exact = (torch.autograd.grad(state, leaves, incoming) for state in (merged, whole))
    torch.testing.assert_close(actual, exact, rtol=0, atol=1e-11)


@each_device
def test_the_gradient_of_a_sum_has_no_strides_and_inputs_stay_intact(device):
    (x,) = doubles(device, (2, 9, 2, 16))
    before, exact = x.clone(), x.clone().requires_grad_()
    ca.attention(x.requires_grad_(), x, x, causal=True).sum().backward()
    reference.attention(exact, exact, exact, causal=True)[0].sum().backward()
    torch.testing.assert_close(x.grad, exact.grad, rtol=0, atol=1e-11)
    assert torch.equal(x, before)


def test_invariant_gradients_repeat_bit_for_bit(backend):
    options = {"heads": (8, 2), "sinks": True, "invariant": True, **SMALL}
    cases = [Case("dense", [(700, 900)] * 3, bias="hk", **options), training_forms(**options)[3]]
    check_gradients(backend, *cases, sparse_forms(**options)[0])


def test_what_asks_for_a_repeatable_backward_pass(monkeypatch):
    seen = []
    monkeypatch.setattr(attention_gradients.cpu, "differentiate", lambda g: seen.append(g.problem.invariant))
    x = torch.ones(1, 2, 1, 4, requires_grad=True)
    ca.attention(x, x, x).sum().backward()
    ca.attention(x, x, x, invariant=True).sum().backward()
    ca.compat.flash_attn.flash_attn_func(x, x, x, deterministic=True).sum().backward()
    packed = x[0], x[0], x[0], 2, [0, 2], 2, [0, 2]
    ca.compat.vllm_flash_attn.flash_attn_varlen_func(*packed, deterministic=True).sum().backward()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    ca.attention(x, x, x).sum().backward()
    assert seen == [False, True, True, True, True]


def test_memory_is_linear_in_the_length():
    x = np.ones((4096, 8), np.float32)
    out, pullback = ca.vjp(ca.attention, x, x, x, causal=True, dropout=0.1)
    tracemalloc.start()
    try:
        pullback(out)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20  # what the scores alone would take
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["paged", "paged_ragged", "tokens"])
def test_attention_over_a_cache_says_why_it_has_no_gradient(form):
    inputs = Inputs(Case(form, [(1, 20)]), "cpu")
    for name in {"q", "v", "k_cache"} & set(inputs.arguments):
        arguments = {**inputs.arguments, "out": None, name: inputs.arguments[name].clone().requires_grad_()}
        with pytest.raises(NotImplementedError, match=f"{name} requires a gradient, .* may be overwritten"):
            inputs.function(**arguments)
        with torch.no_grad():
            inputs.judge(inputs.function(**arguments))


def test_mistakes():
    x = np.ones((2, 3, 2, 4), np.float32)
    (out, lse), pullback = ca.vjp(ca.attention, x, x, x, return_lse=True)
    for incoming, error, message in (
        ((out[0], lse), ValueError, r"grad_out has shape \(3, 2, 4\), .* \(2, 3, 2, 4\)"),
        ((out, lse.mT), ValueError, "grad_lse has shape"),
        ((out.astype(np.float16), lse), TypeError, "grad_out has dtype float16, but must be float32"),
    ):
        with pytest.raises(error, match=message):
            pullback(*incoming)


def test_rows_with_no_key_ignore_their_incoming_gradient(backend):
    """A loss on an `lse` of -inf may well send back NaN."""
    arguments = dict(zip("qkv", doubles(backend.device, (5, 4, 16), (3, 2, 16), (3, 2, 16)), strict=True))
    options = {"causal": True, "return_lse": True}
    (out, lse), pullback = differentiate(backend, ca.attention, arguments | options, tuple("qkv"))
    wild = pullback(out, lse.masked_fill(lse == -math.inf, math.nan))
    torch.testing.assert_close(wild, pullback(out, lse.masked_fill(lse == -math.inf, 0)))
    assert not wild[0][:2].any()
