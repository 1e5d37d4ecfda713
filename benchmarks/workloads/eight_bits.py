"""Eight-bit products: on float8 inputs, and on 16-bit inputs that the library quantises."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

import cupyattn as ca
from benchmarks.harness import installed
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run

from .accuracy import Accuracy
from .attention import Attention

SIXTEEN_BITS = "16-bit"
_TOLERANCE = 0.1  # for the worst row; the errors' root mean square is under half of that


def add_float8(work: Attention, x: Inputs) -> None:
    """Rounds q, k and v to `x.float8`, with `x.scales` for each sequence and KV head."""
    x.float8, x.scales = [], []
    for tensor in work.batched(x.q, x.k, x.v):
        by_kv_head = tensor.float().unflatten(2, (work.kv_heads, -1))
        scale = by_kv_head.abs().amax(dim=(1, 3, 4), keepdim=True) / 448
        x.float8.append((by_kv_head / scale).to(torch.float8_e4m3fn).flatten(2, 3))
        x.scales.append(scale.flatten(1))


def ours_in_float8(work: Attention, first: Inputs) -> Run:
    def run(x: Inputs) -> torch.Tensor:
        q_scale, k_scale, v_scale = x.scales
        return ca.attention(*x.float8, causal=work.causal, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    return run


def flash_attention_3_in_float8(work: Attention, first: Inputs) -> Run:
    fa3 = installed.load("FlashAttention-3")

    def run(x: Inputs) -> torch.Tensor:
        scales = dict(zip(("q_descale", "k_descale", "v_descale"), x.scales, strict=True))
        return fa3.flash_attn_func(*x.float8, causal=work.causal, **scales)

    return run


@dataclass(frozen=True)
class Float8Products(Attention):
    """A uniform batch. `q`, `k` and `v` hold what the float8 values stand for."""

    tolerance = _TOLERANCE

    def contenders(self) -> Contenders:
        return {OURS: ours_in_float8, "FA3": flash_attention_3_in_float8}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        add_float8(self, x)
        for name, stored, scale in zip("qkv", x.float8, x.scales, strict=True):
            by_head = scale.repeat_interleave(stored.shape[2] // self.kv_heads, dim=1)
            setattr(x, name, (stored.float() * by_head[:, None, :, None]).flatten(0, 1))
        return x


@dataclass(frozen=True)
class Quantising(Attention):
    """Rated against the same call with no `precision`."""

    tolerance = _TOLERANCE

    def options(self, x: Inputs) -> dict[str, Any]:
        return {**super().options(x), "precision": "8bit"}

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, SIXTEEN_BITS: type(self).sixteen_bits}

    def sixteen_bits(self, first: Inputs) -> Run:
        return Attention(**vars(self)).ours(first)


@dataclass(frozen=True)
class EightBitAccuracy(Accuracy, Quantising):
    """Against the 16-bit inputs, so that rounding them to float8 counts too."""

    data: str = "normal"

    KINDS = "normal", "sharp", "offset keys", "wide channels", "outliers"

    @property
    def name(self) -> str:
        return f"{super().name}, {self.data}"

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, "FA3": flash_attention_3_in_float8, "float8": ours_in_float8}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = Accuracy(self.lengths, self.heads, self.kv_heads, outliers=self.data == "outliers").inputs(
            draw, first
        )
        if self.data == "sharp":
            x.q *= 3
        elif self.data == "offset keys":
            x.k[..., ::16] += 20
        elif self.data == "wide channels":
            x.k[..., ::32] *= 10
            x.v[..., ::32] *= 10
        add_float8(self, x)
        return x
