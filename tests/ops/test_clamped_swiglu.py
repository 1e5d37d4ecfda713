"""swiglu with alpha, limit and offset, and on interleaved columns."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import FakeGpu, fake, plan
from tests.support.kinds import KINDS, kind_params
from tests.support.rowwise import assert_rounded, every_dtype, normal

GPT_OSS = {"alpha": 1.702, "limit": 7.0, "offset": 1.0}


def formula(gate, *factors, alpha=1.0, limit=None, offset=0.0):
    if limit is not None:
        gate, factors = gate.clamp(max=limit), [factor.clamp(-limit, limit) for factor in factors]
    return gate * (alpha * gate).sigmoid() * math.prod(factor + offset for factor in factors)


def check(kind, inputs, plain=None, **options):
    """Compares the result and every gradient with float64 autograd."""
    out, pullback = ca.vjp(ca.swiglu, *map(kind, inputs), **options)
    incoming, leaves = torch.randn_like(kind.tensor(out)), [x.double().requires_grad_() for x in inputs]
    exact = plain(*leaves) if plain else formula(*leaves, **options)
    scale = math.prod(2 + x.detach().abs() for x in leaves)
    assert_rounded(kind.tensor(out), exact.detach(), scale)
    expected = torch.autograd.grad(exact, leaves, incoming.double())
    for i, gradient in enumerate(kind.call(pullback, incoming)):
        assert_rounded(gradient, expected[i], scale * incoming.abs(), f"gradient {i}")


@every_dtype
def test_two_factors_of_which_many_are_at_the_limit(backend, dtype):
    inputs = (normal(backend, (3, 9, 264), dtype, 20).round() / 4).unbind()
    assert all((x == limit).any() for x in inputs for limit in (7, -7))
    check(backend, [x.clone() for x in inputs], **GPT_OSS)


@pytest.mark.parametrize("option", [{"alpha": -2}, {"limit": np.float32(0.5)}, {"offset": 3}], ids=str)
def test_each_option_alone(backend, option):
    check(backend, [normal(backend, (9, 264), torch.bfloat16, 3) for _ in range(2)], **option)


def test_an_endless_limit_is_none():
    gate, up = np.array([[1.0, 1e300], [2.0, 3.0]])
    np.testing.assert_array_equal(ca.swiglu(gate, up, limit=math.inf), ca.swiglu(gate, up))


def test_infinities_are_clamped_and_nan_is_not(backend):
    gate = torch.tensor([math.inf, 7, 7, math.nan, 7, 7, 7, 7], dtype=torch.bfloat16)
    up = torch.tensor([7, math.inf, -math.inf, 7, math.nan, 7, 7, 7], dtype=torch.bfloat16)
    out, pullback = ca.vjp(ca.swiglu, backend(gate), backend(up), **GPT_OSS)
    exact, expected = torch.func.vjp(lambda *x: formula(*x, **GPT_OSS), gate.float(), up.float())
    found = backend.tensor(out), *backend.call(pullback, torch.ones_like(gate))
    for actual, wanted in zip(found, (exact, *expected(torch.ones(8))), strict=True):
        torch.testing.assert_close(actual.cpu(), wanted.bfloat16(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_interleaved_columns_are_gpt_osss(kind, dtype):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    experts = gpt_oss.GptOssExperts(gpt_oss.GptOssConfig(hidden_size=2, intermediate_size=2))
    fused = normal(kind, (5, 2 * 1032), dtype, 5)

    def plain(gate, up):
        return experts._apply_gate(torch.stack([gate, up], -1).flatten(-2))

    check(kind, [fused[:, ::2], fused[:, 1::2]], plain, alpha=experts.alpha, limit=experts.limit, offset=1)


def test_every_other_column_ignores_its_neighbours_and_is_written_in_place(backend):
    fused = normal(backend, (2, 5, 2 * 264), torch.bfloat16, 5)
    fused[0, :, ::2] = fused[1, :, 1::2] = math.nan
    gate, up = fused[0, :, 1::2], fused[1, :, ::2]
    out = backend.call(ca.swiglu, gate, up, **GPT_OSS)
    assert_rounded(out, formula(gate.double(), up.double(), **GPT_OSS), 64)
    backend.call(ca.swiglu, gate, up, out=gate, **GPT_OSS)
    assert torch.equal(gate, out) and fused.isnan().sum() == fused.numel() // 2


@settings(max_examples=60)
@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([1, 2, 6, 8, 64]), st.sampled_from(["f2", "f4"]))
def test_vectors_over_interleaved_columns_are_aligned(start, padding, columns, dtype):
    fused = fake((3, 16 + 2 * columns + padding), dtype)[:, start : start + 2 * columns]
    [launch] = plan(ca.swiglu, fused[:, ::2], fused[:, 1::2]).launches
    macros, size = dict(launch.kernel.macros), np.dtype(dtype).itemsize
    width = macros["WIDTH"]
    if start * size % 16 == padding * size % 16 == columns % 8 == 0:
        assert 2 * width * size == 16
    assert (macros["EVEN"], macros["ODD"]) == ((0, 0) if width == 1 else (2, 1) if start % 2 else (1, 2))
    for i in range(2 if width > 1 else 0):
        first = start + i - (macros["ODD"] >> i & 1)
        assert first % (2 * width) == (16 + 2 * columns + padding) % (2 * width) == columns % width == 0


@settings(max_examples=20)
@given(st.floats(-3, 3), st.none() | st.floats(0.1, 4), st.floats(-2, 2), st.integers(1, 2))
def test_any_options_on_numpy(alpha, limit, offset, factors):
    inputs = [normal(KINDS["numpy"], (3, 20), torch.float64, 2) for _ in range(1 + factors)]
    check(KINDS["numpy"], [x.clone() for x in inputs], alpha=alpha, limit=limit, offset=offset)


@pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torchs_compiler(torch_kind, dynamic):
    def model(function, x, alpha):
        return function(x[:, ::2], x[:, 1::2], alpha=alpha, limit=1.5, offset=1) + function(x, x)[:, :8]

    x = normal(torch_kind, (5, 16)).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for alpha in (1.0, 1.7):
        outs = compiled(ca.swiglu, x, alpha), model(formula, x, alpha)
        torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), x)] for out in outs))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"alpha": math.nan}, ValueError, "alpha is nan"),
        ({"alpha": None}, TypeError, "alpha must be a number"),
        ({"limit": 0}, ValueError, "limit is 0.*None for no limit"),
        ({"limit": -math.inf}, ValueError, "limit is -inf"),
        ({"limit": (-7, 7)}, TypeError, "limit must be a number"),
        ({"offset": np.ones(2)}, TypeError, "offset must be a number"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ca.swiglu(np.ones(2), np.ones(2), **options)


@pytest.mark.parametrize(("arch", "dtype"), [(75, "float32"), (80, "float64"), (90, "bfloat16")])
def test_compiles(arch, dtype):
    x = fake((64, 512), dtype)
    with FakeGpu(arch) as gpu:
        out, pullback = ca.vjp(ca.swiglu, x[:, ::2], x[:, 1::2], **GPT_OSS)
        pullback(out)
    assert len(gpu.programs) == 2
    for program in gpu.programs:
        assert_compiles(program)
