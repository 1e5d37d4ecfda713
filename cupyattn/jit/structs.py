"""Lays out a kernel's parameter struct on the host, by reading its one definition in the CUDA source.

Such a struct holds fixed-size numbers, pointers, tensor maps, other such structs, and arrays of these whose
length is a literal or a `constexpr int`. Its methods, if any, follow its fields and start with DEVICE.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..core.tracing import varies
from ..core.views import FLOATS, View
from .compiler import flatten
from .tensor_map import TensorMap

_NUMBERS = {"u8": "B", "int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_FIELDS = re.compile(r"(?:const )?(\w+)(\*?) ([^;]+);")


class Type(NamedTuple):
    size: int
    alignment: int
    code: str = ""  # a number's, for the struct module
    fields: Mapping[str, tuple[int, Type]] | None = None  # a struct's, with their offsets
    item: Type | None = None  # an array's


_POINTER, _TENSOR_MAP = Type(8, 8), Type(128, 64)


class Packed:
    """A struct's bytes, and the places in it that wait for a call's addresses and traced numbers.

    A struct is given as a dict, an array as a sequence or as bytes, and a pointer as a view. What is None or
    left out is zero.
    """

    def __init__(self, kind: Type, values: Mapping[str, Any]) -> None:
        self.data = bytearray(kind.size)
        self.pointers: list[tuple[int, View]] = []
        self.tensor_maps: list[tuple[int, TensorMap]] = []
        self.numbers: list[tuple[int, str, Any]] = []
        self._put(kind, 0, values)

    def _put(self, kind: Type, at: int, value: Any) -> None:
        if value is None:
            return
        if kind.code and kind.code not in "fd" and varies(value):
            self.numbers.append((at, kind.code, value))
        elif kind.code:
            struct.pack_into(kind.code, self.data, at, value)
        elif kind.fields is not None:
            for name, member in value.items():
                offset, field = kind.fields[name]
                self._put(field, at + offset, member)
        elif isinstance(value, bytes):
            assert len(value) <= kind.size
            self.data[at : at + len(value)] = value
        elif kind.item is not None:
            assert len(value) * kind.item.size <= kind.size
            for index, item in enumerate(value):
                self._put(kind.item, at + index * kind.item.size, item)
        elif kind is _TENSOR_MAP:
            self.tensor_maps.append((at, value))
        else:
            self.pointers.append((at, value))


@functools.cache
def parameter_name(file: str, entry: str) -> str:
    """The struct that a kernel takes as its only parameter."""
    match = re.search(rf"\b{entry}\(\s*const __grid_constant__ (\w+) \w+\)", flatten(file))
    assert match, f"{file} has no kernel {entry}(const __grid_constant__ Struct p)"
    return match[1]


@functools.cache
def read_type(file: str, name: str) -> Type:
    if name == "TensorMap":
        return _TENSOR_MAP
    if name in _NUMBERS:
        size = struct.calcsize(_NUMBERS[name])
        return Type(size, size, _NUMBERS[name])
    source = re.sub(r"//.*", "", flatten(file))
    body = re.search(rf"struct {name} \{{(.*?)(?:DEVICE|\}};)", source, re.DOTALL)
    assert body, f"{file} defines no struct {name}"
    fields, size = {}, 0
    for type_name, star, declarators in _FIELDS.findall(body[1]):
        for field_name, length in re.findall(r"(\w+)(?:\[(\w+)\])?", declarators):
            field = _POINTER if star else read_type(file, type_name)
            if length:
                count = length if length.isdigit() else re.findall(rf"int {length} = (\d+)", source)[0]
                field = Type(field.size * int(count), field.alignment, item=field)
            size += -size % field.alignment
            fields[field_name] = (size, field)
            size += field.size
    alignment = max(field.alignment for _, field in fields.values())
    return Type(size + -size % alignment, alignment, fields=fields)


def indices(view: View | None) -> dict[str, Any] | None:
    """The value of an `Indices` field, for a view of up to four axes."""
    return view and {"data": view, "strides": view.strides, "wide": view.dtype.itemsize == 8}


def per_head(view: View | None) -> dict[str, Any] | None:
    """The value of a `PerHead` field, for a view of (sequences, heads)."""
    return view and {"data": view, "strides": view.strides, "type": FLOATS.index(view.dtype)}


def divisor(value: int) -> dict[str, int]:
    """The value of a `Divisor` field."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value), "shift": shift}
