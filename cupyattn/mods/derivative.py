"""The slopes of a score function, as more nodes of its graph. At kinks they are torch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .graph import FIRST_AT_TIE, Builder, Graph, Node

ONE = Node("const", "float", (), 1.0)
_FLAT = ("load", "sign", "floor", "floordiv")


class Slope(NamedTuple):
    """`value` where `live` holds, and else zero.

    Keeping the two apart lets a zero survive an infinite factor, as in ``sqrt(clamp(score, min=0))``.
    """

    value: int
    live: int | None = None  # None for everywhere


def derivatives(graph: Graph, targets: Sequence[int]) -> tuple[tuple[Node, ...], list[int | None]]:
    """The graph's nodes followed by new ones, and the place of d result / d target for each target.

    A target is the place of the score or of a float load. None stands for a derivative of zero.
    """
    rules = _Rules(graph.nodes)
    places = []
    for target in targets:
        slopes = {target: Slope(rules.constant(1.0))}
        for place, node in enumerate(graph.nodes):
            if node.type == "float" and node.op not in _FLAT and any(arg in slopes for arg in node.args):
                slopes[place] = rules.slope(place, [slopes.get(arg) for arg in node.args])
        result = slopes.get(len(graph.nodes) - 1)
        places.append(None if result is None else rules.resolve(result))
    return tuple(rules.nodes), places


class _Rules(Builder):
    def constant(self, value: float) -> int:
        return self.add("const", "float", value=value)

    def real(self, op: str, *args: int) -> int:
        if op == "mul" and ONE in (self.nodes[args[0]], self.nodes[args[1]]):
            return args[self.nodes[args[0]] == ONE]
        return self.add(op, "float", *args)

    def resolve(self, slope: Slope) -> int:
        if slope.live is None:
            return slope.value
        return self.real("where", slope.live, slope.value, self.constant(0.0))

    def only(self, slope: Slope, condition: int) -> Slope:
        live = condition if slope.live is None else self.add("and", "bool", condition, slope.live)
        return Slope(slope.value, live)

    def slope(self, place: int, slopes: Sequence[Slope | None]) -> Slope:
        """The chain rule for one node, of whose operands at least one has a slope."""
        op, _, args, _ = self.nodes[place]
        if op == "where" and slopes[1] and slopes[2] and slopes[1].live is None and slopes[2].live is None:
            first, second = slopes[1].value, slopes[2].value
            return Slope(first if first == second else self.real("where", args[0], first, second))
        terms = [self.term(place, operand, slope) for operand, slope in enumerate(slopes) if slope]
        if len(terms) == 1:
            return terms[0]
        a, b = terms
        live = None if a.live is None or b.live is None else self.add("or", "bool", a.live, b.live)
        return Slope(self.real("add", self.resolve(a), self.resolve(b)), live)

    def term(self, place: int, operand: int, slope: Slope) -> Slope:
        """What the slope of one operand adds to the node's."""
        op, _, args, value = self.nodes[place]
        zero = self.constant(0.0)
        if op == "where":
            return self.only(slope, args[0] if operand == 1 else self.add("not", "bool", args[0]))
        if op in ("minimum", "maximum"):
            pair = (args[operand], args[1 - operand])[:: 1 if op == "minimum" else -1]
            loses_tie = value == FIRST_AT_TIE and operand == 1
            slope = self.only(slope, self.add("lt" if loses_tie else "le", "bool", *pair))
            if value == FIRST_AT_TIE:
                return slope
        elif op == "pow":  # x ** 0 is flat in x, and 0 ** y in y
            slope = self.only(slope, self.add("ne", "bool", args[1 - operand], zero))
        elif op == "abs":
            slope = self.only(slope, self.add("ne", "bool", args[0], zero))
        return Slope(self.real("mul", slope.value, self.partial(place, operand)), slope.live)

    def partial(self, y: int, operand: int) -> int:
        """d y / d operand."""
        op, _, args, _ = self.nodes[y]
        x, other = args[operand], args[-1 - operand]
        real, constant, one = self.real, self.constant, self.constant(1.0)
        if op in ("add", "cast", "round") or (op in ("sub", "mod") and operand == 0):
            return one
        rules = {
            "sub": lambda: constant(-1.0),
            "neg": lambda: constant(-1.0),
            "mul": lambda: other,
            "div": lambda: real("neg", real("div", y, x)) if operand else real("div", one, other),
            "mod": lambda: real("neg", real("floordiv", other, x)),
            "pow": lambda: (
                real("mul", y, real("log", other))
                if operand
                else real("mul", other, real("pow", x, real("sub", other, one)))
            ),
            "abs": lambda: real("sign", x),
            "minimum": lambda: real("where", self.add("eq", "bool", *args), constant(0.5), one),
            "exp": lambda: y,
            "exp2": lambda: real("mul", y, constant(math.log(2))),
            "log": lambda: real("div", one, x),
            "log2": lambda: real("div", constant(1 / math.log(2)), x),
            "log1p": lambda: real("div", one, real("add", one, x)),
            "sqrt": lambda: real("div", constant(0.5), y),
            "rsqrt": lambda: real("mul", constant(-0.5), real("div", y, x)),
            "tanh": lambda: real("sub", one, real("mul", y, y)),
            "sigmoid": lambda: real("mul", y, real("sub", one, y)),
            "sin": lambda: real("cos", x),
            "cos": lambda: real("neg", real("sin", x)),
        }
        return rules["minimum" if op == "maximum" else op]()
