"""A graph's values for a block of pairs, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .graph import TO_FLOAT16, Node


class Values(NamedTuple):
    """The arrays broadcast against each other."""

    of_nodes: list[np.ndarray]
    # For each load, by its place: the indices that were followed, and where those were not the given ones.
    loads: dict[int, tuple[tuple[np.ndarray, ...], np.ndarray]]

    @property
    def bad(self) -> np.ndarray:
        """Where some index is out of range."""
        bad = np.zeros((), bool)
        for _, wrong in self.loads.values():
            bad = bad | wrong
        return bad


@np.errstate(all="ignore")
def evaluate(
    nodes: Sequence[Node], inputs: Mapping[str, np.ndarray], arrays: Sequence[np.ndarray],
    numbers: Sequence[Any], real: np.dtype,
) -> Values:  # fmt: skip
    """Floats have the dtype `real`. Those that depend on the score are wider if the score is."""
    dtypes: dict[str, Any] = {"bool": np.bool_, "int": np.int32, "long": np.int64, "float": real}
    values = Values([], {})
    for place, (op, kind, args, value) in enumerate(nodes):
        operands, dtype = [values.of_nodes[arg] for arg in args], dtypes[kind]
        result: Any
        if op in inputs:
            result = inputs[op] if op == "score" else inputs[op].astype(dtype, copy=False)
        elif op in ("const", "number"):
            result = np.array(value if op == "const" else numbers[int(value or 0)], dtype)
        elif op == "load":
            array = arrays[int(value or 0)]
            indices, _ = values.loads[place] = _in_range(operands, array.shape)
            result = np.asarray(array[indices]).astype(dtype) if array.size else np.zeros((), dtype)
        elif op == "cast":
            result = _cast(operands[0], np.dtype(dtype))
        elif op == "round":
            narrow = np.float16 if value == TO_FLOAT16 else ml_dtypes.bfloat16
            result = operands[0].astype(narrow).astype(operands[0].dtype)
        else:
            result = _OPERATIONS[op](*operands)
        values.of_nodes.append(np.asarray(result))
    return values


def _in_range(indices: Sequence[np.ndarray], shape: Sequence[int]) -> tuple[tuple[np.ndarray, ...], Any]:
    followed, bad = [], np.zeros((), bool)
    for index, length in zip(indices, map(np.int64, shape), strict=True):
        wrong = (index < -length) | (index >= length)
        followed.append(np.where(wrong, 0, index))
        bad = bad | wrong if wrong.any() else bad
    return tuple(followed), bad


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype.kind != "f" or dtype.kind != "i":
        return x if x.dtype.kind == dtype.kind == "f" else x.astype(dtype)
    limits, edge = np.iinfo(dtype), 2.0 ** (8 * dtype.itemsize - 1)
    inside = np.where(np.abs(x) < edge, x, 0).astype(dtype)
    return np.where(x >= edge, dtype.type(limits.max), np.where(x <= -edge, dtype.type(limits.min), inside))


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": _power,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    **{op: getattr(np, op) for op in ("abs", "sign", "minimum", "maximum", "where", "floor", "sqrt", "tanh")},
    **{op: getattr(np, op) for op in ("exp", "exp2", "log", "log2", "log1p", "sin", "cos")},
}
