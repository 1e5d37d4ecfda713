"""Describes tiles of an array to Hopper's copy engine (TMA)."""

from __future__ import annotations

import ctypes
import struct
from typing import NamedTuple

from ..core.views import VECTOR_BYTES, Shape, View
from . import driver

PANEL = 64  # the 16-bit columns of one copy: 128 bytes, the width of the swizzle
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZERO = 1, 0, 3, 2, 0


class TensorMap(NamedTuple):
    """A view, and the shape of the box that one copy moves. Reads outside the view give zeros."""

    view: View
    box: Shape

    def sizes(self) -> Shape:
        """The lengths, then the outer strides in bytes, each from the innermost axis. A column is 16 bits."""
        view = self.view
        byte_strides = [
            stride * view.dtype.itemsize if length > 1 else VECTOR_BYTES
            for length, stride in zip(view.shape[:-1], view.strides, strict=False)
        ]
        return (view.shape[-1] * view.dtype.itemsize // 2, *view.shape[-2::-1], *byte_strides[::-1])


class EncodedMap:
    """A tensor map among one thread's launch parameters. It calls the driver only for what has changed."""

    def __init__(self, destination: int, name: str, box: Shape) -> None:
        rank, cuda = len(box), driver.library()
        self.name, self.destination = name, driver.pointer(destination)
        self.address: int | None = None
        self.sizes: Shape = ()
        self._origin, self._sizes = ctypes.c_void_p(), (ctypes.c_uint64 * (2 * rank))()
        self._pack = struct.Struct(f"{2 * rank - 1}Q").pack_into
        self._encode, self._replace = cuda.cuTensorMapEncodeTiled, cuda.cuTensorMapReplaceAddress
        self._arguments = (
            self.destination,
            _UINT16,
            rank,
            self._origin,
            ctypes.byref(self._sizes),
            ctypes.byref(self._sizes, 8 * rank),
            ctypes.byref((ctypes.c_uint32 * rank)(*box[::-1])),
            ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
            _NO_INTERLEAVE,
            _SWIZZLE_128,
            _PROMOTE_128,
            _FILL_ZERO,
        )

    def update(self, address: int, sizes: Shape) -> None:
        known, self.address, self.sizes = self.sizes, None, ()  # in case this fails
        self._origin.value = address
        if sizes == known:
            status = self._replace(self.destination, self._origin)
        else:
            self._pack(self._sizes, 0, *sizes)
            status = self._encode(*self._arguments)
        if status:
            driver.check(status, f"describe {self.name} to the copy engine")
        self.address, self.sizes = address, sizes


def mappable(view: View) -> bool:
    """Whether the copy engine can read this view."""
    strides = [s * view.dtype.itemsize for n, s in zip(view.shape, view.strides, strict=True) if n > 1]
    return view.size > 0 and view.vectorizes() and all(0 < stride < 1 << 40 for stride in strides)
