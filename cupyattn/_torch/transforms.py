"""Runs an op under `torch.func`. Each transform unwraps the tensors, and hands the call to the one below it.

That is how torch's own ops get through them. Its public way, an `autograd.Function`, has no rule for
`functionalize` and cannot write to an argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import (
    retrieve_all_functorch_interpreters,
    retrieve_current_functorch_interpreter,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

from ..runtime.dispatch import needs_autograd
from ..runtime.entry import run
from ..runtime.gradients import run_forward
from ..runtime.registry import Arrays, Op, Options
from ..runtime.snapshot import snapshot
from .autograd import NO_SECOND_DERIVATIVES, backward_pass, forward_pass, node_arguments
from .batching import run_mapped
from .shape_call import assemble, describe, members

_Transform = _functorch.TransformType


def run_transformed(op: Op, arrays: Arrays, options: Options) -> Any:
    interpreter = retrieve_current_functorch_interpreter()
    rule = {_Transform.Vmap: _vmap, _Transform.Functionalize: _functionalize}.get(interpreter.key(), _grad)
    return rule(interpreter, op, _map(_functorch.unwrap_if_dead, arrays), options)


def refuse_tangents(arrays: Arrays) -> None:
    for name, x in arrays.items():
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but cupyattn has no forward-mode derivatives.")


def _map(function: Callable[[torch.Tensor], Any], arrays: Arrays) -> Arrays:
    return {name: function(x) if isinstance(x, torch.Tensor) else x for name, x in arrays.items()}


def _vmap(interpreter: Any, op: Op, arrays: Arrays, options: Options) -> Any:
    level, inner, axes = interpreter.level(), dict(arrays), {}
    for name, x in arrays.items():
        if isinstance(x, torch.Tensor) and _functorch.maybe_get_level(x) == level:
            inner[name], axes[name] = _functorch._unwrap_batched(x, level)
    with torch.no_grad():  # a gradient is refused below, if at all
        call, result, _ = describe(op, arrays, options)
    mapped = call.read & axes.keys()
    if mapped and call.written:
        raise NotImplementedError(
            f"{call.written[0].name} is written to, which torch.vmap cannot do while it maps {min(mapped)}."
        )
    with interpreter.lower():
        if not mapped:
            return run(op, inner, options)
        inner |= {name: inner[name].movedim(axis, 0) for name, axis in axes.items()}
        results = run_mapped(op, inner, options, set(axes), members(result))
    return assemble(result, [_functorch._add_batch_dim(x, 0, level) for x in results])


def _functionalize(interpreter: Any, op: Op, arrays: Arrays, options: Options) -> Any:
    api: Any = FunctorchFunctionalizeAPI(interpreter)
    with torch.no_grad():
        call, shapes, _ = describe(op, arrays, options)
    inner, written = _map(api.unwrap_tensors, arrays), [view.name for view in call.written]
    with interpreter.lower():
        inner |= {name: inner[name].clone() for name in written}
        result = run(op, inner, options)
    for name in written:
        arrays[name].copy_(api.wrap_tensors(inner[name]))
    pairs = zip(members(result), members(shapes), strict=True)
    return assemble(
        result, [api.wrap_tensors(x) if view.buffer.slot < 0 else arrays[view.name] for x, view in pairs]
    )


def _grad(interpreter: Any, op: Op, arrays: Arrays, options: Options) -> Any:
    """For `grad`, `vjp` and `jvp`. A tensor from outside the transform needs no gradient at its level."""
    level = interpreter.level()
    own = _map(
        lambda x: x if _functorch.maybe_get_level(x) == level else _functorch._wrap_for_grad(x, level), arrays
    )
    if interpreter.key() == _Transform.Jvp:
        refuse_tangents(own)
    if op.gradient and needs_autograd(own):
        with enable_single_level_autograd_function():
            return _AtLevel.apply(interpreter, *node_arguments(op, snapshot(own), options))  # type: ignore[attr-defined]
    call, shapes, _ = describe(op, own, options)  # refuses a gradient that the op does not have
    with interpreter.lower():
        result = run(op, _map(lambda x: _functorch._unwrap_for_grad(x, level), own), options)
    for view in call.written:
        torch.autograd.graph.increment_version(arrays[view.name])
    pairs = zip(members(result), members(shapes), strict=True)
    return assemble(
        result,
        [
            _functorch._wrap_for_grad(x, level) if view.buffer.slot < 0 else arrays[view.name]
            for x, view in pairs
        ],
    )


def _forward_below(interpreter: Any, op: Op, arrays: Arrays, options: Options, wrt: tuple[str, ...]) -> Any:
    """`run_forward`, which the levels below may differentiate too."""
    level = interpreter.level()
    inner = _map(lambda x: _functorch._unwrap_for_grad(x, level), arrays)
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), interpreter.lower():
        result, saved = run_forward(op, inner, options, wrt)
    wrapped = {id(x): _functorch._wrap_for_grad(x, level) for x in (*members(result), *saved)}
    return assemble(result, [wrapped[id(x)] for x in members(result)]), [wrapped[id(x)] for x in saved]


class _AtLevel(torch.autograd.function._SingleLevelFunction):
    """An op as a node in the graph of one transform."""

    @staticmethod
    def forward(ctx: Any, interpreter: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        return forward_pass(ctx, functools.partial(_forward_below, interpreter), call, tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        with torch.no_grad():
            outgoing = backward_pass(ctx, saved, incoming)
        if not torch.is_grad_enabled() or all(x is None for x in outgoing):
            return None, None, *outgoing
        # The transforms always ask for a graph of the backward pass, so only its use can be refused.
        if any(x.key() == _Transform.Functionalize for x in retrieve_all_functorch_interpreters()):
            raise NotImplementedError("cupyattn has no gradients inside torch.func.functionalize.")
        gradients = [x for x in outgoing if x is not None]
        sources = [x for x in (*saved, *incoming) if x is not None and x.is_floating_point()]
        guarded = iter(_Once.apply(len(gradients), *gradients, *sources))
        return None, None, *(x if x is None else next(guarded) for x in outgoing)


class _Once(torch.autograd.Function):
    """Makes the first `count` tensors depend on the rest, through a node that cannot be differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> None:
        raise NotImplementedError(f"{NO_SECOND_DERIVATIVES}.")

    jvp = backward
