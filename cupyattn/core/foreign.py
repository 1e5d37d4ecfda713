"""Views the CUDA arrays of other libraries as CuPy's, through DLPack or `__cuda_array_interface__`.

The owner may reuse the memory once it is released, and knows nothing of our stream. So a view that is dropped
leaves a loan, which holds the memory until the work queued by then has finished.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import weakref
from typing import Any

import numpy as np

from . import devices
from .environment import import_cupy

_DLPACK_CUDA = (2, 13)  # device memory, managed memory
_VERSIONED, _FLAGS_AT, _READ_ONLY = b"dltensor_versioned", 24, 1  # of DLManagedTensorVersioned
_LEGACY_STREAM = 1  # as both protocols spell CuPy's null stream
_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

loans: collections.deque[tuple[Any, Any]] = collections.deque()  # an event, and what to hold until it


class _Lease:
    """The owner of a view's memory, as CuPy sees it."""


@functools.cache
def read_only_type() -> type:
    """CuPy has no such flag."""
    return type("ReadOnlyArray", (import_cupy().ndarray,), {"read_only": True})


def import_array(array: Any) -> Any:
    """A CuPy array for use on CuPy's current stream, or None if `array` is no CUDA array."""
    if hasattr(array, "__dlpack_device__") and (place := array.__dlpack_device__())[0] in _DLPACK_CUDA:
        return _from_dlpack(array, place[1])
    interface = getattr(array, "__cuda_array_interface__", None)
    return None if interface is None else _from_interface(array, interface)


def _from_dlpack(array: Any, device: int) -> Any:
    cupy = import_cupy()
    with devices.on_device(device):
        stream = cupy.cuda.get_current_stream(device).ptr or _LEGACY_STREAM
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # from a producer that is older than DLPack 1.0
            capsule = array.__dlpack__(stream=stream)
        read_only = _capsule_is(capsule, _VERSIONED) and (
            ctypes.c_uint64.from_address(_capsule_pointer(capsule, _VERSIONED) + _FLAGS_AT).value & _READ_ONLY
        )
        taken = cupy.from_dlpack(capsule)
    layout = taken.shape, taken.dtype, taken.strides
    return _lend(taken, layout, taken.data.ptr, taken.data.device_id, bool(read_only), None)


def _from_interface(array: Any, interface: dict[str, Any]) -> Any:
    """CuPy's own import would make the host wait for the producer's stream."""
    runtime, kind = import_cupy().cuda.runtime, type(array).__name__
    if interface.get("mask") is not None:
        raise TypeError(f"This {kind} has a mask, which cupyattn cannot honour. Pass its data alone.")
    if (producer := interface.get("stream")) == 0:
        raise ValueError(f"This {kind} names stream 0, which __cuda_array_interface__ forbids as ambiguous.")
    address, read_only = interface["data"]
    device = runtime.pointerGetAttributes(address).device if address else runtime.getDevice()
    if device < 0:
        raise ValueError(f"This {kind} has the address {address:#x}, which is not a GPU's.")
    layout = tuple(interface["shape"]), np.dtype(interface["typestr"]), interface.get("strides")
    return _lend(array, layout, address, device, read_only, producer)


def _lend(owner: Any, layout: tuple, address: int, device: int, read_only: bool, producer: int | None) -> Any:
    cupy, lease = import_cupy(), _Lease()
    shape, dtype, strides = layout
    stream = cupy.cuda.get_current_stream(device)
    if producer is not None:
        with devices.on_device(device):
            devices.hand_over(producer, stream.ptr or _LEGACY_STREAM)
    weakref.finalize(lease, _leave_loan, owner, device, stream, producer).atexit = False
    reach = sum(abs(step) * (n - 1) for n, step in zip(shape, strides, strict=True)) if strides else None
    nbytes = math.prod(shape) * dtype.itemsize if reach is None or 0 in shape else reach + dtype.itemsize
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, lease, device), 0)
    return (read_only_type() if read_only else cupy.ndarray)(shape, dtype, pointer, strides)


def _leave_loan(owner: Any, device: int, stream: Any, producer: int | None) -> None:
    """In a capture nothing runs yet, and the caller keeps the graph's inputs alive."""
    if devices.is_capturing(stream.ptr):
        return
    cuda = import_cupy().cuda
    with devices.on_device(device):
        if producer is not None:  # its later work must not overtake ours
            devices.hand_over(stream.ptr or _LEGACY_STREAM, producer)
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, stream.ptr)
    loans.append((event, owner))


def end_loans() -> None:
    """Release what the GPU has finished with, from the oldest on."""
    with devices.beside_captures():
        while True:
            try:
                loan = loans.popleft()
            except IndexError:
                return
            if not loan[0].done:
                loans.appendleft(loan)
                return
            del loan
