"""Attention with a user's own mask or scores, on a uniform batch of square sequences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import cupyattn as ca
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run

from . import peers
from .attention import Attention
from .training import Training, with_leaves

BUILT_IN, VARLEN, ALIBI_STEP = "built-in", "varlen", "ALiBi"
Function = Callable[..., Any]


def documents(draw: Draw, sizes: Sequence[int]) -> Function:
    ids = draw.integers(range(len(sizes))).repeat_interleave(draw.integers(sizes))
    return lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i)


def prefixes(draw: Draw, sizes: Sequence[int]) -> Function:
    prefix = draw.integers(sizes)
    return lambda b, h, i, j: (j <= i) | (j < prefix[b])


def video(draw: Draw, sizes: Sequence[int]) -> Function:
    side, frames, pixels = sizes

    def near(b: Any, h: Any, i: Any, j: Any) -> Any:
        in_time = abs(i // side**2 - j // side**2) <= frames
        in_height = abs(i // side % side - j // side % side) <= pixels
        return in_time & in_height & (abs(i % side - j % side) <= pixels)

    return near


def chunks(draw: Draw, sizes: Sequence[int]) -> Function:
    size, shared = sizes
    return lambda b, h, i, j: (i // size == j // size) & ((j <= i) | (j % size < shared))


@dataclass(frozen=True)
class Masked(Attention):
    """A pattern as `mask_mod`, or with `mask` as an array. FlexAttention's block mask is built beforehand."""

    pattern: Callable[[Draw, Sequence[int]], Function] = documents
    measures: Sequence[int] = ()

    @property
    def name(self) -> str:
        return f"{super().name}, {self.pattern.__name__}"

    def rate(self, microseconds: float) -> str:
        return ""

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, **peers.with_functions()}

    def indices(self, draw: Draw) -> Inputs:
        x = Attention.indices(replace(self, mask=False), draw)
        x.score_mod, x.mask_mod = None, self.pattern(draw, self.measures)
        if self.mask:
            rows = torch.arange(self.q_lens[0], device=draw.device)
            x.mask = torch.stack([self.allowed(x, OURS, b, 0, rows) for b in range(len(self.lengths))])[
                :, None
            ]
        return x

    def options(self, x: Inputs) -> dict[str, Any]:
        return {"mask": x.mask} if self.mask else {"mask_mod": x.mask_mod}

    def allowed(self, x: Inputs, contender: str, b: int, head: int, rows: torch.Tensor) -> torch.Tensor:
        keys = torch.arange(self.kv_lens[0], device=rows.device, dtype=torch.int32)
        return torch.cat([x.mask_mod(b, head, some[:, None], keys) for some in rows.int().split(4096)])


@dataclass(frozen=True)
class MaskedTraining(Training, Masked):
    @property
    def name(self) -> str:
        return f"{super().name}, training"


@dataclass(frozen=True)
class Packed(Masked):
    """Documents, rated against ourselves when we are told where each starts."""

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, VARLEN: type(self).varlen}

    def varlen(self, first: Inputs) -> Run:
        starts = Draw(str(first.q.device)).integers([0, *self.measures]).cumsum(0, dtype=torch.int32)
        return lambda x: ca.varlen_attention(x.q, x.k, x.v, starts, starts, causal=True)


@dataclass(frozen=True)
class Scored(Attention):
    """Each head adds a float32 table's entry for the distance, or else ALiBi's penalty."""

    table: bool = False

    @property
    def name(self) -> str:
        return f"{super().name}, {'table' if self.table else 'ALiBi'}"

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, **peers.with_functions()}

    def indices(self, draw: Draw) -> Inputs:
        x, length = super().indices(draw), self.q_lens[0]
        x.table = draw.normal(self.heads, 2 * length, dtype=torch.float32)
        slopes = 0.5 ** (8 * torch.arange(1, self.heads + 1, device=draw.device) / self.heads)

        def by_table(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any = x.table) -> Any:
            return score + table[h, i - j + length]

        def alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return score - slopes[h] * abs(i - j)

        x.score_mod, x.mask_mod = by_table if self.table else alibi, None
        return x

    def options(self, x: Inputs) -> dict[str, Any]:
        return {"score_mod": x.score_mod}

    def modified(
        self, x: Inputs, b: int, head: int, rows: torch.Tensor, scores: torch.Tensor
    ) -> torch.Tensor:
        return x.score_mod(scores, b, head, rows[:, None], torch.arange(scores.shape[1], device=rows.device))


@dataclass(frozen=True)
class ScoredTraining(Training, Scored):
    @property
    def name(self) -> str:
        return f"{super().name}, training"


@dataclass(frozen=True)
class LearnedTable(ScoredTraining):
    """The table has a gradient too. It is rated against our own step with ALiBi, which learns nothing."""

    table: bool = True

    @property
    def name(self) -> str:
        return f"{super().name}, learned"

    def contenders(self) -> Contenders:
        return {OURS: type(self).step, ALIBI_STEP: type(self).alibi_step}

    def step(self, first: Inputs) -> Run:
        def run(x: Inputs) -> Sequence[torch.Tensor]:
            x, table = with_leaves(x), x.table.detach().requires_grad_()
            score_mod = functools.partial(x.score_mod, table=table)
            out = ca.attention(*self.batched(x.q, x.k, x.v), score_mod=score_mod)
            return torch.autograd.grad(out, (x.q, x.k, x.v, table), x.grad)[:3]

        return run

    def alibi_step(self, first: Inputs) -> Run:
        other = ScoredTraining(self.lengths, self.heads, self.kv_heads, self.dim)
        alibi = other.indices(Draw(str(first.q.device))).score_mod
        step = other.contenders()[OURS](other, first)

        def run(x: Inputs) -> None:  # a yardstick, which its own row checks
            step(Inputs(**vars(x) | {"score_mod": alibi}))

        return run


@dataclass(frozen=True)
class SpelledOut(Attention):
    """`causal`, `window` or `softcap` as a function, rated against the option."""

    def contenders(self) -> Contenders:
        return {OURS: type(self).spelled_out, BUILT_IN: type(self).ours}

    def spelled_out(self, first: Inputs) -> Run:
        cap, reach = self.softcap, self.window
        options: dict[str, Any] = {}
        if cap:
            options["score_mod"] = lambda score, b, h, i, j: cap * torch.tanh(score / cap)
        if reach is not None:
            options["mask_mod"] = lambda b, h, i, j: (j <= i) & (i - j <= reach)
        elif self.causal:
            options["mask_mod"] = lambda b, h, i, j: j <= i
        return lambda x: ca.attention(*self.batched(x.q, x.k, x.v), **options)
