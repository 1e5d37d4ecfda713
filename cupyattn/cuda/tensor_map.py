"""Describes tiles of a 16-bit array to Hopper's copy engine (TMA)."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from ..views import VECTOR_BYTES, Shape, View
from . import driver

PANEL = 64  # the columns of one copy: 128 bytes, the width of the swizzle
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _FILL_ZERO = 1, 0, 3, 2, 0


class TensorMap(NamedTuple):
    """A view, and the shape of the box that one copy moves. Reads outside the view give zeros."""

    view: View
    box: Shape

    def encode(self, destination: int, address: int) -> None:
        view, rank = self.view, self.view.ndim
        byte_strides = [
            stride * view.dtype.itemsize if length > 1 else VECTOR_BYTES
            for length, stride in zip(view.shape[:-1], view.strides, strict=False)
        ]
        status = driver.library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(destination),
            _UINT16,
            rank,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * rank)(*view.shape[::-1]),
            (ctypes.c_uint64 * rank)(*byte_strides[::-1]),
            (ctypes.c_uint32 * rank)(*self.box[::-1]),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            _SWIZZLE_128,
            _PROMOTE_128,
            _FILL_ZERO,
        )
        driver.check(status, f"describe {view.name} to the copy engine")


def mappable(view: View) -> bool:
    """Whether the copy engine can read this view."""
    strides = [s * view.dtype.itemsize for n, s in zip(view.shape, view.strides, strict=True) if n > 1]
    return view.size > 0 and view.vectorizes() and all(0 < stride < 1 << 40 for stride in strides)
