"""Runs a gradient rule under torch's autograd. Imported only once a tensor requires a gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.arrays import torch_library
from ..runtime.gradients import run_backward, run_forward
from ..runtime.registry import Arrays, Op, Options, parameter_of, refuse_gradient, refuse_out

NO_SECOND_DERIVATIVES = "cupyattn has no second derivatives"


def record(op: Op, arrays: Arrays, options: Options) -> Any:
    """Run an op that has a gradient as a node of torch's graph. A subclass must get its say before that."""
    arguments, library = node_arguments(op, arrays, options), torch_library()
    if not library.plain_types.issuperset(map(type, arguments[1:])):
        for name, x in zip(arguments[0][-1], arguments[1:], strict=True):
            library.check_type(name, x)
    return CupyAttn.apply(*arguments)


def record_any(op: Op, arrays: Arrays, options: Options) -> Any:
    return CupyAttn.apply(*node_arguments(op, arrays, options))


def node_arguments(op: Op, arrays: Arrays, options: Options) -> tuple[Any, ...]:
    """All of the call but its tensors, and then each of those."""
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
    return (op, others, options, tuple(wrt), tuple(tensors)), *tensors.values()


def forward_pass(ctx: Any, forward: Callable[..., Any], call: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
    """Tensors are kept only by `save_for_backward`, so torch notices changes and can drop them."""
    op, others, options, wrt, names = ctx.call = call
    given = dict(zip(names, tensors, strict=True))
    result, saved = forward(op, others | given, options, wrt)
    if op.gradient.unread:
        given |= {name: None for name in names if parameter_of(name) in op.gradient.unread}
    ctx.save_for_backward(*given.values(), *saved)
    ctx.set_materialize_grads(False)
    return result


def backward_pass(ctx: Any, tensors: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
    """The gradient of each of the call's tensors. `tensors` are the saved ones."""
    op, others, options, wrt, names = ctx.call
    if all(gradient is None for gradient in incoming):
        return (None,) * len(names)
    arrays = others | dict(zip(names, tensors, strict=False))
    outgoing = run_backward(op, arrays, options, wrt, tensors[len(names) :], *incoming)
    return tuple(map(dict(zip(wrt, outgoing, strict=True)).get, names))


class CupyAttn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        return forward_pass(ctx, run_forward, call, tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{NO_SECOND_DERIVATIVES}, so create_graph=True cannot work.")
        return None, *backward_pass(ctx, ctx.saved_tensors, incoming)
