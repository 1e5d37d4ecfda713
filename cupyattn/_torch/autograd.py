"""Runs a gradient rule under torch's autograd. Imported only once a tensor requires a gradient."""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.gradients import run_backward, run_forward
from ..runtime.registry import Arrays, Op, Options, parameter_of, refuse_gradient, refuse_out


def record(op: Op, arrays: Arrays, options: Options) -> Any:
    """Run an op that has a gradient as a node of torch's graph."""
    assert op.gradient is not None
    tensors, wrt = {}, []
    for name, value in arrays.items():
        if value is not None and parameter_of(name) == "out":
            refuse_out()
        if isinstance(value, torch.Tensor):
            tensors[name] = value
            if value.requires_grad:
                wrt.append(name)
    for name in wrt:
        if parameter_of(name) not in op.gradient.parameters:
            refuse_gradient(name)
    others = arrays | dict.fromkeys(tensors)
    return CupyAttn.apply((op, others, options, tuple(wrt), tuple(tensors)), *tensors.values())


class CupyAttn(torch.autograd.Function):
    """Tensors are kept only by `save_for_backward`, so torch notices changes and can drop them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        op, others, options, wrt, names = ctx.call = call
        given = dict(zip(names, tensors, strict=True))
        result, saved = run_forward(op, others | given, options, wrt)
        if op.gradient.unread:
            given |= {name: None for name in names if parameter_of(name) in op.gradient.unread}
        ctx.save_for_backward(*given.values(), *saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        op, others, options, wrt, names = ctx.call
        if torch.is_grad_enabled():
            raise NotImplementedError("cupyattn has no second derivatives, so create_graph=True cannot work.")
        if all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(names))
        tensors = ctx.saved_tensors
        arrays = others | dict(zip(names, tensors, strict=False))
        outgoing = run_backward(op, arrays, options, wrt, tensors[len(names) :], *incoming)
        return None, *map(dict(zip(wrt, outgoing, strict=True)).get, names)
