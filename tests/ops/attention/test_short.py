"""The kernels for many short sequences. Most other tests' batches are too small for them."""

import math
from dataclasses import replace

import pytest
import torch

import cupyattn as ca
from tests.support import functions, reference
from tests.support.cases import MEDIUM, SMALL, Case, Inputs, check, draw_lengths
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import FakeGpu, fake
from tests.support.gradient_cases import check_gradients, differentiate, examine_gradients
from tests.support.kinds import KINDS
from tests.support.storage import WILD

CUPY = KINDS["cupy"]
SWIN = {"dtype": torch.bfloat16, "dim": 32, "bias_dtype": torch.bfloat16, "invariant": False}
PACKED = Case("ragged", [(n, n) for n in (5, 0, 17, 150, 32, 1, 9, 33, *[3, 2, 7, 0] * 10, 64)], **SMALL)


def planned(batch, queries, keys, heads=(4, 4), dim=64, dtype="bfloat16", arch=90, packed=False, **options):
    """The programs of both passes. A bias and a mask are given as shapes, and the bias is learned."""
    batch = batch if isinstance(batch, tuple) else (batch,)
    q, k = (
        fake((batch[0] * n, h, dim) if packed else (*batch, n, h, dim), dtype)
        for n, h in zip((queries, keys), heads, strict=True)
    )
    options |= {n: fake(options[n], t) for n, t in (("bias", dtype), ("mask", "bool")) if n in options}
    call = (
        (ca.varlen_attention, q, k, k, *[fake((batch[0] + 1,), "int32")] * 2)
        if packed
        else (ca.attention, q, k, k)
    )
    with FakeGpu(arch) as gpu:
        out, pullback = ca.vjp(*call, wrt=("q", "k", "v", "bias")[: 3 + ("bias" in options)], **options)
        pullback(fake(out.shape, dtype))
    return gpu.programs


def entries(program):
    return [launch.kernel.entry for launch in program.launches if launch.kernel.entry != "sum_terms"]


@pytest.mark.parametrize(
    "settings",
    [
        {"batch": 4096, "queries": 16, "keys": 16},
        {"batch": 4096, "queries": 20, "keys": 20, "packed": True},
        {"batch": 8192, "queries": 49, "keys": 49, "bias": (4, 49, 49), "deterministic": True},
        {"batch": (128, 64), "queries": 49, "keys": 49, "bias": (64, 4, 49, 49), "mask": (64, 1, 49, 49)},
        {"batch": (128, 64), "queries": 49, "keys": 49, "bias": (4, 49, 49), "mask": (64, 1, 49, 49)},
        {"batch": 900, "queries": 40, "keys": 40, "dim": 100},
    ],
    ids=str,
)
def test_each_pass_is_one_launch(settings):
    torch.use_deterministic_algorithms(settings.pop("deterministic", False))
    try:
        forward, backward = planned(**settings)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (entries(forward), entries(backward)) == (["short_forward"], ["short_backward"])
    assert forward.scratch_bytes == 0 and backward.scratch_bytes < (16 << 20 if "bias" in settings else 1)
    assert all(launch.blocks >= 128 for launch in backward.launches if "short" in launch.kernel.entry)


@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        ({"batch": 8, "queries": 16, "keys": 16}, (False, False)),
        ({"batch": 900, "queries": 16, "keys": 129}, (False, False)),
        ({"batch": 900, "queries": 97, "keys": 97}, (False, True)),
        ({"batch": 900, "queries": 97, "keys": 97, "arch": 80}, (True, True)),
        ({"batch": 900, "queries": 1, "keys": 64}, (False, False)),
        ({"batch": 900, "queries": 65, "keys": 65, "packed": True}, (False, False)),
        ({"batch": 900, "queries": 16, "keys": 16, "invariant": True}, (False, True)),
        ({"batch": 900, "queries": 16, "keys": 16, "bias": (16,), "invariant": True}, (False, False)),
    ],
    ids=str,
)
def test_what_is_left_to_other_kernels(settings, taken):
    assert tuple(any("short" in entry for entry in entries(x)) for x in planned(**settings)) == taken


@pytest.mark.parametrize(
    "settings",
    [
        {"queries": 49, "keys": 49, "dim": 32, "bias": (4, 49, 49)},
        {"queries": 20, "keys": 20, "packed": True, "arch": 86},
        {"queries": 16, "keys": 16, "dim": 100, "dtype": "float16", "arch": 75},
    ],
    ids=str,
)
def test_the_kernels_compile(settings):
    for program in planned(900, **settings):
        program.launches = [launch for launch in program.launches if "short" in launch.kernel.entry]
        assert_compiles(program)


def padded(queries, keys, count, **settings):
    """Three keys of padding follow the longest."""
    return Case("padded", [(queries, keys), *draw_lengths(count, [queries], range(keys + 1))], **settings)


@pytest.mark.gpu
def test_one_warp_to_a_sequence(small_card):
    check_gradients(
        CUPY,
        Case("dense", [(16, 16)] * 40, heads=(2, 2), **SMALL),
        Case(
            "dense", [(13, 7)] * 40, heads=(2, 2), causal=True, layouts=("sliced", "heads_first") * 2, **SMALL
        ),
        padded(5, 13, 40, heads=(2, 2), window=(3, 1), sinks=True, **SMALL),
    )


