"""Reads from a call's arrays all that planning may depend on, and their addresses.

This is most of a warm call's work, and a loop over the arrays would nearly double it. So one straight-line
function is written for each set of arguments. It holds no array, and checks everything anew in each call.
Its `source` attribute shows its code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .arrays import WORD_VALUES, Library, Torch, library_of
from .tracing import Layouts
from .views import VECTOR_BYTES, Shape

_MAX_READERS = 512
_LOW_BITS = VECTOR_BYTES - 1
_HOST_VALUES = list, tuple, range, np.ndarray, np.generic

# A key that starts with the op and the options, then each argument's shape and strides, then the addresses.
Signature = tuple[tuple[Hashable, ...], Layouts, tuple[Any, ...]]
# Takes the arrays, the op and the options. None if the call is on the host, or if an argument has to go
# through a first call's checks.
Reader = Callable[[dict[str, Any], Any, Any], Signature | None]


class _Kind(NamedTuple):
    """The code for one kind of argument. The argument is x#, where # stands for its number."""

    test: str  # whether it is of this kind
    lines: tuple[str, ...] = ()
    key: str = ""
    layout: str = ""
    address: str = ""


_ABSENT = _Kind("x# is None")
_INT = _Kind("type(x#) is int", (), "", "(), (), ", f"x# % {WORD_VALUES}, ")  # its own address: see Call.word
_CUPY = _Kind(
    "type(x#) in plain_types",
    ("data# = x#.data", "a# = data#.ptr"),
    f"x#.dtype, data#.device_id, a# & {_LOW_BITS}, ",
    "x#.shape, x#.strides, ",
    "a#, ",
)
_TORCH = _Kind(
    "type(x#) in plain_types and x#.is_cuda",
    (
        "if x#.requires_grad and library.torch.is_grad_enabled(): return None",
        "try: a# = x#.data_ptr(); shape# = x#.shape; strides# = x#.stride()",
        "except RuntimeError: return None",  # sparse or nested
        "if x#.is_neg() or (not a# and x#.numel()): return None",
    ),
    f"x#.dtype, several_devices and x#.get_device(), a# & {_LOW_BITS}, ",
    "shape#, strides#, ",
    "a#, ",
)
_OTHER = _Kind(
    "x# is not None and type(x#) is not int and not is_usual(x#)",
    ("if not (parts# := describe(names[#], x#)): return None", "key#, shape#, strides#, a# = parts#"),
    "key#, ",
    "shape#, strides#, ",
    "a#, ",
)


def read_anew(library: Library, arrays: dict[str, Any], op: Any, options: Any) -> Signature | None:
    """For arguments that fit none of `library.readers`. Their reader takes the place for these names."""
    usual = _TORCH if type(library) is Torch else _CUPY
    kinds = [
        _ABSENT if x is None else _INT if type(x) is int else usual if library.is_usual(x) else _OTHER
        for x in arrays.values()
    ]
    names = tuple(arrays)
    if len(library.readers) >= _MAX_READERS:
        library.readers.clear()
    read = library.readers[names] = _write_reader(library, names, tuple(kinds))
    return read(arrays, op, options)


@functools.lru_cache(_MAX_READERS)
def _write_reader(library: Library, names: tuple[str, ...], kinds: tuple[_Kind, ...]) -> Reader:
    def each(texts: Iterable[str], separator: str = "") -> str:
        return separator.join(text.replace("#", str(i)) for i, text in enumerate(texts))

    tests, lines, key, layouts, addresses = zip(*kinds, strict=True)
    body = [
        f"{each(['x#, '] * len(names))}= arrays.values()",
        f"if not ({each(tests, ' and ')}): return read_anew(library, arrays, op, options)",
    ]
    if kinds[0] in (_CUPY, _TORCH):
        body += ["several_devices = library.several_devices"] * (kinds[0] is _TORCH)
        body += [line.replace("#", str(i)) for i, group in enumerate(lines) for line in group]
        body.append(f"return (op, options, label, {each(key)}), ({each(layouts)}), ({each(addresses)})")
    source = "\n    ".join(["def read(arrays, op, options):", *body])
    # One string is quicker to hash and to compare than the names and kinds that it stands for.
    given = [(name, kind.test) for name, kind in zip(names, kinds, strict=True) if kind is not _ABSENT]
    scope: dict[str, Any] = {
        "library": library,
        "plain_types": library.plain_types,
        "is_usual": library.is_usual,
        "names": names,
        "label": repr(given),
        "describe": _describe,
        "read_anew": read_anew,
    }
    exec(compile(source, "<cupyattn signature>", "exec"), scope)
    scope["read"].source = source
    return scope["read"]


def _describe(name: str, value: Any) -> tuple[Any, Shape, Shape, Any] | None:
    """An argument's part of the key, its shape and strides, and its address or else its host values."""
    library = library_of(kind := type(value))
    try:
        if isinstance(value, _HOST_VALUES) or (type(library) is Torch and value.is_cpu):
            values = value.numpy() if type(library) is Torch else np.asarray(value)
            return (kind, values.dtype), values.shape, (), values
        if library is None or library.needs_gradient(value):
            return None
        dtype, shape, strides, address, device = library.layout(name, value)
    except (TypeError, ValueError, RuntimeError):  # a first call says what is wrong
        return None
    strides = strides if type(library) is Torch else value.strides
    return (kind, dtype, device, address & _LOW_BITS), shape, strides, address
