"""Calls a score or mask function on symbolic values, and turns it into arguments that any call can carry.

The graph's text becomes the option. The arrays that the function read join the call's arrays, as
"score_mod[0]" or under the keyword of a partial, and so do its numbers, as "score_mod.0": an int that holds
the number's bits. Like an array's address, such an int is no part of a plan.
"""

from __future__ import annotations

import array
import functools
from typing import Any

from .capture import Capture
from .graph import INDICES
from .lowering import Lowering, Step, type_of
from .scalars import is_tensor
from .spellings import SUPPORTED, dtype_name
from .values import IndexedArray, SymbolicValue, Tape, is_array_type

PARAMETERS = {"score_mod": ("score", *INDICES), "mask_mod": INDICES}
_FIRST_STEPS = {option: [(name,) for name in names] for option, names in PARAMETERS.items()}


def trace(option: str, function: Any, arrays: dict[str, Any], by_keyword: bool = False) -> str:
    """The text of the graph. What it reads is added to `arrays`, whose first is q.

    With `by_keyword`, the float arrays of a partial are named after their keywords, whether read or not.
    """
    if not callable(function):
        raise TypeError(f"{option} must be {_signature(option)}, but is {type(function).__name__}.")
    tape, arguments = start(option, next(iter(arrays.values())))
    code = getattr(getattr(function, "func", function), "__code__", type(function))
    if by_keyword and isinstance(function, functools.partial):
        function = _with_named_arrays(tape, function)
    try:
        result = function(*arguments) if is_tensor(tape.q) else Capture(tape).call(function, arguments)
    except Exception as error:
        if tape.mistake is error:
            raise
        if tape.mistake:
            raise tape.mistake from error
        if isinstance(error, AttributeError) and isinstance(error.obj, SymbolicValue):
            tape.refuse_operation(f".{error.name}")
        if isinstance(error, TypeError) or SymbolicValue.__name__ in str(error):
            raise TypeError(
                f"{option} could not be traced: {error}. Write {_signature(option)} with {SUPPORTED}."
            ) from error
        raise
    return finish(tape, result, arrays, code)


def start(option: str, q: Any, value_type: Any = SymbolicValue) -> tuple[Tape, list[Any]]:
    """A new tape, and the function's arguments."""
    tape = Tape(option, q, [*_FIRST_STEPS[option]], value_type)
    values = [value_type(tape, 0), value_type(tape, 1), value_type(tape, 2), value_type(tape, 3)]
    return tape, values if option == "mask_mod" else [*values, value_type(tape, 4)]


def finish(tape: Tape, result: Any, arrays: dict[str, Any], code: Any = None) -> str:
    """As `trace`, once the function with this `code` has given its result."""
    option, integers = tape.option, tape.integers
    if result is None or type(result) is tuple:
        gives = "the new score" if option == "score_mod" else "a bool, such as q_idx >= kv_idx"
        tape.refuse(f"returned {result and 'a tuple'}. Write return and {gives}.")
    place = tape.place(result)
    text, changing = _history(option, code, tuple(tape.steps), place).graph_for(integers)
    for key, (number, x) in tape.arrays.items():
        if option == "mask_mod" and getattr(x, "requires_grad", False):
            x = x.detach()
        arrays[f"{option}[{key if type(key) is str else number}]"] = x
    if tape.floats or changing:
        real, whole = "dQ" if tape.is_wide() else "fI"
        bits = array.array(whole, array.array(real, tape.floats).tobytes()).tolist()
        arrays.update(zip(_number_names(option, len(bits) + len(changing)), bits + changing, strict=True))
    return text


class _History:
    """What has been seen of one function. An integer is compiled in until it changes.

    A race between threads can only cost one more graph.
    """

    def __init__(self, option: str, steps: tuple[Step, ...], result: int) -> None:
        self.option, self.steps, self.result = option, steps, result
        self.latest: tuple[list[int | None] | None, list[int], str] = None, [], ""

    def graph_for(self, integers: list[Any]) -> tuple[str, list[int]]:
        """The graph's text, and the integers that are not compiled in."""
        fixed, changing, text = self.latest
        given = integers.copy() if changing else integers
        for i in changing:
            given[i] = None
        if given != fixed:
            fixed = [a if a == b else None for a, b in zip(given, fixed or given, strict=True)]
            changing, text = [i for i, value in enumerate(fixed) if value is None], self._lower(fixed)
            self.latest = fixed, changing, text
        return text, [integers[i] for i in changing] if changing else []

    def _lower(self, integers: list[int | None]) -> str:
        lowering = Lowering(self.option, self.steps, integers)
        result = lowering.places[self.result]
        if self.option == "score_mod":
            result = lowering.cast(result, "float")
        elif (kind := lowering.type(result)) != "bool":
            raise TypeError(
                f"mask_mod must give a bool, but gives {'a float' if kind == 'float' else 'an integer'}. "
                "Write a comparison, such as q_idx >= kv_idx or x != 0."
            )
        return lowering.finish(result).text


@functools.lru_cache(1024)
def _history(option: str, code: Any, steps: tuple[Step, ...], result: int) -> _History:
    return _History(option, steps, result)


@functools.lru_cache(256)
def _number_names(option: str, count: int) -> tuple[str, ...]:
    return tuple(f"{option}.{i}" for i in range(count))


def _signature(option: str) -> str:
    return f"a function of ({', '.join(PARAMETERS[option])})"


def _with_named_arrays(tape: Tape, function: functools.partial) -> functools.partial:
    """Their stand-ins refuse to make other arrays, through which a gradient would be lost."""
    keywords = {}
    for keyword, x in function.keywords.items():
        if is_array_type(type(x)) and type_of(dtype_name(x.dtype)) == "float":
            tape.register(x, keyword)
            keywords[keyword] = IndexedArray(tape, x, (keyword, (), ()))
    return functools.partial(function, **keywords)
