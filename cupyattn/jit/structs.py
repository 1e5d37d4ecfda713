"""Lays out a kernel's parameter struct on the host, by reading its one definition in the CUDA source.

Such a struct holds fixed-size numbers, pointers, tensor maps, other such structs, and arrays of these whose
length is a literal or a `constexpr int`. Its methods, if any, follow its fields and start with DEVICE.
Anything else is refused, since a misread field would silently shift all that follow it.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core.tracing import value_of, varies
from ..core.views import FLOATS, View
from .compiler import flatten
from .tensor_map import TensorMap

_NUMBERS = {"u8": "B", "int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_COMMENTS_AND_TEXT = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_STRUCT_HEAD = re.compile(r"\b(?:struct|class|union)\s+(?:\w+\([^{;]*?\)\s+)?(?P<name>\w+)\s*(?::[^{;]*)?\{")
_BRACE = re.compile(r"[{}]")
_DECLARATOR = r"\w+(?:\[\w+\])?"
_FIELDS = re.compile(rf"(?:const )?(?P<type>\w+)(?P<star>\*?) (?P<names>{_DECLARATOR}(?:, {_DECLARATOR})*)")
_METHOD = re.compile(r"(?:template <[^;{#]*?> )?(?:static )?DEVICE (?![^;{]*\bvirtual\b)[^;{#]*\)[^;{#]*\{\}")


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
        if kind.code:
            struct.pack_into(kind.code, self.data, at, value_of(value))
            if varies(value):
                self.numbers.append((at, kind.code, value))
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
    match = re.search(rf"\b{entry}\(\s*const __grid_constant__ (\w+) \w+\)", _code(file))
    if not match:
        raise ValueError(f"{file} has no kernel {entry}(const __grid_constant__ Struct p).")
    return match[1]


@functools.cache
def read_type(file: str, name: str) -> Type:
    """The layout of a type. Raises ValueError for a declaration outside the grammar above."""
    if name == "TensorMap":
        return _TENSOR_MAP
    if name in _NUMBERS:
        size = struct.calcsize(_NUMBERS[name])
        return Type(size, size, _NUMBERS[name])
    fields, size = {}, 0
    for field_name, field in _read_fields(file, name):
        size += -size % field.alignment
        fields[field_name] = (size, field)
        size += field.size
    if not fields:
        raise ValueError(f"{file}: struct {name} has no fields.")
    alignment = max(field.alignment for _, field in fields.values())
    return Type(size + -size % alignment, alignment, fields=fields)


@functools.cache
def _code(file: str) -> str:
    """Without comments and literal text, either of which may hold braces or what looks like a declaration."""
    return _COMMENTS_AND_TEXT.sub(" ", flatten(file))


@functools.cache
def _struct_heads(file: str) -> list[re.Match[str]]:
    return list(_STRUCT_HEAD.finditer(_code(file)))


def _read_fields(file: str, name: str) -> Iterator[tuple[str, Type]]:
    members, after_method = _members(file, name), False
    while members := members.lstrip():
        if method := _METHOD.match(members):
            members, after_method = members[method.end() :], True
            continue
        declaration, semicolon, members = members.partition(";")
        match = _FIELDS.fullmatch(declaration)
        try:
            if not (match and semicolon):
                raise ValueError("Write `Type a, b[N];` or `Type* a;`, or a DEVICE method with its body.")
            if after_method:
                raise ValueError("Fields must come before methods.")
            if match["star"] and "," in declaration:
                raise ValueError("Declare each pointer by itself: the star applies to the first name only.")
            kind = _POINTER if match["star"] else read_type(file, match["type"])
            for field, length in re.findall(r"(\w+)(?:\[(\w+)\])?", match["names"]):
                yield field, _array(file, kind, length) if length else kind
        except ValueError as error:
            raise ValueError(f"{file}: cannot lay out `{declaration}` in struct {name}. {error}") from None


def _members(file: str, name: str) -> str:
    """What is between a struct's braces, on one line, with inner braces left empty."""
    code = _code(file)
    heads = [head for head in _struct_heads(file) if head["name"] == name]
    if not heads:
        raise ValueError(f"{name} is neither a struct in {file} nor one of {', '.join(_NUMBERS)}.")
    if len(heads) > 1:
        raise ValueError(f"{file} defines struct {name} {len(heads)} times.")
    if re.search(r"#\s*pragma\s+pack\b", code):
        raise ValueError(f"{file} has a #pragma pack, which may change the layout of struct {name}.")
    members, depth, at = "", 1, heads[0].end()
    while depth and (brace := _BRACE.search(code, at)):
        members += code[at : brace.start()] + "{}" * (brace[0] == "{") if depth == 1 else ""
        depth, at = depth + (1 if brace[0] == "{" else -1), brace.end()
    is_template = code[: heads[0].start()].rstrip().endswith(">")
    if is_template or heads[0][0].split() != ["struct", name, "{"] or depth or code[at : at + 1] != ";":
        raise ValueError(
            f"{file} must define {name} as `struct {name} {{ ... }};`, with no template, base or attribute."
        )
    return " ".join(members.split())


def _array(file: str, item: Type, length: str) -> Type:
    values = [length]
    if not length.isdigit():
        constants = ",".join(re.findall(r"\bconstexpr int ([^;]*);", _code(file)))
        values = re.findall(rf"(?:^|,)\s*{length}\s*=\s*([^,]*)", constants)
    if len(values) != 1 or not re.fullmatch(r"[1-9]\d*", values[0]):
        raise ValueError(
            f"The length {length} must be a positive decimal, or one `constexpr int` set to that."
        )
    return Type(item.size * int(values[0]), item.alignment, item=item)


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


def scalar(number: float) -> dict[str, float]:
    """The value of a `Scalar` field."""
    return {"as_double": number, "as_float": number}
