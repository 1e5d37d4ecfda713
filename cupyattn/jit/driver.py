"""The few driver calls that CuPy lacks, or makes too slowly for a 10 us kernel."""

from __future__ import annotations

import ctypes
from typing import Any

from ..core.devices import check as check
from ..core.devices import libcuda
from ..core.environment import import_cupy

library = libcuda


def pointer(address: int) -> Any:
    """An argument in the form that ctypes passes fastest."""
    return ctypes.c_void_p.from_param(address)


def ensure_context(device: int) -> None:
    """The driver, unlike the runtime, gives a new thread none. If it has one, that must be `device`'s."""
    cuda = import_cupy().cuda
    if not cuda.driver.ctxGetCurrent():
        cuda.runtime.setDevice(device)
        cuda.runtime.deviceGetLimit(0)
