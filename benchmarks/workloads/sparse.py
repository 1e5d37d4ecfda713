"""Sparse workloads, each of one sequence."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import torch

import cupyattn as ca
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run

from . import peers
from .attention import DEFAULT, Attention
from .training import Backward, Training


@dataclass(frozen=True)
class BlockSparse(Attention):
    """For each head, blocks of 128 x 128: the first, the four latest and a random `share`."""

    causal: bool = True
    share: float = 0.06

    @property
    def name(self) -> str:
        return f"{super().name}, blocks"

    @functools.cached_property
    def blocks(self) -> torch.Tensor:
        count = self.q_lens[0] // peers.FLEX_BLOCK
        row, column = torch.arange(count)[:, None], torch.arange(count)
        chosen = Draw("cpu").chance(self.share, self.heads, count, count)
        return (chosen | (column == 0) | (row - column < 4)) & (column <= row)

    @property
    def visible_pairs(self) -> int:
        size = peers.FLEX_BLOCK
        return int(self.blocks.sum()) * size**2 - self.heads * self.q_lens[0] * (size - 1) // 2

    def contenders(self) -> Contenders:
        flex = functools.partial(functools.partial, peers.flex, blocks=self.blocks)
        return {OURS: type(self).ours, **{name: flex(backend=b) for name, b in peers.FLEX_BACKENDS.items()}}

    def index(self, x: Inputs) -> ca.SparseIndex:
        blocks = self.blocks.to(x.q.device).repeat_interleave(2, 1).repeat_interleave(2, 2)
        return ca.block_mask_to_index((blocks.tril() if self.causal else blocks)[None])

    def ours(self, first: Inputs) -> Run:
        index = self.index(first)
        return lambda x: ca.sparse_attention(*self.batched(x.q, x.k, x.v), index, causal=self.causal)

    def allowed(self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor) -> torch.Tensor:
        blocks = self.blocks[head].to(rows.device)
        return blocks[rows // peers.FLEX_BLOCK].repeat_interleave(peers.FLEX_BLOCK, 1)


@dataclass(frozen=True)
class SparseBackward(Backward, BlockSparse):
    """Its rate counts the listed keys alone, so it is level where the time follows them."""

    causal: bool = True

    @property
    def name(self) -> str:
        return f"{super().name}, {self.share:.0%} random"

    def contenders(self) -> Contenders:
        default = {DEFAULT: lambda work, first: replace(work, invariant=False).pullback(first)}
        return {OURS: type(self).pullback, **(default if self.invariant else {})}

    def pullback(self, first: Inputs) -> Run:
        arguments = *self.batched(first.q, first.k, first.v), self.index(first)
        _, pullback = ca.vjp(ca.sparse_attention, *arguments, causal=True, invariant=self.invariant)
        return lambda x: pullback(x.grad)


@dataclass(frozen=True)
class TwoSided(BlockSparse):
    """Not causal: the first block, five around the diagonal and a random `share`."""

    causal: bool = False
    share: float = 0.1

    @functools.cached_property
    def blocks(self) -> torch.Tensor:
        count = self.q_lens[0] // peers.FLEX_BLOCK
        row, column = torch.arange(count)[:, None], torch.arange(count)
        chosen = Draw("cpu").chance(self.share, self.heads, count, count)
        return chosen | (column == 0) | ((row - column).abs() <= 2)

    @property
    def visible_pairs(self) -> int:
        return int(self.blocks.sum()) * peers.FLEX_BLOCK**2

    def contenders(self) -> Contenders:
        flex = functools.partial(functools.partial, peers.flex_blocks, blocks=self.blocks)
        return {OURS: type(self).ours, **{name: flex(backend=b) for name, b in peers.FLEX_BACKENDS.items()}}


@dataclass(frozen=True)
class SparseTraining(Training, TwoSided):
    causal: bool = False


@dataclass(frozen=True)
class VerticalSlash(Attention):
    """Ours estimates the lines and attends to them; the peers attend to every key.

    As in a model, the last queries favour recent keys and a scattering of others. At 131,072 tokens the
    pattern covers about 5% of the causal triangle.
    """

    causal: bool = True
    verticals: int = 1024
    slashes: int = 2048

    @property
    def name(self) -> str:
        return f"{super().name}, vertical-slash"

    def rate(self, microseconds: float) -> str:
        return ""

    def contenders(self) -> Contenders:
        return {**super().contenders(), "index": type(self).index_alone}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        length = len(x.k)
        favour = 2.4 * draw.chance(self.verticals / length, length, self.kv_heads)
        favour[-self.slashes :].clamp_(min=2.0)
        x.q[..., 0], x.k[..., 0] = self.dim**0.5, favour  # adds `favour` to each scaled score
        return x

    def index(self, x: Inputs) -> ca.SparseIndex:
        return ca.vertical_slash_index(
            *self.batched(x.q, x.k), verticals=self.verticals, slashes=self.slashes
        )

    def ours(self, first: Inputs) -> Run:
        return lambda x: ca.sparse_attention(*self.batched(x.q, x.k, x.v), self.index(x), causal=True)

    def index_alone(self, first: Inputs) -> Run:
        def run(x: Inputs) -> None:
            self.index(x)

        return run

    def allowed(
        self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor
    ) -> torch.Tensor | None:
        if contender in peers.for_attention(self):
            return None
        index, length = self._kept_index(x), len(x.k)
        allowed = torch.zeros(len(rows), length + 64, dtype=torch.bool, device=rows.device)
        for listed, group in zip(allowed, (rows // 64).tolist(), strict=True):
            block_count, block_offset, column_count, column_index = (part[0, head, group] for part in index)
            listed[block_offset[:block_count, None] + torch.arange(64, device=rows.device)] = True
            listed[column_index[:column_count]] = True
        return allowed[:, :length]

    def notes(self, inputs: Inputs) -> dict[str, float]:
        if not hasattr(inputs, "index"):  # building it failed, as the row reports
            return {}
        listed_keys = 64 * inputs.index.block_count.sum() + inputs.index.column_count.sum()
        return {"coverage %": 100 * 64 * listed_keys.item() / self.visible_pairs}

    def _kept_index(self, x: Inputs) -> ca.SparseIndex:
        if not hasattr(x, "index"):
            x.index = self.index(x)
        return x.index
