"""One call as its planner sees it: checked arguments in, results and kernel launches out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import HOST, NUMPY, WORD_VALUES, Array, Library, adopt, adopt_argument, not_an_array
from ..core.environment import explained
from ..core.overlap import Separation, check_no_self_overlap
from ..core.tracing import Layouts
from ..core.views import BOOL, FLOATS, INT32, INT64, VECTOR_BYTES, Buffer, Shape, View, contiguous_strides
from ..jit.program import Program
from ..jit.target import Target, find_target
from .registry import refuse_gradient


class Call:
    """Hands a planner its arguments as views, and records what it allocates, writes and launches.

    The first argument decides the array library and the device. `program` collects the launches of a GPU
    call, and is None on the host, where the planner computes at once on `View.numpy()`. `layouts`, in the
    form of a `Signature`, stands in for the arguments' own shapes and strides.
    """

    computes = True  # False where only the results' shapes are wanted, and no back end may be called

    def __init__(
        self,
        arrays: dict[str, Any],
        download: bool = False,
        target: Target | None = None,
        layouts: Layouts = (),
    ) -> None:
        self.leader = next(iter(arrays))
        library, first = adopt_argument(self.leader, arrays[self.leader])
        self.library = library
        self.device = library.layout(self.leader, first).device
        self.download = download  # fetch index arrays, so that the host can check them
        self.objects = [array for array in arrays.values() if array is not None]  # by slot
        self.addresses: list[Any] = [0] * len(self.objects)  # as a `Signature` has them
        self.allocated: list[View] = []  # in the slots after the arguments'
        self.other_libraries: list[Library] = []  # whose streams may be using an argument
        self.written: list[View] = []
        self.program = None if self.device == HOST else Program(target or _explained_target(self.device))
        self.slots = {name: i for i, name in enumerate(n for n in arrays if arrays[n] is not None)}
        self._layouts = layouts
        self._views: dict[str, View] = {}
        self._in_place: set[tuple[str, str]] = set()
        self._nested: list[set[str]] = []
        self._uploaded: dict[str, View] = {}
        self._read_only: set[str] = set()
        self._adopted: list[Array] = []  # keeps imports of other libraries' arrays alive

    @property
    def reusable(self) -> bool:
        """Whether the plan holds for other arrays with these layouts."""
        return not (self.download or self.program is None or any(x.read for x in self.program.uploads))

    def has(self, name: str) -> bool:
        return name in self.slots

    def array(self, name: str, dtypes: Sequence[np.dtype] = FLOATS, like: View | None = None) -> View:
        """An argument of the call's own library and device, with one of `dtypes` or the dtype of `like`."""
        library, array = adopt_argument(name, self._argument(name))
        view = self._view(name, library, array)
        if library is not self.library:
            raise self._mixed(name, library, library.layout(name, array).device)
        if like is not None and view.dtype != like.dtype:
            raise TypeError(
                f"{name} has dtype {view.dtype}, but must have {like.name}'s dtype, {like.dtype}."
            )
        return view if like is not None else _check_dtype(view, dtypes)

    def mask(self, name: str) -> View:
        return self.array(name, (BOOL,))

    def constants(self, name: str) -> View:
        """A small float argument, which may also be a list."""
        if isinstance(self._argument(name), list | tuple):
            return self._upload(name, _from_list(name, self._argument(name), np.float64))
        return self.array(name)

    def indices(self, name: str) -> View:
        """An int32 or int64 argument. Lists and host arrays are uploaded."""
        library, array = adopt(self._argument(name))
        if library is None:
            return self._upload(name, index_values(name, array))
        if library.layout(name, array).device != HOST:
            return self._device_indices(name, library, array)
        values = library.to_numpy(array)
        _check_dtype(View(name, values.dtype, (), (), Buffer(0)), (INT32, INT64))
        return self._upload(name, values)

    def word(self, name: str) -> View:
        """As `indices`, but an int reaches the GPU as an address does, so one plan serves every value."""
        value = self._argument(name)
        if self.program is None or type(value) is not int:
            return self.indices(name)
        return self.program.upload_address(self.as_address(name))

    def as_address(self, name: str) -> View:
        """A view that is never read, and whose address is this int argument."""
        self.addresses[self.slots[name]] = self._argument(name) % WORD_VALUES
        return View(name, INT64, (), (), Buffer(self.slots[name]))

    def empty(self, name: str, shape: Shape, dtype: np.dtype) -> View:
        """A new array for the planner to return."""
        array = self.library.allocator(shape, dtype, HOST)() if self.program is None else None
        buffer = Buffer(len(self.objects), 0, None if array is None else self.library.to_numpy(array))
        self.objects.append(array)
        self.allocated.append(View(name, dtype, shape, contiguous_strides(shape), buffer))
        return self.allocated[-1]

    def output(self, name: str, shape: Shape, dtype: np.dtype, may_be: Sequence[str] = ()) -> View:
        """The argument `name` if it was given, else a new array. It may coincide with those in `may_be`."""
        if not self.has(name):
            return self.empty(name, shape, dtype)
        view = self.array(name, (dtype,))
        if view.shape != shape:
            raise ValueError(f"{name} has shape {view.shape}, but the result has shape {shape}.")
        return self.writes(view, may_be)

    def writes(self, view: View, may_be: Sequence[str] = ()) -> View:
        """Declare that an argument is written. Read every other argument first, so that overlaps show."""
        if view.name in self._read_only:
            raise ValueError(f"{view.name} is read-only, but this call writes to it.")
        check_no_self_overlap(view)
        self.written.append(view)
        self._in_place.update((view.name, other) for other in may_be)
        if self.program is None:
            for rule in self.separations():
                rule.check(self.addresses)
        return view

    def compute(self, on_host: Callable[..., None], on_gpu: Callable[..., None], *arguments: Any) -> None:
        """Hand checked work to this call's back end. `on_gpu` takes the program first."""
        if self.program is not None:
            on_gpu(self.program, *arguments)
        elif self.computes:
            on_host(*arguments)

    def may_nest(self, a: View, b: View) -> None:
        """Before `writes`: let either argument be the first columns of the other."""
        self._nested.append({a.name, b.name})

    def separations(self) -> list[Separation]:
        return [
            Separation(
                written, other, (written.name, name) in self._in_place, {written.name, name} in self._nested
            )
            for written in self.written
            for name, other in self._views.items()
            if name != written.name and written.size and other.size
        ]

    def _argument(self, name: str) -> Any:
        if name not in self.slots:
            raise not_an_array(name, None)
        return self.objects[self.slots[name]]

    def _view(self, name: str, library: Library, array: Array) -> View:
        dtype, shape, strides, address, device = library.layout(name, array)
        if (device == HOST) != (self.device == HOST):
            raise self._mixed(name, library, device)
        if device != self.device:
            raise ValueError(f"{name} is on GPU {device}, but {self.leader} is on GPU {self.device}.")
        if library.needs_gradient(array):
            refuse_gradient(name)
        if device != HOST and address % dtype.itemsize:
            raise ValueError(
                f"{name} is at address {address:#x}, which must be a multiple of {dtype.itemsize}."
            )
        slot = self.slots[name]
        if self._layouts:
            shape, strides = self._layouts[2 * slot : 2 * slot + 2]
            strides = library.in_elements(name, shape, strides, dtype.itemsize)
        self.addresses[slot] = address
        self._adopted.append(array)
        if not library.is_writable(array):
            self._read_only.add(name)
        host = library.to_numpy(array) if device == HOST else None
        self._views[name] = View(name, dtype, shape, strides, Buffer(slot, address % VECTOR_BYTES, host))
        return self._views[name]

    def _device_indices(self, name: str, library: Library, array: Array) -> View:
        view = _check_dtype(self._view(name, library, array), (INT32, INT64))
        if self.download:
            return self._upload(name, library.to_numpy(array))
        if library is not self.library and library not in self.other_libraries:
            self.other_libraries.append(library)
        return view

    def _upload(self, name: str, values: np.ndarray) -> View:
        if self.program is None:
            return self._view(name, NUMPY, values)
        if name not in self._uploaded:
            slot = None if self.download else self.slots[name]
            shape = self._layouts[2 * self.slots[name]] if self._layouts else ()
            self._uploaded[name] = self.program.upload(name, values, slot, shape)
            if slot is not None:
                self.addresses[slot] = values
        return self._uploaded[name]

    def _mixed(self, name: str, library: Library, device: int) -> TypeError:
        def describe(library: Library, device: int) -> str:
            return f"a {library.noun} on the {'host' if device == HOST else 'GPU'}"

        return TypeError(
            f"{name} is {describe(library, device)}, but {self.leader} is "
            f"{describe(self.library, self.device)}. Convert one of them: data is never moved unasked."
        )


def _explained_target(device: int) -> Target:
    """This is a call's first use of CUDA, so a broken set-up shows here."""
    with explained():
        return find_target(device)


def _check_dtype(view: View, dtypes: Sequence[np.dtype]) -> View:
    if view.dtype not in dtypes:
        names = [dtype.name for dtype in dtypes]
        allowed = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        raise TypeError(f"{view.name} has dtype {view.dtype}, but must be {allowed}.")
    return view


def index_values(name: str, numbers: Any) -> np.ndarray:
    """From an int or a list."""
    values = _from_list(name, numbers)
    values = values if values.size else values.astype(INT64)
    _check_dtype(View(name, values.dtype, (), (), Buffer(0)), (INT32, INT64))
    return values


def _from_list(name: str, values: Any, dtype: type | None = None) -> np.ndarray:
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array or a rectangular list of numbers: {error}") from None
