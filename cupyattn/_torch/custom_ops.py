"""Every op as a torch custom op. Imported only once torch traces a call, or autocast is on.

The op named "xxx" is ``cupyattn::xxx(tensors, recipe)``, or ``xxx_(tensors, written, recipe)`` if the call
writes to arguments. recipes.py describes the recipe.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from ..core.arrays import library_of, torch_library
from ..core.views import View
from ..runtime.dispatch import execute, needs_autograd
from ..runtime.registry import OPS, Arrays, Op, Options, intercepting
from . import recipes
from .autocast import autocast
from .autograd import record
from .shape_call import dry_run, members

Tensors = Sequence[torch.Tensor]

_NEW_RESULTS = 2  # of an op that writes: torch cannot make one functional if it returns a list
_library = torch.library.Library("cupyattn", "DEF")


def divert(op: Op, arrays: Arrays, options: Options) -> Any:
    """Stands in for `execute`. The compiler traces no further than this."""
    if isinstance(next(iter(arrays.values())), torch.Tensor):
        return call_op(op.name, arrays, options)
    return _untraced(op, arrays, options)


@torch.compiler.disable
def _untraced(op: Op, arrays: Arrays, options: Options) -> Any:
    return execute(op, arrays, options, library_of(type(next(iter(arrays.values())))))


def call_op(op_name: str, arrays: Arrays, options: Options) -> Any:
    op = OPS[op_name]
    for name, x in arrays.items():
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but cupyattn has no forward-mode derivatives.")
    arrays = autocast(op, arrays)
    if not torch._C._len_torch_dispatch_stack() or intercepting.get():
        return execute(op, arrays, options, torch_library())

    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    plain = recipes.read(recipes.write(op, arrays, options, list(tensors)))  # with no symbolic numbers
    call, result = dry_run(op, plain.constants | tensors, plain.options)
    written = {view.name: tensors.pop(view.name) for view in call.written}
    for tensor in written.values():
        _fix_offset(tensor)
    recipe = recipes.write(op, plain.constants, plain.options, [*tensors, *written])
    if not written:
        new = getattr(torch.ops.cupyattn, op.name)(list(tensors.values()), recipe)
    elif len(call.new(result)) <= _NEW_RESULTS:
        new = getattr(torch.ops.cupyattn, f"{op.name}_")(
            list(tensors.values()), list(written.values()), recipe
        )
    else:
        raise NotImplementedError("Where torch traces a call, out must have an array for every result.")
    fresh = iter(new)
    answer = tuple(next(fresh) if view.buffer.slot < 0 else written[view.name] for view in members(result))
    return answer[0] if isinstance(result, View) else result and answer


def _fix_offset(tensor: torch.Tensor) -> None:
    """Inductor takes a written view's offset for 0 if it is symbolic, so guard on the sizes in it."""
    offset = tensor.storage_offset()
    if not isinstance(tensor, FunctionalTensor) or not isinstance(offset, torch.SymInt):
        return
    if tensor._base is not None or getattr(tensor, "_inference_mode_base", None) is not None:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _unpack(text: str, tensors: Tensors) -> tuple[Op, Arrays, Options]:
    recipe = recipes.read(text)
    return recipe.op, recipe.arrays(tensors), recipe.options


def _compute(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    return list(members(execute(*_unpack(recipe, tensors), torch_library())))


def _fake(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    op, arrays, options = _unpack(recipe, tensors)
    with torch.no_grad():
        call, result = dry_run(op, arrays, options)
    leader, dtype_of = arrays[call.leader], torch_library().own_dtype
    return [leader.new_empty(view.shape, dtype=dtype_of(view.dtype)) for view in call.new(result)]


def _differentiate(torch_op: Any, *arguments: Any) -> Any:
    """A rule's own calls come back to the ops with gradients off. It refuses a call that writes."""
    *lists, recipe = arguments
    op, arrays, options = _unpack(recipe, [x for tensors in lists for x in tensors])
    if needs_autograd(arrays):
        if op.gradient:
            return list(members(record(op, arrays, options)))
        dry_run(op, arrays, options)  # refuses, if it reads that tensor
    with torch._C._AutoDispatchBelowAutograd():
        return torch_op(*arguments)


def _writing(function: Any, tensors: Tensors, written: Tensors, recipe: str) -> tuple[torch.Tensor, ...]:
    new = [x for x in function([*tensors, *written], recipe) if not any(x is other for other in written)]
    return *new, *(written[0].new_empty(0) for _ in range(_NEW_RESULTS - len(new)))


def _define(name: str, signature: str, compute: Any, fake: Any) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.cupyattn, name).default
    _library.impl(op, compute, "CompositeExplicitAutograd")
    _library.impl(op, functools.partial(_differentiate, op), "Autograd")
    torch.library.register_fake(op, fake, lib=_library)


for _name in (*OPS, "call"):  # version 0.1 exported every stand-in as `call`
    _define(_name, "(Tensor[] tensors, str recipe) -> Tensor[]", _compute, _fake)
    _define(
        f"{_name}_",
        "(Tensor[] tensors, Tensor(a!)[] written, str recipe) -> (Tensor, Tensor)",
        *(functools.partial(_writing, function) for function in (_compute, _fake)),
    )

torch.compiler.allow_in_graph(call_op)
