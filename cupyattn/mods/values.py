"""The symbolic values on which a score or mask function is called, and the tape that records its steps.

This runs in every call, so it only notes what happens. Types are worked out once for each distinct tape.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from ..core.arrays import adopt
from .lowering import Lowering, Step, type_of
from .scalars import is_tensor, simplest
from .spellings import BINARY, FUNCTIONS, SUPPORTED, UNARY, dtype_name

_DTYPES = {"bool": "bool", "int": "int32", "long": "int64"}
_CUPY_PREFIX = re.compile("^cupyx?_(scipy_)?(special_)?")

# Of an array: its keyword in a partial, the steps that give its first indices, and dtypes to convert it to.
Given = tuple[str | None, tuple[int, ...], tuple[str, ...]]
_NOTHING_GIVEN: Given = None, (), ()


@functools.cache
def _type_of_dtype(dtype: Any) -> str | None:
    return type_of(dtype_name(dtype))


def _is_array_type(kind: type) -> bool:
    return hasattr(kind, "__dlpack_device__") and not issubclass(kind, np.generic | SymbolicValue)


is_array_type: Callable[[type], bool] = functools.cache(_is_array_type)


class Tape:
    """The steps of one function (see lowering.py), and the numbers and arrays that they read."""

    def __init__(self, option: str, q: Any, steps: list[Step], value_type: Any) -> None:
        self.option, self.q, self.steps, self.value_type = option, q, steps, value_type
        self.floats: list[float] = []
        self.integers: list[Any] = []
        self.arrays: dict[str | int, tuple[int, Any]] = {}  # a number and the array, by keyword or by id
        self.mistake: TypeError | None = None  # kept, since a library may raise its own error in its place

    def is_wide(self) -> bool:
        """Whether floats are float64."""
        return getattr(getattr(adopt(self.q)[1], "dtype", None), "itemsize", 4) == 8

    def apply(self, op: str, *operands: Any) -> Any:
        steps = self.steps
        steps.append((op, *map(self.place, operands)))
        return self.value_type(self, len(steps) - 1)

    def convert(self, x: Any, dtype: str) -> Any:
        if isinstance(x, IndexedArray) and x.ndim:
            return IndexedArray(self, x.array, (*x.given[:2], (*x.given[2], dtype)))
        self.steps.append(("to", self.place(x), dtype))
        return self.value_type(self, len(self.steps) - 1)

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        """A library's function or method."""
        if name not in FUNCTIONS:
            self.refuse_operation(name)
        if kwargs and kwargs.get("out", True) is None:
            del kwargs["out"]
        try:
            return FUNCTIONS[name](self, *args, **kwargs)
        except TypeError as error:
            if error is self.mistake:
                raise
            why = re.sub(r"^\S+\(\) ", "", str(error))  # less the name of our own function
            self.refuse(f"calls {name} in a way that cannot be traced ({why}). Pass it only its operands.")

    def place(self, x: Any) -> int:
        """The step that gives `x`."""
        kind, steps = type(x), self.steps
        if kind is SymbolicValue and x.tape is self:
            return x.place
        if kind is float:
            self.floats.append(x)
            steps.append(("float",))
        elif kind is int and -(2**63) <= x < 2**63:
            self.integers.append(x)
            steps.append(("int",) if -(2**31) <= x < 2**31 else ("long",))
        elif isinstance(x, SymbolicValue):
            if x.tape is not self:
                self.refuse("uses a value from another call of a function. Compute it again in each.")
            return x.place
        elif kind is bool:
            steps.append(("bool", x))
        else:
            return self.place(self._plain(x))
        return len(steps) - 1

    def index(self, array: Any, index: Any, given: Given = _NOTHING_GIVEN) -> Any:
        """``array[index]``: an element, or an `IndexedArray` if there are axes left."""
        keyword, indices, conversions = given
        for part in index if type(index) is tuple else (index,):
            if type(part) is SymbolicValue and part.tape is self:
                indices += (part.place,)
            elif part is None or type(part) is slice:
                self.refuse("slices an array. Write one index for each axis, as in x[b, i] or x[b][i].")
            elif part is not ...:
                indices += (self.place(part),)
            elif part is not index:
                self.refuse("indexes with an ellipsis. Write one index for each axis, as in x[b, i].")
        if missing := array.ndim - len(indices):
            if missing < 0:
                self.refuse_axes(array, len(indices))
            return IndexedArray(self, array, (keyword, indices, conversions))
        if (kind := _type_of_dtype(array.dtype)) is None:
            self.refuse(f"reads an array of dtype {array.dtype}, but it must be float, integer or bool.")
        steps = self.steps
        steps.append(("load", self.register(array, keyword), kind, indices))
        value = self.value_type(self, len(steps) - 1)
        for dtype in conversions:
            value = self.convert(value, dtype)
        return value

    def register(self, array: Any, keyword: str | None) -> int:
        return self.arrays.setdefault(keyword or id(array), (len(self.arrays), array))[0]

    def refuse(self, what: str) -> NoReturn:
        self.mistake = TypeError(f"{self.option} {what}")
        raise self.mistake from None

    def refuse_operation(self, name: str) -> NoReturn:
        self.refuse(f"uses {name}, which cannot be traced. Write it with {SUPPORTED}.")

    def refuse_axes(self, array: Any, count: int) -> NoReturn:
        self.refuse(
            f"uses an array of shape {tuple(array.shape)} with {count} indices. Write one index for each "
            "axis, as in x[b, i], and compute on whole arrays outside the function."
        )

    def _plain(self, x: Any) -> Any:
        """As a Python number or a symbolic value."""
        x = simplest(x, self.q)
        if type(x) in (bool, int, float):
            return x
        if type(x) is np.int64:
            return self.convert(int(x), "int64")
        if not is_array_type(type(x)):
            self.refuse(f"computes with a {type(x).__name__}. Use numbers, and elements of arrays.")
        return IndexedArray(self, adopt(x)[1])


