"""Arrays of every library as one kind of thing: a shape, strides and a dtype over a buffer.

A view knows which of the call's buffers it lies in, but not that buffer's address, so whatever is worked
out from views holds for every later call with the same layouts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
INT32, INT64, BOOL, BYTE = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.bool_), np.dtype(np.uint8)
FLOAT8, INT8 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(np.int8)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
VECTOR_BYTES = 16  # the widest load or store of one thread

Shape = tuple[int, ...]


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of sums and of log-sum-exps over values of `dtype`."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def contiguous_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's, which would fix the value of a traced length."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if length != result[axis] and length != 1:
                if result[axis] != 1:
                    raise ValueError(f"The shapes {shapes} do not broadcast.")
                result[axis] = length
    return tuple(result)


class Upload:
    """Host values that a GPU call sends ahead of its kernels. `slot` is their argument's, if they are one."""

    def __init__(self, values: np.ndarray, slot: int | None, start: int) -> None:
        self.values, self.slot, self.start = values, slot, start  # in the call's scratch
        self.checks: list[tuple[Any, ...]] = []  # each a function and its arguments: see index_checks.py
        self.read = False  # by the planner, whose plan then holds for these values alone


class Buffer(NamedTuple):
    """The memory of one argument, one result, or the call's scratch."""

    slot: int  # its place in the call's list of addresses
    misalignment: int = 0  # the address modulo VECTOR_BYTES
    host: np.ndarray | None = None  # the contents, where the host can see them
    upload: Upload | None = None


class View(NamedTuple):
    name: str  # of the argument, for errors
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements
    buffer: Buffer
    offset: int = 0  # in bytes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def on_host(self) -> bool:
        """Whether `numpy` works: in a host call, for an uploaded argument, and inside `checked()`."""
        return self.buffer.host is not None

    def numpy(self) -> np.ndarray:
        """The same memory as a NumPy array."""
        base = self.buffer.host
        assert base is not None, f"{self.name} is not on the host"
        if self.buffer.upload is not None:
            self.buffer.upload.read = True
        return self.at_address(base.ctypes.data, owner=base).view(self.dtype)

    def at_address(self, address: int, owner: Any = None) -> np.ndarray:
        """An untyped NumPy array with this layout, in a buffer that starts at `address`."""
        itemsize = self.dtype.itemsize
        interface = {
            "version": 3,
            "typestr": f"|V{itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * itemsize for stride in self.strides),
            "data": (address + self.offset, False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def restride(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> View:
        """Another layout over the same buffer, starting `skip` elements later."""
        offset = self.offset + skip * self.dtype.itemsize
        return View(self.name, self.dtype, tuple(shape), tuple(strides), self.buffer, offset)

    def expand_dims(self, axis: int) -> View:
        axis %= self.ndim + 1
        shape, strides = self.shape, self.strides
        return self.restride((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def moveaxis(self, source: int, destination: int) -> View:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.restride([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def select(self, axis: int, index: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        del shape[axis]
        return self.restride(shape, strides[:axis] + strides[axis:][1:], index * strides[axis])

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        return self.restride(shape, self.strides, start * self.strides[axis])

    def broadcast_to(self, shape: Shape, axes: str = "") -> View:
        """As NumPy's. `axes` names the axes of `shape` in the error."""
        if len(shape) == self.ndim and shape == self.shape:  # tuples compare their members first
            return self
        added = len(shape) - self.ndim
        if added < 0 or any(n not in (1, m) for n, m in zip(self.shape, shape[added:], strict=True)):
            wanted = f"{axes} = {shape}" if axes else shape
            raise ValueError(f"{self.name} has shape {self.shape}, but must broadcast to {wanted}.")
        kept = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, [0] * added + kept)

    def varies_along(self, axis: int) -> bool:
        return bool(self.strides[axis]) and self.shape[axis] > 1

    def without_broadcast(self, *axes: int) -> View:
        """With length 1 on those of `axes` that only repeat."""
        view = self
        for axis in axes:
            view = view.narrow(axis, 0, min(view.shape[axis], 1)) if view.strides[axis] == 0 else view
        return view

    def vectorizes(self, nbytes: int = VECTOR_BYTES) -> bool:
        """Whether the last axis is a run of whole, aligned pieces of `nbytes`."""
        itemsize = self.dtype.itemsize
        steps = [stride for n, stride in zip(self.shape[:-1], self.strides, strict=False) if n > 1]
        return (
            (self.buffer.misalignment + self.offset) % nbytes == 0
            and not any(step * itemsize % nbytes for step in (self.shape[-1], *steps))
            and (self.strides[-1] == 1 or self.shape[-1] <= 1)
        )

    def span(self) -> tuple[int, int]:
        """The first byte it touches in its buffer, and the byte after the last."""
        reaches = [(n - 1) * s * self.dtype.itemsize for n, s in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.offset + low, self.offset + high + self.dtype.itemsize


def collapse(views: Sequence[View], axes: int) -> list[View]:
    """Rewrite the first `axes` axes, which the views share, as the fewest that can be (at least one)."""
    lengths: list[int] = []
    strides: list[list[int]] = []  # for each axis kept, one per view
    for axis, length in enumerate(views[0].shape[:axes]):
        inner = [view.strides[axis] for view in views]
        if length == 1:
            continue
        if strides and strides[-1] == [stride * length for stride in inner]:
            lengths[-1] *= length
            strides[-1] = inner
        else:
            lengths.append(length)
            strides.append(inner)
    if not lengths:
        lengths, strides = [1], [[0] * len(views)]
    return [
        view.restride((*lengths, *view.shape[axes:]), (*[s[i] for s in strides], *view.strides[axes:]))
        for i, view in enumerate(views)
    ]
