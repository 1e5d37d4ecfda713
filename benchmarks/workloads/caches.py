"""Paged decode on smaller caches, and in a graph that outlives its lengths."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.harness import timing, yardsticks
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run

from .attention import Attention

RECAPTURED = "recaptured"


@dataclass(frozen=True)
class Latent(Attention):
    """V is the first `dim_v` features of K, in the same memory."""

    @property
    def name(self) -> str:
        return f"{super().name}, V within K"

    @property
    def key_bytes(self) -> int:
        return self.dim * self.dtype.itemsize

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, "floor": type(self).floor}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        x.v, x.v_cache = x.k[..., : self.dim_v], x.k_cache[..., : self.dim_v]
        return x

    def floor(self, first: Inputs) -> Run:
        return lambda x: yardsticks.read(*x.k_cache.view(2, -1))


@dataclass(frozen=True)
class Float8(Attention):
    """The caches are float8, with a scale for each KV head. `k` and `v` hold what they stand for."""

    @property
    def name(self) -> str:
        return f"{super().name}, float8"

    @property
    def key_bytes(self) -> int:
        return super().key_bytes // self.dtype.itemsize

    def options(self, x: Inputs) -> dict[str, Any]:
        return {**super().options(x), "k_scale": x.k_scale, "v_scale": x.v_scale}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        steps = torch.arange(self.kv_heads, device=draw.device) % 3
        x.k_scale, x.v_scale = 1 / (8 << steps), 1 / (32 >> steps)  # powers of 2 keep `k` and `v` exact
        for name, scale in (("k", x.k_scale), ("v", x.v_scale)):
            factor = scale[:, None].to(self.dtype)
            setattr(x, name, _to_float8(getattr(x, name) / factor).to(self.dtype) * factor)
            setattr(x, f"{name}_cache", _to_float8(getattr(x, f"{name}_cache") / factor))
        return x

    def floor(self, first: Inputs) -> Run:
        return lambda x: yardsticks.read(x.k_cache, x.v_cache)


@dataclass(frozen=True)
class Replay(Attention):
    """Ours is captured at `earlier` lengths; then the lengths and the table are overwritten in place."""

    earlier: tuple[tuple[int, int], ...] = ()  # as many as `lengths`; `table_keys` has room for both

    @property
    def name(self) -> str:
        return f"{replace(self, lengths=self.earlier).sizes} to {super().name}"

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, RECAPTURED: type(self).ours}

    def builders(self, sets: list[Inputs], contenders: Contenders) -> timing.Builders:
        def replayed(name: str) -> timing.Graph:
            first, outs = sets[0], {}
            stale = replace(self, lengths=self.earlier).indices(Draw(str(first.q.device)))
            table, lens = stale.page_table % len(first.k_cache), stale.kv_lens
            run = contenders[name](self, first)

            def call(index: int) -> None:
                outs[index] = run(Inputs(**vars(sets[index]) | {"page_table": table, "kv_lens": lens}))

            call(0)
            graph = timing.Graph([functools.partial(call, index) for index in range(len(sets))])
            table.copy_(first.page_table)
            lens.copy_(first.kv_lens)
            graph.replay()
            self.check(name, lambda x: outs[0], first)
            return graph

        usual = super().builders(sets, contenders)
        return {
            name: usual[name] if name == RECAPTURED else functools.partial(replayed, name) for name in usual
        }


def _to_float8(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float8_e4m3fn)
