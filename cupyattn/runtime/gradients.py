"""`vjp`, and the parts of gradient rules that ops have in common."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..core.arrays import Array
from ..core.environment import loaded
from .entry import run
from .registry import Arrays, Intercepted, Op, Options, intercepting, parameter_of, refuse_out
from .snapshot import Versions, keep, snapshot

Function = Callable[..., Any]
SomeFunction = TypeVar("SomeFunction", bound=Function)

_differentiable: list[Function] = []


def differentiable(function: SomeFunction) -> SomeFunction:
    """Lets `vjp` take a public function that runs one op and returns that op's result."""
    _differentiable.append(function)
    return function


def is_differentiable(function: Function) -> bool:
    return function in _differentiable


def run_forward(op: Op, arrays: Arrays, options: Options, wrt: tuple[str, ...]) -> tuple[Any, tuple]:
    """The op's result, and the other arrays that its backward pass needs."""
    if op.gradient and op.gradient.forward:
        return op.gradient.forward(arrays, options, wrt)
    return run(op, arrays, options), ()


def run_backward(op: Op, *arguments: Any) -> tuple[Array, ...]:
    """The arguments are those of `Gradient.backward`."""
    assert op.gradient is not None
    return op.gradient.backward(*arguments)


def backward_by(op: Op, *incoming_names: str) -> Callable[..., tuple[Array, ...]]:
    """A backward pass that is one op, which takes the forward call's arguments and the incoming gradients."""

    def backward(arrays: Arrays, options: Options, wrt: tuple[str, ...], _: tuple, *incoming: Array) -> tuple:
        return run(op, arrays | dict(zip(incoming_names, incoming, strict=True)), options._replace(wrt=wrt))

    return backward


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
        Its arguments, except for `out`. Lists, NumPy arrays and CuPy's index arrays are copied. Leave other
        arrays, and the result, unchanged until the pullback has run: with a tensor, it raises otherwise.
    wrt : sequence of str, optional
        The arguments to differentiate, by default the positional float arrays, less `cos` and `sin`.
        ``"factors"`` stands for each factor in turn, and ``"factors[1]"`` for the second alone; likewise
        ``"x"`` and ``"x[1]"`` for a tuple given to `rotary`. Where `score_mod` is a ``functools.partial``, a
        keyword of it names that float array.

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
    if (torch := loaded.torch) is not None and torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(vjp)(function, *args, wrt=wrt, **options)
    op, arrays, plain, names = differentiated_call(function, args, wrt, options)
    assert op.gradient is not None
    label = function.__qualname__
    result, saved = run_forward(op, arrays, plain, names)
    read = {name: x for name, x in arrays.items() if parameter_of(name) not in op.gradient.unread}
    versions = Versions(read | {f"result[{i}]": x for i, x in enumerate(saved)})
    arrays, saved = snapshot(arrays), tuple(map(keep, saved))
    expected = len(result) if isinstance(result, tuple) else 1

    def pullback(*gradients: Array) -> tuple[Array, ...]:
        given = sum(gradient is not None for gradient in gradients)
        if len(gradients) != expected or not given:
            raise TypeError(
                f"The pullback of {label} takes {expected} gradient(s), not all None, but got {given}."
            )
        versions.check()
        return run_backward(op, arrays, plain, names, saved, *gradients)

    return result, pullback


def differentiated_call(
    function: Function, args: Sequence[Any], wrt: Sequence[str] | None, options: dict[str, Any]
) -> tuple[Op, Arrays, Options, tuple[str, ...]]:
    """As `intercept`, and the names of the arrays that `vjp` would differentiate."""
    if not callable(function):
        raise TypeError(f"function must be one of cupyattn's functions, but is {type(function).__name__}.")
    label = getattr(function, "__qualname__", repr(function))
    if function not in _differentiable:
        labels = ", ".join(sorted(other.__qualname__ for other in _differentiable))
        raise NotImplementedError(f"{label} has no gradient. These have one: {labels}.")
    if options.get("out") is not None:
        refuse_out()
    op, arrays, plain = intercept(function, args, options)
    available = [n for n in arrays if parameter_of(n) in op.gradient.parameters and arrays[n] is not None]
    names = _chosen(function, tuple(available), wrt)
    return op, arrays, plain, names


def intercept(function: Function, args: Sequence[Any], options: dict[str, Any]) -> tuple[Any, ...]:
    """The op, the arrays and the options that a call would run."""
    token = intercepting.set(True)
    try:
        function(*args, **options)
    except Intercepted as call:
        return call.args
    finally:
        intercepting.reset(token)
    raise AssertionError(f"{function.__qualname__} ran no op")


@functools.cache
def _keyword_only(function: Function) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def _not_available(function: Function, available: tuple[str, ...], wanted: str) -> str:
    named = tuple(name for name in available if not re.fullmatch(r"score_mod\[\d+\]", name))
    message = f"wrt names {wanted!r}, but {function.__qualname__} has gradients for {named}."
    if "score_mod" in _keyword_only(function):
        message += " To name a float array of score_mod, pass it as a keyword of a functools.partial."
    return message


def _chosen(function: Function, available: tuple[str, ...], wrt: Sequence[str] | None) -> tuple[str, ...]:
    if wrt is None:
        return tuple(name for name in available if parameter_of(name) not in _keyword_only(function))
    chosen: list[str] = []
    for wanted in (wrt,) if isinstance(wrt, str) else wrt:
        matches = [name for name in available if wanted in (name, parameter_of(name))]
        matches = matches or [name for name in available if name == f"score_mod[{wanted}]"]
        if not matches:
            raise ValueError(_not_available(function, available, wanted))
        chosen += matches
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"wrt is {wrt!r}, but must name at least one argument, and none twice.")
    return tuple(chosen)
