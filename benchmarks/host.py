"""Python's time for one small call, beside that of torch's attention on fixed tensors."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

import cupyattn as ca
from cupyattn import dispatch

from . import timing
from .attention import Attention
from .workload import OURS, Contenders, Inputs, Workload

_CALLS = 128
_PREFILL = Attention(((128, 128),), heads=8, kv_heads=8)
_DECODE = Attention(((1, 128),), heads=8, kv_heads=8, page_size=16)


@dataclass(frozen=True)
class Host(Workload):
    kind: str  # "CuPy" or "torch"
    paged: bool = False
    changing: bool = False  # every call has other pointers, and a length that no earlier call had

    @property
    def name(self) -> str:
        function = "paged_attention" if self.paged else "attention"
        return f"{function}, {self.kind}" + ", changing lengths and pointers" * self.changing

    def rate(self, microseconds: float) -> str:
        return ""

    def contenders(self) -> Contenders:
        """Here they are builders of calls, so that no wrapper is timed."""
        return {OURS: self.ours, "SDPA": self.sdpa}

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        if self.changing and not self.paged:  # or each turn would meet the lengths of the one before
            return timing.race_on_host(contenders, method, before_turn=dispatch.forget_plans), {}
        return timing.race_on_host(contenders, method), {}

    def ours(self, device: str = "cuda") -> list[timing.Call]:
        work, function = (_DECODE, ca.paged_attention) if self.paged else (_PREFILL, ca.attention)
        sets = work.input_sets(device, _CALLS if self.changing else 1)
        calls = [functools.partial(function, *self._arguments(x, 128 - i)) for i, x in enumerate(sets)]
        work.check(OURS, lambda x: ca.to_torch(calls[0]()) if self.kind == "CuPy" else calls[0](), sets[0])
        return calls * (_CALLS // len(calls))

    def sdpa(self, device: str = "cuda") -> list[timing.Call]:
        [x] = _PREFILL.input_sets(device, 1)
        tensors = (tensor[None].transpose(1, 2) for tensor in (x.q, x.k, x.v))
        call = functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors)
        _PREFILL.check("SDPA", lambda x: call().transpose(1, 2), x)
        return [call] * _CALLS

    def _arguments(self, x: Inputs, keys: int) -> list[Any]:
        if self.paged:
            tensors = [
                x.q[None],
                x.k_cache,
                x.v_cache,
                x.page_table.clone(),
                torch.full_like(x.kv_lens, keys),
            ]
        else:
            tensors = [x.q[None], x.k[None, :keys], x.v[None, :keys]]
        return [ca.from_torch(tensor) for tensor in tensors] if self.kind == "CuPy" else tensors
