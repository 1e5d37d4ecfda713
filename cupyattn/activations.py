"""Gated activations: an activation of one array, times one or two others."""

from __future__ import annotations

from collections.abc import Sequence

from .arrays import Array
from .call import Call
from .cpu import activations as cpu
from .cuda import activations as cuda
from .dispatch import run
from .gradients import RULES, Arguments, Rule, needs_autograd, with_autograd
from .views import Shape, View, broadcast_shapes

_INPUTS = ("gate", "factors[0]", "factors[1]")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def swiglu(gate: Array, *factors: Array, out: Array | None = None) -> Array:
    """Compute ``silu(gate)`` times one or two factors, in one pass and with one rounding.

    It is differentiable, through `vjp` or torch's autograd, in each argument that has the result's size.

    Parameters
    ----------
    gate : array
        A CuPy or NumPy array, or a torch tensor. ``silu(x)`` is ``x * sigmoid(x)``.
    *factors : array
        One or two arrays of the same kind and dtype, which broadcast with `gate`.
    out : array, optional
        Where the result goes. It may be one of the inputs.

    Returns
    -------
    array

    Examples
    --------
    >>> ca.swiglu(np.array([0.0, 40.0]), np.array([3.0, 2.0]))
    array([ 0., 80.])
    """
    if needs_autograd(gate, *factors):
        return with_autograd(swiglu, gate, *factors, out=out)
    return run(_plan, _named(gate, factors, out), "silu", len(factors))


def geglu(gate: Array, *factors: Array, approximate: str = "none", out: Array | None = None) -> Array:
    """Compute ``gelu(gate)`` times one or two factors, in one pass and with one rounding.

    Parameters
    ----------
    gate, *factors, out
        As in `swiglu`, and so are the gradients.
    approximate : {"none", "tanh"}
        ``gelu(x)`` is ``x`` times the normal distribution function, or times its approximation by ``tanh``.

    Returns
    -------
    array

    Examples
    --------
    >>> ca.geglu(np.array([0.0, 1.0]), np.array([3.0, 2.0])).round(4)
    array([0.    , 1.6827])
    """
    if needs_autograd(gate, *factors):
        return with_autograd(geglu, gate, *factors, approximate=approximate, out=out)
    return run(_plan, _named(gate, factors, out), _gelu(approximate), len(factors))


def compute_gated(
    call: Call,
    activation: str,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    backward: bool = False,
) -> None:
    """The inputs, of one shape, are the gate, the factors and, going backward, the incoming gradient.

    The outputs are the result, or else the gradients of the gate and the factors, None where not wanted.
    """
    if inputs[0].size == 0:
        return
    if call.program is None:
        cpu.gated(activation, inputs, outputs, backward)
    else:
        cuda.gated(call.program, activation, inputs, outputs, backward)


def incoming_gradient(call: Call, like: View, shape: Shape) -> View:
    gradient = call.array("grad_out", like=like)
    if gradient.shape != shape:
        raise ValueError(f"grad_out has shape {gradient.shape}, but must have the result's shape, {shape}.")
    return gradient


def _named(gate: Array, factors: Sequence[Array], out: Array | None = None) -> dict[str, Array]:
    if len(factors) == 1:
        return {"gate": gate, "factors[0]": factors[0], "out": out}
    if len(factors) == 2:
        return {"gate": gate, "factors[0]": factors[0], "factors[1]": factors[1], "out": out}
    raise TypeError(f"factors must be one or two arrays after gate, but there are {len(factors)}.")


def _gelu(approximate: str) -> str:
    try:
        return _GELUS[approximate]
    except (KeyError, TypeError):
        raise ValueError(f'approximate is {approximate!r}, but must be "none" or "tanh".') from None


def _read_inputs(call: Call, factors: int) -> tuple[list[View], Shape]:
    gate = call.array("gate")
    inputs = [gate, *(call.array(name, like=gate) for name in _INPUTS[1 : 1 + factors])]
    try:
        return inputs, broadcast_shapes(*(view.shape for view in inputs))
    except ValueError:
        shapes = ", ".join(f"{view.name} has shape {view.shape}" for view in inputs)
        raise ValueError(f"{shapes}, but they must broadcast together.") from None


def _plan(call: Call, activation: str, factors: int, wrt: tuple[str, ...] = ()) -> View:
    inputs, shape = _read_inputs(call, factors)
    for view in inputs:
        if view.name in wrt and view.size != view.broadcast_to(shape).size:
            raise NotImplementedError(
                f"{view.name} has shape {view.shape} and is broadcast to {shape}, so it has no gradient. "
                "Expand it to that shape first. Torch then sums its gradient; after vjp, sum it yourself."
            )
    out = call.output("out", shape, inputs[0].dtype, may_be=_INPUTS)
    compute_gated(call, activation, [view.broadcast_to(shape) for view in inputs], [out])
    return out


def _plan_backward(call: Call, activation: str, factors: int, wrt: tuple[str, ...]) -> tuple[View, ...]:
    inputs, shape = _read_inputs(call, factors)
    incoming = incoming_gradient(call, inputs[0], shape)
    gradients = {v.name: call.empty(v.name, v.shape, v.dtype) for v in inputs if v.name in wrt}
    outputs = [gradients[v.name].broadcast_to(shape) if v.name in wrt else None for v in inputs]
    compute_gated(
        call, activation, [*(v.broadcast_to(shape) for v in inputs), incoming], outputs, backward=True
    )
    return tuple(gradients[name] for name in wrt)


def _unpack(arguments: Arguments) -> tuple[dict[str, Array], str, int]:
    factors = [value for name, value in sorted(arguments.items()) if name.startswith("factors")]
    activation = _gelu(arguments["approximate"]) if "approximate" in arguments else "silu"
    return _named(arguments["gate"], factors), activation, len(factors)


def _forward(arguments: Arguments, wrt: tuple[str, ...]) -> tuple[Array, tuple[()]]:
    return run(_plan, *_unpack(arguments), wrt), ()


def _backward(
    arguments: Arguments, wrt: tuple[str, ...], saved: object, grad_out: Array
) -> tuple[Array, ...]:
    arrays, activation, factors = _unpack(arguments)
    return run(_plan_backward, {**arrays, "grad_out": grad_out}, activation, factors, wrt)


RULES[swiglu] = RULES[geglu] = Rule(_forward, _backward, ("gate", "factors"))
