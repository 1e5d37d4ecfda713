"""Score and mask functions on their way into a call, and out of it again as a problem's `Mod`."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ...core.arrays import is_proxy
from ...core.environment import loaded
from ...core.problem import Mod
from ...core.views import BOOL, FLOAT8, FLOAT64, FLOATS, View
from ...mods.graph import Builder, Graph, parse
from ...mods.lowering import type_of
from ...mods.trace import PARAMETERS, trace
from ...runtime.call import Call
from ...runtime.entry import run
from ...runtime.registry import Arrays, Op, Options, intercepting, parameter_of

# Ints among a call's arrays. With them, a function sees position p as p * step + origin: see ring.py.
POSITIONS = "position_step", "q_origin", "kv_origin"

_DTYPES = (*FLOATS, FLOAT8, BOOL, *(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)))
# What `with_functions` last took and gave. Giving the same record again saves making and checking another.
_latest: tuple[Options, Options] = None, None


def run_with_functions(op: Op, arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Any:
    """As `run`, for an op whose options have the fields `score_mod` and `mask_mod`."""
    if (torch := loaded.torch) is not None and torch.compiler.is_dynamo_compiling():
        from ..._torch.mods import run_compiled

        return run_compiled(op, arrays, options, score_mod, mask_mod)
    return run(op, arrays, with_functions(arrays, options, score_mod, mask_mod))


def with_functions(arrays: Arrays, options: Options, score_mod: Any, mask_mod: Any) -> Options:
    """The options with the functions' graphs. What the functions read is added to `arrays`."""
    global _latest
    if is_proxy(next(iter(arrays.values()))):
        raise TypeError(
            f"{'mask_mod' if score_mod is None else 'score_mod'} is a function, for which "
            "torch.fx.symbolic_trace lacks the dtypes. Use torch.export, or torch.fx.wrap around the call."
        )
    score = None if score_mod is None else trace("score_mod", score_mod, arrays, intercepting.get())
    mask = None if mask_mod is None else trace("mask_mod", mask_mod, arrays)
    given, result = _latest
    if options is not given or score != result.score_mod or mask != result.mask_mod:
        result = options._replace(score_mod=score, mask_mod=mask)
        _latest = options, result
    return result


def read_mod(call: Call, option: str, text: str | None, q: View) -> Mod | None:
    """What `trace` made of a function, with ALiBi in front of a score function.

    ALiBi's slopes are one more array after the function's own, which each problem adds for its sequences.
    """
    alibi = option == "score_mod" and call.has("alibi_slopes")
    if text is None and not alibi:
        return None
    arrays = tuple(call.array(name, _DTYPES) for name in call.slots if parameter_of(name) == option)
    names = [name for name in call.slots if name.startswith(f"{option}.")]
    graph = None if text is None else _checked(option, parse(text), arrays, len(names))

    builder, inputs = Builder(), {}
    if call.has(POSITIONS[0]):
        step, *origins = (builder.add("number", "int", value=len(names) + i) for i in range(3))
        names += POSITIONS
        for index, origin in zip(("q_idx", "kv_idx"), origins, strict=True):
            scaled = builder.add("mul", "int", builder.add(index, "int"), step)
            inputs[index] = builder.add("add", "int", scaled, origin)
    if alibi:
        inputs["score"] = builder.include(_alibi(len(arrays)), inputs)
    graph = builder.finish(inputs["score"] if graph is None else builder.include(graph, inputs))

    if call.program is not None:
        return Mod(graph, arrays, tuple(map(call.as_address, names)))
    numbers: list[Any] = [call.objects[call.slots[name]] for name in names]
    formats = "Qd" if q.dtype == FLOAT64 else "If"
    for place in {node.value for node in graph.nodes if node[:2] == ("number", "float")}:
        (numbers[place],) = struct.unpack(formats[1], struct.pack(formats[0], numbers[place]))  # type: ignore[index]
    return Mod(graph, arrays, tuple(numbers))


def _alibi(array: int) -> Graph:
    """score - slopes[sequence, h] * abs(q_idx - kv_idx)"""
    add = (builder := Builder()).add
    slope = add("load", "float", add("sequence", "int"), add("h", "int"), value=array)
    distance = add("abs", "int", add("sub", "int", add("q_idx", "int"), add("kv_idx", "int")))
    penalty = add("mul", "float", slope, add("cast", "float", distance))
    return builder.finish(add("sub", "float", add("score", "float"), penalty))


def _checked(option: str, graph: Graph, arrays: tuple[View, ...], numbers: int) -> Graph:
    """An exported program can be given other arrays than those it was traced with."""
    fits = graph.nodes[-1].type == ("float" if option == "score_mod" else "bool")
    for op, kind, args, value in graph.nodes:
        if op == "load" and isinstance(value, int) and value < len(arrays):
            view = arrays[value]
            if (view.ndim, type_of(view.dtype.name)) != (len(args), kind):
                raise TypeError(
                    f"{view.name} has dtype {view.dtype} and {view.ndim} axes, but {option} was traced with "
                    f"{len(args)} axes of the type {kind}."
                )
        elif op == "number":
            fits &= isinstance(value, int) and value < numbers
        elif op in ("load", "score", "sequence"):
            fits &= op in PARAMETERS[option]
    if not fits:
        raise ValueError(f"{option} was not traced with this call's arrays and numbers.")
    return graph
