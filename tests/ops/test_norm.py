import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.rowwise import (
    LAYOUTS,
    assert_rounded,
    backwards,
    captured,
    every_dtype,
    laid_out,
    large,
    normal,
)


def assert_normalised(out, x, weight, eps=1e-6):
    assert out.dtype == x.dtype
    x = x.double()
    exact = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()
    assert_rounded(out, exact, exact.abs())


@every_dtype
@pytest.mark.parametrize("columns", [8, 128, 1000, 5120, 40000])
def test_matches_float64(backend, dtype, columns):
    x = normal(backend, (5, columns), dtype) * 2 ** torch.arange(5, device=backend.device)[:, None]
    weight = normal(backend, (columns,), dtype)
    assert_normalised(backend.call(ca.rms_norm, x, weight, eps=0.25), x, weight, 0.25)


def test_float32_weights_for_each_head(kind):
    x, weight = normal(kind, (7, 3, 128), torch.bfloat16), normal(kind, (3, 128))
    assert_normalised(kind.call(ca.rms_norm, x, weight), x, weight)


def test_weights_of_another_dtype(backend):
    x, weight = torch.tensor([1.0, 7.0]), torch.tensor([5.0, 10.0], dtype=torch.bfloat16)
    torch.testing.assert_close(backend.call(ca.rms_norm, x, weight, eps=0).cpu(), torch.tensor([1.0, 14.0]))
    for own, other in ((torch.bfloat16, torch.float64), (torch.float64, torch.float16)):
        x, weight = normal(backend, (5, 128), own), normal(backend, (128,), other)
        assert_normalised(backend.call(ca.rms_norm, x, weight), x, weight)


def test_offset_is_gemmas(backend):
    gemma3 = pytest.importorskip("transformers.models.gemma3.modeling_gemma3")
    module = gemma3.Gemma3RMSNorm(256).to(backend.device, torch.bfloat16).requires_grad_(False)
    x, weight = normal(backend, (64, 256), torch.bfloat16), module.weight.normal_(std=0.02).data
    out = backend.call(ca.rms_norm, x, weight, offset=1)
    assert_normalised(out, x, 1 + weight.double())
    assert (out != module(x)).float().mean() < 0.001  # rounding 1 + weight first would change a quarter


def test_rows_of_zeros_huge_values_and_nan_keep_to_themselves(backend):
    x = torch.tensor([0, 6e4, math.nan, -1], dtype=torch.float16)[:, None].repeat(1, 16)
    out = backend.call(ca.rms_norm, x, torch.ones(16, dtype=torch.float16)).cpu()
    torch.testing.assert_close(out, x.clamp(max=1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("columns", [64, 20000])
def test_in_place(kind, columns):
    x, weight = normal(kind, (9, columns), torch.float16), normal(kind, (columns,), torch.float16)
    before, array = x.clone(), kind(x)
    assert ca.rms_norm(array, kind(weight), out=array) is array
    assert_normalised(x, before, weight)


def test_reversed_axes(backend):
    x, weight = normal(backend, (5, 48), torch.float16), normal(backend, (48,), torch.float16)
    assert_normalised(
        backend.tensor(ca.rms_norm(backwards(backend, x), backwards(backend, weight))), x, weight
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_no_elements(backend, shape):
    assert backend.call(ca.rms_norm, normal(backend, shape), normal(backend, shape[1:])).shape == shape


@settings(max_examples=25)
@given(st.data(), st.lists(st.integers(1, 5), max_size=3), st.sampled_from([1, 3, 8, 40, 1032, 4099]))
def test_any_shape_and_layout(backend, data, leading, columns):
    x, weight, out = (
        laid_out(normal(backend, shape, torch.float16), data.draw(st.sampled_from(LAYOUTS)))
        for shape in ((*leading, columns), (columns,), (*leading, columns))
    )
    backend.call(ca.rms_norm, x, weight, out=out)
    assert_normalised(out, x, weight)


X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X, np.ones(3, np.float32)), {}, ValueError, "weight has shape"),
        ((X, np.ones(1, np.float32)), {}, ValueError, "weight has shape"),
        ((X, np.ones((3, 4), np.float32)), {}, ValueError, "weight has shape"),
        ((X, np.ones(4, int)), {}, TypeError, "weight has dtype int64"),
        ((np.ones(()), np.ones(())), {}, ValueError, "x has shape"),
        ((X, X[0]), {"eps": -1}, ValueError, "eps is -1"),
        ((X, X[0]), {"eps": math.nan}, ValueError, "eps is nan"),
        ((X, X[0]), {"eps": None}, TypeError, "eps must be a number"),
        ((X, X[0]), {"out": X}, ValueError, "out shares memory with weight"),
        ((X, X[0]), {"offset": math.inf}, ValueError, "offset is inf"),
        ((X, X[0]), {"offset": None}, TypeError, "offset must be a number"),
        ((X, X[0]), {"residual": 1.0}, TypeError, "residual must be a CuPy"),
        ((X, X[0]), {"residual": X.astype(int)}, TypeError, "residual has dtype int64"),
        ((X, X[0]), {"residual": X[:, :1]}, ValueError, "residual has shape"),
        ((X[0], X[0]), {"residual": X}, ValueError, "residual has shape"),
        ((X, X[0]), {"residual": X, "out": X}, TypeError, "out must be a pair"),
        ((X, X[0]), {"out": (X, X)}, TypeError, "out must be a CuPy"),
        ((X, X[0] + 0), {"residual": X, "out": (X, X)}, ValueError, r"out\[.\] shares memory with out"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        ca.rms_norm(*args, **options)


@pytest.mark.gpu
def test_graph_replays_on_new_values():
    x, weight = (normal(KINDS["torch_cuda"], shape, torch.bfloat16) for shape in ((33, 4096), (4096,)))
    graph, out = captured(lambda: ca.rms_norm(x, weight))
    x.normal_()
    graph.replay()
    assert_normalised(out, x, weight)


@large
def test_past_2_to_the_31_elements():
    x = torch.randn(524289, 4096, dtype=torch.float16, device="cuda")
    weight, samples = x[0].clone(), [0, 262144, 524287, 524288]
    before = x[samples]
    assert_normalised(ca.rms_norm(x, weight, out=x)[samples], before, weight)


@pytest.mark.parametrize(
    ("arch", "dtypes"),
    list(zip(ARCHS, [("bfloat16", "float32"), ("float64",) * 2, ("float32",) * 2] * 2, strict=False)),
)
def test_compiles(arch, dtypes):
    assert_compiles(plan(ca.rms_norm, fake((64, 4096), dtypes[0]), fake((4096,), dtypes[1]), arch=arch))
