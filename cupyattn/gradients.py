"""Gradient rules, and `vjp`. Torch's autograd is served from the same rules by autograd.py."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .arrays import Array

Arguments = dict[str, Any]  # by name, defaults included; the members of *name are "name[0]", "name[1]", ...
Function = Callable[..., Any]


class Rule(NamedTuple):
    """How to differentiate one public function."""

    # (arguments, wrt) -> the result, and any other arrays that the backward pass needs
    forward: Callable[[Arguments, tuple[str, ...]], tuple[Any, tuple[Array, ...]]]
    # (arguments, wrt, those other arrays, a gradient for each member of the result) -> one for each of wrt
    backward: Callable[..., tuple[Array, ...]]
    # The parameters that have a gradient.
    parameters: tuple[str, ...]


RULES: dict[Function, Rule] = {}


def vjp(
    function: Function, *args: Any, wrt: Sequence[str] | None = None, **options: Any
) -> tuple[Any, Callable[..., tuple[Array, ...]]]:
    """Call `function`, and get with its result the map from the result's gradient to the arguments'.

    This needs no torch. Torch tensors that require a gradient need no `vjp`: call the function itself.

    Parameters
    ----------
    function : callable
        `swiglu` or `geglu`. Functions that have no gradient yet raise ``NotImplementedError``.
    *args, **options
        Its arguments, except for `out`. Leave the arrays unchanged until the pullback has run.
    wrt : sequence of str, optional
        The arguments to differentiate, by default the positional float arrays. ``"factors"`` stands for each
        factor in turn, and ``"factors[1]"`` for the second alone.

    Returns
    -------
    result
        What ``function(*args, **options)`` returns.
    pullback : callable
        Takes a gradient, with any strides, for each array in `result`, and returns a tuple of gradients
        in the order of `wrt`. It can be called again.

    Examples
    --------
    >>> out, pullback = ca.vjp(ca.swiglu, np.array([0.0, 40.0]), np.array([3.0, 2.0]))
    >>> pullback(np.ones(2))
    (array([1.5, 2. ]), array([ 0., 40.]))
    """
    label = getattr(function, "__qualname__", repr(function))
    if not callable(function):
        raise TypeError(f"function must be one of cupyattn's functions, but is {type(function).__name__}.")
    if function not in RULES:
        known = ", ".join(sorted(other.__qualname__ for other in RULES))
        raise NotImplementedError(f"{label} has no gradient yet. These have one: {known}.")
    rule, arguments = RULES[function], bind(function, args, options)
    names = _chosen(function, arguments, wrt)
    result, saved = rule.forward(arguments, names)
    expected = len(result) if isinstance(result, tuple) else 1

    def pullback(*gradients: Array) -> tuple[Array, ...]:
        if len(gradients) != expected:
            raise TypeError(
                f"The pullback of {label} takes {expected} gradient(s), but got {len(gradients)}."
            )
        return rule.backward(arguments, names, saved, *gradients)

    return result, pullback


def needs_autograd(*arrays: Any) -> bool:
    """Whether torch must record a call on `arrays`. Cheap enough to ask on every call."""
    for array in arrays:
        if getattr(array, "requires_grad", False):
            return "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
    return False


def with_autograd(function: Function, *args: Any, **options: Any) -> Any:
    """Call `function` as a node of torch's graph."""
    from .autograd import record

    arguments = bind(function, args, options)
    return record(function.__qualname__, RULES[function], arguments, _differentiable(function, arguments))


def bind(function: Function, args: Sequence[Any], options: Arguments) -> Arguments:
    signature = _signature(function)
    bound = signature.bind(*args, **options)
    bound.apply_defaults()
    arguments: Arguments = {}
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{name}[{i}]": member for i, member in enumerate(value)}
        else:
            arguments[name] = value
    if arguments.pop("out", None) is not None:
        raise ValueError(
            f"out was given, but {function.__qualname__} is being differentiated, which needs its inputs "
            "intact and a new result. Call it without out=."
        )
    return arguments


_signature = functools.cache(inspect.signature)


def _parameter(name: str) -> str:
    return name.partition("[")[0]


def _differentiable(function: Function, arguments: Arguments) -> tuple[str, ...]:
    parameters = RULES[function].parameters
    return tuple(
        name for name, value in arguments.items() if _parameter(name) in parameters and value is not None
    )


def _chosen(function: Function, arguments: Arguments, wrt: Sequence[str] | None) -> tuple[str, ...]:
    available = _differentiable(function, arguments)
    if wrt is None:
        parameters = _signature(function).parameters
        return tuple(
            n for n in available if parameters[_parameter(n)].kind is not inspect.Parameter.KEYWORD_ONLY
        )
    chosen: list[str] = []
    for wanted in (wrt,) if isinstance(wrt, str) else wrt:
        matches = [name for name in available if wanted in (name, _parameter(name))]
        if not matches:
            raise ValueError(
                f"wrt names {wanted!r}, but {function.__qualname__} has gradients for {available}."
            )
        chosen += matches
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"wrt is {wrt!r}, but must name at least one argument, and none twice.")
    return tuple(chosen)
