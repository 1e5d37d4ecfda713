"""Compiles every kernel family with a given NVRTC: `python -m tools.oldest_nvrtc path/to/libnvrtc.so.12`.

The kernels are those that the sanitizer's cases launch. It needs no GPU, and `.ci/oldest-nvrtc` runs it.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from cupyattn.jit.compiler import SOURCES, Kernel
from tests.support.fake_gpu import FakeGpu, fake

from .sanitizer_cases import CASES, Data

# Kernels of one file that differ in one of these macros use different instructions.
FAMILY_MACROS = ("STORED", "PAIRED")
EXTRA_TARGETS = {"float8 pages": 89}  # the only card whose float8 conversions depend on NVRTC's version


def families() -> list[tuple[Kernel, int]]:
    """One kernel of each family, with the architecture to compile it for."""
    found: dict[tuple, tuple[Kernel, int]] = {}
    runs = [(name, case.arch or 90) for name, case in CASES.items()] + list(EXTRA_TARGETS.items())
    for name, arch in runs:
        with FakeGpu(arch) as gpu:
            gpu.target = gpu.target._replace(processors=CASES[name].processors)
            CASES[name].run(Data(lambda array: fake(array.shape, array.dtype)))
        for kernel in gpu.kernels:
            macros = dict(kernel.macros)
            family = [macros.get(macro) for macro in FAMILY_MACROS]
            found.setdefault((kernel.file, arch if arch != 80 else 90, *family), (kernel, arch))
    return list(found.values())


def files_left_out(kernels: list[tuple[Kernel, int]]) -> set[str]:
    files = {path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.cu")}
    return files - {kernel.file for kernel, _ in kernels}


class Nvrtc:
    """Loaded by its path, since CuPy would take the newest that is installed."""

    def __init__(self, path: Path) -> None:
        for builtins in path.parent.glob("libnvrtc-builtins.so*"):
            ctypes.CDLL(str(builtins))
        self.library = ctypes.CDLL(str(path))

    def errors(self, kernel: Kernel, arch: int) -> str:
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        source, target = kernel.source(arch).encode(), "sm_90a" if arch == 90 else f"sm_{arch}"
        options = [b"-std=c++17", f"-arch={target}".encode(), b"-ftz=true", b"-default-device"]
        self.library.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
        failed = self.library.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*options))
        self.library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        self.library.nvrtcGetProgramLog(program, log)
        self.library.nvrtcDestroyProgram(ctypes.byref(program))
        report = re.sub(r"\n+", "\n", log.value.decode())
        return f"{kernel.file} does not compile for {target}:\n{report}" if failed else ""


def errors_of(path: str, job: tuple[Kernel, int]) -> str:
    return Nvrtc(Path(path)).errors(*job)


def main(path: str) -> None:
    kernels = families()
    with ProcessPoolExecutor() as pool:  # in this NVRTC, threads wait for each other much of the time
        errors = [error for error in pool.map(functools.partial(errors_of, path), kernels) if error]
    print(f"{len(kernels) - len(errors)} of {len(kernels)} kernels compile with {Path(path).name}.")
    errors += [f"No case in tools/sanitizer_cases.py launches {file}." for file in files_left_out(kernels)]
    sys.exit("\n".join(errors) or 0)


if __name__ == "__main__":
    main(sys.argv[1])
