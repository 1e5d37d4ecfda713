"""Writes the nodes of a graph as CUDA statements, which use attention/mods/operations.cuh.

Only names from the tables here, and integers, reach the text. Arrays and numbers are read from `Captured`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..core.problem import Mod
from ..core.views import FLOAT64, View
from .analysis import ancestors, before_steps, pair_inputs
from .graph import TO_FLOAT16, Node

TYPES = {"bool": "bool", "int": "int", "long": "i64", "float": "Real"}
MAX_ADDRESSES, MAX_AXES = 48, 32  # as in attention/mods/captured.cuh

_INPUTS = {
    "score": "score",
    "sequence": "at.sequence",
    "b": "int(p.first_sequence + at.sequence * p.sequence_step)",
    "h": "at.head",
    "q_idx": "at.position",
    "kv_idx": "at.key",
}
_ITEMS = {
    **{
        "float16": "f16",
        "bfloat16": "bf16",
        "float32": "float",
        "float64": "double",
        "float8_e4m3fn": "e4m3",
    },
    **{"bool": "u8", "uint8": "u8", "uint16": "u16", "uint32": "u32", "uint64": "u64"},
    **{"int8": "signed char", "int16": "short", "int32": "int", "int64": "i64"},
}
_ANY_TYPE = {
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}"},
    **{"minimum": "minimum({0}, {1})", "maximum": "maximum({0}, {1})", "sign": "sign({0})"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "!{0}", "where": "{0} ? {1} : {2}"},
}
# Unsigned arithmetic wraps, where signed overflow would be undefined.
_INTEGER = {
    **{"add": "{U}({0}) + {U}({1})", "sub": "{U}({0}) - {U}({1})", "mul": "{U}({0}) * {U}({1})"},
    "neg": "-{U}({0})",
    **{"abs": "{0} < 0 ? -{U}({0}) : {0}", "not": "~{0}", "pow": "integer_power({0}, {1})"},
    **{"floordiv": "floor_divide({0}, {1})", "mod": "floor_remainder({0}, {1})"},
    **{"shl": "shift_left({0}, {1})", "shr": "shift_right({0}, {1})"},
}
_FLOAT = {
    **{"add": "add_rounded({0}, {1})", "sub": "add_rounded({0}, -{1})", "mul": "multiply_rounded({0}, {1})"},
    **{"div": "divide({0}, {1})", "neg": "-{0}", "abs": "fabs({0})", "pow": "pow({0}, {1})"},
    **{"floordiv": "float_floor_divide({0}, {1})", "mod": "float_floor_remainder({0}, {1})"},
    **{"sqrt": "square_root({0})", "sin": "sine({0})", "cos": "cosine({0})"},
    **{name: name + "({0})" for name in ("exp", "exp2", "log", "log2", "log1p", "rsqrt", "tanh", "floor")},
    "sigmoid": "divide(Real(1), 1 + exp(-{0}))",
}
# The special-function unit's forms, which are accurate enough beside 16-bit inputs.
_APPROXIMATE = {
    **{"div": "multiply_rounded({0}, reciprocal({1}))", "tanh": "fast_tanh({0})"},
    **{"exp": "pow2({0} * Real(LOG2_E))", "exp2": "pow2({0})", "log": "__logf({0})", "log2": "__log2f({0})"},
    **{"sin": "__sinf(within_a_turn({0}))", "cos": "__cosf(within_a_turn({0}))"},
    **{"pow": "fast_power({0}, {1})", "log1p": "fast_log1p({0})"},
    "sigmoid": "reciprocal(1 + pow2({0} * Real(-LOG2_E)))",
}


class Captured:
    """Gives each array and number its place in the struct `Captured`, and collects that struct's values."""

    def __init__(self) -> None:
        self.addresses: list[View] = []
        self.strides: list[int] = []
        self.lengths: list[int] = []

    def add(self, view: View, axes: Iterable[tuple[int, int]] = ()) -> tuple[str, list[tuple[str, str]]]:
        """The text for a view's address, and for the length and the stride in bytes of each of `axes`."""
        self.addresses.append(view)
        texts = []
        for length, stride in axes:
            if length >= 2**31:
                raise ValueError(
                    f"{view.name} has shape {view.shape}, but a function's axes end at 2**31 - 1."
                )
            place = len(self.strides)
            self.lengths.append(length)
            self.strides.append(stride)
            step = f"p.captured.strides[{place}]"
            if 0 <= stride < 2**32:  # one instruction, where 64 bits take three
                step = f"reinterpret_cast<const u32&>({step})"
            texts.append((f"p.captured.lengths[{place}]", step))
        if len(self.addresses) > MAX_ADDRESSES or len(self.strides) > MAX_AXES:
            raise ValueError(
                f"score_mod and mask_mod read too much. On a GPU the limits are {MAX_ADDRESSES} arrays and "
                f"floats, and {MAX_AXES} axes in all, where a learned array counts twice."
            )
        return f"p.captured.addresses[{len(self.addresses) - 1}]", texts

    def values(self) -> dict[str, Any]:
        return {"addresses": self.addresses, "strides": self.strides, "lengths": self.lengths}


def byte_axes(view: View) -> list[tuple[int, int]]:
    return [(n, s * view.dtype.itemsize) for n, s in zip(view.shape, view.strides, strict=True)]


