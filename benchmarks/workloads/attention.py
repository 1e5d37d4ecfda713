"""Attention workloads: dense, ragged and paged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import cupyattn as ca
from benchmarks.harness import timing, yardsticks
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run, Workload, spread

from . import peers

ALL_TRUE, DEFAULT = "all-true", "default"
_WIDE_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-12}  # rounding one operand to TF32 costs 2e-4


@dataclass(frozen=True)
class Attention(Workload):
    """Its inputs `q`, `k` and `v` are packed, ``(tokens, heads, dim)``; paged rows also have caches."""

    lengths: tuple[tuple[int, int], ...]  # each sequence's queries and keys
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    dim_v: int | None = None
    causal: bool = False
    softcap: float | None = None
    window: int | None = None  # how far a query sees to its left; it sees nothing to its right
    bias: bool = False
    mask: bool = False
    page_size: int | None = None  # divides every number of keys
    table_keys: int = 0  # the page table's capacity, if more than it needs
    dtype: torch.dtype = torch.bfloat16
    invariant: bool = False
    dropout: float = 0.0

    sampled_rows = 12

    @property
    def sizes(self) -> str:
        runs = [(len(list(same)), q, kv) for (q, kv), same in itertools.groupby(self.lengths)]
        sizes = " + ".join(f"{n} x {kv if q in (1, kv) else (q, kv)}" for n, q, kv in runs)
        return sizes if len(runs) < 4 else f"{len(self.lengths)} ragged"

    @property
    def name(self) -> str:
        parts = [
            self.sizes,
            f"{self.heads}/{self.kv_heads}",
            f"d {self.dim}" + (f"/{self.dim_v}" if self.dim_v else ""),
            *(option for option in ("causal", "softcap", "bias", "mask") if getattr(self, option)),
            self.window and f"window {self.window}",
            self.page_size and f"pages of {self.page_size}",
            self.table_keys and f"table for {self.table_keys}",
            self.dtype != torch.bfloat16 and str(self.dtype).removeprefix("torch."),
            self.invariant and "invariant",
        ]
        return ", ".join(filter(None, parts))

    @property
    def q_lens(self) -> list[int]:
        return [q for q, _ in self.lengths]

    @property
    def kv_lens(self) -> list[int]:
        return [kv for _, kv in self.lengths]

    @property
    def uniform(self) -> bool:
        return len(set(self.lengths)) == 1

    @property
    def tolerance(self) -> float:
        return _WIDE_TOLERANCES.get(self.dtype, Workload.tolerance)

    def options(self, x: Inputs) -> dict[str, Any]:
        window = None if self.window is None else (self.window, 0)
        plain = {name: getattr(self, name) for name in ("causal", "softcap", "invariant")}
        dropout = {"dropout": self.dropout, "seed": 0} if self.dropout else {}
        return {**plain, **dropout, "window": window, "bias": x.bias, "mask": x.mask}

    @property
    def visible_pairs(self) -> int:
        """Of a query and a key, over all heads. Those that a random mask hides count too."""
        if not self.causal and self.window is None:
            return self.heads * sum(q * kv for q, kv in self.lengths)
        seen = np.concatenate([np.arange(kv - q, kv) + 1 for q, kv in self.lengths])
        return self.heads * int((seen if self.window is None else seen.clip(max=self.window + 1)).sum())

    @property
    def flops(self) -> int:
        return 2 * (self.dim + (self.dim_v or self.dim)) * self.visible_pairs

    @property
    def visible_keys(self) -> int:
        return sum(kv if self.window is None else min(kv, q + self.window) for q, kv in self.lengths)

    @property
    def query_bytes(self) -> int:
        """Of one head's query and output."""
        return (self.dim + (self.dim_v or self.dim)) * self.dtype.itemsize

    @property
    def key_bytes(self) -> int:
        """Of one head's key and value."""
        return self.query_bytes

    @property
    def nbytes(self) -> int:
        queries, keys = sum(self.q_lens) * self.heads, self.visible_keys * self.kv_heads
        return queries * self.query_bytes + keys * self.key_bytes

    def rate(self, microseconds: float) -> str:
        if max(self.q_lens) <= 16:
            return super().rate(microseconds)
        return f"{self.flops / microseconds / 1e6:.0f} TFLOP/s"

    def contenders(self) -> Contenders:
        default = {DEFAULT: type(self).default} if self.invariant else {}
        return {OURS: type(self).ours, **default, **peers.for_attention(self), "floor": type(self).floor}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = Inputs(**vars(first)) if first else self.indices(draw)
        queries, keys = sum(self.q_lens), sum(self.kv_lens)
        x.q = draw.normal(queries, self.heads, self.dim, dtype=self.dtype)
        x.k = draw.normal(keys, self.kv_heads, self.dim, dtype=self.dtype)
        x.v = draw.normal(keys, self.kv_heads, self.dim_v or self.dim, dtype=self.dtype)
        if self.page_size:
            x.k_cache, x.v_cache = (t.unflatten(0, (-1, self.page_size))[x.page_contents] for t in (x.k, x.v))
        return x

    def indices(self, draw: Draw) -> Inputs:
        batch, (queries, keys) = len(self.lengths), self.lengths[0]
        x = Inputs(
            q_offsets=draw.integers(offsets(self.q_lens)),
            kv_offsets=draw.integers(offsets(self.kv_lens)),
            kv_lens=draw.integers(self.kv_lens),
            bias=draw.normal(1, self.heads, queries, keys, dtype=self.dtype) if self.bias else None,
            mask=draw.chance(0.5, batch, 1, queries, keys) if self.mask else None,
        )
        if self.page_size:
            x.page_contents = draw.shuffled(sum(self.kv_lens) // self.page_size)
            x.pages = x.page_contents.argsort().int()  # every sequence's pages, end to end
            starts = torch.arange(0, max(self.table_keys, *self.kv_lens), self.page_size, device=draw.device)
            used = starts < x.kv_lens[:, None]
            x.page_table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, x.pages)
        return x

    def batched(self, *packed: torch.Tensor) -> list[torch.Tensor]:
        """Views with a batch axis, of a uniform batch."""
        return [tensor.unflatten(0, (len(self.lengths), -1)) for tensor in packed]

    def ours(self, first: Inputs) -> Run:
        def run(x: Inputs) -> torch.Tensor:
            if self.page_size:
                q, q_offsets = (
                    (*self.batched(x.q), None) if len(set(self.q_lens)) == 1 else (x.q, x.q_offsets)
                )
                cache = (x.k_cache, x.v_cache, x.page_table, x.kv_lens)
                return ca.paged_attention(q, *cache, q_offsets=q_offsets, **self.options(x))
            if self.uniform:
                return ca.attention(*self.batched(x.q, x.k, x.v), **self.options(x))
            return ca.varlen_attention(x.q, x.k, x.v, x.q_offsets, x.kv_offsets, **self.options(x))

        return run

    def default(self, first: Inputs) -> Run:
        return replace(self, invariant=False).ours(first)

    def floor(self, first: Inputs) -> Run:
        keys = self.visible_keys
        return lambda x: yardsticks.read(x.k[:keys], x.v[:keys])

    def sample(self, result: torch.Tensor) -> torch.Tensor:
        packed, starts = result.flatten(0, -3), offsets(self.q_lens)
        return torch.cat([packed[[starts[b] + r for r in rows], head] for b, rows, head in self._samples()])

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        q_starts, kv_starts, outs = offsets(self.q_lens), offsets(self.kv_lens), []
        for b, row_list, head in self._samples():
            rows = torch.tensor(row_list, device=inputs.q.device)
            kv = slice(kv_starts[b], kv_starts[b + 1]), head // (self.heads // self.kv_heads)
            operands = inputs.q[q_starts[b] + rows, head], inputs.k[kv], inputs.v[kv]
            outs.append(self.attend(inputs, contender, b, head, rows, *(t.double() for t in operands)))
        return torch.cat(outs)

    def attend(
        self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor, *operands: torch.Tensor
    ) -> torch.Tensor:
        """Attention written out, for some rows of one head: on their queries, the keys and the values."""
        (q_len, kv_len), (q, k, v) = self.lengths[b], operands
        scores = self.modified(x, b, head, rows, q @ k.T * self.dim**-0.5)
        distance = (kv_len - q_len + rows)[:, None] - torch.arange(kv_len, device=rows.device)
        if self.causal or self.window is not None:
            scores.masked_fill_((distance < 0) | (distance > (self.window or kv_len)), -torch.inf)
        if (allowed := self.allowed(x, contender, b, head, rows)) is not None:
            scores.masked_fill_(~allowed, -torch.inf)
        return scores.softmax(-1) @ v

    def modified(
        self, x: Inputs, b: int, head: int, rows: torch.Tensor, scores: torch.Tensor
    ) -> torch.Tensor:
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        return scores + x.bias[0, head, rows] if self.bias else scores

    def allowed(
        self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor
    ) -> torch.Tensor | None:
        """Which keys these rows may see, positions aside; None for all."""
        return x.mask[b, 0, rows] if self.mask else None

    def _samples(self) -> Iterator[tuple[int, list[int], int]]:
        for b, head in itertools.product(spread(len(self.lengths), 3), spread(self.heads, 3)):
            yield b, spread(self.lengths[b][0], self.sampled_rows), head


