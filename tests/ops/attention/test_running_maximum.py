"""The kernels' softmax takes other branches as a row's maximum rises, stays negative or grows huge."""

import pytest
import torch

import cupyattn as ca
from tests.support import reference

KEYS = 1500
_PLACE = torch.linspace(0, 1, KEYS)
OFFSETS = {  # added to each key's score; kernels meet the last key first
    "rising": 60 - 60 * _PLACE,
    "rising through zero": 30 - 60 * _PLACE,
    "always negative": -20 - 60 * _PLACE,
    "negative and level": -40 + 0 * _PLACE,
    "falling": 60 * _PLACE,
    "a late spike": 50.0 * (_PLACE == 0),
    "from huge and negative": -3000.0 * (_PLACE > 0.5),
    "to huge": 3000.0 * (_PLACE < 0.5),
}


@pytest.mark.parametrize("queries", [3, 700])
def test_scores_that_drift(kernels, queries):
    for name, offsets in OFFSETS.items():
        q, k, v = (torch.randn(n, 2, 64, device=kernels.device).half() for n in (queries, KEYS, KEYS))
        q[..., 0], k[..., 0] = 8, offsets[:, None]
        q[::2, 0, 0] = 0  # so that ordinary rows share a warp with the others
        out, lse = kernels.call(ca.attention, q, k, v, return_lse=True)
        exact, exact_lse = reference.attention(q, k, v)
        reference.assert_close(out, exact, 6e-3, f"out, {name}")
        reference.assert_close(lse, exact_lse, 1e-5 * (10 + exact_lse.abs()), f"lse, {name}")


@pytest.mark.gpu
def test_huge_products_do_not_overflow_the_weights(gpu_kind):
    q, v = torch.full((300, 1, 64), 6e4).half(), torch.arange(300).half()[:, None, None].expand(-1, 1, 64)
    out = gpu_kind.call(ca.attention, q, q, v.contiguous(), scale=0.3)
    assert (out == 149.5).all()
