"""Python's time for one small call, beside that of torch's attention on fixed tensors."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import cupyattn as ca
from benchmarks.harness import timing
from benchmarks.harness.workload import OURS, Contenders, Inputs, Workload

from .attention import Attention

PLAIN = "plain"
_FUNCTION_LIMIT = 60.0  # microseconds
_PER_TURN = 30
_CALLS = _PER_TURN * (1 + timing.HOST_TURNS * timing.FULL.rounds)
_PREFILL = Attention(((128, 128),), heads=8, kv_heads=8)
_DECODE = Attention(((1, 128),), heads=8, kv_heads=8, page_size=16)


@dataclass(frozen=True)
class Host(Workload):
    kind: str  # "CuPy" or "torch"
    paged: bool = False
    changing: bool = (
        False  # every call has other pointers, and a key length or table width that no earlier call had
    )

    @property
    def name(self) -> str:
        function = "paged_attention" if self.paged else "attention"
        return f"{function}, {self.kind}" + ", changing lengths and pointers" * self.changing

    def rate(self, microseconds: float) -> str:
        return ""

    def contenders(self) -> Contenders:
        """Here they are builders of calls, so that no wrapper is timed."""
        return {OURS: self.ours, "SDPA": self.sdpa}

    def rehearse(self, contenders: Contenders) -> None:
        (_DECODE if self.paged else _PREFILL).rehearse({OURS: Attention.ours})

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        return timing.race_on_host(contenders, method, _PER_TURN), {}

    def ours(self, device: str = "cuda") -> list[timing.Call]:
        work, function = (_DECODE, ca.paged_attention) if self.paged else (_PREFILL, ca.attention)

        def bind(tensors: list[torch.Tensor]) -> timing.Call:
            return functools.partial(
                function,
                *(map(ca.from_torch, tensors) if self.kind == "CuPy" else tensors),
                **self.options(x),
            )

        [x] = work.input_sets(device, 1)
        tensors = [x.k_cache, x.v_cache, x.page_table, x.kv_lens] if self.paged else [x.k[None], x.v[None]]
        call = bind([x.q[None], *tensors])
        work.check(OURS, lambda x: ca.to_torch(call()) if self.kind == "CuPy" else call(), x)
        return (
            [bind(tensors) for tensors in self._changing_arguments(x)] if self.changing else [call] * _CALLS
        )

    def options(self, x: Inputs) -> dict[str, Any]:
        return {}

    def sdpa(self, device: str = "cuda") -> list[timing.Call]:
        [x] = _PREFILL.input_sets(device, 1)
        tensors = (tensor[None].transpose(1, 2) for tensor in (x.q, x.k, x.v))
        call = functools.partial(torch.nn.functional.scaled_dot_product_attention, *tensors)
        _PREFILL.check("SDPA", lambda x: call().transpose(1, 2), x)
        return [call] * _CALLS

    def _changing_arguments(self, x: Inputs) -> Iterator[list[torch.Tensor]]:
        """Windows that slide over larger arrays. Their lengths come in random order."""
        lengths = random.Random(0).sample([n for n in range(16, 17 + _CALLS) if n != len(x.k)], _CALLS)
        kv = (x.k_cache, x.v_cache) if self.paged else (x.k, x.v)
        q, k, v = (t.new_zeros(2 * _CALLS + 128, *t.shape[1:]) for t in (x.q, *kv))
        for i, length in enumerate(lengths):
            queries = q[None, i : i + len(x.q)]
            if self.paged:
                table = torch.nn.functional.pad(x.page_table, (0, length - x.page_table.shape[1]))
                yield [queries, *(t[i : i + len(x.k_cache)] for t in (k, v)), table, x.kv_lens.clone()]
            else:
                yield [queries, *(t[None, i : i + length] for t in (k, v))]


@dataclass(frozen=True)
class HostWithFunctions(Host):
    """Every call traces its functions. These hide and add nothing, so the result is that of a plain call."""

    functions: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{super().name}, {' and '.join(self.functions)}"

    def contenders(self) -> Contenders:
        return {OURS: self.ours, PLAIN: Host(self.kind).ours}

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        results, notes = super().measure(contenders, method)
        return {**results, "limit": _FUNCTION_LIMIT}, notes

    def options(self, x: Inputs) -> dict[str, Any]:
        length = len(x.k)
        zeros = x.q.new_zeros(length, dtype=torch.int32), x.q.new_zeros(_PREFILL.heads, 2 * length)
        document, table = map(ca.from_torch, zeros) if self.kind == "CuPy" else zeros
        functions = {
            "score_mod": lambda score, b, h, i, j: score + table[h, i - j + length],
            "mask_mod": lambda b, h, i, j: (document[i] == document[j]) & (i - j < length),
        }
        return {name: functions[name] for name in self.functions}
