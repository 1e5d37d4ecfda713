"""The fixed-point sums behind repeatable sparse gradients: accuracy, range, inf and NaN."""

import math

import pytest
import torch

import cupyattn as ca
from tests.support.cases import Case, Inputs
from tests.support.gradient_cases import check_gradients, differentiate
from tests.support.kinds import KINDS
from tests.support.sparse_lists import Lists

CUPY = KINDS["cupy"]
pytestmark = pytest.mark.gpu
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)


def key_gradients(arguments, d_out):
    return differentiate(CUPY, ca.sparse_attention, {**arguments, "out": None}, ("k", "v"))[1](d_out)


def packed(dtype):
    """Three sequences of 150 queries and 200 keys, and an incoming gradient."""
    options = {"dtype": dtype, "invariant": True, "return_lse": False, "spare_rows": (0, 0)}
    arguments = Inputs(
        Case("ragged", [(150, 200)] * 3, lists=Lists(full=True), **options), CUPY.device
    ).arguments
    return arguments, torch.randn_like(arguments["q"])


@each_dtype
def test_they_are_as_accurate_as_their_type(dtype):
    options = {"dtype": dtype, "invariant": True, "lists": Lists("different", 9, 200)}
    check_gradients(
        CUPY,
        Case("dense", [(700, 300)] * 2, heads=(6, 2), causal=True, **options),
        Case("dense", [(3, 5000)], heads=(1, 1), **options),
        Case("ragged", [(70, 333), (0, 9), (5, 0), (129, 64)], spare_rows=(5, 70), **options),
    )


@pytest.mark.parametrize("arch", [75, 86])
def test_with_every_option_and_odd_rows(force_arch, arch):
    force_arch(arch)
    options = {"softcap": 4.0, "alibi_slopes": "h", "sinks": True, "invariant": True}
    layouts = "shifted", "odd_rows", "dim_first", "spaced"
    check_gradients(
        CUPY, Case("dense", [(130, 200)], dim=75, value_dim=9, lists=Lists(), layouts=layouts, **options)
    )


@each_dtype
def test_each_sequence_has_a_range_of_its_own(dtype):
    arguments, d_out = packed(dtype)
    factors = d_out.new_tensor([2.0**80, 2.0**-20, 1])[:, None]
    scaled = key_gradients(arguments, (d_out.view(3, -1) * factors).view_as(d_out))
    for actual, plain in zip(scaled, key_gradients(arguments, d_out), strict=True):
        assert plain.any() and torch.equal(actual.view(3, -1), plain.view(3, -1) * factors)


@each_dtype
def test_one_key_can_take_every_querys_whole_weight(dtype):
    """With one column of dO, and all of one sign, dV meets its bound."""
    q = torch.ones(1, 4096, 4, 64, dtype=dtype, device=CUPY.device)
    k, d_out = q[:, :9, :1].clone(), torch.zeros_like(q)
    d_out[..., 5] = 1 - 2**-8
    ones = torch.ones(1, 4, 64, 1, dtype=torch.int32, device=CUPY.device)
    index = ca.SparseIndex(0 * ones[..., 0], ones, ones[..., 0], 7 * ones)
    _, d_v = key_gradients({"q": 0 * q, "k": k, "v": k, "index": index, "invariant": True}, d_out)
    expected = torch.zeros_like(k)
    expected[0, 7, 0, 5] = 4 * 4096 * (1 - 2**-8)
    assert torch.equal(d_v, expected)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@each_dtype
def test_a_gradient_that_is_not_finite_reaches_its_keys_and_no_other_sequence(dtype, value):
    arguments, d_out = packed(dtype)
    good = key_gradients(arguments, d_out)
    d_out[150 + 70, 3, 11] = value
    listed = 200 + arguments["index"].column_index[1, 3, 1]
    for actual, expected in zip(key_gradients(arguments, d_out), good, strict=True):
        assert not actual[listed, 1, 11].isfinite().any()
        assert torch.equal(actual.view(3, -1)[::2], expected.view(3, -1)[::2])
        assert torch.equal(actual[:, 0], expected[:, 0])


@each_dtype
def test_nan_in_v_leaves_the_gradient_of_v_as_it_was(dtype):
    arguments, d_out = packed(dtype)
    _, good = key_gradients(arguments, d_out.fill_(1))
    arguments["v"][200:400, :, 3] = math.nan
    d_k, d_v = key_gradients(arguments, d_out)
    assert d_k[200:400].isnan().any() and torch.equal(d_v, good)


def test_packed_rows_with_no_sequence_at_all():
    x, counts = (
        torch.randn(300, 2, 64, device=CUPY.device).bfloat16(),
        torch.zeros(0, 2, 5, dtype=torch.int32),
    )
    index = ca.SparseIndex(*[counts, counts[..., None]] * 2)
    offsets = torch.zeros(1, dtype=torch.int32)
    arguments = {"q": x, "k": x, "v": x, "index": index, "q_offsets": offsets, "invariant": True}
    assert not any(gradient.any() for gradient in key_gradients(arguments, x))
