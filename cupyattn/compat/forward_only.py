"""Upstream's inference functions run on tensors that require a gradient, and models call them so.

Here they run too, and their results refuse a backward pass instead of silently having no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..runtime.registry import Arrays


@torch.compiler.disable  # the compiler would run the backward pass, to trace it
def run_forward_only(
    call: Callable[[], Any], names: Mapping[str, str], arrays: Arrays, written: tuple[str, ...]
) -> Any:
    """`written` names the arrays that hold results."""
    tracked = {names.get(name, name): x for name, x in arrays.items() if getattr(x, "requires_grad", False)}
    reason = (
        f"{next(iter(tracked))} requires a gradient, but this call is for inference, and has none. Train on "
        "dense or packed keys with no out, or use torch.no_grad()."
    )
    changed = [arrays[name] for name in written if arrays.get(name) is not None]
    if any(x.requires_grad and (x if x._base is None else x._base).is_leaf for x in changed):
        raise NotImplementedError(reason)  # autograd lets nothing write to a leaf
    with torch.no_grad():
        result = call()
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    link = _Refusal.apply(reason, *tracked.values())
    for tensor in {id(x): x for x in (*results, *changed)}.values():
        _Attach.apply(tensor, link)
    return result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, *tracked: torch.Tensor) -> torch.Tensor:
        ctx.reason = reason
        return tracked[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> None:
        raise NotImplementedError(ctx.reason)


class _Attach(torch.autograd.Function):
    """Makes `tensor` depend on `link`, in place."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, link: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> tuple[None, None]:
        return None, None
