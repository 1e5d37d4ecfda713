"""Prints the pip arguments that fit this machine's driver: `python tools/requirements.py demo|test`."""

from __future__ import annotations

import ctypes
import sys


def driver_major() -> int | None:
    """The newest CUDA that the driver runs, or None if there is no driver or no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000


def requirements(purpose: str, major: int | None) -> list[str]:
    if major is not None and major < 12:
        sys.exit(
            f"The NVIDIA driver supports CUDA {major}, but cupyattn needs 12 or later. Please update it."
        )
    cuda = "cuda12" if major == 12 else "cuda13"
    if purpose == "demo":
        return ["-e", f".[{cuda}]" if major else "."]
    # The tests compile every kernel even with no GPU. They use the NVRTC that torch's CUDA build pins, so
    # that register counts and spills are the same on every machine.
    torch, toolkit = ("2.10.0", "12.8") if major == 12 else ("2.13.0", "13.0")
    return ["-e", f".[{cuda},test]", f"torch=={torch}", f"cuda-toolkit=={toolkit}.*"]


if __name__ == "__main__":
    print(*requirements(sys.argv[1], driver_major()))
