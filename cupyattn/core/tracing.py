"""Integers that record what a planner does with them, so that one plan can serve many lengths.

A `Traced` is `scale * variable + shift`, and knows its value in the call being planned. Arithmetic that keeps
this form is folded; any other makes a new variable, defined by one line of Python. A comparison gives a plain
bool, and narrows the variable's range to values that give the same answer. It is not an int, so all else,
such as `range`, `hash` or NumPy, has to ask for the value, which narrows the range to that value alone.
Hence the planner would take the same path for any lengths that keep each variable in its range, and
`Trace.lines` is the code that checks this and works out the numbers anew. A planner that needs a length's
value on its usual path, if only to format a message, stays right but is run again for each new length.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Layouts = tuple[tuple[int, ...], ...]  # each argument's shape, then its strides
Entry = tuple[int, int]  # where a number is in them
GIVE_UP = "return NotImplemented"


@dataclass
class Variable:
    trace: Trace
    name: str
    value: int
    low: float = -math.inf
    high: float = math.inf

    def guard(self) -> list[str]:
        if self.low == self.high:
            return [f"if {self.name} != {self.low}: {GIVE_UP}"]
        tests = [f"{self.name} < {self.low}"] * (self.low > -math.inf)
        tests += [f"{self.name} > {self.high}"] * (self.high < math.inf)
        return [f"if {' or '.join(tests)}: {GIVE_UP}"] if tests else []


class Trace:
    """`layouts` has traced integers at the `varying` entries. `earlier` shows which move together."""

    def __init__(self, layouts: Layouts, earlier: Layouts, varying: Sequence[Entry]) -> None:
        self.variables: dict[str, Variable] = {}  # by definition, in order
        rows: list[list[Any]] = [list(row) for row in layouts]
        free: list[tuple[Traced, int]] = []
        for row, axis in sorted(varying, key=lambda entry: (entry[0] % 2, entry)):  # lengths first
            now, before = layouts[row][axis], earlier[row][axis]
            for other, other_before in free:  # a guess, which `lines` checks
                factor = now // other.value if other.value and other.value != other_before else 1
                if (now, before) == (factor * other.value, factor * other_before):
                    rows[row][axis] = factor * other
                    break
            else:
                rows[row][axis] = self.define(f"layouts[{row}][{axis}]", now)
                free.append((rows[row][axis], before))
        self.layouts: Layouts = tuple(map(tuple, rows))
        self._inputs = len(free)

    def define(self, code: str, value: int) -> Traced:
        return Traced(self.variables.setdefault(code, Variable(self, f"n{len(self.variables)}", value)))

    def lines(self, body: Sequence[str]) -> list[str]:
        """Code that gives up unless the plan holds for `layouts`, and defines what `body` uses."""
        definitions = list(self.variables.items())
        inputs, others = definitions[: self._inputs], definitions[self._inputs :]
        lines: list[str] = []
        used = set(re.findall(r"\bn\d+", "\n".join(body)))
        for code, variable in reversed(others):
            if variable.guard() or variable.name in used:
                lines[:0] = f"{variable.name} = {code}", *variable.guard()
                used.update(re.findall(r"\bn\d+", code))
        return [
            f"try: {'; '.join(f'{variable.name} = {code}' for code, variable in inputs)}",
            f"except IndexError: {GIVE_UP}",
            *(line for _, variable in inputs for line in variable.guard()),
            f"if layouts != {spell(self.layouts)}: {GIVE_UP}",
            *lines,
        ]


def spell(value: Any) -> str:
    """The code for an integer, traced or not, or for nested tuples of them."""
    if isinstance(value, tuple):
        return f"({''.join(spell(member) + ', ' for member in value)})"
    if not varies(value):
        return f"({int(value)})" if int(value) < 0 else str(int(value))
    code = value.variable.name if value.scale == 1 else f"{value.scale} * {value.variable.name}"
    code += f" + {value.shift}" if value.shift else ""
    return code if code.isidentifier() else f"({code})"


def varies(value: Any) -> bool:
    return isinstance(value, Traced) and value.variable.low != value.variable.high


def _arithmetic(fold: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. `fold` gets two integers, of which at least one varies."""

    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, Traced | int) and isinstance(b, Traced | int) and (varies(a) or varies(b))):
            return plain(*(int(x) if isinstance(x, Traced) else x for x in (a, b)))
        return fold(*(x if varies(x) else int(x) for x in (a, b)))

    return apply, lambda a, b: apply(b, a)


