"""From the files in kernels_cu to a loaded kernel, through `cupy.RawKernel`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.environment import (
    cache_folder,
    explained,
    give_up_cache_folder,
    import_cupy,
    kernels_stay_in_memory,
)
from ..core.views import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8
from .target import device_properties

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, beside it in a checkout.
SOURCES = next(path for path in (_PACKAGE / "kernels_cu", _PACKAGE.parent / "kernels_cu") if path.is_dir())
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_TYPE_NAMES = {
    INT8: "i8",
    FLOAT8: "e4m3",
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "float",
    FLOAT64: "double",
}
_REPEATS_OPTIONS = (12, 9)  # CuPy adds an -arch of its own, and an older NVRTC refuses a second one
_opening_nvrtc = threading.Lock()
_log = logging.getLogger("cupyattn")

Constant = int | str | np.dtype


class Kernel(NamedTuple):
    """One variant of a kernel: a function in a file, and the macros that it is compiled with."""

    file: str
    entry: str
    macros: tuple[tuple[str, Constant], ...]

    @classmethod
    def of(cls, file: str, entry: str, **macros: Constant) -> Kernel:
        """A dtype stands for its CUDA type."""
        return cls(file, entry, tuple(macros.items()))

    def source(self, arch: int) -> str:
        """`arch` picks the code paths, and may be older than the architecture compiled for."""
        lines = [f"#define {name} {_spell(value)}\n" for name, value in (("ARCH", arch), *self.macros)]
        return "".join(lines) + flatten(self.file)

    def describe(self) -> str:
        """For the log, without the macros that are off or hold generated code."""
        spelled = [(name, _spell(value)) for name, value in self.macros]
        shown = [f"{name}={value}" for name, value in spelled if value != "0" and value.isalnum()]
        return f"{self.entry}({', '.join(shown)})"


class _Witness(threading.local):
    """Tells a compilation from a hit in CuPy's cache, since only the former writes a compiler's log."""

    compiled = False

    def write(self, log: str) -> None:
        self.compiled = True


_witness = _Witness()


@functools.cache
def flatten(file: str) -> str:
    """A file with its includes pasted in, once each: CuPy's cache key does not cover headers."""
    seen = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return _INCLUDE.sub(lambda match: paste(match[1]), (SOURCES / name).read_text(encoding="utf-8"))

    return paste(file)


@functools.cache
def load(kernel: Kernel, arch: int, device: int, shared_bytes: int) -> Any:
    """The `cupy.cuda.Function`, ready to launch on the current device, which must be `device`."""
    source, driver = kernel.source(arch), import_cupy().cuda.driver
    _witness.compiled, started = False, time.perf_counter()
    with explained():
        real_arch = device_properties(device)[0]
        try:
            function = _function(source, kernel.entry, real_arch)
        except OSError as error:
            give_up_cache_folder(error)
            function = _function(source, kernel.entry, real_arch)
    level, verb = (logging.INFO, "Compiled") if _witness.compiled else (logging.DEBUG, "Loaded")
    _log.log(level, "%s %s for sm_%d in %.2f s", verb, kernel.describe(), arch, time.perf_counter() - started)
    limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared_bytes > driver.funcGetAttribute(limit, function.ptr):
        driver.funcSetAttribute(function.ptr, limit, shared_bytes)
    return function


def _function(source: str, entry: str, arch: int) -> Any:
    cupy = import_cupy()
    if arch == 90 and _nvrtc_version() < _REPEATS_OPTIONS:
        module = cupy.cuda.Module()
        module.load(_cached_cubin(source, arch))
        return module.get_function(entry)
    options = (*_options(), "-arch=sm_90a") if arch == 90 else _options()
    try:
        kernel = cupy.RawKernel(source, entry, options)
        kernel.compile(_witness)
        return kernel.kernel
    except cupy.cuda.compiler.CompileException as error:
        raise RuntimeError(f"NVRTC could not compile {entry}:\n{error}") from error


def _nvrtc_version() -> tuple[int, int]:
    """Asked before each compilation, since it opens NVRTC, which fails if two threads do so at once."""
    with _opening_nvrtc:
        return import_cupy().cuda.nvrtc.getVersion()


def _options() -> tuple[str, ...]:
    """--minimal leaves out built-in declarations that no kernel uses, which shortens every compilation."""
    return ("-std=c++17", "--minimal") if _nvrtc_version() >= (12, 4) else ("-std=c++17",)


def compile_cubin(source: str, arch: int) -> tuple[bytes, str]:
    """Compile with NVRTC alone, which needs no GPU. Returns the cubin and the assembler's report."""
    nvrtc = import_cupy().cuda.nvrtc
    target = "sm_90a" if arch == 90 else f"sm_{arch}"
    options = [*_options(), f"-arch={target}", "-ftz=true", "-default-device", "--ptxas-options=-v"]
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        _witness.compiled = True
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)  # CuPy drops the last byte
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"NVRTC could not compile for {target}:\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


@functools.cache
def _cached_cubin(source: str, arch: int) -> bytes:
    """On disk it follows its digest, since the driver may crash on a damaged one."""
    if kernels_stay_in_memory():
        return compile_cubin(source, arch)[0]
    key = repr((source, arch, _options(), _nvrtc_version()))
    path = cache_folder() / f"cupyattn-{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(FileNotFoundError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = compile_cubin(source, arch)[0]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(file.name, path)  # atomic, so another process never reads half a file
    except OSError as error:
        give_up_cache_folder(error)
    return cubin


def _spell(value: Constant) -> str:
    if isinstance(value, np.dtype):
        return _TYPE_NAMES[value]
    return value if isinstance(value, str) else str(int(value))
