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
from torch.overrides import TorchFunctionMode

from ..mods.trace import PARAMETERS, finish, start
from ..mods.values import SymbolicValue, Tape
from ..ops.attention.mods import with_functions
from ..runtime.entry import run
from ..runtime.registry import Arrays, Op, Options
from .custom_ops import call_op


def run_compiled(op: Op, arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Any:
    """Stands in for `run_with_functions`. The compiler traces this."""
    q = next(iter(arrays.values()))
    functions = {"score_mod": score_mod, "mask_mod": mask_mod}
    if not isinstance(q, torch.Tensor) or not all(f is None or callable(f) for f in functions.values()):
        return _uncompiled(op, arrays, options, score_mod, mask_mod)
    results = {}
    for option, function in functions.items():  # no graph may end in here, and none does inside a loop
        if function is not None:
            values = arguments(option, q)
            with _ElementsByIndex():
                results[option] = values[0], function(*values)
    return call_traced(op.name, arrays, options, results)


@torch.compiler.disable
def _uncompiled(op: Op, arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Any:
    return run(op, arrays, with_functions(arrays, options, score_mod, mask_mod))


def _is_example(function: Any) -> bool:
    """Whether the compiler calls `function` only to learn the shapes and dtypes of its results."""
    return getattr(get_current_node(), "target", None) is function


@torch.compiler.allow_in_graph
def arguments(option: str, q: torch.Tensor) -> tuple[Any, ...]:
    if not _is_example(arguments):
        return tuple(start(option, q, _SymbolicTensor)[1])
    real = torch.promote_types(q.dtype, torch.float32) if q.itemsize > 1 else torch.float32
    return tuple(
        q.new_zeros((), dtype=real if name == "score" else torch.int32) for name in PARAMETERS[option]
    )


@torch.compiler.allow_in_graph
def call_traced(op_name: str, arrays: Arrays, options: Options, results: dict[str, tuple[Any, Any]]) -> Any:
    """`results` has each function's first argument and its result."""
    arrays = dict(arrays)
    if not _is_example(call_traced):
        texts = {option: finish(first.tape, result, arrays) for option, (first, result) in results.items()}
        return call_op(op_name, arrays, options._replace(**texts))
    # All that shows in the examples is whether a score depends on a tensor that requires a gradient.
    _, score = results.get("score_mod", (None, None))
    if isinstance(score, torch.Tensor) and score.requires_grad:
        options = with_functions(arrays, options, lambda *values: values[0] + score.sum(), None)
    return call_op(op_name, arrays, options)


@torch.compiler.allow_in_graph
def element(array: torch.Tensor, *indices: Any) -> Any:
    """``array[indices]``, for which torch would ask for the values of 0-d indices."""
    if not _is_example(element):
        return array[indices]
    shape = array.shape[len(indices) :]
    return array.sum().to(array.dtype).expand(shape) if array.requires_grad else array.new_zeros(shape)


class _ElementsByIndex(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(i, int) or (isinstance(i, torch.Tensor) and i.ndim == 0) for i in indices):
                return element(args[0], *indices)
        return function(*args, **(kwargs or {}))


class _SymbolicTensor(SymbolicValue, torch.Tensor):  # type: ignore[misc]
    """The compiler turns NumPy's functions into some that take nothing but tensors."""

    def __new__(cls, tape: Tape, place: int) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, ())

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(function, types, args, kwargs)
