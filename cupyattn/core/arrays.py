"""What differs between NumPy, CuPy and torch: reading a layout, allocating, and the current stream.

Neither CuPy nor torch is imported until one of its arrays turns up.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import devices, foreign
from .environment import import_cupy, loaded
from .views import BFLOAT16, BOOL, BYTE, FLOAT8, FLOATS, INT32, INT64, Shape

Array = Any  # a NumPy or CuPy array, or a torch tensor
HOST = -1  # the device number of host memory
WORD_VALUES = 2**64
GRAPH_OWNS_POOL = contextvars.ContextVar("cupyattn.capture", default=False)


class Layout(NamedTuple):
    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements
    address: int
    device: int


class Library:
    """One array library. This base class is NumPy."""

    noun = "NumPy array"
    counts_writes = False
    several_devices = True  # until a plan finds that there is only GPU 0, to which False is equal in a key

    # What plans call, in the libraries that have a GPU. Where possible these are the library's own
    # functions, since each Python frame costs a hundredth of a call.
    address: Callable[[Array], int] = operator.attrgetter("ctypes.data")
    is_current: Callable[[int], bool]  # of a device
    stream: Callable[[int], int]  # the current one of a device
    empty: Callable[[Shape, Shape, Any], Array]  # from a shape, its contiguous strides and `own_dtype`
    borrow: Callable[[int, int], tuple[int, Any]]  # bytes on a stream: an address, and an object to hold
    give_back: Callable[[int], None] | None = None  # in stream order; None if dropping that object does it

    def __init__(self) -> None:
        self.plain_types: set[type] = set()  # of device arrays
        self.readers: dict[tuple[str, ...], Any] = {}  # by the arguments' names: see signature.py

    def layout(self, name: str, array: Array) -> Layout:
        strides = self.in_elements(name, array.shape, array.strides, array.itemsize or 1)
        return Layout(array.dtype, array.shape, strides, array.ctypes.data, HOST)

    def in_elements(self, name: str, shape: Shape, strides: Shape, itemsize: int) -> Shape:
        """From strides as the library gives them."""
        if any(stride % itemsize and n > 1 for n, stride in zip(shape, strides, strict=True)):
            raise ValueError(f"{name} has byte strides {strides}, which must be multiples of {itemsize}.")
        return tuple([stride // itemsize for stride in strides])

    def is_usual(self, value: Any) -> bool:
        """Whether it is a plain device array of this library."""
        return type(value) in self.plain_types

    def own_dtype(self, dtype: np.dtype) -> Any:
        return dtype

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        return functools.partial(np.empty, shape, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        """The same memory for a host array, and a copy of a device array."""
        return array

    def switch_to(self, device: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` with `device` current."""
        with devices.on_device(device):
            return function(*arguments)

    def copy(self, array: Array) -> Array:
        """Of a NumPy or CuPy array, with its axes in the same order in memory."""
        return array.copy("K")

    def is_writable(self, array: Array) -> bool:
        return array.flags.writeable

    def needs_gradient(self, array: Array) -> bool:
        return False

    def note_write(self, array: Array) -> None:
        """Called for each argument that is written to."""


