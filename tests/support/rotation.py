"""The rotary embedding written out in torch."""

import torch
from einops import rearrange

from .reference import assert_accurate


def random_tables(length, pairs):
    angles = 100 * torch.rand(length, pairs)
    return angles.cos(), angles.sin()


def rotated(x, cos, sin, interleaved=False, dtype=torch.float64):
    """`x` is (..., seq, heads, dim), and the tables broadcast to (..., seq, pairs)."""
    x, cos, sin = (t.to(x.device, dtype) for t in (x, cos[..., None, :], sin[..., None, :]))
    width, features = 2 * cos.shape[-1], "(pair side)" if interleaved else "(side pair)"
    a, b = rearrange(x[..., :width], f"... {features} -> side ... pair", side=2)
    turned = rearrange([a * cos - b * sin, a * sin + b * cos], f"side ... pair -> ... {features}")
    return torch.cat([turned, x[..., width:]], dim=-1)


def assert_rotated(result, x, cos, sin, interleaved=False):
    assert result.dtype == x.dtype
    plain = rotated(x, cos, sin, interleaved, torch.promote_types(x.dtype, torch.float32))
    assert_accurate(result, rotated(x, cos, sin, interleaved), plain.to(x.dtype), "rotary")
