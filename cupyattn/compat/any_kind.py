"""The few array operations that the stand-ins need for indices, on NumPy, CuPy and torch alike."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ..core.arrays import Array, adopt_argument, is_tensor
from ..core.environment import loaded


def as_array(name: str, array: Any) -> Array:
    """An array that can be sliced. Other CUDA arrays become CuPy's."""
    if is_tensor(array) or isinstance(array, np.ndarray):  # which torch's compiler can trace
        return array
    return adopt_argument(name, array)[1]


def namespace(array: Array) -> Any:
    return loaded.torch if is_tensor(array) else np if isinstance(array, np.ndarray) else loaded.cupy


def beside(like: Array, function: str, *arguments: Any, **options: Any) -> Array:
    """Calls a function that makes an array, such as "arange", for the kind and the device of `like`."""
    library = namespace(like)
    if is_tensor(like):
        return getattr(library, function)(*arguments, **options, device=like.device)
    with contextlib.nullcontext() if library is np else like.device:
        return getattr(library, function)(*arguments, **options)


def indices_beside(like: Array, name: str, values: Any, *axes: str) -> Array:
    """A list or an array of integers, as an array of the kind and on the device of `like`."""
    try:
        array = beside(like, "asarray", values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array or a list of integers: {error}") from None
    if not str(array.dtype).endswith(("int32", "int64")) and 0 not in array.shape:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be int32 or int64.")
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but needs the axes ({', '.join(axes)}).")
    return array if 0 not in array.shape else beside(like, "zeros", array.shape, dtype=namespace(like).int64)


def cast(array: Array, dtype: Any) -> Array:
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)
