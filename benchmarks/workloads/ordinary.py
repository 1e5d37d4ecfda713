"""The calls that people make to `scaled_dot_product_attention`, and a seeded generator of them."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace
from typing import Any

import torch

from benchmarks.harness import timing, yardsticks
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs

from .attention import Attention
from .training import Training


@dataclass(frozen=True)
class Ordinary(Attention):
    padding: bool = False  # a mask hides up to half of each sequence's keys, at its end

    @property
    def name(self) -> str:
        return super().name + ", padding" * self.padding + ", dropout" * bool(self.dropout)

    def indices(self, draw: Draw) -> Inputs:
        x, keys = super().indices(draw), self.kv_lens[0]
        if self.padding:
            lengths = keys - torch.randint(keys // 2, (len(self.lengths), 1, 1, 1), **draw.source)
            x.mask = torch.arange(keys, device=draw.device) < lengths
        return x

    def allowed(
        self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor
    ) -> torch.Tensor | None:
        return x.mask[b, 0] if self.padding else super().allowed(x, contender, b, head, rows)

    def builders(self, sets: list[Inputs], contenders: Contenders) -> timing.Builders:
        """Each library drops other weights, so the check is made without dropout."""
        if not self.dropout:
            return super().builders(sets, contenders)
        checked = replace(self, dropout=0.0).builders(sets[:1], contenders)

        def build(name: str) -> list[timing.Call]:
            checked[name]()
            run = contenders[name](self, sets[0])
            run(sets[0])
            return [lambda x=x: run(x) for x in sets]

        return {name: lambda name=name: build(name) for name in contenders}


@dataclass(frozen=True)
class OrdinaryTraining(Ordinary, Training):
    """A bias is learned."""

    @property
    def name(self) -> str:
        return f"{super().name}, training"


@dataclass(frozen=True)
class Short(Ordinary):
    """Rated against a copy of as many bytes, which is the limit at such lengths."""

    def contenders(self) -> Contenders:
        return {**super().contenders(), "copy": yardsticks.copy}


@dataclass(frozen=True)
class OddRows(Ordinary):
    """Rated against ourselves at the next head dim whose rows are whole pieces of 16 bytes."""

    def contenders(self) -> Contenders:
        return dict.fromkeys((OURS, "aligned"), super().contenders()[OURS])

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        rows = {OURS: self, "aligned": replace(self, dim=-(-self.dim // 8) * 8)}
        builders = {
            name: row.builders(row.input_sets(), {OURS: contenders[OURS]})[OURS] for name, row in rows.items()
        }
        return timing.race(builders, method), {}


@dataclass(frozen=True)
class OddRowsTraining(OddRows, OrdinaryTraining):
    pass


def both(batch: int, queries: int, keys: int, heads: int, dim: int, **options: Any) -> list[Ordinary]:
    lengths = ((queries, keys),) * batch
    return [kind(lengths, heads, heads, dim, **options) for kind in (Ordinary, OrdinaryTraining)]


EVERYDAY = [
    *both(8192, 49, 49, 3, 32, bias=True),
    *both(64, 197, 197, 12, 64, bias=True),
    *both(32, 512, 512, 12, 64, padding=True, dropout=0.1),
    *both(4, 2048, 2048, 16, 128, mask=True),
    *both(8, 4096, 77, 8, 40),
    *both(4096, 16, 16, 8, 64),
    *both(64, 256, 256, 16, 72),
    *both(1, 8192, 8192, 1, 512),
    *both(8, 1024, 1024, 8, 64, dtype=torch.float32),
]

SHORT = [
    *(Short(((n, n),) * (65536 // n), 8, 8, 64) for n in (16, 32, 64)),
    Short(((64, 64),) * 512, 8, 8, 128),
    Short(((49, 49),) * 8192, 3, 3, 32, bias=True),
    Short(tuple((n, n) for n in random.Random(0).choices(range(16, 65), k=2048)), 8, 8, 64),
]
ODD_ROWS = [
    kind(((n, n),) * (16384 // n), 16, 16, 100)
    for n in (64, 256, 1024, 4096)
    for kind in (OddRows, OddRowsTraining)
]


def draw_calls(seed: int, count: int = 60) -> list[Ordinary]:
    """Different calls, the same for the same seed."""
    source, calls = random.Random(seed), {}
    while len(calls) < count:
        call = _draw_call(source)
        calls[call.name] = call
    return list(calls.values())


def _draw_call(source: random.Random) -> Ordinary:
    keys = 2 ** source.randint(4, 12) if source.random() < 0.5 else int(2 ** source.uniform(4, 12)) | 1
    option = source.choice([{}, {"causal": True}, {"bias": True}, {"padding": True}, {"dropout": 0.1}])
    # With other numbers of queries, torch's causal mask has another corner than ours.
    queries = keys if "causal" in option or source.random() < 0.7 else source.choice([32, 300, 1024])
    batch = math.ceil(2 ** source.randint(12, 15) / max(queries, keys))
    heads = source.choice([4, 8, 12, 16])
    kv_heads = heads // source.choice([1, 1, 1, 2, 4])
    dim = source.choice([32, 40, 48, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256])
    kind = source.choice([Ordinary, OrdinaryTraining])
    return kind(((queries, keys),) * batch, heads, kv_heads, dim, **option)


DRAWN = draw_calls(0)  # `--seed` refills it
