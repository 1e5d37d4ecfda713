"""Runs a gradient rule under torch's autograd. Imported only once a tensor requires a gradient."""

from __future__ import annotations

from typing import Any

import torch

from .gradients import Arguments, Rule


def record(label: str, rule: Rule, arguments: Arguments, differentiable: tuple[str, ...]) -> Any:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    wrt = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
    for name in wrt:
        if name not in differentiable:
            raise NotImplementedError(
                f"{name} requires a gradient, but {label} has none for it. Pass {name}.detach()."
            )
    others = {name: value for name, value in arguments.items() if name not in tensors}
    return CupyAttn.apply((label, rule, wrt, others, tuple(tensors)), *tensors.values())


class CupyAttn(torch.autograd.Function):
    """Tensors are kept only by `save_for_backward`, so torch notices changes and can drop them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        _, rule, wrt, others, names = ctx.call = call
        result, saved = rule.forward(dict(zip(names, tensors, strict=True)) | others, wrt)
        ctx.save_for_backward(*tensors, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        label, rule, wrt, others, names = ctx.call
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{label} has no second derivative, so create_graph=True cannot work.")
        tensors = ctx.saved_tensors
        arguments = dict(zip(names, tensors, strict=False)) | others
        gradients = dict(
            zip(wrt, rule.backward(arguments, wrt, tensors[len(names) :], *incoming), strict=True)
        )
        return None, *(gradients.get(name) for name in names)
