"""The GPU work of one call: its launches in order, and the scratch memory they share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..core.tracing import most
from ..core.views import BYTE, INT64, Buffer, Shape, Upload, View, contiguous_strides
from .compiler import Kernel
from .launch import Launch, UploadLaunch
from .target import Target

_SCRATCH_SLOT = -1  # its address comes after the arguments' and the results'
_UPLOAD_ADDRESS = Kernel.of("common/upload.cu", "upload_address")


class Program:
    """Recording needs no GPU, so launchers are pure functions of views and a target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.uploads: list[Upload] = []
        self._taken = 0  # bytes of scratch
        self._peaks: list[int] = []  # before some were given back

    @property
    def scratch_bytes(self) -> int:
        return most(*self._peaks, self._taken)

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, values: Mapping[str, Any], shared_bytes: int = 0
    ) -> None:
        """Queue `kernel` on a one-axis grid. `values` fills its parameter struct, as in `structs.Packed`."""
        if blocks:
            self.launches.append(Launch(kernel, self.target.arch, blocks, threads, shared_bytes, values))

    def scratch(self, shape: Shape, dtype: np.dtype = BYTE) -> View:
        """Uninitialised memory from the caller's allocator that lasts for this call."""
        start = self._taken
        self._taken += (math.prod(shape) * dtype.itemsize // 256 + 1) * 256
        return View("scratch", dtype, shape, contiguous_strides(shape), Buffer(_SCRATCH_SLOT), start)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Scratch taken in this block is handed out again after it."""
        start = self._taken
        yield
        self._peaks.append(self._taken)
        self._taken = start

    def upload(self, name: str, values: np.ndarray, slot: int | None = None, shape: Shape = ()) -> View:
        """A copy of host values. Those of an argument, which has a `slot` and a `shape`, are sent afresh."""
        values = np.array(values, order="C")
        view = self.scratch(shape or values.shape, values.dtype)
        self.uploads.append(upload := Upload(values, slot, view.offset))
        if view.size:
            self.launches.append(UploadLaunch(self.target.arch, upload))
        return view._replace(name=name, buffer=Buffer(_SCRATCH_SLOT, 0, values, upload), offset=0)

    def upload_address(self, view: View) -> View:
        """One int64 that holds the address of `view`, which is never read."""
        word = self.scratch((), INT64)
        self.launch(_UPLOAD_ADDRESS, 1, 1, {"destination": word, "address": view})
        return word._replace(name=view.name)