@pytest.mark.gpu
def test_few_keys_and_many_queries(small_card):
    """Where the sequences are few, their steps are split among several blocks."""
    check_gradients(
        CUPY,
        padded(200, 61, 4, heads=(4, 2), causal=True, **MEDIUM),
        Case("dense", [(330, 40)], heads=(3, 1), layouts=("plain",) * 3 + ("heads_first",), **MEDIUM),
    )


@pytest.mark.gpu
def test_a_bias_that_the_sequences_share(small_card):
    check_gradients(
        CUPY,
        Case("dense", [(49, 49)] * 9, heads=(3, 3), bias="hqk", mask="bk", **SWIN),
        padded(49, 40, 8, heads=(2, 2), bias="qk", mask="bhqk", **SWIN),
        Case("dense", [(100, 64)] * 5, heads=(2, 1), bias="hqk", mask="qk", **SWIN),
    )


@pytest.mark.gpu
def test_all_options_on_rows_of_eight_bytes(small_card):
    options = {"softcap": 4.0, "alibi_slopes": "bh", "window": (50, 9), "sinks": True, "dropout": 0.25}
    options |= {"score_mod": functions.relative, "mask_mod": functions.prefix_or_band, "bias": "bhqk"}
    check_gradients(CUPY, padded(70, 74, 4, heads=(4, 2), dim=100, value_dim=36, mask="qk", **options))


def without_kv_offsets(inputs):
    del inputs.arguments["kv_offsets"]
    return inputs


@pytest.mark.gpu
def test_packed_sequences_of_which_some_are_long(small_card):
    cases = [
        replace(PACKED, sinks=True, spare_rows=(40, 70)),
        replace(PACKED, causal=True, heads=(3, 1)),
        replace(PACKED, window=(0, 40), heads=(1, 1)),
        replace(PACKED, lengths=[(4, 4)] * 600 + [(40, 40)], heads=(1, 1)),
    ]
    check(CUPY, *cases, examine=lambda kind, inputs: examine_gradients(kind, without_kv_offsets(inputs)))
    check(CUPY, replace(PACKED, lengths=[(70, 100), *draw_lengths(30, range(20), range(30))], causal=True))


def results_of(inputs, wrt):
    out, pullback = differentiate(CUPY, inputs.function, {**inputs.arguments, "out": None}, wrt)
    return out, *pullback(torch.ones_like(out))


@pytest.mark.gpu
@pytest.mark.parametrize("value", [-1, 3, WILD])
def test_a_bad_offset_spoils_its_two_sequences_alone(small_card, value):
    inputs = without_kv_offsets(Inputs(replace(PACKED, return_lse=False), CUPY.device))
    good = results_of(inputs, tuple("qkv"))
    inputs.arguments["q_offsets"][4] = value
    for expected, actual in zip(good, results_of(inputs, tuple("qkv")), strict=True):
        expected[inputs.q_offsets[3] : inputs.q_offsets[5]] = math.nan
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_bad_length_spoils_its_own_sequence_alone(small_card):
    inputs = Inputs(padded(16, 13, 40, heads=(2, 2), return_lse=False, **SMALL), CUPY.device)
    good = results_of(inputs, tuple("qkv"))
    inputs.arguments["kv_lens"][3] = 17
    for expected, actual in zip(good, results_of(inputs, tuple("qkv")), strict=True):
        expected[3] = math.nan
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_bad_length_spoils_the_gradient_of_a_shared_bias(small_card):
    """Its block goes on to good sequences."""
    inputs = Inputs(padded(49, 40, 30, heads=(3, 3), bias="hqk", return_lse=False, **SWIN), CUPY.device)
    assert results_of(inputs, ("q", "bias"))[-1].isfinite().all()
    inputs.arguments["kv_lens"][3] = WILD
    assert results_of(inputs, ("q", "bias"))[-1].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("bias_shape", [(3, 2, 49, 49), (3, 1, 49, 49), (2, 49, 49)], ids=str)
def test_windows_whose_bias_and_mask_repeat_along_the_batch(small_card, bias_shape):
    """Twice, to the same bits."""
    shapes = [(5, 3, 49, 2, 32)] * 3 + [bias_shape]
    arrays = {
        n: torch.randn(x, device=CUPY.device).bfloat16()
        for n, x in zip(("q", "k", "v", "bias"), shapes, strict=True)
    }
    mask, d_out = torch.rand(3, 1, 49, 49, device=CUPY.device) < 0.7, torch.randn_like(arrays["q"])

    def expected(dtype):
        q, k, v, bias = leaves = [x.to(dtype).detach().requires_grad_() for x in arrays.values()]
        scores = torch.einsum("...qhd,...khd->...hqk", q, k) * 32**-0.5 + bias
        out = torch.einsum("...hqk,...khd->...qhd", scores.masked_fill(~mask, -math.inf).softmax(-1), v)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    out, pullback = differentiate(CUPY, ca.attention, arrays | {"mask": mask}, tuple(arrays))
    gradients = pullback(d_out)
    for actual, exact, plain in zip(
        (out, *gradients), expected(torch.float64), expected(torch.bfloat16), strict=True
    ):
        reference.assert_close(actual, exact, 2 * (plain - exact).abs().max(), "result")
    assert all(map(torch.equal, gradients, pullback(d_out)))
