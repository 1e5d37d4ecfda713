"""Makes a device current, and orders streams. Neither blocks the host, nor touches any other device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

from .environment import import_cupy

_LAST_DEFAULT_STREAM = 2  # 0 and 1 are the legacy default stream, and 2 is the thread's
_RELAXED_CAPTURE = 2


@functools.cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        libcuda().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA could not {action}: {(text.value or b'').decode()} (error {status}).")


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """By the driver's stack of contexts. Going back by cudaSetDevice would create one on the old device."""
    if import_cupy().cuda.runtime.getDevice() == device:
        yield
        return
    check(libcuda().cuCtxPushCurrent_v2(_primary_context(device)), f"switch to GPU {device}")
    try:
        yield
    finally:
        libcuda().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _primary_context(device: int) -> ctypes.c_void_p:
    """The one that the CUDA runtime uses, and so CuPy and torch."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    check(libcuda().cuDeviceGet(ctypes.byref(handle), device), f"find GPU {device}")
    check(libcuda().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle), f"open GPU {device}")
    return context


def order_streams(first: int, second: int) -> None:
    """Make later work on `second` wait for what is now queued on `first`."""
    if first != second:
        cuda = import_cupy().cuda
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, first)
        cuda.runtime.streamWaitEvent(second, event.ptr)


def hand_over(first: int, second: int) -> None:
    """Likewise, unless just one of them is being captured: a graph reads its inputs only when it runs."""
    if first != second and is_capturing(first) == is_capturing(second):
        order_streams(first, second)


def is_capturing(stream: int) -> bool:
    return stream > _LAST_DEFAULT_STREAM and import_cupy().cuda.runtime.streamIsCapturing(stream)


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread query events and free memory, which would otherwise spoil a capture under way."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        libcuda().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
