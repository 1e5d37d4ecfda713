"""One kernel launch, prepared so far that starting it only fills in addresses and a stream."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping
from typing import Any

from ..core.tracing import Traced, value_of, varies
from ..core.views import Upload
from . import compiler, driver, structs
from .compiler import Kernel
from .tensor_map import EncodedMap

MAX_BLOCKS = 2**31 - 1
_CONFIG = struct.Struct("7I QQI 12x")  # CUlaunchConfig, padded so that the parameters are 64-byte aligned
STREAM_WORD = 4
_BLOCKS_AT, _THREADS_AT = 0, 12
# A CUlaunchAttribute for programmatic dependent launch (PDL). Each kernel calls await_prior_kernel().
_PDL_ATTRIBUTE = (ctypes.c_uint32 * 18)(6, 0, 1)


class Launch:
    def __init__(
        self,
        kernel: Kernel,
        arch: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        values: Mapping[str, Any],
    ) -> None:
        if blocks > MAX_BLOCKS:
            raise ValueError(
                f"This call needs {blocks} thread blocks, but a launch has at most {MAX_BLOCKS}."
            )
        macros = tuple((name, int(x) if isinstance(x, Traced) else x) for name, x in kernel.macros)
        self.kernel, self.arch, self.values = kernel._replace(macros=macros), arch, values
        self.blocks, self.threads, self.shared_bytes = blocks, threads, int(shared_bytes)
        kind = structs.read_type(kernel.file, structs.parameter_name(kernel.file, kernel.entry))
        packed = structs.Packed(kind, values)
        grid = [(_BLOCKS_AT, "I", blocks), (_THREADS_AT, "I", threads)]
        numbers = [(at, code, count) for at, code, count in grid if varies(count)]
        numbers += [(_CONFIG.size + at, code, number) for at, code, number in packed.numbers]
        blocks, threads = value_of(blocks), value_of(threads)
        attributes = ctypes.addressof(_PDL_ATTRIBUTE), int(arch >= 90)
        self.template = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, 0, *attributes) + packed.data
        # What each call fills in, and where in a workbench.
        self.pointers = [((_CONFIG.size + at) // 8, view) for at, view in packed.pointers]
        self.numbers = [(code, at // struct.calcsize(code), number) for at, code, number in numbers]
        self.maps = [
            (_CONFIG.size + at, m._replace(box=tuple(map(int, m.box)))) for at, m in packed.tensor_maps
        ]

    def start(self, bench: Workbench) -> None:
        if bench.function is None:
            function = compiler.load(self.kernel, self.arch, bench.device, self.shared_bytes)
            bench.function = driver.pointer(function.ptr)
        if status := bench.launch_kernel(bench.config, bench.function, bench.parameters, None):
            driver.check(status, f"launch {self.kernel.entry}")


class UploadLaunch(Launch):
    """Sends host values as kernel parameters, which never blocks and can be captured in a graph."""

    _KERNEL = Kernel.of("common/upload.cu", "upload")

    def __init__(self, arch: int, upload: Upload) -> None:
        super().__init__(self._KERNEL, arch, 1, 256, 0, {})
        self.upload = upload
        fields = structs.read_type(self._KERNEL.file, "UploadParams").fields or {}
        assert [at for at, _ in fields.values()] == [0, 8, 12]
        self.room = fields["words"][1].size
        self._pack = struct.Struct(f"Qi{self.room}s").pack_into

    def send(self, bench: Workbench, destination: int, data: bytes) -> None:
        for start in range(0, len(data), self.room):
            piece = data[start : start + self.room]
            self._pack(bench.words, _CONFIG.size, destination + start, len(piece) // 4, piece)
            self.start(bench)


class Workbench:
    """One thread's copy of a launch, which it keeps up to date. The driver copies it before returning."""

    def __init__(self, launch: Launch, device: int) -> None:
        driver.ensure_context(device)
        size = len(launch.template) + -len(launch.template) % 8
        memory = bytearray(size + 64)  # the views below keep it in place
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        skip = -start % 64
        raw, address = memoryview(memory)[skip : skip + size], start + skip
        raw[: len(launch.template)] = launch.template
        # "N" is as wide as "Q", but quicker to fill.
        self.words = raw.cast("N")  # type: ignore[call-overload]
        self.numbers = {code: raw.cast(code) for code, _, _ in launch.numbers}  # type: ignore[call-overload]
        self.maps = [EncodedMap(address + at, m.view.name, m.box) for at, m in launch.maps]
        self.config, self.parameters = (
            driver.pointer(address),
            ctypes.byref(ctypes.c_void_p(address + _CONFIG.size)),
        )
        self.device, self.launch_kernel = device, driver.library().cuLaunchKernelEx
        self.function: Any = None
