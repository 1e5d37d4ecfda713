"""From the files in kernels_cu to a loaded kernel, through `cupy.RawModule`."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..arrays import import_cupy
from ..views import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64
from .target import device_properties

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package once installed, beside it in a checkout.
SOURCES = next(path for path in (_PACKAGE / "kernels_cu", _PACKAGE.parent / "kernels_cu") if path.is_dir())
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_TYPE_NAMES = {FLOAT8: "e4m3", FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "float", FLOAT64: "double"}
_OPTIONS = ("-std=c++17",)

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
    """The `cupy.RawKernel`, ready to launch on the current device, which must be `device`."""
    cupy, source = import_cupy(), kernel.source(arch)
    real_arch = device_properties(device)[0]
    if real_arch != 90:
        module = cupy.RawModule(code=source, options=_OPTIONS)
    elif cupy.cuda.nvrtc.getVersion() >= (12, 9):
        module = cupy.RawModule(code=source, options=(*_OPTIONS, "-arch=sm_90a"))
    else:  # CuPy adds an -arch of its own, and this NVRTC refuses a second one
        module = cupy.RawModule(path=str(_cached_cubin(source, real_arch)))
    function = module.get_function(kernel.entry)
    function.max_dynamic_shared_size_bytes = max(shared_bytes, function.max_dynamic_shared_size_bytes)
    return function


def compile_cubin(source: str, arch: int) -> tuple[bytes, str]:
    """Compile with NVRTC alone, which needs no GPU. Returns the cubin and the assembler's report."""
    nvrtc = import_cupy().cuda.nvrtc
    target = "sm_90a" if arch == 90 else f"sm_{arch}"
    options = [*_OPTIONS, f"-arch={target}", "-ftz=true", "-default-device", "--ptxas-options=-v"]
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)  # CuPy drops the last byte
    except nvrtc.NVRTCError as error:
        raise RuntimeError(
            f"NVRTC could not compile for {target}:\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)


def _cached_cubin(source: str, arch: int) -> Path:
    key = repr((source, arch, _OPTIONS, import_cupy().cuda.nvrtc.getVersion()))
    folder = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    path = folder / f"cupyattn-{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    if not path.exists():
        cubin = compile_cubin(source, arch)[0]
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(cubin)
        os.replace(file.name, path)  # atomic, so another process never loads half a file
    return path


def _spell(value: Constant) -> str:
    if isinstance(value, np.dtype):
        return _TYPE_NAMES[value]
    return value if isinstance(value, str) else str(int(value))
