"""Lets a function index NumPy and CuPy arrays with symbolic values, which those libraries cannot do.

The function is copied, with a stand-in for each array in its closure, globals, defaults or partial, and a
like copy of each function there. The original is left as it is, so other threads may call it meanwhile.
"""

from __future__ import annotations

import functools
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from ..core.arrays import adopt, library_of
from .values import IndexedArray, Tape, is_array_type

_LIBRARIES = ("numpy", "cupy", "cupyx", "scipy", "functools")  # whose functions hold no array of the user's
_LONGEST_CONTAINER = 64  # a longer one is data, which would take long to search in every call
_SEARCHED = {FunctionType, MethodType, functools.partial, tuple, list, dict}


class Capture:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._copies: dict[int, Any] = {}  # by the original's id

    def call(self, function: Any, arguments: list[Any]) -> Any:
        try:
            copy = self._function(function) if type(function) is FunctionType else self.function(function)
            return copy(*arguments)
        finally:  # the copies refer back to this, and would hold the arrays until the collector runs
            self._copies.clear()

    def function(self, function: Any) -> Any:
        if type(function) not in _SEARCHED and type(type(function).__call__) is FunctionType:
            function = function.__call__
        return self.copy(function)

    def copy(self, x: Any) -> Any:
        """`x` itself if it can hold no array."""
        kind = type(x)
        if kind not in _SEARCHED:
            if not is_array_type(kind):
                return x
            if kind is not type(self.tape.q) or library_of(kind) is None:
                library, x = adopt(x)
                if library is not adopt(self.tape.q)[0] and getattr(x, "ndim", 0) == 0:
                    return x  # a scalar on the host may meet arrays anywhere, as a number
            return IndexedArray(self.tape, x)
        if id(x) in self._copies:
            return self._copies[id(x)]
        if kind is FunctionType:
            return self._function(x)
        if kind is MethodType:
            return MethodType(self.copy(x.__func__), x.__self__)
        self._copies[id(x)] = x  # in case it contains itself
        if kind is functools.partial:
            keywords = dict(zip(x.keywords, map(self.copy, x.keywords.values()), strict=True))
            self._copies[id(x)] = functools.partial(
                self.function(x.func), *map(self.copy, x.args), **keywords
            )
        elif len(x) <= _LONGEST_CONTAINER:
            members = x.values() if kind is dict else x
            copies = [self.copy(member) for member in members]
            if any(copy is not member for copy, member in zip(copies, members, strict=True)):
                self._copies[id(x)] = dict(zip(x, copies, strict=True)) if kind is dict else kind(copies)
        return self._copies[id(x)]

    def _function(self, function: Any) -> Any:
        names = function.__globals__
        library = _library(names.get("__name__"))
        if library in _LIBRARIES:
            return function
        cells, pending, has_arrays = [], [], False
        q_type = type(self.tape.q) if library_of(type(self.tape.q)) else None
        for cell in function.__closure__ or ():
            try:
                value = cell.cell_contents
            except ValueError:  # not yet assigned
                value = None
            if type(value) is q_type:  # the usual case, which needs no search
                cell, has_arrays = CellType(IndexedArray(self.tape, value)), True
            elif type(value) in _SEARCHED or is_array_type(type(value)):
                pending.append((cell := CellType(), value))
            cells.append(cell)
        # Torch's globals hold no array of the user's, but and_masks has the user's functions in its closure.
        for name in _names_in(function.__code__) if library != "torch" else ():
            if name in names and (type(names[name]) in _SEARCHED or is_array_type(type(names[name]))):
                if id(names) not in self._copies:
                    self._copies[id(names)] = _Globals(self, names)
                names = self._copies[id(names)]
                break
        else:
            if not (has_arrays or pending or function.__defaults__ or function.__kwdefaults__):
                return function
        copy = self._copies[id(function)] = FunctionType(function.__code__, names, None, None, tuple(cells))
        for cell, value in pending:
            cell.cell_contents = self.copy(value)
        if function.__defaults__:
            copy.__defaults__ = self.copy(function.__defaults__)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = self.copy(function.__kwdefaults__)
        copy.__dict__ = function.__dict__
        return copy


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """These include the globals that the code reads, and that any function inside it does."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(1024)
def _library(module: str | None) -> str:
    return str(module).partition(".")[0]


class _Globals(dict):
    """Copies only the globals that are read."""

    def __init__(self, capture: Capture, original: dict[str, Any]) -> None:
        self.capture, self.original = capture, original

    def __missing__(self, name: str) -> Any:
        return self.capture.copy(self.original[name])