def _define(code: str, function: Callable[..., int], *operands: Any) -> Traced:
    trace = next(x.variable.trace for x in operands if isinstance(x, Traced))
    values = [x.value if isinstance(x, Traced) else x for x in operands]
    return trace.define(code.format(*map(spell, operands)), function(*values))


def _affine(variable: Variable, scale: int, shift: int) -> Any:
    return Traced(variable, scale, shift) if scale else shift


def _add(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if isinstance(b, int):
        return Traced(a.variable, a.scale, a.shift + b)
    if a.variable is b.variable:
        return _affine(a.variable, a.scale + b.scale, a.shift + b.shift)
    common = math.gcd(a.scale, b.scale) * (1 if a.scale > 0 else -1)
    total = _define("{} + {}", operator.add, *(Traced(x.variable, x.scale // common) for x in (a, b)))
    return Traced(total.variable, common, a.shift + b.shift)


def _multiply(a: Any, b: Any) -> Any:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if isinstance(b, int):
        return _affine(a.variable, a.scale * b, a.shift * b)
    a_factor, b_factor = math.gcd(a.scale, a.shift), math.gcd(b.scale, b.shift)
    return _define("{} * {}", operator.mul, a // a_factor, b // b_factor) * (a_factor * b_factor)


def _divide(a: Any, b: Any) -> Any:
    if not b:  # for a traced divisor, this also keeps zero out of its range
        raise ZeroDivisionError
    if isinstance(b, int) and a.scale % b == 0:
        return Traced(a.variable, a.scale // b, a.shift // b)
    return _define("{} // {}", operator.floordiv, a, b)


def _remainder(a: Any, b: Any) -> Any:
    if not b:
        raise ZeroDivisionError
    return a.shift % b if isinstance(b, int) and a.scale % b == 0 else _define("{} % {}", operator.mod, a, b)


def _opaque(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _arithmetic(lambda a, b: _define(f"{{}} {symbol} {{}}", function, a, b), function)


def _not_negative(x: Any) -> bool:
    """Every comparison ends here."""
    if not isinstance(x, Traced):
        return x >= 0
    answer, variable = x.value >= 0, x.variable
    scale, shift = (x.scale, x.shift) if answer else (-x.scale, -x.shift - 1)
    if scale > 0:
        variable.low = max(variable.low, -(shift // scale))
    else:
        variable.high = min(variable.high, shift // -scale)
    return answer


class Traced:
    __slots__ = ("scale", "shift", "value", "variable")

    def __init__(self, variable: Variable, scale: int = 1, shift: int = 0) -> None:
        self.variable, self.scale, self.shift = variable, scale, shift
        self.value = scale * variable.value + shift

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + -1 * b, operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(_remainder, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda a, b: int(a) / int(b), operator.truediv)
    __pow__, __rpow__ = _arithmetic(lambda a, b: int(a) ** int(b), operator.pow)
    __or__, __ror__ = _opaque("|", operator.or_)
    __and__, __rand__ = _opaque("&", operator.and_)
    __lshift__, __rlshift__ = _opaque("<<", operator.lshift)
    __rshift__, __rrshift__ = _opaque(">>", operator.rshift)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def bit_length(self) -> Any:
        return _define("{}.bit_length()", int.bit_length, self) if varies(self) else self.value.bit_length()

    def __ge__(self, other: Any) -> bool:
        return _not_negative(self - (math.ceil(other) if isinstance(other, float) else other))

    def __le__(self, other: Any) -> bool:
        return _not_negative((math.floor(other) if isinstance(other, float) else other) - self)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __eq__(self, other: Any) -> bool:
        return self >= other and self <= other if isinstance(other, Traced | int) else int(self) == other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.variable.low = self.variable.high = self.variable.value
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(int(self), dtype)