@dataclass(frozen=True)
class HiddenTiles(Attention):
    """A block-diagonal mask, rated against ourselves with one that hides nothing."""

    mask: bool = True
    blocks: int = 8

    @property
    def name(self) -> str:
        return f"{super().name} of {self.blocks} diagonal blocks"

    @property
    def visible_pairs(self) -> int:
        return super().visible_pairs // self.blocks

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, ALL_TRUE: type(self).all_true}

    def indices(self, draw: Draw) -> Inputs:
        x, length = super().indices(draw), self.kv_lens[0]
        block = torch.arange(length, device=draw.device) * self.blocks // length
        x.mask[:] = block[:, None] == block
        return x

    def all_true(self, first: Inputs) -> Run:
        run, mask = self.ours(first), torch.ones_like(first.mask)
        return lambda x: run(Inputs(**vars(x) | {"mask": mask}))

    def allowed(
        self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor
    ) -> torch.Tensor | None:
        return None if contender == ALL_TRUE else super().allowed(x, contender, b, head, rows)


@dataclass(frozen=True)
class Uneven(Attention):
    """Rated against ourselves on the same number of tiles: bfloat16, with lengths rounded up to 128."""

    def contenders(self) -> Contenders:
        return {OURS: Attention.ours, "whole-tiles": Attention.ours}

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        lengths = tuple((-(-q // 128) * 128, -(-kv // 128) * 128) for q, kv in self.lengths)
        rows = {OURS: self, "whole-tiles": replace(self, lengths=lengths, dtype=torch.bfloat16)}
        builders = {
            name: row.builders(row.input_sets(), {OURS: Attention.ours})[OURS] for name, row in rows.items()
        }
        return timing.race(builders, method), {}


def offsets(lengths: list[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]
