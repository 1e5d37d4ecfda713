"""The names that Python, NumPy, CuPy and torch have for the operations of a score or mask function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import FLOAT_FUNCTIONS

SUPPORTED = (
    "+ - * / // % **, abs, comparisons, & | ^ ~ << >>, where, minimum, maximum, clip, exp, exp2, log, log2, "
    "log1p, sqrt, rsqrt, tanh, sigmoid, sin, cos, floor, sign, logical_and, logical_or, logical_not and casts"
)

# For each step, its operator's name and then those of functions and methods.
UNARY = {
    "neg": "neg negative",
    "abs": "abs absolute fabs",
    "not": "invert bitwise_not bitwise_invert",
}
BINARY = {
    "add": "add",
    "sub": "sub subtract",
    "mul": "mul multiply",
    "div": "truediv true_divide",
    "floordiv": "floordiv floor_divide",
    "mod": "mod remainder",
    "pow": "pow power",
    "and": "and bitwise_and",
    "or": "or bitwise_or",
    "xor": "xor bitwise_xor",
    "shl": "lshift left_shift bitwise_left_shift",
    "shr": "rshift right_shift bitwise_right_shift",
    "lt": "lt less",
    "le": "le less_equal",
    "gt": "gt greater",
    "ge": "ge greater_equal",
    "eq": "eq equal",
    "ne": "ne not_equal",
}
_UNARY_FUNCTIONS = {
    **{op: op for op in (*FLOAT_FUNCTIONS, "floor", "logical_not")},
    "sigmoid": "sigmoid expit",
    "sign": "sign sgn",
}
_BINARY_FUNCTIONS = {op: op for op in ("minimum", "maximum", "logical_and", "logical_or", "logical_xor")}
_CONVERSIONS = {
    "bool": "bool",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "float": "float32",
    "double": "float64",
}

# Each takes the tape and then the library's own arguments, and returns a symbolic value.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else np.dtype(dtype).name


def _spelled(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _unary(op: str) -> Any:
    return lambda tape, input: tape.apply(op, input)


def _binary(op: str) -> Any:
    return lambda tape, input, other: tape.apply(op, input, other)


def _conversion(dtype: str) -> Any:
    return lambda tape, input: tape.convert(input, dtype)


for _table, _make in ((UNARY | _UNARY_FUNCTIONS, _unary), (BINARY | _BINARY_FUNCTIONS, _binary)):
    for _op, _names in _table.items():
        _spelled(_names)(_make(_op))
FUNCTIONS.update({name: _conversion(dtype) for name, dtype in _CONVERSIONS.items()})


@_spelled("pow power")
def _power(tape: Any, input: Any, exponent: Any) -> Any:
    return tape.apply("pow", input, exponent)


@_spelled("div divide")
def _divide(tape: Any, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        sign = tape.apply("mul", tape.apply("sign", input), tape.apply("sign", other))
        return sign * (tape.apply("abs", input) // tape.apply("abs", other))
    return tape.apply("floordiv" if rounding_mode == "floor" else "div", input, other)


@_spelled("where")
def _where(tape: Any, condition: Any, input: Any, other: Any) -> Any:
    return tape.apply("where", condition, input, other)


@_spelled("Tensor.where")
def _keep_where(tape: Any, input: Any, condition: Any, other: Any) -> Any:
    return tape.apply("where", condition, input, other)


@_spelled("clip clamp clamp_min")
def _clip(
    tape: Any, input: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Any:
    for op, bound in (("at_least", min), ("at_least", a_min), ("at_most", max), ("at_most", a_max)):
        input = input if bound is None else tape.apply(op, input, bound)
    return input


@_spelled("clamp_max")
def _clamp_max(tape: Any, input: Any, max: Any) -> Any:
    return tape.apply("at_most", input, max)


def _extreme(op: str, tape: Any, input: Any, other: Any) -> Any:
    if isinstance(other, int):
        raise TypeError(f"an integer names an axis here: write {op}(a, b)")
    return tape.apply(op, input, other)


FUNCTIONS.update({op[:3]: functools.partial(_extreme, op) for op in ("minimum", "maximum")})


@_spelled("astype type")
def _astype(tape: Any, input: Any, dtype: Any, *, copy: bool = True) -> Any:
    return tape.convert(input, dtype_name(dtype))


@_spelled("to type_as")
def _to(tape: Any, input: Any, *targets: Any, dtype: Any = None, **placement: Any) -> Any:
    """A device changes nothing."""
    for target in (*targets, dtype):
        if isinstance(target, type | np.dtype) or type(target).__name__ == "dtype":
            return _astype(tape, input, target)
        if hasattr(target, "dtype"):
            return _astype(tape, input, target.dtype)
    return input


@_spelled("positive pos clone copy")
def _same(tape: Any, input: Any) -> Any:
    return input


@_spelled("full_like")
def _full_like(tape: Any, input: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
    return _astype(tape, fill_value, input.dtype if dtype is None else dtype)


@_spelled("new_full")
def _new_full(tape: Any, input: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if size not in ((), []):
        raise TypeError("the size must be ()")
    return _full_like(tape, input, fill_value, **options)


for _name, _value in (("zeros", False), ("ones", True)):
    FUNCTIONS[f"{_name}_like"] = functools.partial(_full_like, fill_value=_value)
    FUNCTIONS[f"new_{_name}"] = functools.partial(_new_full, fill_value=_value)
