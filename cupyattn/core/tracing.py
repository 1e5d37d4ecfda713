"""Numbers that record what a planner does with them, so that one plan can serve many lengths and scales.

A `Traced` is `scale * variable + shift`, and knows its value in the call being planned. Arithmetic that keeps
this form is folded; any other makes a new variable, defined by one line of Python. A comparison gives a plain
bool, and narrows the variable's range to values that give the same answer. It is not an int, so all else,
such as `range`, `hash` or NumPy, has to ask for the value, which narrows the range to that value alone.
Hence the planner would take the same path for any lengths that keep each variable in its range, and
`Trace.lines` is the code that checks this and works out the numbers anew. A planner that needs a length's
value on its usual path, if only to format a message, stays right but is run again for each new length.

Each comparison splits the calls between two plans. So arithmetic that only picks a size, and no kernel, uses
`least`, `most` or `computed`, which become code. A `TracedFloat` is a float option, under the same rules.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Layouts = tuple[tuple[Any, ...], ...]  # each argument's shape, then its strides; last, the options' numbers
Entry = tuple[int, int]  # where a number is in them
GIVE_UP = "return NotImplemented"
_NAME = re.compile(r"\bn\d+")


@dataclass
class Variable:
    trace: Trace
    name: str
    value: Any
    low: float = -math.inf
    high: float = math.inf
    excluded: set[int] = field(default_factory=set)

    def guard(self) -> list[str]:
        if self.low == self.high:
            return [f"if {self.name} != {self.low}: {GIVE_UP}"]
        tests = [f"{self.name} < {self.low}"] * (self.low > -math.inf)
        tests += [f"{self.name} > {self.high}"] * (self.high < math.inf)
        tests += [f"{self.name} == {n}" for n in sorted(self.excluded) if self.low <= n <= self.high]
        return [f"if {' or '.join(tests)}: {GIVE_UP}"] if tests else []


class Trace:
    """`layouts` has traced numbers at the `varying` entries. `earlier` shows which move together."""

    def __init__(self, layouts: Layouts, earlier: Layouts, varying: Sequence[Entry]) -> None:
        self.variables: dict[str, Variable] = {}  # by definition, in order
        self.names: dict[str, Any] = {"inf": math.inf, "nan": math.nan}  # that the definitions use
        rows: list[list[Any]] = [list(row) for row in layouts]
        free: list[tuple[Traced, int]] = []
        for row, axis in sorted(varying, key=lambda entry: (entry[0] % 2, entry)):  # lengths first
            now, before = layouts[row][axis], earlier[row][axis]
            if type(now) is float:
                rows[row][axis] = self.define(f"layouts[{row}][{axis}]", now)
                continue
            for other, other_before in free:  # a guess, which `lines` checks
                factor = now // other.value if other.value and other.value != other_before else 1
                if (now, before) == (factor * other.value, factor * other_before):
                    rows[row][axis] = factor * other
                    break
            else:
                rows[row][axis] = self.define(f"layouts[{row}][{axis}]", now)
                free.append((rows[row][axis], before))
        self.layouts: Layouts = tuple(map(tuple, rows))
        self._inputs = len(self.variables)

    def define(self, code: str, value: int | float) -> Any:
        variable = self.variables.setdefault(code, Variable(self, f"n{len(self.variables)}", value))
        return TracedFloat(variable) if isinstance(value, float) else Traced(variable)

    def lines(self, body: Sequence[str]) -> list[str]:
        """Code that gives up, as early as it can, unless the plan holds. It defines what `body` uses."""
        definitions = list(self.variables.items())
        inputs, others = definitions[: self._inputs], definitions[self._inputs :]
        guards: list[str] = []
        sizes: list[str] = []
        guarded: set[str] = set()
        used = set(_NAME.findall("\n".join(body)))
        for code, variable in reversed(others):
            if variable.guard() or variable.name in guarded:
                guards[:0] = f"{variable.name} = {code}", *variable.guard()
                guarded.update(_NAME.findall(code))
            elif variable.name in used:
                sizes.insert(0, f"{variable.name} = {code}")
                used.update(_NAME.findall(code))
        return [
            f"try: {'; '.join(f'{variable.name} = {code}' for code, variable in inputs)}",
            f"except IndexError: {GIVE_UP}",
            *(line for _, variable in inputs for line in variable.guard()),
            *guards,
            f"if layouts != {spell(self.layouts)}: {GIVE_UP}",
            *sizes,
        ]


def spell(value: Any) -> str:
    """The code for a number, traced or not, or for nested tuples of them."""
    if isinstance(value, tuple):
        return f"({''.join(spell(member) + ', ' for member in value)})"
    if isinstance(value, float | TracedFloat):
        return value.variable.name if isinstance(value, TracedFloat) else f"({float(value)!r})"
    if not varies(value):
        return f"({int(value)})" if int(value) < 0 else str(int(value))
    code = value.variable.name if value.scale == 1 else f"{value.scale} * {value.variable.name}"
    code += f" + {value.shift}" if value.shift else ""
    return code if code.isidentifier() else f"({code})"


def varies(value: Any) -> bool:
    return isinstance(value, Traced | TracedFloat) and value.variable.low != value.variable.high


def value_of(number: Any) -> Any:
    """In the call being planned. Nothing is recorded, so the plan must not depend on the answer."""
    return number.value if isinstance(number, Traced | TracedFloat) else number


def computed(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)`, which is pure and gives one number. A plan calls it anew, so it may branch."""
    if not any(map(varies, numbers)):
        return function(*map(value_of, numbers))
    name = f"{function.__name__.strip('<>')}_{id(function)}"
    result = _define(f"{name}({', '.join(['{}'] * len(numbers))})", function, *numbers)
    result.variable.trace.names[name] = function
    return result


