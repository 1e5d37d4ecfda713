"""The few driver calls that CuPy lacks, or makes too slowly for a 10 us kernel."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from typing import Any

from ..core.arrays import import_cupy

_thread = threading.local()


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def pointer(address: int) -> Any:
    """An argument in the form that ctypes passes fastest."""
    return ctypes.c_void_p.from_param(address)


def ensure_context(device: int) -> None:
    """The driver, unlike the runtime, gives a new thread none. `device` must be the current one."""
    if not hasattr(_thread, "has_context"):
        import_cupy().cuda.runtime.setDevice(device)
        import_cupy().cuda.runtime.deviceGetLimit(0)
        _thread.has_context = True


def check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA could not {action}: {(text.value or b'').decode()} (error {status}).")


def order_streams(first: int, second: int) -> None:
    """Make later work on `second` wait for what is now queued on `first`, without blocking the host."""
    if first != second:
        cuda = import_cupy().cuda
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, first)
        cuda.runtime.streamWaitEvent(second, event.ptr)
