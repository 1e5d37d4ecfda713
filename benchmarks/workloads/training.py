"""Attention's gradients, on a uniform or a packed batch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

import cupyattn as ca
from benchmarks.harness import timing
from benchmarks.harness.workload import OURS, Contender, Contenders, Draw, Inputs, Run

from . import peers
from .attention import DEFAULT, Attention


@dataclass(frozen=True)
class Training(Attention):
    """The forward and backward passes, through torch's autograd. A result is the gradients of q, k and v."""

    forward_passes = 3.5  # that take as many operations

    @property
    def flops(self) -> int:
        return int(self.forward_passes * super().flops)

    @property
    def nbytes(self) -> int:
        return 2 * super().nbytes

    def contenders(self) -> Contenders:
        forwards = super().contenders()
        names = (OURS, DEFAULT, "FA4", *peers.SDPA_BACKENDS, *peers.FLEX_BACKENDS)
        return {name: functools.partial(_step, forwards[name]) for name in names if name in forwards}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        grad = draw.normal(len(x.q), self.heads, self.dim_v or self.dim, dtype=self.dtype)
        x.grad = self.batched(grad)[0] if self.uniform else grad
        return x

    def sample(self, result: Sequence[torch.Tensor]) -> torch.Tensor:
        dq, dk, dv = self._by_sequence(*result)
        return _pieces(
            part
            for b, heads, kv_head in self._sampled_groups()
            for part in (dq[b][:, heads], dk[b][:, kv_head], dv[b][:, kv_head])
        )

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        q, k, v = self._by_sequence(inputs.q, inputs.k, inputs.v)
        grads, gradients = inputs.grad.flatten(0, -3).split(self.q_lens), []
        for b, heads, kv_head in self._sampled_groups():
            rows = torch.arange(self.q_lens[b], device=inputs.q.device)
            parts = q[b][:, heads], k[b][:, kv_head], v[b][:, kv_head]
            queries, *kv = (part.detach().double().requires_grad_() for part in parts)
            for i, head in enumerate(heads):
                out = self.attend(inputs, contender, b, head, rows, queries[:, i], *kv)
                out.backward(grads[b][:, head].double())
            gradients += [leaf.grad for leaf in (queries, *kv)]
        return _pieces(gradients)

    def _by_sequence(self, *qkv: torch.Tensor) -> list[Sequence[torch.Tensor]]:
        lengths = self.q_lens, self.kv_lens, self.kv_lens
        return [x.flatten(0, -3).split(own) for x, own in zip(qkv, lengths, strict=True)]

    def _sampled_groups(self) -> Iterator[tuple[int, list[int], int]]:
        """A sequence, the query heads of a KV head, and that KV head: the first and the last."""
        group = self.heads // self.kv_heads
        for b, kv_head in ((0, 0), (len(self.lengths) - 1, self.kv_heads - 1)):
            yield b, list(range(kv_head * group, (kv_head + 1) * group)), kv_head


@dataclass(frozen=True)
class Backward(Training):
    """The backward pass alone, always from the forward pass of the first set of inputs."""

    forward_passes = 2.5

    @property
    def name(self) -> str:
        return f"{super().name}, backward"

    def contenders(self) -> Contenders:
        fused = {
            name: functools.partial(type(self).sdpa_backward, backend=peers.SDPA_BACKENDS[name])
            for name in ("FA2", "cuDNN")
        }
        return {OURS: type(self).pullback, **fused}

    def builders(self, sets: list[Inputs], contenders: Contenders) -> timing.Builders:
        return super().builders(sets[:1], contenders)

    def pullback(self, first: Inputs) -> Run:
        _, pullback = ca.vjp(ca.attention, *self.batched(first.q, first.k, first.v), **self.options(first))
        return lambda x: pullback(x.grad)

    def sdpa_backward(self, first: Inputs, backend: torch.nn.attention.SDPBackend) -> Run:
        """Autograd would run the node on the forward pass's stream, which is not the one being captured."""
        node = peers.sdpa_heads_first(self, with_leaves(first), backend).grad_fn

        @torch.no_grad()
        def run(x: Inputs) -> list[torch.Tensor]:
            return [gradient.transpose(1, 2) for gradient in node(x.grad.transpose(1, 2))[:3]]

        return run


def _step(forward: Contender, work: Training, first: Inputs) -> Run:
    attend = forward(work, first)

    def run(x: Inputs) -> Sequence[torch.Tensor]:
        x = with_leaves(x)  # a leaf is tied to the stream of its first use, so a capture needs new ones
        if work.bias:
            x.bias = x.bias.detach().requires_grad_()
        return torch.autograd.grad(attend(x), (x.q, x.k, x.v, *[x.bias] * work.bias), x.grad)[:3]

    return run


@dataclass(frozen=True)
class TrainingStep(Training):
    """For a group that has the forward pass as a row too."""

    @property
    def name(self) -> str:
        return f"{super().name}, training"


def with_leaves(x: Inputs) -> Inputs:
    return Inputs(**vars(x) | {name: getattr(x, name).detach().requires_grad_() for name in "qkv"})


def _pieces(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    """Runs of tokens, as rows to check. A single token's gradient can be zero."""
    pieces = [
        piece.flatten()
        for gradient in gradients
        for piece in gradient.tensor_split(min(16, len(gradient) // 4))
    ]
    return torch.nn.utils.rnn.pad_sequence(pieces, batch_first=True)
