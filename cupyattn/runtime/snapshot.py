"""Keeps a call's arguments for its backward pass as they were, whatever the caller does to them next.

Lists and NumPy arrays are copied, and so are a GPU's index arrays, which a loop tends to refill. Torch counts
the writes to a tensor, so a change is refused instead. CuPy's float arrays and masks are the caller's care.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.arrays import NUMPY, Torch, adopt, library_of
from .registry import Arrays


def snapshot(arrays: Arrays) -> Arrays:
    """An array that is given twice is copied once."""
    copies = {key: keep(value) for key, value in {id(value): value for value in arrays.values()}.items()}
    return {name: copies[id(value)] for name, value in arrays.items()}


def keep(value: Any) -> Any:
    if value is None or type(value) in (int, float) or _is_tensor(value):
        return value
    library, array = adopt(value)
    if library is None:
        return _copy_list(value) if hasattr(value, "__len__") else value
    if library is not NUMPY and array.dtype.kind != "i":
        return value
    if 0 not in array.strides:
        return library.copy(array)
    distinct = array[tuple([slice(None if stride else 1) for stride in array.strides])]
    return np.broadcast_to(library.copy(distinct), array.shape)


def _copy_list(values: Any) -> Any:
    try:
        copy = np.array(values)
    except (TypeError, ValueError, RuntimeError):  # the call itself says what is wrong
        return values
    return copy.tolist() if isinstance(values, list | tuple) else copy


def _is_tensor(value: Any) -> bool:
    return type(library_of(type(value))) is Torch


class Versions:
    """How often some tensors had been written to. Torch does not count that in its inference mode."""

    def __init__(self, arrays: Arrays) -> None:
        tensors = {name: x for name, x in arrays.items() if _is_tensor(x) and not x.is_inference()}
        self.counts = [(name, tensor, tensor._version) for name, tensor in tensors.items()]

    def check(self) -> None:
        for name, tensor, count in self.counts:
            if tensor._version != count:
                raise RuntimeError(
                    f"{name} was changed in place after vjp, but the pullback needs it as it was. "
                    "Change a clone of it."
                )