class CuPy(Library):
    noun = "CuPy array"

    def __init__(self) -> None:
        super().__init__()
        self.cupy = cupy = import_cupy()
        get_device, get_stream, ndarray = (
            cupy.cuda.runtime.getDevice,
            cupy.cuda.get_current_stream,
            cupy.ndarray,
        )
        self.plain_types, self.address = {ndarray}, operator.attrgetter("data.ptr")
        self.is_current = lambda device: get_device() == device
        self.stream = lambda device: get_stream(device).ptr
        self.empty = lambda shape, strides, dtype: ndarray(shape, dtype)
        self.borrow = self._borrow

    def layout(self, name: str, array: Array) -> Layout:
        strides = self.in_elements(name, array.shape, array.strides, array.itemsize or 1)
        return Layout(array.dtype, array.shape, strides, array.data.ptr, array.data.device_id)

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        return functools.partial(self.cupy.ndarray, shape, dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def is_writable(self, array: Array) -> bool:
        return not getattr(array, "read_only", False)

    def copy(self, array: Array) -> Array:
        copy = super().copy(array)
        if self._pool_is_unsafe(self.stream(array.data.device_id)):  # the graph needs the source as long
            weakref.finalize(array if array.base is None else array.base, id, copy)
        return copy

    def _borrow(self, nbytes: int, stream: int) -> tuple[int, Any]:
        cuda = self.cupy.cuda
        unsafe = stream and self._pool_is_unsafe(stream)
        memory = _GraphMemory(cuda.runtime, nbytes, stream) if unsafe else cuda.alloc(nbytes)
        return memory.ptr, memory

    def _pool_is_unsafe(self, stream: int) -> bool:
        """Whether it would hand memory out again while a graph that is being captured still uses it."""
        return bool(stream) and self.cupy.cuda.runtime.streamIsCapturing(stream) and not GRAPH_OWNS_POOL.get()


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
    counts_writes = True

    def __init__(self) -> None:
        super().__init__()
        self.torch = torch = loaded.torch
        self.dtypes = {d: getattr(torch, d.name) for d in (*FLOATS, FLOAT8, INT32, INT64, BOOL, BYTE)}
        self.address = torch.Tensor.data_ptr
        # What may have a say in a call.
        self.count_modes, self.autocasts = (
            torch._C._len_torch_dispatch_stack,
            torch._C._is_any_autocast_enabled,
        )
        self.transforms, self.traces = torch._C._are_functorch_transforms_active, torch._C._is_tracing
        self.forward_ad, self.modes = torch.autograd.forward_ad, torch.utils._python_dispatch
        self.plain_types = {torch.Tensor, torch.nn.Parameter}  # that `is_plain_type` has passed
        if hasattr(torch._C, "_cuda_getDevice"):
            self._bind_cuda(torch._C)

    def _bind_cuda(self, native: Any) -> None:
        """The calls behind torch's public ones, as its compiler uses them. They act on its current device.

        They go to the caching allocator as `torch.empty` does, so in a capture they use the graph's pool.
        """
        torch_device, allocate = native._cuda_getDevice, native._cuda_cudaCachingAllocator_raw_alloc
        real_device = functools.cache(lambda: import_cupy().cuda.runtime.getDevice)
        # Torch puts off switching to a device that has no context yet, so the two can differ.
        self.is_current = lambda device: torch_device() == device == real_device()()
        self.stream = native._cuda_getCurrentRawStream
        self.empty = native._dynamo.guards._empty_strided_cuda
        self.borrow = lambda nbytes, stream: (allocate(nbytes, stream), None)
        self.give_back = native._cuda_cudaCachingAllocator_raw_delete

    def is_plain_type(self, kind: type) -> bool:
        """Whether a class of tensors leaves the meaning of every op as it is."""
        native = self.torch._C
        if kind not in self.plain_types and (
            getattr(kind, "__torch_function__", None) is native._disabled_torch_function_impl
            and getattr(kind, "__torch_dispatch__", None) is native._disabled_torch_dispatch_impl
        ):
            self.plain_types.add(kind)
        return kind in self.plain_types

    def is_plain(self, tensor: Array) -> bool:
        """Whether the values are those in its memory."""
        if not self.is_plain_type(type(tensor)) or not (tensor.is_cuda or tensor.is_cpu):
            return False
        try:
            has_memory = tensor.data_ptr() and not self.torch._is_functional_tensor(tensor)
        except RuntimeError:
            return False
        return bool(has_memory or not tensor.numel()) and not (tensor.is_neg() or tensor.is_nested)

    def all_plain(self, arrays: dict[str, Any]) -> bool:
        return all(
            self.is_plain(x) for x in arrays.values() if x is not None and hasattr(x, "__torch_function__")
        )

    def bare(self, tensor: Array) -> Array:
        """A subclass as a plain tensor, if it has memory of its own."""
        if self.is_plain_type(type(tensor)):
            return tensor
        with self.torch._C._DisableTorchDispatch(), self.torch._C.DisableTorchFunction():
            try:
                has_memory = tensor.untyped_storage().data_ptr() or not tensor.numel()
            except RuntimeError:
                has_memory = False
            return self.torch.Tensor._make_subclass(self.torch.Tensor, tensor) if has_memory else tensor

    def check_type(self, name: str, tensor: Array) -> None:
        if not self.is_plain_type(type(tensor)):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a plain tensor here.")

    def numpy_dtype(self, name: str, tensor: Array) -> np.dtype:
        try:
            return np.dtype(str(tensor.dtype).removeprefix("torch."))
        except TypeError:
            raise TypeError(f"{name} has dtype {tensor.dtype}, which cupyattn cannot read.") from None

    def layout(self, name: str, array: Array) -> Layout:
        self.check_type(name, array)
        if array.layout != self.torch.strided or array.is_nested or not (array.is_cuda or array.is_cpu):
            raise TypeError(
                f"{name} must be a plain strided tensor on a CPU or a CUDA device, "
                f"but is a {'nested' if array.is_nested else array.layout} tensor on {array.device}."
            )
        if array.is_neg():
            raise TypeError(
                f"{name} is a lazy negation, whose memory holds other values. Pass {name}.resolve_neg()."
            )
        if not array.data_ptr() and array.numel():
            raise TypeError(f"{name} is a {type(array).__name__} that has no memory of its own.")
        dtype = self.numpy_dtype(name, array)
        return Layout(dtype, tuple(array.shape), array.stride(), array.data_ptr(), array.get_device())

    def in_elements(self, name: str, shape: Shape, strides: Shape, itemsize: int) -> Shape:
        return strides

    def is_usual(self, value: Any) -> bool:
        return type(value) in self.plain_types and value.is_cuda

    def own_dtype(self, dtype: np.dtype) -> Any:
        return self.dtypes[dtype]

    def allocator(self, shape: Shape, dtype: np.dtype, device: int) -> Callable[[], Array]:
        where = self.torch.device("cpu") if device == HOST else self.torch.device("cuda", device)
        return functools.partial(self.torch.empty, shape, dtype=self.dtypes[dtype], device=where)

    def to_numpy(self, array: Array) -> np.ndarray:
        array, dtype = array.detach().cpu(), self.numpy_dtype("an argument", array)
        if dtype in (BFLOAT16, FLOAT8):  # torch does not know ml_dtypes
            array = array.view(self.torch.int16 if dtype == BFLOAT16 else self.torch.uint8)
        return array.numpy().view(dtype)

    def switch_to(self, device: int, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.torch.cuda.device(device):
            return super().switch_to(device, function, *arguments)

    def is_writable(self, array: Array) -> bool:
        return True

    def needs_gradient(self, array: Array) -> bool:
        return array.requires_grad and self.torch.is_grad_enabled()

    def note_write(self, array: Array) -> None:
        # Autograd must notice if it had saved the old contents.
        if not array.is_inference():
            self.torch.autograd.graph.increment_version(array)


NUMPY = Library()
cupy_library, torch_library = functools.cache(CuPy), functools.cache(Torch)


def _find_library(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if loaded.torch is not None and issubclass(kind, loaded.torch.Tensor):
        return torch_library()
    if loaded.cupy is not None and issubclass(kind, loaded.cupy.ndarray):
        return cupy_library()
    return None


class _Libraries(dict[type, Library | None]):
    """Answers in half the time of `functools.cache`."""

    def __missing__(self, kind: type) -> Library | None:
        return self.setdefault(kind, _find_library(kind))


library_of: Callable[[type], Library | None] = _Libraries().__getitem__


def is_tensor(value: Any) -> bool:
    """Unlike `library_of`, torch's compiler can trace this."""
    return loaded.torch is not None and isinstance(value, loaded.torch.Tensor)


def is_proxy(value: Any) -> bool:
    """Whether it stands for a tensor under `torch.fx.symbolic_trace`, with no shape and no dtype."""
    return loaded.torch is not None and isinstance(value, loaded.torch.fx.Proxy)


def adopt(array: Any) -> tuple[Library | None, Array]:
    """An argument's library, and the argument as an array of it. Other CUDA arrays become CuPy's."""
    library = library_of(type(array))
    if library is None and (imported := foreign.import_array(array)) is not None:
        return cupy_library(), imported
    return library, array


def adopt_argument(name: str, value: Any) -> tuple[Library, Array]:
    """`adopt`, for what must be an array."""
    library, array = adopt(value)
    if library is None:
        raise not_an_array(name, value)
    return library, array


def not_an_array(name: str, value: Any) -> TypeError:
    return TypeError(f"{name} must be a CuPy, NumPy or torch array, but is {type(value).__name__}.")