@functools.lru_cache(1024)
def _step_types(option: str, steps: tuple[Step, ...]) -> list[str]:
    lowering = Lowering(option, steps, ())
    return [lowering.type(place) for place in lowering.places]


class SymbolicValue:
    """A score, an index, or a value computed from them. It passes for a 0-d array of any library."""

    shape: Any = ()
    ndim: Any = 0

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    def __repr__(self) -> str:
        return f"<SymbolicValue of {self.tape.option}>"

    def __hash__(self) -> int:
        return id(self)

    @property
    def dtype(self) -> Any:
        tape, place = self.tape, self.place
        kind = _step_types(tape.option, tuple(tape.steps))[place]
        name = _DTYPES.get(kind, "float64" if tape.is_wide() else "float32")
        return getattr(sys.modules["torch"], name) if is_tensor(tape.q) else np.dtype(name)

    @property
    def device(self) -> Any:
        return self.tape.q.device if is_tensor(self.tape.q) else "cpu"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name == "__getitem__":
            index = args[1]
            tape = (
                index.tape
                if type(index) is SymbolicValue
                else _find_tape(index if type(index) is tuple else (index,))
            )
            return tape.index(args[0], index)
        tape = _find_tape(args) or _find_tape(kwargs.values())
        if name.endswith("_"):  # an operator, or its in-place form, which here leaves the tensor as it is
            name = name.strip("_")
            if name not in FUNCTIONS and name[0] in "ir" and name[1:] in FUNCTIONS:
                name, args = name[1:], args[::-1] if name[0] == "r" else args
            elif not function.__name__.startswith("__") and name not in ("add", "sub", "mul", "div"):
                tape.refuse_operation(function.__name__)
        elif name == "where" and function is not sys.modules["torch"].where:
            name = "Tensor.where"
        return tape.call(name.removeprefix("special_"), args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.tape.call(ufunc.__name__ if method == "__call__" else method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tape.call(function.__name__, args, kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return self.tape.call(_CUPY_PREFIX.sub("", kernel.name), args, kwargs)

    def __pos__(self) -> Any:
        return self

    def __floor__(self) -> Any:
        return self.tape.apply("floor", self)

    def __divmod__(self, other: Any) -> Any:
        return self.tape.apply("floordiv", self, other), self.tape.apply("mod", self, other)

    def __bool__(self) -> NoReturn:
        self.tape.refuse(
            "asks whether a score or an index is true, as if, and, or, not, min, max and a < b < c do. "
            "Write where(condition, a, b), &, |, ~, minimum, maximum and (a < b) & (b < c)."
        )

    def __float__(self) -> NoReturn:
        self.tape.refuse(
            "turns a score or an index into a Python number, as int, float and the math module do. "
            "Write x.to(dtype) or x.astype(dtype), and the functions of NumPy, CuPy or torch."
        )

    __int__ = __trunc__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        option = self.tape.option
        self.tape.refuse(
            "indexes a list, or an array that cannot be reached, such as an object's attribute. Pass an "
            f"array of q's kind as a parameter: {option}=functools.partial(function, table=table). "
            "To convert a value, write x.astype(dtype), not np.float32(x) or np.asarray(x)."
        )

    __index__ = __array__

    def __getitem__(self, index: Any) -> Any:
        if index is not ... and index != ():
            self.tape.refuse("indexes a single value. Write one index for each axis of an array.")
        return self


def _find_tape(arguments: Any) -> Any:
    for argument in arguments:
        if isinstance(argument, SymbolicValue):
            return argument.tape
        if type(argument) is slice:
            argument = argument.start, argument.stop, argument.step
        if isinstance(argument, tuple | list) and (tape := _find_tape(argument)):
            return tape
    return None


def _operator(op: str, reflected: bool) -> Any:
    def apply(self: Any, other: Any) -> Any:
        tape, own = self.tape, self.place
        place = other.place if type(other) is SymbolicValue and other.tape is tape else tape.place(other)
        steps = tape.steps
        steps.append((op, place, own) if reflected else (op, own, place))
        return tape.value_type(tape, len(steps) - 1)

    return apply


def _method(name: str) -> Any:
    return lambda *args, **kwargs: args[0].tape.call(name, args, kwargs)


for _name in FUNCTIONS:
    setattr(SymbolicValue, _name.removeprefix("Tensor."), _method(_name))
for _op, _names in UNARY.items():
    setattr(SymbolicValue, f"__{_names.split()[0]}__", lambda self, op=_op: self.tape.apply(op, self))
for _op, _names in BINARY.items():
    setattr(SymbolicValue, f"__{_names.split()[0]}__", _operator(_op, False))
    setattr(SymbolicValue, f"__i{_names.split()[0]}__", _operator(_op, False))
    setattr(SymbolicValue, f"__r{_names.split()[0]}__", _operator(_op, True))


class IndexedArray(SymbolicValue):
    """An array with the indices that it has been given so far. With one for each axis it is a value."""

    def __init__(self, tape: Tape, array: Any, given: Given = _NOTHING_GIVEN) -> None:
        self.tape, self.array, self.given = tape, array, given

    shape = property(lambda self: self.array.shape[len(self.given[1]) :])
    ndim = property(lambda self: len(self.shape))
    dtype = property(lambda self: self.array.dtype)

    @property
    def size(self) -> Any:
        """A method in torch, and a number elsewhere."""
        if is_tensor(self.array):
            return lambda dim=None: self.shape if dim is None else self.shape[dim]
        return self.numel()

    def numel(self) -> int:
        return math.prod(self.shape)

    def dim(self) -> int:
        return self.ndim

    @property
    def place(self) -> int:  # type: ignore[override]
        return self.tape.refuse_axes(self.array, len(self.given[1])) if self.ndim else self[()].place

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self.tape.index(self.array, index, self.given)
