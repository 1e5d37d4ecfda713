"""Gradient rules, and `vjp`. Torch's autograd is served from the same rules by autograd.py."""

from __future__ import annotations

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from .arrays import Array

Arrays = dict[str, Any]  # as `entry.run` takes them; the members of a tuple are "name[0]", "name[1]", ...
Function = Callable[..., Any]


class Rule(NamedTuple):
    """How to differentiate the calls of one planner.

    Torch also runs both passes on tensors that have no memory, so they touch arrays only by `entry.run`.
    """

    # (arrays, options, wrt) -> the result, and any other arrays that the backward pass needs
    forward: Callable[[Arrays, tuple[Any, ...], tuple[str, ...]], tuple[Any, tuple[Array, ...]]]
    # (arrays, options, wrt, those others, a gradient or None for each result) -> a gradient for each of wrt
    backward: Callable[..., tuple[Array, ...]]
    parameters: tuple[str, ...]  # that have a gradient
    functions: tuple[Function, ...]  # that `vjp` accepts; they return what the planner returns
    unread: tuple[str, ...] = ()  # parameters that torch need not keep for the backward pass


RULES: dict[Function, Rule] = {}  # by planner
intercepting = contextvars.ContextVar("cupyattn.intercepting", default=False)


class Intercepted(BaseException):
    """Hands `vjp` the planner, the arrays and the options that a function was about to run."""


def vjp(
    function: Function, *args: Any, wrt: Sequence[str] | None = None, **options: Any
) -> tuple[Any, Callable[..., tuple[Array, ...]]]:
    """Call `function`, and get with its result the map from the result's gradient to the arguments'.

    This needs no torch. Torch tensors that require a gradient need no `vjp`: call the function itself.

    Parameters
    ----------
    function : callable
        `attention`, `varlen_attention`, `sparse_attention`, `merge_state`, `merge_states`, `rotary`,
        `swiglu`, `geglu`, `rms_norm` or `distributed.ring_attention`. The cache functions have no gradient.
    *args, **options
        Its arguments, except for `out`. Leave the arrays unchanged until the pullback has run.
    wrt : sequence of str, optional
        The arguments to differentiate, by default the positional float arrays, less `cos` and `sin`.
        ``"factors"`` stands for each factor in turn, and ``"factors[1]"`` for the second alone; likewise
        ``"x"`` and ``"x[1]"`` for a tuple given to `rotary`.

    Returns
    -------
    result
        What ``function(*args, **options)`` returns.
    pullback : callable
        Takes a gradient, with any strides, for each array in `result`, and returns a tuple of gradients
        in the order of `wrt`, each shaped like its argument. It can be called again. None stands for a
        gradient of zeros.

    Examples
    --------
    >>> out, pullback = ca.vjp(ca.swiglu, np.array([0.0, 40.0]), np.array([3.0, 2.0]))
    >>> pullback(np.ones(2))
    (array([1.5, 2. ]), array([ 0., 40.]))
    """
    if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(vjp)(function, *args, wrt=wrt, **options)
    if not callable(function):
        raise TypeError(f"function must be one of cupyattn's functions, but is {type(function).__name__}.")
    label = getattr(function, "__qualname__", repr(function))
    known = [other for rule in RULES.values() for other in rule.functions]
    if function not in known:
        labels = ", ".join(sorted(other.__qualname__ for other in known))
        raise NotImplementedError(f"{label} has no gradient. These have one: {labels}.")
    if options.get("out") is not None:
        refuse_out()
    planner, arrays, plain = intercept(function, args, options)
    rule = RULES[planner]
    available = [n for n in arrays if parameter_of(n) in rule.parameters and arrays[n] is not None]
    names = _chosen(function, tuple(available), wrt)
    result, saved = rule.forward(arrays, plain, names)
    expected = len(result) if isinstance(result, tuple) else 1

    def pullback(*gradients: Array) -> tuple[Array, ...]:
        given = sum(gradient is not None for gradient in gradients)
        if len(gradients) != expected or not given:
            raise TypeError(
                f"The pullback of {label} takes {expected} gradient(s), not all None, but got {given}."
            )
        return rule.backward(arrays, plain, names, saved, *gradients)

    return result, pullback


def parameter_of(name: str) -> str:
    return name.partition("[")[0]


def refuse_gradient(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} requires a gradient, but this call has none for it. "
        f"Call it under torch.no_grad(), or pass {name}.detach()."
    )


def refuse_out() -> NoReturn:
    raise ValueError(
        "out was given, but the call is being differentiated, which needs its inputs intact and a new "
        "result. Call it without out=."
    )


def intercept(function: Function, args: Sequence[Any], options: dict[str, Any]) -> tuple[Any, ...]:
    """The planner, the arrays and the options that a call would run."""
    token = intercepting.set(True)
    try:
        function(*args, **options)
    except Intercepted as call:
        return call.args
    finally:
        intercepting.reset(token)
    raise AssertionError(f"{function.__qualname__} ran no planner")


@functools.cache
def _keyword_only(function: Function) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def _chosen(function: Function, available: tuple[str, ...], wrt: Sequence[str] | None) -> tuple[str, ...]:
    if wrt is None:
        return tuple(name for name in available if parameter_of(name) not in _keyword_only(function))
    chosen: list[str] = []
    for wanted in (wrt,) if isinstance(wrt, str) else wrt:
        matches = [name for name in available if wanted in (name, parameter_of(name))]
        if not matches:
            raise ValueError(
                f"wrt names {wanted!r}, but {function.__qualname__} has gradients for {available}."
            )
        chosen += matches
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"wrt is {wrt!r}, but must name at least one argument, and none twice.")
    return tuple(chosen)
