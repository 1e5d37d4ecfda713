"""What differs between NumPy, CuPy and torch: reading a layout, allocating, and the current stream.

Neither CuPy nor torch is imported until one of its arrays turns up.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from .views import BFLOAT16, BOOL, BYTE, FLOAT8, FLOATS, INT32, INT64, VECTOR_BYTES, Shape

Array = Any  # a NumPy or CuPy array, or a torch tensor
HOST = -1  # the device number of host memory
_LOW_BITS = VECTOR_BYTES - 1
_DLPACK_CUDA = (2, 13)  # device memory, managed memory


class Layout(NamedTuple):
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements
    address: int
    device: int


class Library:
    """One array library. This base class is NumPy."""

    noun = "NumPy array"

    def layout(self, name: str, array: Array) -> Layout:
        strides = _in_elements(name, array)
        return Layout(array.dtype, array.shape, strides, array.ctypes.data, HOST)

    def signature(self, arrays: dict[str, Array], addresses: list[int]) -> list[Hashable] | None:
        """All that planning may depend on, gathered as fast as can be; also fills in `addresses`.

        None if some argument is not one of this library's device arrays.
        """
        return None

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        return functools.partial(np.empty, shape, dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def to_numpy(self, array: Array) -> np.ndarray:
        """The same memory for a host array, and a copy of a device array."""
        return array

    def stream(self, device: int) -> int:
        raise NotImplementedError

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        """An address, and an object that frees it in stream order when dropped."""
        raise NotImplementedError

    def needs_gradient(self, array: Array) -> bool:
        return False

    def note_write(self, array: Array) -> None:
        """Called for each argument that is written to."""


class CuPy(Library):
    noun = "CuPy array"

    def __init__(self) -> None:
        self.cupy = import_cupy()

    def layout(self, name: str, array: Array) -> Layout:
        strides = _in_elements(name, array)
        return Layout(array.dtype, array.shape, strides, array.data.ptr, array.data.device_id)

    def signature(self, arrays: dict[str, Array], addresses: list[int]) -> list[Hashable] | None:
        ndarray = self.cupy.ndarray
        signature: list[Hashable] = []
        for name, array in arrays.items():
            if array is None:
                continue
            if not isinstance(array, ndarray):
                return None
            data = array.data
            address = data.ptr
            addresses.append(address)
            signature += name, array.shape, array.strides, array.dtype, data.device_id, address & _LOW_BITS
        return signature

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        return functools.partial(self.cupy.ndarray, shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def stream(self, device: int) -> int:
        return self.cupy.cuda.get_current_stream(device).ptr

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        cuda = self.cupy.cuda
        # The pool would hand this memory out again while a captured graph still uses it.
        capturing = stream and cuda.runtime.streamIsCapturing(stream)
        memory = _GraphMemory(cuda.runtime, nbytes, stream) if capturing else cuda.alloc(nbytes)
        return memory.ptr, memory


class _GraphMemory:
    """Memory that the graph being captured allocates and frees each time it runs."""

    ptr = 0

    def __init__(self, runtime: Any, nbytes: int, stream: int) -> None:
        self.runtime, self.stream = runtime, stream
        self.ptr = runtime.mallocAsync(nbytes, stream)

    def __del__(self) -> None:
        if self.ptr:
            self.runtime.freeAsync(self.ptr, self.stream)


class Torch(Library):
    noun = "torch tensor"

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.dtypes = {d: getattr(torch, d.name) for d in (*FLOATS, FLOAT8, INT32, INT64, BOOL, BYTE)}

    def numpy_dtype(self, name: str, tensor: Array) -> np.dtype:
        try:
            return np.dtype(str(tensor.dtype).removeprefix("torch."))
        except TypeError:
            raise TypeError(f"{name} has dtype {tensor.dtype}, which cupyattn cannot read.") from None

    def layout(self, name: str, array: Array) -> Layout:
        if array.layout != self.torch.strided or not (array.is_cuda or array.is_cpu) or array.is_neg():
            raise TypeError(
                f"{name} must be a plain strided tensor on a CPU or a CUDA device, "
                f"but is a {array.layout} tensor on {array.device}."
            )
        dtype = self.numpy_dtype(name, array)
        return Layout(dtype, tuple(array.shape), array.stride(), array.data_ptr(), array.get_device())

    def signature(self, arrays: dict[str, Array], addresses: list[int]) -> list[Hashable] | None:
        tensor = self.torch.Tensor
        signature: list[Hashable] = []
        for name, array in arrays.items():
            if array is None:
                continue
            if not isinstance(array, tensor) or not array.is_cuda:
                return None
            if array.requires_grad and self.torch.is_grad_enabled():
                return None
            address = array.data_ptr()
            addresses.append(address)
            signature += (
                name,
                array.shape,
                array.stride(),
                array.dtype,
                array.get_device(),
                address & _LOW_BITS,
            )
        return signature

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        where = self.torch.device("cpu") if device == HOST else self.torch.device("cuda", device)
        return functools.partial(self.torch.empty, shape, dtype=self.dtypes[dtype], device=where)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def to_numpy(self, array: Array) -> np.ndarray:
        array, dtype = array.detach().cpu(), self.numpy_dtype("an argument", array)
        if dtype in (BFLOAT16, FLOAT8):  # torch does not know ml_dtypes
            array = array.view(self.torch.int16 if dtype == BFLOAT16 else self.torch.uint8)
        return array.numpy().view(dtype)

    def stream(self, device: int) -> int:
        return self.torch._C._cuda_getCurrentRawStream(device)  # the public call costs 2 us

    def scratch(self, nbytes: int, device: int, stream: int) -> tuple[int, Any]:
        memory = self.torch.empty(nbytes, dtype=self.torch.uint8, device=device)
        return memory.data_ptr(), memory

    def needs_gradient(self, array: Array) -> bool:
        return array.requires_grad and self.torch.is_grad_enabled()

    def note_write(self, array: Array) -> None:
        # Autograd must notice if it had saved the old contents.
        if not array.is_inference():
            self.torch.autograd.graph.increment_version(array)


NUMPY = Library()
cupy_library, torch_library = functools.cache(CuPy), functools.cache(Torch)


@functools.cache
def library_of(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if sys.modules.get("torch") and issubclass(kind, sys.modules["torch"].Tensor):
        return torch_library()
    if sys.modules.get("cupy") and issubclass(kind, sys.modules["cupy"].ndarray):
        return cupy_library()
    return None


def adopt(array: Any) -> tuple[Library | None, Array]:
    """An argument's library, and the argument as an array of it. Other CUDA arrays become CuPy's."""
    library = library_of(type(array))
    if (
        library is None
        and hasattr(array, "__dlpack_device__")
        and array.__dlpack_device__()[0] in _DLPACK_CUDA
    ):
        return cupy_library(), import_cupy().from_dlpack(array)
    return library, array


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "cupyattn needs CuPy to run on a GPU. Install the build that fits your driver: "
            'pip install cupy-cuda13x "cuda-toolkit[nvrtc,cudart]==13.*", or the same with 12.'
        ) from error
    return cupy


def _in_elements(name: str, array: Array) -> Shape:
    itemsize = array.itemsize or 1
    if any(stride % itemsize for n, stride in zip(array.shape, array.strides, strict=True) if n > 1):
        raise ValueError(f"{name} has byte strides {array.strides}, which must be multiples of {itemsize}.")
    return tuple([stride // itemsize for stride in array.strides])
