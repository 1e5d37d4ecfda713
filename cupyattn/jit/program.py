"""The GPU work of one call: its launches in order, and the scratch memory they share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.views import BYTE, INT64, Buffer, Shape, View, contiguous_strides
from .compiler import Kernel
from .launch import Launch
from .target import Target

_SCRATCH_SLOT = -1  # its address comes after the arguments' and the results'
_UPLOAD = Kernel.of("common/upload.cu", "upload")
_UPLOAD_ADDRESS = Kernel.of("common/upload.cu", "upload_address")
_UPLOAD_WORDS = 1000


class Program:
    """Recording needs no GPU, so launchers are pure functions of views and a target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.scratch_bytes = 0
        self.foreign_streams: list[int] = []  # on which another library may still be writing an argument

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, values: Mapping[str, Any], shared_bytes: int = 0
    ) -> None:
        """Queue `kernel` on a one-axis grid. `values` fills its parameter struct, as in `structs.Packed`."""
        if blocks:
            self.launches.append(Launch(kernel, self.target.arch, blocks, threads, shared_bytes, values))

    def scratch(self, shape: Shape, dtype: np.dtype = BYTE) -> View:
        """Uninitialised memory from the caller's allocator that lasts for this call."""
        start = self.scratch_bytes
        self.scratch_bytes += (math.prod(shape) * dtype.itemsize // 256 + 1) * 256
        return View("scratch", dtype, shape, contiguous_strides(shape), Buffer(_SCRATCH_SLOT), start)

    def upload(self, name: str, values: np.ndarray) -> View:
        """Send host values as kernel parameters, which never blocks and can be captured in a graph."""
        values = np.array(values, order="C")
        view = self.scratch(values.shape, values.dtype)
        data = values.tobytes()
        for start in range(0, len(data), 4 * _UPLOAD_WORDS):
            piece = data[start : start + 4 * _UPLOAD_WORDS]
            destination = view._replace(offset=view.offset + start)
            self.launch(
                _UPLOAD, 1, 256, {"destination": destination, "count": len(piece) // 4, "words": piece}
            )
        return _uploaded(view._replace(name=name), values)

    def upload_address(self, view: View) -> View:
        """One int64 that holds the address of `view`, which is never read."""
        word = self.scratch((), INT64)
        self.launch(_UPLOAD_ADDRESS, 1, 1, {"destination": word, "address": view})
        return word._replace(name=view.name)


def _uploaded(view: View, values: np.ndarray) -> View:
    """`View.numpy` adds the view's offset in the scratch, so the host copy starts that much earlier."""
    origin = View("", BYTE, (1,), (1,), view.buffer).at_address(
        values.ctypes.data - view.offset, owner=values
    )
    return view._replace(buffer=view.buffer._replace(host=origin))
