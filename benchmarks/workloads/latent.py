"""Latent attention (MLA) against FlashMLA: on pages, and on the top-k slots that each query lists."""

from __future__ import annotations

from dataclasses import dataclass

import torch

import cupyattn as ca
from benchmarks.harness import installed
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run

from .caches import Latent

FLASH_MLA, BFLOAT16 = "FlashMLA", "bfloat16"


@dataclass(frozen=True)
class PagedLatent(Latent):
    kv_heads: int = 1
    dim: int = 576
    dim_v: int = 512
    causal: bool = True
    page_size: int | None = 64

    def rate(self, microseconds: float) -> str:
        if self.heads * max(self.q_lens) <= 64:
            return super().rate(microseconds)
        return f"{self.flops / microseconds / 1e6:.0f} TFLOP/s"

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, FLASH_MLA: type(self).flash_mla}

    def flash_mla(self, first: Inputs) -> Run:
        """It plans at its first call, which is not timed."""
        flash_mla = installed.load(FLASH_MLA)
        plan = flash_mla.get_mla_metadata()[0]
        return lambda x: flash_mla.flash_mla_with_kvcache(
            *self.batched(x.q), x.k_cache, x.page_table, x.kv_lens, self.dim_v, plan, causal=self.causal
        )[0]


@dataclass(frozen=True)
class Float8Latent(PagedLatent):
    """Rated against ourselves on a bfloat16 cache of the same values."""

    @property
    def name(self) -> str:
        return f"{super().name}, float8"

    @property
    def key_bytes(self) -> int:
        return self.dim

    def contenders(self) -> Contenders:
        return {OURS: type(self).on_float8, BFLOAT16: type(self).ours}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        x.float8_cache = x.k_cache.to(torch.float8_e4m3fn)
        x.k.copy_(x.k.to(torch.float8_e4m3fn))
        x.k_cache.copy_(x.float8_cache)
        return x

    def on_float8(self, first: Inputs) -> Run:
        run = self.ours(first)
        return lambda x: run(
            Inputs(**vars(x) | {"k_cache": x.float8_cache, "v_cache": x.float8_cache[..., : self.dim_v]})
        )


@dataclass(frozen=True)
class TopK(PagedLatent):
    """Each query is a sequence, whose keys are random slots of one pool."""

    causal: bool = False
    page_size: int | None = None
    slots: int = 32768

    @property
    def name(self) -> str:
        return f"{super().name}, of {self.slots} slots"

    @property
    def visible_keys(self) -> int:
        return self.slots

    def rate(self, microseconds: float) -> str:
        return f"{self.flops / microseconds / 1e6:.0f} TFLOP/s"

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = Inputs(**vars(first)) if first else self.indices(draw)
        x.q = draw.normal(len(self.lengths), self.heads, self.dim, dtype=self.dtype)
        x.k = draw.normal(self.slots, 1, self.dim, dtype=self.dtype)
        return x

    def indices(self, draw: Draw) -> Inputs:
        x = super().indices(draw)
        chances = torch.rand(len(self.lengths), self.slots, **draw.source)
        x.table = chances.topk(self.kv_lens[0]).indices.int()
        return x

    def ours(self, first: Inputs) -> Run:
        return lambda x: ca.token_attention(x.q, x.k, x.k[..., : self.dim_v], x.table, x.kv_lens)

    def flash_mla(self, first: Inputs) -> Run:
        flash_mla = installed.load(FLASH_MLA)
        return lambda x: flash_mla.flash_mla_sparse_fwd(x.q, x.k, x.table[:, None], self.dim**-0.5)[0]

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        outs = []
        for b, _, head in self._samples():
            q, k = inputs.q[b, head].double(), inputs.k[inputs.table[b].long(), 0].double()
            outs.append((k @ q * self.dim**-0.5).softmax(0) @ k[:, : self.dim_v])
        return torch.stack(outs)
