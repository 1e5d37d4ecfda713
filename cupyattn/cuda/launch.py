"""One kernel launch, prepared so far that starting it only fills in addresses and a stream."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import import_cupy
from . import compiler, driver, structs
from .compiler import Kernel

MAX_BLOCKS = 2**31 - 1
_CONFIG = struct.Struct("7I QQI 12x")  # CUlaunchConfig, padded so that the parameters are 64-byte aligned
_STREAM_WORD = 4
_MAX_BYTES = _CONFIG.size + 4096
# A CUlaunchAttribute: the kernel may start while the one before it drains. It calls await_prior_kernel().
_OVERLAP_LAUNCH = (ctypes.c_uint32 * 18)(6, 0, 1)


class _Workbench(threading.local):
    """Where one thread assembles a launch. The driver copies it before returning."""

    def __init__(self) -> None:
        self.memory = ctypes.create_string_buffer(_MAX_BYTES + 64)
        skip = -ctypes.addressof(self.memory) % 64
        self.address = ctypes.addressof(self.memory) + skip
        raw = memoryview(self.memory).cast("B")[skip : skip + _MAX_BYTES]
        parameters = (ctypes.c_void_p * 1)(self.address + _CONFIG.size)
        self.parts = raw, raw.cast("Q"), self.address, ctypes.c_void_p(self.address), parameters
        self.has_context = False


_workbench = _Workbench()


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
        self.kernel, self.arch, self.values = kernel, arch, values
        self.blocks, self.threads, self.shared_bytes = blocks, threads, shared_bytes
        kind = structs.read_type(kernel.file, structs.parameter_name(kernel.file, kernel.entry))
        packed = structs.Packed(kind, values)
        attributes = ctypes.addressof(_OVERLAP_LAUNCH), int(arch >= 90)
        self.template = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, 0, *attributes) + packed.data
        self.pointers = [((_CONFIG.size + at) // 8, v.buffer.slot, v.offset) for at, v in packed.pointers]
        self.maps = [
            (_CONFIG.size + at, m.view.buffer.slot, m.view.offset, m) for at, m in packed.tensor_maps
        ]
        self.function: ctypes.c_void_p | None = None

    def start(self, addresses: Sequence[int], device: int, stream: int) -> None:
        if not _workbench.has_context:  # the driver, unlike the runtime, gives a new thread none
            import_cupy().cuda.runtime.setDevice(device)
            import_cupy().cuda.runtime.deviceGetLimit(0)
            _workbench.has_context = True
        if self.function is None:
            self._load(addresses, device)
        raw, words, base, config, parameters = _workbench.parts
        cuda = driver.library()
        raw[: len(self.template)] = self.template
        words[_STREAM_WORD] = stream
        for word, slot, offset in self.pointers:
            words[word] = addresses[slot] + offset
        for at, slot, offset, _ in self.maps:
            address = ctypes.c_void_p(addresses[slot] + offset)
            if status := cuda.cuTensorMapReplaceAddress(ctypes.c_void_p(base + at), address):
                driver.check(status, "point a tensor map at its array")
        if status := cuda.cuLaunchKernelEx(config, self.function, parameters, None):
            driver.check(status, f"launch {self.kernel.entry}")

    def _load(self, addresses: Sequence[int], device: int) -> None:
        """The steps that need a GPU, left until the first start."""
        function = compiler.load(self.kernel, self.arch, device, self.shared_bytes)
        raw, _, base, _, _ = _workbench.parts
        raw[: len(self.template)] = self.template
        for at, slot, offset, tensor_map in self.maps:
            tensor_map.encode(base + at, addresses[slot] + offset)
        self.template = bytes(raw[: len(self.template)])
        self.function = ctypes.c_void_p(function.kernel.ptr)
