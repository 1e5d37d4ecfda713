"""The few driver calls that CuPy lacks, or makes too slowly for a 10 us kernel."""

from __future__ import annotations

import ctypes
import functools
import sys

from ..arrays import import_cupy


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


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
