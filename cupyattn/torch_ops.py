"""Every planner as a torch custom op. Imported only once torch traces a call, or autocast is on.

The planner `plan_xxx` is the op ``cupyattn::xxx(tensors, recipe)``, or ``xxx_(tensors, written, recipe)`` if
the call writes to arguments. The recipe is a string with all else: the planner, the tensors' names, and the
arguments that are not tensors. Running the planner on shapes alone tells torch what the op returns.
"""

from __future__ import annotations

import functools
import importlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from .arrays import Array, Library, library_of, torch_library
from .autocast import autocast
from .autograd import record
from .call import Call
from .dispatch import Planner, execute, needs_autograd
from .gradients import RULES, Arrays, intercepting, refuse_gradient
from .views import Buffer, Shape, View, contiguous_strides

Tensors = Sequence[torch.Tensor]

_NEW_RESULTS = 2  # of an op that writes: torch cannot make one functional if it returns a list
_NUMBERS: Any = (torch.SymBool, bool), (torch.SymInt, int), (torch.SymFloat, float)
_library = torch.library.Library("cupyattn", "DEF")


def divert(planner: Planner, arrays: Arrays, options: tuple) -> Any:
    """Stands in for `execute`. The compiler traces no further than this."""
    if isinstance(next(iter(arrays.values())), torch.Tensor):
        return call_planner(f"{planner.__module__}:{planner.__name__}", arrays, options)
    return _untraced(planner, arrays, options)


@torch.compiler.disable
def _untraced(planner: Planner, arrays: Arrays, options: tuple) -> Any:
    return execute(planner, arrays, options, library_of(type(next(iter(arrays.values())))))


def call_planner(path: str, arrays: Arrays, options: tuple) -> Any:
    planner = _find(path)
    for name, x in arrays.items():
        if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but cupyattn has no forward-mode derivatives.")
    arrays = autocast(planner.__name__, arrays)
    if not torch._C._len_torch_dispatch_stack() or intercepting.get():
        return execute(planner, arrays, options, torch_library())

    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
    plain = [_encode(name, None if name in tensors else x) for name, x in arrays.items()]
    described = [path, list(arrays), plain, _encode("an option", options)]
    call, result = _dry_run(planner, arrays | _constants(described) | tensors, _decode(described[3]))
    written = {view.name: tensors.pop(view.name) for view in call.written}
    for tensor in written.values():
        _fix_offset(tensor)
    recipe = json.dumps([*described, [*tensors, *written]])
    name = planner.__name__.removeprefix("plan_") if planner.__name__ in _PLANNERS else "call"
    if not written:
        new = getattr(torch.ops.cupyattn, name)(list(tensors.values()), recipe)
    elif len(call.new(result)) <= _NEW_RESULTS:
        new = getattr(torch.ops.cupyattn, f"{name}_")(list(tensors.values()), list(written.values()), recipe)
    else:
        raise NotImplementedError("Where torch traces a call, out must have an array for every result.")
    fresh = iter(new)
    answer = tuple(next(fresh) if view.buffer.slot < 0 else written[view.name] for view in _members(result))
    return answer[0] if isinstance(result, View) else result and answer


def _fix_offset(tensor: torch.Tensor) -> None:
    """Inductor takes a written view's offset for 0 if it is symbolic, so guard on the sizes in it."""
    offset = tensor.storage_offset()
    if not isinstance(tensor, FunctionalTensor) or not isinstance(offset, torch.SymInt):
        return
    if tensor._base is not None or getattr(tensor, "_inference_mode_base", None) is not None:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


class ShapeCall(Call):
    """Shows a planner the dtypes and the shapes of tensors, which may be symbolic, and computes nothing."""

    computes = False

    def __init__(self, arrays: Arrays, differentiable: bool) -> None:
        self.tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
        self.differentiable = differentiable
        dtype_of = torch_library().numpy_dtype
        super().__init__(arrays | {name: np.zeros((), dtype_of(name, x)) for name, x in self.tensors.items()})

    def empty(self, name: str, shape: Shape, dtype: np.dtype) -> View:
        self.allocated.append(View(name, dtype, shape, contiguous_strides(shape), Buffer(-1)))
        return self.allocated[-1]

    def writes(self, view: View, may_be: Sequence[str] = ()) -> View:
        self.written.append(view)
        return view

    def new(self, result: Any) -> list[View]:
        """The members of the planner's result that are not arguments."""
        return [view for view in _members(result) if view.buffer.slot < 0]

    def _view(self, name: str, library: Library, array: Array) -> View:
        if name not in self.tensors:
            return super()._view(name, library, array)
        if not self.differentiable and torch_library().needs_gradient(self.tensors[name]):
            refuse_gradient(name)
        shape = tuple(self.tensors[name].shape)
        return View(name, array.dtype, shape, contiguous_strides(shape), Buffer(self.slots[name]))