def least(*numbers: Any) -> Any:
    """As `min`, for a size that decides no kernel."""
    return functools.reduce(lambda a, b: _choose("<", min, a, b), numbers)


def most(*numbers: Any) -> Any:
    """As `max`, likewise."""
    return functools.reduce(lambda a, b: _choose(">", max, a, b), numbers)


def _choose(symbol: str, function: Callable[..., Any], a: Any, b: Any) -> Any:
    if varies(a) or varies(b):
        return _define(f"{{1}} if {{1}} {symbol} {{0}} else {{0}}", function, a, b)
    return function(value_of(a), value_of(b))


def _arithmetic(fold: Callable[[Any, Any], Any], plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. `fold` gets two integers, of which at least one varies."""

    def apply(a: Any, b: Any) -> Any:
        if not (isinstance(a, Traced | int) and isinstance(b, Traced | int) and (varies(a) or varies(b))):
            return plain(*(int(x) if isinstance(x, Traced) else x for x in (a, b)))
        return fold(*(x if varies(x) else int(x) for x in (a, b)))

    return apply, lambda a, b: apply(b, a)


def _define(code: str, function: Callable[..., Any], *operands: Any) -> Any:
    trace = next(x.variable.trace for x in operands if isinstance(x, Traced | TracedFloat))
    return trace.define(code.format(*map(spell, operands)), function(*map(value_of, operands)))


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
    """Every comparison of order ends here."""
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
        if not isinstance(other, Traced | int):
            return other is not None and int(self) == other  # as in `window == (None, None)`
        if not isinstance(difference := self - other, Traced):
            return difference == 0
        if difference.value == 0:
            return int(difference) == 0
        if difference.shift % difference.scale == 0:  # both sides of that one value share a plan
            difference.variable.excluded.add(-difference.shift // difference.scale)
        return False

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


def _float_operator(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> Any:
        if symbol == "**" or not all(isinstance(x, TracedFloat | Traced | float | int) for x in (a, b)):
            return function(*(float(x) if isinstance(x, TracedFloat) else x for x in (a, b)))
        if symbol == "/" and not b:  # for a traced divisor, this also keeps zero out
            raise ZeroDivisionError
        return _define(f"{{}} {symbol} {{}}", function, a, b)

    return apply, lambda a, b: apply(b, a)


def _float_test(symbol: str, function: Callable[[Any, Any], Any]) -> Any:
    def test(a: Any, b: Any) -> Any:
        answer = _float_operator(symbol, function)[0](a, b)
        return bool(int(answer)) if isinstance(answer, Traced) else answer

    return test


class TracedFloat:
    __slots__ = ("value", "variable")

    def __init__(self, variable: Variable) -> None:
        self.variable, self.value = variable, variable.value

    __add__, __radd__ = _float_operator("+", operator.add)
    __sub__, __rsub__ = _float_operator("-", operator.sub)
    __mul__, __rmul__ = _float_operator("*", operator.mul)
    __truediv__, __rtruediv__ = _float_operator("/", operator.truediv)
    __pow__, __rpow__ = _float_operator("**", operator.pow)
    __lt__, __le__ = _float_test("<", operator.lt), _float_test("<=", operator.le)
    __gt__, __ge__ = _float_test(">", operator.gt), _float_test(">=", operator.ge)
    _equals = _float_test("==", operator.eq)

    def __eq__(self, other: Any) -> bool:
        return other is not None and self._equals(other)

    def __neg__(self) -> Any:
        return self * -1.0

    def __abs__(self) -> Any:
        return computed(abs, self)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        self.variable.low = self.variable.high = self.value
        return self.value

    def __int__(self) -> int:
        return int(computed(int, self))

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(float(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(float(self), dtype)
