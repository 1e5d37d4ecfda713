"""Options that reach an op as 0-d tensors: NumPy scalars under the compiler, and sizes under `jit.trace`.

A tracer cannot guard on their values. So they join the op's tensors, as "option.scale" or "option.window.0",
and are read each time that it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..runtime.registry import Arrays, Options

_PREFIX = "option."
_SHAPE_NOTHING = ("causal", "invariant", "interleaved")  # like every float, and the sides of a window


def among_options(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    """An argument that may be a number or an array, such as `k_scale`, was taken for an array."""
    moved = {
        name: x
        for name, x in arrays.items()
        if name in options._fields and _is_scalar(x) and x.is_floating_point()
    }
    return {name: x for name, x in arrays.items() if name not in moved}, options._replace(**moved)


def as_numbers(options: Options) -> Options:
    """As far as the tensors have values."""
    return _replace(options, lambda name, x: x.item() if _is_scalar(x) and not is_fake(x) else x)


def set_aside(options: Options) -> tuple[Options, Arrays]:
    """The options with a valid number in the place of each such tensor, and the tensors."""
    tensors = {}

    def stand_in(name: str, x: Any) -> Any:
        if not _is_scalar(x):
            return x
        if x.is_floating_point() or name.startswith("window.") or name in _SHAPE_NOTHING:
            tensors[_PREFIX + name] = x
            return 0.5 if x.is_floating_point() else x.dtype == torch.bool or 1
        return _fixed(name, x)

    return _replace(options, stand_in), tensors


def put_back(arrays: Arrays, options: Options) -> tuple[Arrays, Options]:
    """Undoes `set_aside`, with numbers where the tensors have values."""
    tensors = {name.removeprefix(_PREFIX): x for name, x in arrays.items() if name.startswith(_PREFIX)}
    if not tensors:
        return arrays, options
    rest = {name: x for name, x in arrays.items() if not name.startswith(_PREFIX)}
    return rest, as_numbers(_replace(options, tensors.get))


def _fixed(name: str, x: torch.Tensor) -> int:
    try:
        return int(x.item()) if x.dtype != torch.bool else bool(x.item())
    except GuardOnDataDependentSymNode:
        raise TypeError(
            f"{name} is a NumPy scalar, whose value the compiler cannot know. Convert it to a Python value "
            "outside the compiled function."
        ) from None


def _is_scalar(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == 0 and x.is_cpu and not x.requires_grad


def _replace(options: Options, function: Callable[[str, Any], Any]) -> Options:
    return type(options)._make(
        type(x)(function(f"{name}.{i}", side) for i, side in enumerate(x))
        if type(x) in (tuple, list)
        else function(name, x)
        for name, x in zip(options._fields, options, strict=True)
    )
