"""From the steps that a function took to its graph: types, casts, and operations in terms of others.

A step is an operation's name and its operands, which are the places of earlier steps. These have others:
``("float",)``, ``("int",)`` and ``("long",)`` are the next Python number of that type, ``("bool", value)`` is
a constant, ``("load", array, type, indices)`` reads an array, and ``("to", operand, dtype name)`` converts.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from .graph import (
    ARITHMETIC,
    FIRST_AT_TIE,
    FLOAT_FUNCTIONS,
    INDICES,
    INTEGER_BITS,
    TO_BFLOAT16,
    TO_FLOAT16,
    TYPES,
    Builder,
)

Step = tuple[Any, ...]

_ROUNDINGS = {"float16": TO_FLOAT16, "bfloat16": TO_BFLOAT16}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}  # as in NumPy and torch
_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>"}
_LARGEST_EXPANDED_POWER = 8


def type_of(dtype: str) -> str | None:
    """The type in which values of the dtype with this name count."""
    if dtype.startswith(("float", "bfloat")):
        return "float"
    if dtype in ("int64", "uint32", "uint64"):
        return "long"
    return "int" if dtype.startswith(("int", "uint")) else "bool" if dtype == "bool" else None


class Lowering(Builder):
    """`places` has each step's node.

    `integers` has the value of each Python integer, or None for one that is not compiled in. The graph's
    numbers are the floats, and then those integers.
    """

    def __init__(self, option: str, steps: Sequence[Step], integers: Iterable[int | None]) -> None:
        super().__init__()
        self.option, self.places = option, list[int]()
        self._integers = iter(integers)
        self._float_numbers = itertools.count()
        self._integer_numbers = itertools.count(steps.count(("float",)))
        for op, *operands in steps:
            self.places.append(self._step(op, operands))

    def type(self, place: int) -> str:
        return self.nodes[place].type

    def cast(self, place: int, type: str) -> int:
        return place if self.type(place) == type else self.add("cast", type, place)

    def _step(self, op: str, operands: list[Any]) -> int:
        if op == "score" or op in INDICES:
            return self.add(op, "float" if op == "score" else "int")
        if op == "bool":
            return self.add("const", op, value=operands[0])
        if op == "float":
            return self.add("number", op, value=next(self._float_numbers))
        if op in INTEGER_BITS:
            if (value := next(self._integers, None)) is None:
                return self.add("number", op, value=next(self._integer_numbers))
            return self.add("const", op, value=value)
        if op == "load":
            return self._load(*operands)
        if op == "to":
            return self._convert(self.places[operands[0]], operands[1])
        return self._operation(op, *[self.places[operand] for operand in operands])

    def _load(self, array: int, type: str, steps: Sequence[int]) -> int:
        indices = [self.places[step] for step in steps]
        for wrong in {self.type(index) for index in indices} - set(INTEGER_BITS):
            raise TypeError(
                f"{self.option} indexes an array with a {wrong}, but an index must be an integer. "
                "Divide with //, or convert it with .to(torch.int32) or .astype(np.int32)."
            )
        return self.add("load", type, *indices, value=array)

    def _convert(self, place: int, dtype: str) -> int:
        type = type_of(dtype)
        if type is None or dtype.startswith("float8"):
            raise TypeError(f"{self.option} converts to {dtype}. Write float32, int32, int64 or bool.")
        place = self.cast(place, type)
        return self.add("round", type, place, value=_ROUNDINGS[dtype]) if dtype in _ROUNDINGS else place

    def _promoted(self, args: Sequence[int], least: str) -> tuple[str, list[int]]:
        type = max(least, *map(self.type, args), key=TYPES.index)
        return type, [self.cast(arg, type) for arg in args]

    def _operation(self, op: str, *args: int) -> int:
        on_bools = all(self.type(arg) == "bool" for arg in args)
        if op in ("gt", "ge"):
            return self._operation(op.replace("g", "l"), *reversed(args))
        if op in ("lt", "le", "eq", "ne"):
            return self.add(op, "bool", *self._promoted(args, "int")[1])
        if op == "where":
            type, sides = self._promoted(args[1:], "bool")
            return self.add(op, type, self.cast(args[0], "bool"), *sides)
        if op.startswith("logical_"):
            return self.add(op.removeprefix("logical_"), "bool", *[self.cast(arg, "bool") for arg in args])
        if op in ("at_least", "at_most"):
            type, pair = self._promoted(args, "int")
            tie = FIRST_AT_TIE if type == "float" else None
            return self.add("maximum" if op == "at_least" else "minimum", type, *pair, value=tie)
        if (op == "floor" and self.type(args[0]) != "float") or (op == "abs" and on_bools):
            return args[0]
        if op == "pow" and (power := self._simple_power(*args)) is not None:
            return power
        op = _ON_BOOLS.get(op, op) if on_bools else op
        allowed = ARITHMETIC[op][1]
        type, promoted = self._promoted(args, "float" if op in FLOAT_FUNCTIONS else allowed[0])
        if type not in allowed:
            raise TypeError(
                f"{self.option} applies {_SYMBOLS[op]} to a float, but it takes bools and integers. "
                "Comparisons need parentheses: write (a < b) & (c < d)."
            )
        return self.add(op, type, *promoted)

    def _simple_power(self, base: int, exponent: int) -> int | None:
        if self.nodes[base][::3] == ("const", 2) and self.type(exponent) == "float":
            return self.add("exp2", "float", exponent)
        op, _, _, count = self.nodes[exponent]
        type, (base, _) = self._promoted((base, exponent), "int")
        if op != "const" or not count or abs(count) > _LARGEST_EXPANDED_POWER:
            return None
        power = base
        for bit in f"{abs(int(count)):b}"[1:]:
            power = self.add("mul", type, power, power)
            power = self.add("mul", type, power, base) if bit == "1" else power
        if count > 0:
            return power
        return self._operation("div", self.add("const", "int", value=1), power) if type == "float" else None
