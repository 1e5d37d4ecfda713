"""Workloads that make one pass over memory: merges, rotary, SwiGLU, the norm and cache writes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

import cupyattn as ca
from benchmarks.harness import yardsticks
from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run, Workload, spread

from .attention import offsets

HEADS, KV_HEADS, DIM = 32, 8, 128
_STATE_BYTES = HEADS * (2 * DIM + 4)  # one token's float16 output and float32 lse
_CLAMPING = {"alpha": 1.702, "limit": 7.0, "offset": 1.0}


@dataclass(frozen=True)
class Elementwise(Workload):
    tokens: int

    @property
    def rows(self) -> list[int]:
        return spread(self.tokens, 16)

    def contenders(self) -> Contenders:
        return {OURS: lambda work, first: work.run, "copy": yardsticks.copy, **self.peers()}

    def run(self, x: Inputs) -> Any:
        raise NotImplementedError

    def peers(self) -> Contenders:
        return {}


class Merge(Elementwise):
    def sample(self, result: Any) -> torch.Tensor:
        return result[0][self.rows]

    @staticmethod
    def states(draw: Draw, *shape: int) -> Inputs:
        lses = draw.normal(*shape, HEADS, dtype=torch.float32)
        outs = draw.normal(*shape, HEADS, DIM, dtype=torch.float16)
        return Inputs(outs=outs, lses=lses, lses_base_2=lses / math.log(2))

    @staticmethod
    def merged(outs: torch.Tensor, lses: torch.Tensor, axis: int) -> torch.Tensor:
        return (lses.double().softmax(axis)[..., None] * outs.double()).sum(axis)


class MergePair(Merge):
    name = property(lambda self: f"merge_state, {self.tokens} tokens")
    nbytes = property(lambda self: 3 * self.tokens * _STATE_BYTES)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        return self.states(draw, 2, self.tokens)

    def run(self, x: Inputs) -> Any:
        return ca.merge_state(x.outs[0], x.lses[0], x.outs[1], x.lses[1])

    def peers(self) -> Contenders:
        def peer(work: Workload, first: Inputs) -> Run:
            from flashinfer import merge_state

            return lambda x: merge_state(x.outs[0], x.lses_base_2[0], x.outs[1], x.lses_base_2[1])

        return {"FlashInfer": peer}

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        return self.merged(inputs.outs[:, self.rows], inputs.lses[:, self.rows], 0)


class MergeMany(Merge):
    parts = 100
    name = property(lambda self: f"merge_states, {self.tokens} tokens x {self.parts}")
    nbytes = property(lambda self: (self.parts + 1) * self.tokens * _STATE_BYTES)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        return self.states(draw, self.tokens, self.parts)

    def run(self, x: Inputs) -> Any:
        return ca.merge_states(x.outs, x.lses, axis=1)

    def peers(self) -> Contenders:
        def peer(work: Workload, first: Inputs) -> Run:
            from flashinfer import merge_states

            return lambda x: merge_states(x.outs, x.lses_base_2)

        return {"FlashInfer": peer}

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        return self.merged(inputs.outs[self.rows], inputs.lses[self.rows], 1)


class MergeSegments(Merge):
    name = property(lambda self: f"merge_states, {self.tokens} segments of 1 to 31")
    starts = property(lambda self: offsets([1 + 7 * i % 31 for i in range(self.tokens)]))
    nbytes = property(lambda self: (self.starts[-1] + self.tokens) * _STATE_BYTES)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        return Inputs(**vars(self.states(draw, self.starts[-1])), offsets=draw.integers(self.starts))

    def run(self, x: Inputs) -> Any:
        return ca.merge_states(x.outs, x.lses, offsets=x.offsets)

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        segments = [slice(*self.starts[row : row + 2]) for row in self.rows]
        return torch.stack([self.merged(inputs.outs[s], inputs.lses[s], 0) for s in segments])


class Rotary(Elementwise):
    name = property(lambda self: f"rotary in place, {self.tokens} tokens")
    nbytes = property(lambda self: self.tokens * DIM * (4 * (HEADS + KV_HEADS) + 4))

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        angles = 3 * draw.normal(self.tokens, DIM // 2, dtype=torch.float32)
        return Inputs(
            q=draw.normal(self.tokens, HEADS, DIM),
            k=draw.normal(self.tokens, KV_HEADS, DIM),
            table=torch.cat([angles.cos(), angles.sin()], -1),
            positions=draw.shuffled(self.tokens).int(),
        )

    def run(self, x: Inputs) -> Any:
        return ca.rotary((x.q, x.k), *x.table.chunk(2, -1), positions=x.positions, out=(x.q, x.k))

    def peers(self) -> Contenders:
        def peer(work: Workload, first: Inputs) -> Run:
            from flashinfer import apply_rope_with_cos_sin_cache_inplace as rotate

            def run(x: Inputs) -> Any:
                rotate(x.positions, x.q.flatten(1), x.k.flatten(1), DIM, x.table)
                return x.q, x.k

            return run

        return {"FlashInfer": peer}

    def sample(self, result: Any) -> torch.Tensor:
        return torch.cat([tensor[self.rows] for tensor in result], 1)

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        low, high = self.sample((inputs.q, inputs.k)).double().chunk(2, -1)
        cos, sin = inputs.table[inputs.positions[self.rows]][:, None].chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@dataclass(frozen=True)
class SwiGLU(Elementwise):
    operands: int = 2
    width = 14336
    name = property(lambda self: f"swiglu, {self.tokens} tokens, {self.operands} operands")
    nbytes = property(lambda self: (self.operands + 1) * self.tokens * self.width * 2)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        return Inputs(operands=[draw.normal(self.tokens, self.width) for _ in range(self.operands)])

    def run(self, x: Inputs) -> Any:
        return ca.swiglu(*x.operands)

    def peers(self) -> Contenders:
        def peer(work: Workload, first: Inputs) -> Run:
            from liger_kernel.ops.swiglu import swiglu_forward

            return lambda x: swiglu_forward(*x.operands)[-1]

        return {"Liger": peer} if self.operands == 2 else {}

    def sample(self, result: Any) -> torch.Tensor:
        return result[self.rows]

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        gate, *factors = (operand[self.rows].double() for operand in inputs.operands)
        return math.prod(factors, start=torch.nn.functional.silu(gate))


class SwiGLUGradient(Elementwise):
    name = property(lambda self: f"swiglu's gradient, {self.tokens} tokens")
    nbytes = property(lambda self: 5 * self.tokens * SwiGLU.width * 2)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        gate, up, grad = (draw.normal(self.tokens, SwiGLU.width) for _ in range(3))
        return Inputs(gate=gate, up=up, grad=grad, pullback=ca.vjp(ca.swiglu, gate, up)[1])

    def run(self, x: Inputs) -> Any:
        return x.pullback(x.grad)

    def sample(self, result: Any) -> torch.Tensor:
        return torch.cat([tensor[self.rows] for tensor in result])

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        gate, up, grad = (tensor[self.rows].double() for tensor in (inputs.gate, inputs.up, inputs.grad))
        sigmoid = gate.sigmoid()
        return torch.cat([grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid])


@dataclass(frozen=True)
class ClampedSwiGLU(Elementwise):
    """As in gpt-oss, whose gate and factor are the even and the odd columns of one array."""

    interleaved: bool = False
    gradient: bool = False
    nbytes = property(lambda self: (5 if self.gradient else 3) * self.tokens * SwiGLU.width * 2)

    @property
    def name(self) -> str:
        function = "clamped swiglu's gradient" if self.gradient else "clamped swiglu"
        return f"{function}, {self.tokens} tokens" + ", interleaved" * self.interleaved

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        shape = self.tokens, SwiGLU.width
        both = draw.normal(*shape, 2).unbind(-1) if self.interleaved else draw.normal(2, *shape).unbind()
        x = Inputs(operands=[operand.mul_(4) for operand in both], grad=draw.normal(*shape))
        x.pullback = ca.vjp(ca.swiglu, *x.operands, **_CLAMPING)[1]
        return x

    def run(self, x: Inputs) -> Any:
        return x.pullback(x.grad) if self.gradient else [ca.swiglu(*x.operands, **_CLAMPING)]

    def sample(self, result: Any) -> torch.Tensor:
        return torch.cat([tensor[self.rows] for tensor in result])

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        def formula(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
            gate = gate.clamp(max=7)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)

        out, pullback = torch.func.vjp(formula, *(x[self.rows].double() for x in inputs.operands))
        return torch.cat(pullback(inputs.grad[self.rows].double())) if self.gradient else out


@dataclass(frozen=True)
class Norm(Elementwise):
    offset: float = 0.0
    residual: bool = False
    gradient: bool = False  # of x, and of the weights
    width = 4096

    @property
    def name(self) -> str:
        function = "rms_norm's gradient" if self.gradient else "rms_norm"
        return (
            f"{function}, {self.tokens} tokens"
            + ", offset" * bool(self.offset)
            + ", residual" * self.residual
        )

    @property
    def nbytes(self) -> int:
        return (4 if self.residual else 2 + self.gradient) * self.tokens * self.width * 2

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x, residual, *grads = draw.normal(4, self.tokens, self.width)
        weight, options = draw.normal(self.width), {"offset": self.offset}
        options |= {"residual": residual} if self.residual else {}
        pullback = ca.vjp(ca.rms_norm, x, weight, **options)[1]
        return Inputs(
            x=x, weight=weight, options=options, grads=grads[: 1 + self.residual], pullback=pullback
        )

    def run(self, x: Inputs) -> Any:
        return x.pullback(*x.grads) if self.gradient else ca.rms_norm(x.x, x.weight, **x.options)

    def sample(self, result: Any) -> torch.Tensor:
        return (result[0] if isinstance(result, tuple) else result)[self.rows]

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        def formula(total: torch.Tensor) -> tuple[torch.Tensor, ...]:
            normed = total * total.square().mean(-1, keepdim=True).rsqrt()
            return (normed * (inputs.weight.double() + self.offset), total)[: 1 + self.residual]

        total = inputs.x + inputs.options.get("residual", 0)
        outs, pullback = torch.func.vjp(formula, total[self.rows].double())
        return (pullback(tuple(x[self.rows].double() for x in inputs.grads)) if self.gradient else outs)[0]


class AppendKV(Elementwise):
    batch, page_size = 4, 16
    name = property(lambda self: f"append_kv, {self.tokens} tokens, pages of {self.page_size}")
    nbytes = property(lambda self: 4 * self.tokens * KV_HEADS * DIM * 2)

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        new = draw.normal(2, self.batch, self.tokens // self.batch, KV_HEADS, DIM)
        return Inputs(
            new=new,
            caches=torch.zeros_like(new).view(2, -1, self.page_size, KV_HEADS, DIM),
            page_table=draw.shuffled(self.tokens // self.page_size).int().view(self.batch, -1),
            kv_lens=draw.integers([self.tokens // self.batch] * self.batch),
        )

    def run(self, x: Inputs) -> Any:
        ca.append_kv(*x.caches, *x.new, x.page_table, x.kv_lens)
        return x

    def sample(self, result: Any) -> torch.Tensor:
        pages = result.page_table.flatten()[[row // self.page_size for row in self.rows]]
        return result.caches[:, pages, [row % self.page_size for row in self.rows]]

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        return inputs.new.flatten(1, 2)[:, self.rows].double()
