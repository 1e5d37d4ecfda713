"""Wide dtypes, float8 caches, large head dims, and the kernels of other cards."""

import pytest
import torch

import cupyattn as ca
from tests.support.cases import FLOAT8, MEDIUM, Case, check, every_form, sparse_forms
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS

MIXED = [(150, 200), (1, 700), (3, 40), (0, 5)]


def cached_forms(**settings):
    return [case for case in every_form(**settings) if "paged" in case.form or case.form == "tokens"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_keep_their_accuracy(backend, dtype):
    options = {"dtype": dtype, "causal": True, "sinks": True}
    check(backend, *every_form(**options), *sparse_forms(**options))


def test_every_head_dim_on_numpy():
    dims = [(dim, 513 - dim) for dim in range(1, 513, 7)]
    check(KINDS["numpy"], *[Case("dense", [(3, 9)], dim=dim, value_dim=value_dim) for dim, value_dim in dims])


@pytest.mark.parametrize(("dim", "value_dim"), [(512, 512), (257, 9)])
def test_head_dims_past_256(backend, dim, value_dim):
    check(backend, Case("ragged", MIXED, dim=dim, value_dim=value_dim, causal=True, layouts=("sliced",) * 4))


@pytest.mark.parametrize(("dim", "value_dim", "name"), [(577, 64, "q"), (64, 513, "v")])
def test_head_dims_past_the_limit_of_a_gpu(dim, value_dim, name):
    q, v = fake((1, 4, 2, dim)), fake((1, 4, 2, value_dim))
    with pytest.raises(ValueError, match=f"{name} has head dim {max(dim, value_dim)}, .* 576 .* 512"):
        plan(ca.attention, q, q, v)


@pytest.mark.parametrize("scales", ["none", "number", "h", "bh"])
def test_float8_caches(backend, scales):
    check(backend, *cached_forms(float8=scales, window=(250, 0), sinks=True, heads=(6, 2), **MEDIUM))


def test_float8_scales_come_before_the_cap_and_the_bias(backend):
    options = {"float8": "bh", "softcap": 3.0, "alibi_slopes": "h", "bias": "bk", "page_size": 5}
    check(backend, Case("paged", [(3, 300), (3, 20)], dtype=torch.float32, dim=40, value_dim=24, **options))


def test_every_float8_value_is_read_exactly(kind):
    """Each sequence has one key, so its output is that key's value. Two of the 256 codes are NaN."""
    codes = torch.arange(256, device=kind.device).to(torch.uint8)
    v = codes.masked_fill(codes % 128 == 127, 0).view(FLOAT8).reshape(2, 1, 128)
    q = torch.zeros(2, 1, 128, dtype=MEDIUM["dtype"], device=kind.device)
    for scale in (0.5, [0.5], torch.tensor(0.5, device=kind.device)):
        out = kind.call(ca.token_attention, q, v, v, [[0], [1]], [1, 1], v_scale=scale)
        assert torch.equal(out.float(), v.float() / 2)
