"""Runs a gradient rule under torch's autograd. Imported only once a tensor requires a gradient."""

from __future__ import annotations

from typing import Any

import torch

from .gradients import RULES, Arrays, Function, parameter_of, refuse_gradient, refuse_out


def record(planner: Function, arrays: Arrays, options: tuple[Any, ...]) -> Any:
    """Run a planner that has a rule as a node of torch's graph."""
    rule, tensors, wrt = RULES[planner], {}, []
    for name, value in arrays.items():
        if value is not None and parameter_of(name) == "out":
            refuse_out()
        if isinstance(value, torch.Tensor):
            tensors[name] = value
            if value.requires_grad:
                wrt.append(name)
    for name in wrt:
        if parameter_of(name) not in rule.parameters:
            refuse_gradient(name)
    others = arrays | dict.fromkeys(tensors)
    return CupyAttn.apply((planner, others, options, tuple(wrt), tuple(tensors)), *tensors.values())


class CupyAttn(torch.autograd.Function):
    """Tensors are kept only by `save_for_backward`, so torch notices changes and can drop them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        planner, others, options, wrt, names = ctx.call = call
        rule, given = RULES[planner], dict(zip(names, tensors, strict=True))
        result, saved = rule.forward(others | given, options, wrt)
        if rule.unread:
            given |= {name: None for name in names if parameter_of(name) in rule.unread}
        ctx.save_for_backward(*given.values(), *saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        planner, others, options, wrt, names = ctx.call
        if torch.is_grad_enabled():
            raise NotImplementedError("cupyattn has no second derivatives, so create_graph=True cannot work.")
        if all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(names))
        tensors = ctx.saved_tensors
        arrays = others | dict(zip(names, tensors, strict=False))
        outgoing = RULES[planner].backward(arrays, options, wrt, tensors[len(names) :], *incoming)
        return None, *map(dict(zip(wrt, outgoing, strict=True)).get, names)
