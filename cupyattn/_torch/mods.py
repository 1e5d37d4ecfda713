"""Score and mask functions under ``torch.compile``, whose tracer cannot follow symbolic values.

The compiler sees a function called on 0-d tensors. So it finds the tensors and numbers that the function
uses, guards on them, and puts the function's operations into its graph, between `arguments` and
`call_traced`. When that graph is run, to be lowered or just as it is, `arguments` gives symbolic values
instead. The graph's operations then write the tape, as the function itself does without the compiler, and
leave no trace in the lowered program.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.utils import get_current_node
from torch._subclasses import FakeTensor

from ..mods.spellings import dtype_name
from ..mods.trace import PARAMETERS, finish, start
from ..mods.values import SymbolicValue, Tape
from ..ops.attention.mods import with_functions
from ..runtime.entry import run
from ..runtime.registry import Arrays, Op, Options
from .routing import call_op, rebuilt


def run_compiled(op: Op, arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Any:
    """Stands in for `run_with_functions`. The compiler traces this, or runs it as it is if it cannot."""
    q = next(iter(arrays.values()))
    if not torch.compiler.is_dynamo_compiling() or not isinstance(q, torch.Tensor):
        return _uncompiled(op, arrays, options, score_mod, mask_mod)
    results = {}
    # A graph must not end while it holds symbolic values, and the compiler ends none inside a loop.
    for option, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None:
            values = arguments(option, q)
            results[option] = values[0], function(*values)
    return call_traced(op.name, arrays, rebuilt(options), results)


@torch.compiler.disable
def _uncompiled(op: Op, arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Any:
    return run(op, arrays, with_functions(arrays, options, score_mod, mask_mod))


def _wants_examples(function: Any) -> bool:
    """Whether the compiler calls `function` only to learn the shapes and dtypes of its results."""
    return getattr(get_current_node(), "target", None) is function


@torch.compiler.allow_in_graph
def arguments(option: str, q: torch.Tensor) -> tuple[Any, ...]:
    if not _wants_examples(arguments):
        return tuple(start(option, q, _SymbolicTensor)[1])
    real = torch.float64 if q.dtype == torch.float64 else torch.float32
    dtypes = [real if name == "score" else torch.int32 for name in PARAMETERS[option]]
    return tuple(_Example.of(q.new_zeros((), dtype=dtype)) for dtype in dtypes)


@torch.compiler.allow_in_graph
def call_traced(op_name: str, arrays: Arrays, options: Options, results: dict[str, tuple[Any, Any]]) -> Any:
    """`results` has each function's first argument and its result."""
    arrays = dict(arrays)
    if not _wants_examples(call_traced):
        texts = {option: finish(first.tape, result, arrays) for option, (first, result) in results.items()}
        return call_op(op_name, arrays, options._replace(**texts))
    # All that shows in the result is whether the score depends on a tensor that requires a gradient.
    _, score = results.get("score_mod", (None, None))
    if isinstance(score, torch.Tensor) and score.requires_grad:
        learned = torch.zeros((), device=score.device, requires_grad=True)
        options = with_functions(arrays, options, lambda *_: learned, None)
    return call_op(op_name, arrays, options)


class _Example(FakeTensor):
    """What the compiler computes with in a function. Torch would ask for the value of a 0-d index."""

    @classmethod
    def of(cls, x: Any) -> Any:
        if type(x) is FakeTensor:
            x.__class__ = cls
        return x

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.Tensor.__getitem__:
                array, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
                if all(isinstance(index, torch.Tensor | int | torch.SymInt) for index in indices):
                    element = array.new_zeros(array.shape[len(indices) :])
                    return cls.of(element + array.sum() if array.requires_grad else element)
            result = function(*args, **(kwargs or {}))
            is_new = all(result is not argument for argument in args) and function.__name__ != "__get__"
            return cls.of(result) if is_new else result

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self.to(getattr(torch, dtype_name(dtype)))


class _SymbolicTensor(SymbolicValue, torch.Tensor):  # type: ignore[misc, override]
    """The compiler turns NumPy's functions into some that take nothing but tensors."""

    def __new__(cls, tape: Tape, place: int) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, ())

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(function, types, args, kwargs)
