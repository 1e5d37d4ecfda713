"""Every op as a torch custom op, which is what tracers, modes and tensor subclasses get to see.

The op named "xxx" is ``cupyattn::xxx(tensors, recipe)``, or ``xxx_(tensors, written, recipe)`` if the call
writes to arguments. recipes.py describes the recipe.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ..core.arrays import torch_library
from ..runtime.dispatch import execute, needs_autograd
from ..runtime.registry import OPS, Arrays, Op, Options
from . import flops, recipes, scalars, seeds
from .autograd import record_any
from .shape_call import assemble, describe, dry_run, members
from .transforms import refuse_tangents, run_transformed

Tensors = Sequence[torch.Tensor]

_NEW_RESULTS = 2  # of an op that writes: torch cannot make one functional if it returns a list
_library = torch.library.Library("cupyattn", "DEF")


def before_dispatch() -> bool:
    """Whether a tracer such as `torch.export` records calls before autograd and `torch.func` see them."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def run_as_op(op: Op, arrays: Arrays, options: Options) -> Any:
    with _without_jit_trace():
        call, result, plain = describe(op, arrays, options)
    tensors = dict(call.tensors)
    written = {view.name: tensors.pop(view.name) for view in call.written}
    if written and len(call.new(result)) > _NEW_RESULTS:
        raise NotImplementedError("Where torch traces a call, out must have an array for every result.")
    if written and torch._C._is_tracing():
        raise NotImplementedError(
            f"{next(iter(written))} is written to, which torch.jit.trace would drop. Use torch.export."
        )
    for tensor in written.values():
        _fix_offset(tensor)
    recipe = recipes.write(op, plain.constants, plain.options, [*tensors, *written])
    lists = [list(tensors.values()), list(written.values())] if written else [list(tensors.values())]
    torch_op = getattr(torch.ops.cupyattn, op.name + "_" * bool(written)).default
    flops.tell_active_counters()
    with _blaming_subclasses(tensors | written):
        new = torch_op(*lists, recipe)
    if "seed" in tensors:
        seeds.draw_once(torch_op, list(tensors).index("seed"))
    fresh = iter(new)
    return assemble(result, [next(fresh) if x.buffer.slot < 0 else written[x.name] for x in members(result)])


@contextlib.contextmanager
def _without_jit_trace() -> Iterator[None]:
    """Under `torch.jit.trace` the lengths of axes are tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _blaming_subclasses(tensors: Arrays) -> Iterator[None]:
    """The arguments are checked by now. A subclass that does not know an op may fail in any way."""
    try:
        yield
    except (IndexError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        for name, x in tensors.items():
            if not torch_library().is_plain_type(type(x)) and not type(x).__module__.startswith(
                "torch._subclasses"
            ):
                raise TypeError(
                    f"{name} is a {type(x).__name__}, which could not run this call: {error}"
                ) from error
        raise


def _fix_offset(tensor: torch.Tensor) -> None:
    """Inductor takes a written view's offset for 0 if it is symbolic, so guard on the sizes in it."""
    offset = tensor.storage_offset()
    if not isinstance(tensor, FunctionalTensor) or not isinstance(offset, torch.SymInt):
        return
    if tensor._base is not None or getattr(tensor, "_inference_mode_base", None) is not None:
        for symbol in offset.node.expr.free_symbols:
            offset.node.shape_env.evaluate_expr(symbol)


def _unpack(*arguments: Any) -> tuple[Op, Arrays, Options]:
    *lists, text = arguments
    recipe = recipes.read(text)
    return recipe.op, *scalars.put_back(recipe.arrays([x for xs in lists for x in xs]), recipe.options)


def _compute(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    bare = [torch_library().bare(x) for x in tensors]  # of a subclass that has handed the op on
    op, arrays, options = _unpack(bare, recipe)
    given = {id(x): tensor for x, tensor in zip(bare, tensors, strict=True)}
    results = [given.get(id(x), x) for x in members(execute(op, arrays, options, torch_library()))]
    if op.name != "estimate":
        return results
    # Where it can read its counts and offsets, it makes less room than a tracer was promised.
    return [_padded(x, view.shape) for x, view in zip(results, dry_run(op, arrays, options)[1], strict=True)]


def _padded(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    missing = [n for had, wanted in zip(x.shape, shape, strict=True) for n in (wanted - had, 0)]
    return torch.nn.functional.pad(x, missing[::-1]) if any(missing) else x


def _fake(tensors: Tensors, text: str) -> list[torch.Tensor]:
    recipe = recipes.read(text)
    arrays = recipe.arrays(tensors)
    with torch.no_grad():
        call, result = dry_run(recipe.op, arrays, recipe.options)
    leader, dtype_of = arrays[call.leader], torch_library().own_dtype
    return [leader.new_empty(view.shape, dtype=dtype_of(view.dtype)) for view in call.new(result)]


def _differentiate(torch_op: Any, *arguments: Any) -> Any:
    """A rule's own calls come back to the ops with gradients off. It refuses a call that writes."""
    recipe = recipes.read(arguments[-1])
    arrays = recipe.arrays([x for tensors in arguments[:-1] for x in tensors])
    refuse_tangents(arrays)
    if needs_autograd(arrays):
        if recipe.op.gradient:
            return list(members(record_any(*_unpack(*arguments))))
        dry_run(recipe.op, arrays, recipe.options)  # refuses, if it reads that tensor
    with torch._C._AutoDispatchBelowAutograd():
        return torch_op(*arguments)


def _transform(tensors: Tensors, recipe: str) -> list[torch.Tensor]:
    """For a traced program that is run under `torch.func`."""
    return list(members(run_transformed(*_unpack(tensors, recipe))))


def _writing(function: Any, tensors: Tensors, written: Tensors, recipe: str) -> tuple[torch.Tensor, ...]:
    new = [x for x in function([*tensors, *written], recipe) if not any(x is other for other in written)]
    return *new, *(written[0].new_empty(0) for _ in range(_NEW_RESULTS - len(new)))


def _define(name: str, signature: str, compute: Any, fake: Any, transform: Any) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.cupyattn, name).default
    _library.impl(op, compute, "CompositeExplicitAutograd")
    _library.impl(op, functools.partial(_differentiate, op), "Autograd")
    _library.impl(op, transform, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(op, fake, lib=_library)


_KERNELS = _compute, _fake, _transform
for _name in (*OPS, "call"):  # version 0.1 exported every stand-in as `call`
    _define(_name, "(Tensor[] tensors, str recipe) -> Tensor[]", *_KERNELS)
    _define(
        f"{_name}_",
        "(Tensor[] tensors, Tensor(a!)[] written, str recipe) -> (Tensor, Tensor)",
        *(functools.partial(_writing, function) for function in _KERNELS),
    )
flops.register()
