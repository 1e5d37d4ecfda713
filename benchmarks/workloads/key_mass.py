"""`key_mass`, rated against our own forward pass on the same inputs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch

import cupyattn as ca
from benchmarks.harness.workload import OURS, Contenders, Inputs, Run, spread

from .attention import Attention, offsets

FORWARD = "forward"
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class KeyMass(Attention):
    """Its two passes multiply and read as much as the forward pass does."""

    tolerance = 1e-3

    def contenders(self) -> Contenders:
        return {OURS: type(self).ours, FORWARD: Attention.ours}

    def ours(self, first: Inputs) -> Run:
        def run(x: Inputs) -> torch.Tensor:
            if not self.page_size:
                return ca.key_mass(*self.batched(x.q, x.k), causal=self.causal)
            q, q_offsets = (*self.batched(x.q), None) if len(set(self.q_lens)) == 1 else (x.q, x.q_offsets)
            where = {"page_table": x.page_table, "kv_lens": x.kv_lens, "q_offsets": q_offsets}
            return ca.key_mass(q, x.k_cache, **where, causal=self.causal)

        return run

    def check(self, name: str, run: Run, inputs: Inputs) -> None:
        (Attention(**vars(self)) if name == FORWARD else super()).check(name, run, inputs)

    def sample(self, result: torch.Tensor) -> torch.Tensor:
        return torch.stack([result[b, head, : max(self.kv_lens)] for b, head in self._heads()])

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        q_starts, kv_starts = offsets(self.q_lens), offsets(self.kv_lens)
        mass = inputs.q.new_zeros(len(self._heads()), max(self.kv_lens), dtype=torch.float64)
        for sums, (b, head) in zip(mass, self._heads(), strict=True):
            q_len, kv_len = self.lengths[b]
            k = inputs.k[kv_starts[b] : kv_starts[b + 1], head // (self.heads // self.kv_heads)].double()
            for rows in torch.arange(q_len, device=k.device).split(_ROWS_AT_ONCE):
                scores = inputs.q[q_starts[b] + rows, head].double() @ k.T * self.dim**-0.5
                if self.causal:
                    ahead = torch.arange(kv_len, device=k.device) > (kv_len - q_len + rows)[:, None]
                    scores.masked_fill_(ahead, -torch.inf)
                sums[:kv_len] += scores.softmax(-1).sum(0)
        return mass

    def _heads(self) -> list[tuple[int, int]]:
        return list(itertools.product(spread(len(self.lengths), 2), spread(self.heads, 2)))
