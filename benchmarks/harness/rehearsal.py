"""Which of our kernels run, and compiling them in threads while the peers set themselves up."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from cupyattn.jit import compiler, loading
from cupyattn.jit.launch import Launch, Workbench
from cupyattn.runtime import dispatch


@contextlib.contextmanager
def compiling_only() -> Iterator[None]:
    """Our kernels are compiled but not launched. One that fails to compile says so when its row is run."""
    import cupy

    seen = set()

    def load(kernel: Any, arch: int, device: int, shared_bytes: int) -> None:
        cupy.cuda.Device(device).use()
        compiler.load(kernel, arch, device, shared_bytes)

    def start(launch: Launch, bench: Workbench) -> None:
        variant = launch.kernel, launch.arch, bench.device, launch.shared_bytes
        if variant not in seen:
            seen.add(variant)
            threads.submit(load, *variant)

    with (
        ThreadPoolExecutor(os.cpu_count()) as threads,
        mock.patch.object(Launch, "start", start),
        mock.patch.object(loading, "load_all"),  # which would wait for them
    ):
        yield


@contextlib.contextmanager
def kernels_of(arch: int | None) -> Iterator[None]:
    with mock.patch.dict(os.environ, {"CUPYATTN_ARCH": str(arch)} if arch else {}):
        dispatch.forget_plans()
        yield
    dispatch.forget_plans()
