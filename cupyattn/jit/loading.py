"""Loads many kernels at once. NVRTC releases the GIL, so threads compile side by side."""

from __future__ import annotations

import collections
import os
import sys
import threading
import time
from collections.abc import Iterable

from . import compiler, driver
from .compiler import Kernel
from .launch import Launch

Variant = tuple[Kernel, int, int, int]  # the arguments of `compiler.load`

_QUIET_SECONDS, _TICK_SECONDS = 1.0, 0.25
_MAX_THREADS = 16  # each takes some hundreds of MB
_loaded: set[Variant] = set()


def load_all(launches: Iterable[Launch], device: int) -> None:
    """Afterwards no launch among these waits for the compiler or the disk."""
    by_source: dict[tuple, list[Variant]] = {}  # the kernels of one source are compiled together
    for variant in dict.fromkeys((x.kernel, x.arch, device, x.shared_bytes) for x in launches):
        if variant not in _loaded:
            kernel, arch = variant[:2]
            by_source.setdefault((kernel.file, kernel.macros, arch), []).append(variant)
    if by_source:
        _Compilation(list(by_source.values()), device).run()


class _Compilation:
    """On plain threads, since an executor refuses work once the main thread has ended."""

    def __init__(self, groups: list[list[Variant]], device: int) -> None:
        self.waiting, self.total, self.device = collections.deque(groups), len(groups), device
        self.done: list[list[Variant]] = []
        self.errors: list[Exception] = []
        self.started, self.line = time.monotonic(), ""

    def run(self) -> None:
        count = min(self.total, os.cpu_count() or 1, _MAX_THREADS)
        threads = [threading.Thread(target=self._work, name="cupyattn-compile") for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    self._show_progress()
                    thread.join(_TICK_SECONDS)
        finally:
            self.waiting.clear()  # after Ctrl-C, only what has begun goes on
            if self.line:
                print(f"\r{' ' * len(self.line)}\r", end="", file=sys.stderr, flush=True)
        if self.errors:
            raise self.errors[0]

    def _work(self) -> None:
        while not self.errors:
            try:
                group = self.waiting.popleft()
            except IndexError:
                return
            try:
                driver.ensure_context(self.device)
                for variant in group:
                    compiler.load(*variant)
            except Exception as error:
                self.errors.append(error)
            else:
                _loaded.update(group)
                self.done.append(group)

    def _show_progress(self) -> None:
        seconds = time.monotonic() - self.started
        if seconds >= _QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
            self.line = f"cupyattn: compiling kernels, {len(self.done)} of {self.total} done, {seconds:.0f} s"
            print(f"\r{self.line}", end="", file=sys.stderr, flush=True)
