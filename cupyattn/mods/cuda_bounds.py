"""Writes a mask function in interval arithmetic, for attention/mods/classify_tiles.cu, which describes it.

The interval of the node at place 7 is the variable `i7`.
"""

from __future__ import annotations

from .analysis import pair_inputs
from .cuda_text import TYPES, Writer

_SIDES = {"q_idx": "query", "kv_idx": "key"}
_MOST_ENTRIES = 256  # of an array that are read to bound one load; with more, looking at pairs is as quick

# Exact in a double, so that an overflow shows.
_UNROUNDED = {"add": "x0 + x1", "sub": "x0 - x1", "mul": "x0 * x1", "neg": "-x0"}
# The others whose extremes lie at the ends of their operands' intervals, and on what condition.
_MONOTONE = {
    **dict.fromkeys(("minimum", "maximum", "lt", "le", "floor", "sign", "round", "not", "cast"), "true"),
    **{"div": "!{1}.holds(0)", "floordiv": "!{1}.holds(0) && !{1}.holds(-1)", "shr": "{1}.low >= 0"},
    "sqrt": "{0}.low >= 0",
}
_RULES = {
    "abs": "bound_abs<{T}>({0})",
    "eq": "bound_equal({0}, {1})",
    "ne": "bound_not(bound_equal({0}, {1}))",
}

_SIGNATURES = (
    "constexpr auto {side}_values = [](const AttentionParams& p, Pair at, Extremes* values) {{ {body}}}; ",
    "DEVICE Interval mask_bounds(const AttentionParams& p, Pair at, const Interval* query, "
    "const Interval* key) {{ {body}}} ",
)


def write_bounds(writer: Writer | None) -> str:
    """The value of the macro MASK_BOUNDS. With no function, every tile is wholly visible."""
    values: dict[str, str] = dict.fromkeys(_SIDES.values(), "")
    count, body = 1, "return {1, 1}; "
    if writer is not None:
        bounds = _Bounds(writer)
        body, count = bounds.body(), 1 + max(map(len, bounds.read.values()))
        values = {name: bounds.side_values(side) for side, name in _SIDES.items()}
    sides = "".join(_SIGNATURES[0].format(side=side, body=text) for side, text in values.items())
    return f"constexpr int SIDE_VALUES = {count}; {sides}{_SIGNATURES[1].format(body=body)}"


class _Bounds:
    def __init__(self, writer: Writer) -> None:
        self.writer, self.nodes, self.inputs = writer, writer.nodes, pair_inputs(writer.nodes)
        self.mixed = [place for place, inputs in enumerate(self.inputs) if len(inputs) > 1]
        needed = {len(self.nodes) - 1, *(arg for place in self.mixed for arg in self.nodes[place].args)}
        self.constant = sorted(place for place in needed if not self.inputs[place])
        self.read = {
            side: sorted(place for place in needed if self.inputs[place] == {side}) for side in _SIDES
        }

    def _loads(self, *inputs: str) -> list[int]:
        return [place for place in self.writer.loads if self.inputs[place] == set(inputs)]

    def side_values(self, side: str) -> str:
        loads = self._loads(side)
        values = [self.writer.bad(loads), *(f"n{place}" for place in self.read[side])]
        stores = "".join(f"values[{i}].add({value}); " for i, value in enumerate(values))
        return self.writer.statements([*loads, *self.read[side]]) + stores

    def body(self) -> str:
        given = {place: f"point(n{place})" for place in self.constant}
        for side, name in _SIDES.items():
            given |= {place: f"{name}[{i}]" for i, place in enumerate(self.read[side], 1)}
        return "".join(
            [
                self.writer.statements([*self.constant, *self._loads()]),
                f"bool may_be_bad = query[0].high || key[0].high || {self.writer.bad(self._loads())}; ",
                *(
                    f"const Interval i{place} = fitted<{self._type(place)}>({x}); "
                    for place, x in given.items()
                ),
                *map(self._statement, self.mixed),
                f"return may_be_bad ? any_value<bool>() : i{len(self.nodes) - 1}; ",
            ]
        )

    def _type(self, place: int) -> str:
        return TYPES[self.nodes[place].type]

    def _statement(self, place: int) -> str:
        node, result = self.nodes[place], self._type(place)
        names = [f"i{arg}" for arg in node.args]
        if node.op == "load":
            return self._load(place, names)
        if node.op == "where":
            return f"[[maybe_unused]] const Interval i{place} = bound_where({', '.join(names)}); "
        condition, bounds = self._rule(place, names)
        known = "".join(f"{name}.is_known() && " for name in names)
        bounds = f"{known}{condition} ? {bounds} : any_value<{result}>()"
        return f"[[maybe_unused]] const Interval i{place} = {bounds}; "

    def _rule(self, place: int, names: list[str]) -> tuple[str, str]:
        """Bounds on an operation's result, and the condition on which they hold."""
        op, kind, args, _ = self.nodes[place]
        result, operand = self._type(place), self.nodes[args[0]].type
        if op in _RULES:
            return "true", _RULES[op].format(*names, T=result)
        if op == "cast" and kind == "bool":
            return "true", _RULES["ne"].format(names[0], "point(0)")
        if op == "mod" and kind != "float":
            return "true", f"bound_remainder<{result}>({names[0]}, {names[1]})"

        condition = _MONOTONE.get(op, " && ".join(f"{name}.is_point()" for name in names)).format(*names)
        if op in _UNROUNDED or (kind == "bool" and op in ("and", "or", "xor")):
            condition = "true"
        if op == "cast" and (operand, kind) == ("long", "int"):
            value = "x0"
        else:
            typed = [f"{self._type(arg)}(x{i})" for i, arg in enumerate(args)]
            value = _UNROUNDED.get(op) or f"{result}({self.writer.expression(place, typed)})"
        parameters = ", ".join(f"double x{i}" for i in range(len(args)))
        return condition, f"by_corners<{result}>([]({parameters}) {{ return {value}; }}, {', '.join(names)})"

    def _load(self, place: int, names: list[str]) -> str:
        """Reads every entry that the indices can reach, if those are few."""
        result, axes = self._type(place), self.writer.arrays[int(self.nodes[place].value or 0)][1]
        in_range = " && ".join(
            f"{name}.low >= -{length} && {name}.high < {length}"
            for name, (length, _) in zip(names, axes, strict=True)
        )
        entries = " * ".join(f"({name}.high - {name}.low + 1)" for name in names)
        indices = [f"x{axis}" for axis in range(len(names))]
        loops = "".join(
            f"NO_UNROLL for (int {x} = {name}.low; {x} <= int({name}.high); {x}++) "
            for x, name in zip(indices, names, strict=True)
        )
        entry = f"fitted<{result}>(point({self.writer.expression(place, indices)}))"
        return (
            f"Interval i{place} = any_value<{result}>(); "
            f"if (!({in_range})) {{ may_be_bad = true; }} else if ({entries} <= {_MOST_ENTRIES}) {{ "
            f"i{place} = {{INF, -INF}}; "
            f"{loops}{{ {self.writer.indices(place, indices)}i{place} = hull(i{place}, {entry}); }} }} "
        )
