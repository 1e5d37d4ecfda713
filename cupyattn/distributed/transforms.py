"""Ring attention under `torch.func`. Transfers need plain tensors, so each pass is a node that gets those."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._C._functorch import TransformType
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters

from .._torch.autograd import NO_SECOND_DERIVATIVES
from ..runtime.gradients import run_backward, run_forward
from ..runtime.registry import Arrays, Op, parameter_of, refuse_gradient
from ..runtime.snapshot import snapshot
from .refusals import sendable

_ROWS = ("q", "k", "v")
_RESULTS = ("saved_out", "saved_lse", "grad_out", "grad_lse")


@dataclass(frozen=True)
class _Pass:
    """All of a call but its tensors. With `wrt`, it is the backward pass."""

    op: Op
    ring: Any
    others: Arrays
    names: tuple[str, ...]
    wrt: tuple[str, ...] = ()


def run_transformed(op: Op, arrays: Arrays, ring: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the lse."""
    if arrays["out"] is not None:
        raise NotImplementedError("out is written to, which ring_attention cannot do under torch.func.")
    if any(x.key() == TransformType.Functionalize for x in retrieve_all_functorch_interpreters()):
        raise NotImplementedError(
            "q is being traced by torch.func.functionalize, which ring_attention refuses."
        )
    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    return _Node.apply(
        _Pass(op, ring, snapshot(arrays | dict.fromkeys(tensors)), tuple(tensors)), *tensors.values()
    )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(call: _Pass, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arrays = call.others | {name: sendable(name, x) for name, x in zip(call.names, tensors, strict=True)}
        if not call.wrt:
            return run_forward(call.op, arrays, call.ring, ())[1]
        out, lse, *incoming = map(arrays.pop, _RESULTS)
        return run_backward(call.op, arrays, call.ring, call.wrt, (out, lse), *incoming)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call = ctx.call
        if call.wrt:
            raise NotImplementedError(f"{NO_SECOND_DERIVATIVES}.")
        wrt = tuple(name for name, needed in zip(call.names, ctx.needs_input_grad[1:], strict=True) if needed)
        for name in wrt:
            if parameter_of(name) not in call.op.gradient.parameters:
                refuse_gradient(name)
        outgoing = _Node.apply(
            replace(call, names=call.names + _RESULTS, wrt=wrt), *ctx.saved_tensors, *incoming
        )
        return None, *map(dict(zip(wrt, outgoing, strict=True)).get, call.names)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: _Pass, *tensors: torch.Tensor) -> tuple[Any, int]:
        """The samples become the first of the leading axes."""
        arrays = dict(zip(call.names, tensors, strict=True))
        mapped = dict(zip(call.names, axes[1:], strict=True))
        functions = [name for name in ("score_mod", "mask_mod") if getattr(call.ring.options, name)]
        by_sample = [name for name in call.names if mapped[name] is not None or name in call.wrt]
        for name in (*functions, *by_sample):
            if name not in _ROWS + _RESULTS:
                raise NotImplementedError(
                    f"{name} is beyond torch.vmap in ring_attention, which maps q, k and v, with no function."
                )
        for name in arrays.keys() & {*_ROWS, *_RESULTS}:
            x, axis = arrays[name], mapped[name]
            arrays[name] = x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for name in _ROWS:
            if not 3 < arrays[name].ndim == arrays["q"].ndim:
                raise NotImplementedError(f"{name} is mapped, so q, k and v need heads and the same axes.")
        return _Node.apply(call, *arrays.values()), 0

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> None:
        raise NotImplementedError("An argument has a tangent, but cupyattn has no forward-mode derivatives.")