def _dry_run(planner: Planner, arrays: Arrays, options: tuple) -> tuple[ShapeCall, Any]:
    call = ShapeCall(arrays, planner in RULES)
    return call, planner(call, *options)


def _members(result: Any) -> Sequence[Any]:
    return () if result is None else [result] if isinstance(result, View | torch.Tensor) else result


def _encode(name: str, value: Any) -> Any:
    """As JSON. A symbolic number is fixed at its present value, for which torch adds a guard."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list):
        return [_encode(name, member) for member in value]
    if isinstance(value, dict):
        return {"dict": [[key, _encode(name, member)] for key, member in value.items()]}
    if isinstance(value, tuple):
        kind = f"{type(value).__module__}:{type(value).__name__}"
        return {kind if kind.startswith("cupyattn.") else "tuple": _encode(name, list(value))}
    for symbolic, plain in _NUMBERS:
        if isinstance(value, symbolic | plain):
            return plain(value)
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"{name} is {type(value).__name__}, which torch cannot trace. Pass a plain Python value.")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(member) for member in value]
    if not isinstance(value, dict):
        return value
    ((kind, members),) = value.items()
    members = _decode(members)
    return tuple(members) if kind == "tuple" else dict(members) if kind == "dict" else _find(kind)(*members)


@functools.cache
def _find(path: str) -> Any:
    module, _, name = path.partition(":")
    found = getattr(importlib.import_module(module), name) if module.startswith("cupyattn.") else None
    if getattr(found, "__module__", None) != module:
        raise ValueError(f"recipe names {path}, which is not part of cupyattn.")
    return found


def _constants(described: Sequence[Any]) -> Arrays:
    return dict(zip(described[1], _decode(described[2]), strict=True))


@functools.lru_cache(1024)
def _read(recipe: str) -> tuple[Planner, Arrays, tuple, list[str]]:
    described = json.loads(recipe)
    return _find(described[0]), _constants(described), _decode(described[3]), described[4]


def _unpack(recipe: str, tensors: Tensors) -> tuple[Planner, Arrays, tuple]:
    planner, constants, options, names = _read(recipe)
    return planner, constants | dict(zip(names, tensors, strict=True)), options


def _compute(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    return list(_members(execute(*_unpack(recipe, tensors), torch_library())))


def _fake(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    planner, arrays, options = _unpack(recipe, tensors)
    with torch.no_grad():
        call, result = _dry_run(planner, arrays, options)
    leader, dtype_of = arrays[call.leader], torch_library().own_dtype
    return [leader.new_empty(view.shape, dtype=dtype_of(view.dtype)) for view in call.new(result)]


def _differentiate(op: Any, *arguments: Any) -> Any:
    """A rule's own calls come back to the ops with gradients off. It refuses a call that writes."""
    *lists, recipe = arguments
    planner, arrays, options = _unpack(recipe, [x for tensors in lists for x in tensors])
    if needs_autograd(arrays):
        if planner in RULES:
            return list(_members(record(planner, arrays, options)))
        _dry_run(planner, arrays, options)  # refuses, if it reads that tensor
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def _writing(function: Any, tensors: Tensors, written: Tensors, recipe: str) -> tuple[torch.Tensor, ...]:
    new = [x for x in function([*tensors, *written], recipe) if not any(x is other for other in written)]
    return *new, *(written[0].new_empty(0) for _ in range(_NEW_RESULTS - len(new)))


def _define(name: str, signature: str, compute: Any, fake: Any) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.cupyattn, name).default
    _library.impl(op, compute, "CompositeExplicitAutograd")
    _library.impl(op, functools.partial(_differentiate, op), "Autograd")
    torch.library.register_fake(op, fake, lib=_library)


# The stand-ins' private planners share the op `call`.
_PLANNERS = {
    name
    for path, module in list(sys.modules.items())
    if path.startswith("cupyattn.") and path.count(".") == 1
    for name in vars(module)
    if name.startswith("plan_")
}
for _name in {"call", *(name.removeprefix("plan_") for name in _PLANNERS)}:
    _define(_name, "(Tensor[] tensors, str recipe) -> Tensor[]", _compute, _fake)
    _define(
        f"{_name}_",
        "(Tensor[] tensors, Tensor(a!)[] written, str recipe) -> (Tensor, Tensor)",
        *(functools.partial(_writing, function) for function in (_compute, _fake)),
    )

torch.compiler.allow_in_graph(call_planner)
