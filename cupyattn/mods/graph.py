"""The expression that a score or mask function computes for one pair of a query and a key.

A node's type is "bool", "int" (32 bits, wrapping), "long" (64 bits) or "float" (float32, or float64 beside
float64 inputs). The operands of an operation have one type, but for a load's indices and a `where`'s first.

=================  =========================================================================================
score, b, h, ...   The function's arguments. "sequence" counts along the batch axis of one `Problem`.
const              `value` itself. Only derivatives have float constants.
number             `Mod.numbers[value]`.
load               `Mod.arrays[value]` at one index per axis, where a negative one counts from the end. An
                   index out of range is bad, also in a load whose value nothing uses.
cast               From any type. A float is truncated to the nearest integer in range, and NaN gives 0.
round              To the nearest float16 (`value` 16) or bfloat16 (`value` 17).
floordiv, mod      Round down. An integer divisor of 0 gives 0.
pow                A negative integer exponent gives 0, unless the base is 1 or -1.
minimum, maximum   NaN spreads. At a tie the operands share the slope, but with `value` 1 the first has it.
shl, shr           A count that is negative, or not below the width, shifts every bit out.
=================  =========================================================================================
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

TYPES = ("bool", "int", "long", "float")  # each holds the values of those before it
INDICES = ("b", "h", "q_idx", "kv_idx")
COMPARISONS = ("lt", "le", "eq", "ne")
FLOAT_FUNCTIONS = ("exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "sin", "cos")
INTEGER_BITS = {"int": 32, "long": 64}
TO_FLOAT16, TO_BFLOAT16 = 16, 17
FIRST_AT_TIE = 1

# The operations whose result has the operands' type: how many they take, and of which types.
ARITHMETIC: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "mod", "pow", "minimum", "maximum"), (2, TYPES[1:])),
    **dict.fromkeys(("neg", "abs", "sign"), (1, TYPES[1:])),
    **dict.fromkeys(("and", "or", "xor"), (2, TYPES[:3])),
    **dict.fromkeys(("shl", "shr"), (2, TYPES[1:3])),
    **dict.fromkeys((*FLOAT_FUNCTIONS, "floor", "round"), (1, ("float",))),
    "not": (1, TYPES[:3]),
    "div": (2, ("float",)),
}
_VALUES = {
    "round": (TO_FLOAT16, TO_BFLOAT16),
    **dict.fromkeys(("minimum", "maximum"), (None, FIRST_AT_TIE)),
}


class Node(NamedTuple):
    op: str
    type: str
    args: tuple[int, ...] = ()  # the places of earlier nodes
    value: int | float | None = None


class Graph:
    """Nodes in the order of evaluation, of which the last is the result. It holds no array and no float.

    `text` is the nodes as JSON. It stands for the graph in a call's options, and so in exported programs.
    """

    __slots__ = ("nodes", "text")

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = tuple(nodes)
        self.text = json.dumps(self.nodes, separators=(",", ":"))

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.text == other.text

    def __repr__(self) -> str:
        return f"Graph({self.text})"

    def find(self, op: str) -> list[int]:
        """The places of the nodes with this operation."""
        return [place for place, node in enumerate(self.nodes) if node.op == op]

    def indexes_by_score(self) -> bool:
        """Whether some index of an array depends on the score."""
        dependent = set(self.find("score"))
        for place, node in enumerate(self.nodes):
            if dependent.intersection(node.args):
                dependent.add(place)
        return bool(dependent.intersection(self.find("load")))


class Builder:
    """Collects nodes, and shares those that are equal."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._places = {node: place for place, node in enumerate(nodes)}

    def add(self, op: str, type: str, *args: int, value: int | float | None = None) -> int:
        node = Node(op, type, args, value)
        if node not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def include(self, graph: Graph, inputs: dict[str, int]) -> int:
        """Add a whole graph, with other nodes in the place of some of its inputs. Returns its result."""
        places: list[int] = []
        for op, type, args, value in graph.nodes:
            moved = [places[arg] for arg in args]
            places.append(inputs[op] if op in inputs else self.add(op, type, *moved, value=value))
        return places[-1]

    def finish(self, result: int) -> Graph:
        """The graph of `result` and of every load."""
        live = {result, *(place for place, node in enumerate(self.nodes) if node.op == "load")}
        for place in reversed(range(len(self.nodes))):
            if place in live:
                live.update(self.nodes[place].args)
        moved = {old: new for new, old in enumerate(sorted(live))}
        nodes = [
            self.nodes[old]._replace(args=tuple(moved[a] for a in self.nodes[old].args)) for old in moved
        ]
        if moved[result] != len(nodes) - 1:
            nodes.append(Node("cast", self.nodes[result].type, (moved[result],)))
        return Graph(nodes)


@functools.lru_cache(1024)
def parse(text: str) -> Graph:
    """The graph with this `text`, which may come from a file. It becomes CUDA source, so all is checked."""
    try:
        nodes = [Node(op, type, tuple(args), value) for op, type, args, value in json.loads(text)]
        valid = nodes and all(_is_valid(node, nodes[:place]) for place, node in enumerate(nodes))
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"{text!r:.200} is not a score or mask function that cupyattn has traced.")
    return Graph(nodes)


def _is_integer(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value < high


def _is_valid(node: Node, earlier: Sequence[Node]) -> bool:
    op, kind, args, value = node
    if kind not in TYPES or not all(_is_integer(arg, 0, len(earlier)) for arg in args):
        return False
    types = [earlier[arg].type for arg in args]
    if op == "const" and kind in INTEGER_BITS:
        limit = 2 ** (INTEGER_BITS[kind] - 1)
        return not args and _is_integer(value, -limit, limit)
    if op == "const":
        return not args and kind == "bool" and type(value) is bool
    if op == "number":
        return not args and kind != "bool" and _is_integer(value, 0, 2**16)
    if op == "load":
        return set(types) <= set(INTEGER_BITS) and _is_integer(value, 0, 2**16)
    if value not in _VALUES.get(op, (None,)) or type(value) in (bool, float):
        return False
    if op in ("score", "sequence", *INDICES):
        return not args and kind == ("float" if op == "score" else "int")
    if op in COMPARISONS:
        return kind == "bool" and len(types) == 2 and types[0] == types[1]
    if op == "where":
        return types == ["bool", kind, kind]
    if op == "cast":
        return len(types) == 1
    count, kinds = ARITHMETIC.get(op, (0, ()))
    return kind in kinds and types == [kind] * count