class Writer:
    """Writes one function's nodes. The node at place 7 is the variable `n7`, and its indices are `n7_0`, ...

    `nodes` are the function's own, perhaps followed by those of its derivatives. `dtype` is q's.
    """

    def __init__(self, mod: Mod, nodes: Sequence[Node], dtype: np.dtype, captured: Captured) -> None:
        self.nodes, self.dtype, self.views = nodes, dtype, mod.arrays
        self.arrays = [captured.add(view, byte_axes(view)) for view in mod.arrays]
        self.numbers = [captured.add(view)[0] for view in mod.numbers]
        self.loads = mod.graph.find("load")
        self.exact = before_steps(mod.graph.nodes)
        self.inputs = pair_inputs(nodes)

    def statements(self, places: Iterable[int], term: int | None = None) -> str:
        """Define the variables of these nodes. The one at place `term` is read from a variable so named."""
        return "".join(self.statement(place, place == term) for place in ancestors(self.nodes, places))

    def statement(self, place: int, is_term: bool = False) -> str:
        node = self.nodes[place]
        names = [f"n{arg}" for arg in node.args]
        indices = self.indices(place, names) if node.op == "load" else ""
        value = "term" if is_term else self.expression(place, names)
        return f"{indices}[[maybe_unused]] const {TYPES[node.type]} n{place} = {value}; "

    def indices(self, place: int, names: Sequence[str]) -> str:
        axes, kind = self.arrays[_index(self.nodes[place])][1], f"CheckedIndex<{self._each_pair(place)}>"
        return "".join(
            f"[[maybe_unused]] const {kind} n{place}_{axis}({name}, {length}); "
            for axis, (name, (length, _)) in enumerate(zip(names, axes, strict=True))
        )

    def bad(self, loads: Iterable[int]) -> str:
        """Whether any index of these loads is out of range."""
        tests = [f"n{place}_{axis}.bad" for place in loads for axis in range(len(self.nodes[place].args))]
        return f"({' | '.join(tests) or 'false'})"

    def address(self, place: int, start: str, axes: Sequence[tuple[str, str]]) -> str:
        """Indices that come earlier in the graph vary less, so their part of the sum can be hoisted."""
        for axis in sorted(range(len(axes)), key=lambda axis: self.nodes[place].args[axis]):
            start = f"n{place}_{axis}.step({start}, {axes[axis][1]})"
        return start

    def expression(self, place: int, names: Sequence[str]) -> str:
        """The node's value, given the names of its operands."""
        node = self.nodes[place]
        op, kind = node.op, node.type
        if op in _INPUTS:
            return _INPUTS[op]
        if op in ("const", "number", "load", "cast", "round"):
            return getattr(self, f"_{op}")(place, node, *names)
        if kind == "float" and place not in self.exact:
            if op in _APPROXIMATE and self.dtype.itemsize <= 2:
                return _APPROXIMATE[op].format(*names)
            if op in ("add", "sub") and (fused := self._fused(node)):
                return fused
        rules = _ANY_TYPE | {"float": _FLOAT, "bool": {}}.get(kind, _INTEGER)
        return rules[op].format(*names, U="u64" if kind == "long" else "u32")

    def _each_pair(self, load: int) -> int:
        """An empty array counts too, since it has no entry to read in place of a bad one."""
        inputs = self.inputs[load]
        return int("score" in inputs or len(inputs) > 1 or self.views[_index(self.nodes[load])].size == 0)

    def _fused(self, node: Node) -> str | None:
        signs = "", "-" if node.op == "sub" else ""
        for side in (1, 0):
            product = self.nodes[node.args[side]]
            if product.op == "mul":
                a, b = product.args
                return f"fma({signs[side]}n{a}, n{b}, {signs[1 - side]}n{node.args[1 - side]})"
        return None

    def _const(self, place: int, node: Node) -> str:
        if node.type == "float":
            return f"Real({float(node.value or 0).hex()})"
        return f"{TYPES[node.type]}({_index(node) % 2**64}ull)"

    def _number(self, place: int, node: Node) -> str:
        bits = f"reinterpret_cast<i64>({self.numbers[_index(node)]})"
        if node.type != "float":
            return f"{TYPES[node.type]}({bits})"
        return f"__longlong_as_double({bits})" if self.dtype == FLOAT64 else f"__int_as_float(int({bits}))"

    def _load(self, place: int, node: Node, *indices: str) -> str:
        view = self.views[_index(node)]
        if view.dtype.name not in _ITEMS:
            raise TypeError(f"{view.name} has dtype {view.dtype}, which a function cannot read on a GPU.")
        address = self.address(place, *self.arrays[_index(node)])
        each_pair = self._each_pair(place)
        bad = self.bad([place]) if each_pair or node.type == "float" else "false"
        item = f"read_entry<{_ITEMS[view.dtype.name]}, {each_pair}>({address}, {bad})"
        return f"{TYPES[node.type]}({f'widen({item})' if node.type == 'float' else item})"

    def _cast(self, place: int, node: Node, name: str) -> str:
        if self.nodes[node.args[0]].type == "float" and node.type in ("int", "long"):
            return f"truncate<{TYPES[node.type]}>({name})"
        return f"{TYPES[node.type]}({name})"

    def _round(self, place: int, node: Node, name: str) -> str:
        return f"widen(narrow<{'f16' if node.value == TO_FLOAT16 else 'bf16'}>({name}))"


def _index(node: Node) -> int:
    return int(node.value or 0)
