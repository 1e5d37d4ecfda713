"""`precompile`: the kernels of every size, before the first call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import HOST, adopt
from ..core.environment import loaded
from ..core.views import INT64, VECTOR_BYTES, Buffer, Shape, View, contiguous_strides
from ..jit import loading
from ..runtime.call import Call
from ..runtime.dispatch import needs_autograd
from ..runtime.gradients import differentiated_call, intercept, is_differentiable, vjp
from ..runtime.registry import Arrays, Op, Options, parameter_of, refuse_gradient, refuse_out
from ..runtime.rehearsal import Phantom, Rehearsal
from ..runtime.sweep import sweep
from .attention.weights import ATTENTION_WEIGHTS, KEY_MASS
from .varying_axes import varying_axes


def precompile(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Compile now, in parallel, every kernel that calls like this one can need, whatever their sizes.

    Batch sizes and lengths choose among a few kernels, so a server would otherwise stall when a new length
    first needs one. Later calls compile nothing if they have the example's dtypes, heads, head dims, layout
    and options, and pass each index argument as the example does: as a list, or as an array on the GPU.
    The example is not run, and nothing is written. On NumPy arrays and CPU tensors it is only checked.

    Parameters
    ----------
    function : callable
        One of cupyattn's functions on arrays, such as `paged_attention`, or a stand-in for one of
        FlashAttention's, other than ``flash_attn_with_kvcache``. For the backward kernels too, pass tensors
        that require a gradient, or write ``precompile(vjp, attention, q, k, v)``.
    *args, **options
        The arguments of one call, of any size.

    Examples
    --------
    >>> q = np.zeros((1, 16, 8, 64), np.float16)
    >>> ca.precompile(ca.attention, q, q, q, causal=True)
    """
    if (torch := loaded.torch) is not None and torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(precompile)(function, *args, **options)
    op, arrays, plain, wrt = _example(function, args, options)
    arrays = {name: x.detach() if getattr(x, "requires_grad", False) else x for name, x in arrays.items()}
    call = _UnrunCall(arrays)
    op.planner(call, plain)

    phantoms = {name: _phantom(name, x) for name, x in arrays.items()}
    rehearsal = Rehearsal(None if call.program is None else call.program.target)
    if call.program is None:
        rehearsal.plan(op, phantoms, plain, wrt)
    else:
        sweep(rehearsal, op, phantoms, plain, wrt, varying_axes(op, phantoms, plain))
        loading.load_all([*call.program.launches, *rehearsal.launches.values()], call.device)


def _example(function: Any, args: Sequence[Any], options: dict[str, Any]) -> tuple[Op, Arrays, Options, Any]:
    """What the call would run, and the arrays that it would differentiate."""
    while isinstance(function, functools.partial):
        function, args, options = function.func, (*function.args, *args), function.keywords | options
    tensor = next((x for x in (*args, *options.values()) if hasattr(x, "new_empty")), None)
    if options.get("dropout") and options.get("seed") is None and tensor is not None:
        options["seed"] = tensor.new_empty(1, dtype=loaded.torch.int64)  # as drawn, but with no draw
    if function is vjp and args:
        _check_function(args[0])
        return differentiated_call(args[0], args[1:], options.pop("wrt", None), options)
    _check_function(function)
    op, arrays, plain = intercept(function, args, options)
    return op, arrays, plain, _requiring_gradients(op, arrays)


def _check_function(function: Any) -> None:
    module = str(function.__module__) if inspect.isroutine(function) else ""
    is_stand_in = module.endswith(".flash_attn_interface") and is_differentiable(
        function
    )  # one op, at any size
    if not (module.startswith(f"{__package__}.") or is_stand_in) or function is precompile:
        label = getattr(function, "__qualname__", type(function).__name__)
        raise TypeError(
            f"function is {label}, but must be one of the functions on arrays at the top level of cupyattn, "
            "such as cupyattn.attention, or a stand-in such as flash_attn_varlen_func. For any other, pass "
            "each one that it calls."
        )


def _requiring_gradients(op: Op, arrays: Arrays) -> tuple[str, ...]:
    if not needs_autograd(arrays) or op in (ATTENTION_WEIGHTS, KEY_MASS):
        return ()
    wrt = tuple(name for name, x in arrays.items() if getattr(x, "requires_grad", False))
    for name in wrt:
        if op.gradient is None or parameter_of(name) not in op.gradient.parameters:
            refuse_gradient(name)
    if any(parameter_of(name) == "out" and x is not None for name, x in arrays.items()):
        refuse_out()
    return wrt


class _UnrunCall(Call):
    """On the GPU a planner only records. On the host, this keeps it from computing and from allocating."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self.computes = self.program is not None

    def empty(self, name: str, shape: Shape, dtype: np.dtype) -> View:
        return View(name, dtype, shape, contiguous_strides(shape), Buffer(len(self.objects)))


def _phantom(name: str, value: Any) -> Any:
    """Index arguments on the host stand as they do once uploaded. What is no array is left as it is."""
    if isinstance(value, list | tuple | range):
        value = np.asarray(value)
        value = value if value.size else value.astype(INT64)
    library, array = adopt(value)
    if library is None:
        return value
    dtype, shape, strides, address, device = library.layout(name, array)
    if device == HOST:
        return Phantom(dtype, shape, contiguous_strides(shape))
    return Phantom(dtype, shape, strides, address % VECTOR_BYTES)
