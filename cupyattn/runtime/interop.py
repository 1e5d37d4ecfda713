"""Hands arrays to and from torch without copying them."""

from __future__ import annotations

import numpy as np

from ..core.arrays import HOST, Array, Layout, adopt, cupy_library, import_cupy, torch_library
from ..core.devices import on_device, order_streams
from ..core.environment import explained


def from_torch(tensor: Array) -> Array:
    """View a CUDA tensor as a CuPy array, or a CPU tensor as a NumPy array.

    Later work on CuPy's current stream waits for what is now queued on torch's; the host does not wait.
    If the two streams differ, hold the array until that work is done, or hand it back with `to_torch`:
    torch reuses freed memory in the order of its own stream.

    Parameters
    ----------
    tensor : torch.Tensor
        Of any strides. One that requires a gradient must be detached first, unless gradients are off.

    Returns
    -------
    array
        With the same memory, which it keeps alive, and the same strides. bfloat16 and float8 become the
        dtypes of ``ml_dtypes``.

    Examples
    --------
    >>> import torch
    >>> tensor = torch.zeros(2)
    >>> ca.from_torch(tensor)[1] = 5
    >>> tensor
    tensor([0., 5.])
    """
    library, _ = adopt(tensor)
    if library is None or library.noun != "torch tensor":
        raise TypeError(f"tensor must be a torch tensor, but is {type(tensor).__name__}.")
    layout = library.layout("tensor", torch_library().bare(tensor))
    if library.needs_gradient(tensor):
        raise ValueError("tensor requires a gradient, which an array cannot carry. Pass tensor.detach().")
    if tensor.is_conj():
        raise ValueError(
            "tensor is a lazy conjugate, whose memory holds other values. Pass tensor.resolve_conj()."
        )
    bits = tensor.detach().view(getattr(torch_library().torch, _carrier(layout.dtype).name))
    if layout.device == HOST:
        return bits.numpy().view(layout.dtype)
    with explained(), on_device(layout.device):
        order_streams(library.stream(layout.device), cupy_library().stream(layout.device))
    return _wrap_in_cupy(layout, owner=bits)


def to_torch(array: Array) -> Array:
    """View a CuPy array as a CUDA tensor, or a NumPy array as a CPU tensor.

    Later work on torch's current stream waits for what is now queued on CuPy's; the host does not wait.
    If the two streams differ, hold the tensor until that work is done, or hand it back with `from_torch`:
    CuPy reuses freed memory in the order of its own stream.

    Parameters
    ----------
    array : cupy.ndarray or numpy.ndarray
        With no reversed axis, since torch has no negative strides.

    Returns
    -------
    torch.Tensor
        With the same memory, which it keeps alive, and the same strides.

    Examples
    --------
    >>> array = np.zeros(2)
    >>> ca.to_torch(array)[1] = 5
    >>> array
    array([0., 5.])
    """
    import torch

    library, array = adopt(array)
    if library is None or library is torch_library():
        raise TypeError(f"array must be a CuPy or NumPy array, but is {type(array).__name__}.")
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or not array.dtype.isnative:
        raise TypeError(f"array has dtype {array.dtype}, which torch does not have.")
    device = library.layout("array", array).device
    if array.size == 0:  # it has no memory to share, and may have no address
        return torch.empty(array.shape, dtype=dtype, device="cpu" if device == HOST else device)
    bits = _without_negative_strides(array).view(_carrier(array.dtype))
    if device == HOST:
        return torch.from_numpy(bits).view(dtype)
    with on_device(device):
        order_streams(library.stream(device), torch_library().stream(device))
        return torch.from_dlpack(bits.__dlpack__(stream=-1)).view(dtype)  # -1 orders nothing more


def _carrier(dtype: np.dtype) -> np.dtype:
    """A dtype of the same size that all three libraries know."""
    return np.dtype(f"int{8 * dtype.itemsize}") if dtype.type.__module__ == "ml_dtypes" else dtype


def _wrap_in_cupy(layout: Layout, owner: Array) -> Array:
    cupy = import_cupy()
    dtype, shape, strides, address, device = layout
    reach = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    memory = cupy.cuda.UnownedMemory(address, reach * dtype.itemsize, owner, device)
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    return cupy.ndarray(shape, _carrier(dtype), cupy.cuda.MemoryPointer(memory, 0), byte_strides).view(dtype)


def _without_negative_strides(array: Array) -> Array:
    """Torch aborts the process if it is handed one. On an axis of length 1 the sign means nothing."""
    if all(stride >= 0 for stride in array.strides):
        return array
    if any(stride < 0 and n > 1 for n, stride in zip(array.shape, array.strides, strict=True)):
        raise ValueError(
            f"array has strides {array.strides}, but torch cannot view a reversed axis. Pass array.copy()."
        )
    return array[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)]
