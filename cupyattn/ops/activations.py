"""Gated activations: an activation of one array, times one or two others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.checks import finite, positive
from ..core.views import Shape, View, broadcast_shapes
from ..cpu import activations as cpu
from ..cuda import activations as cuda
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import backward_by, differentiable
from ..runtime.registry import Autocast, Gradient, Op
from .backward import Outgoing, incoming_gradient

_INPUTS = ("gate", "factors[0]", "factors[1]")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_ONE, _ZERO = 1.0, 0.0  # the defaults, which `is` tells apart faster than any check


class GatedOptions(NamedTuple):
    activation: str
    factors: int
    wrt: tuple[str, ...] = ()
    alpha: float = _ONE
    limit: float | None = None
    offset: float = _ZERO

    @property
    def clamping(self) -> tuple[float, float | None, float]:
        return self.alpha, self.limit, self.offset

    def checked(self) -> GatedOptions:
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}, which cupyattn does not have.")
        if self.alpha is _ONE and self.limit is None and self.offset is _ZERO:
            return self
        alpha, limit, offset = finite("alpha", self.alpha), self.limit, finite("offset", self.offset)
        if limit is not None:
            endless = isinstance(limit, float | np.floating) and limit == math.inf
            limit = None if endless else positive("limit", limit, " Pass None for no limit.")
        return GatedOptions(self.activation, self.factors, self.wrt, alpha, limit, offset)


# Made once, because making a record costs a twentieth of a call.
_OPTIONS = {name: {n: GatedOptions(name, n) for n in (1, 2)} for name in _ACTIVATIONS}


@differentiable
def swiglu(
    gate: Array,
    *factors: Array,
    alpha: float = _ONE,
    limit: float | None = None,
    offset: float = _ZERO,
    out: Array | None = None,
) -> Array:
    """Compute ``silu(gate)`` times one or two factors, in one pass and with one rounding.

    In full, with ``g = min(gate, limit)``, it is ``g * sigmoid(alpha * g)`` times each
    ``clip(factor, -limit, limit) + offset``. gpt-oss has ``alpha=1.702, limit=7.0, offset=1.0``.

    Parameters
    ----------
    gate : array
        A CuPy or NumPy array, or a torch tensor. ``silu(x)`` is ``x * sigmoid(x)``.
    *factors : array
        One or two arrays of the same kind and dtype, which broadcast with `gate`. Interleaved columns,
        ``x[..., ::2]`` and ``x[..., 1::2]``, are read as vectors too.
    alpha : float
    limit : float, optional
        Positive. As with ``torch.clamp``, an input gets a gradient at the limit, and zero beyond it.
    offset : float
    out : array, optional
        Where the result goes. It may be one of the inputs.

    Returns
    -------
    array

    Examples
    --------
    >>> ca.swiglu(np.array([0.0, 40.0]), np.array([3.0, 2.0]))
    array([ 0., 80.])
    >>> ca.swiglu(np.array([0.0, 40.0]), np.array([3.0, 9.0]), alpha=1.702, limit=7.0, offset=1.0).round(2)
    array([ 0., 56.])
    """
    arrays = _named(gate, factors, out)
    if alpha is _ONE and limit is None and offset is _ZERO:
        return run(GATED, arrays, _OPTIONS["silu"][len(factors)])
    return run(GATED, arrays, GatedOptions("silu", len(factors), (), alpha, limit, offset))


@differentiable
def geglu(gate: Array, *factors: Array, approximate: str = "none", out: Array | None = None) -> Array:
    """Compute ``gelu(gate)`` times one or two factors, in one pass and with one rounding.

    Parameters
    ----------
    gate, *factors, out
        As in `swiglu`.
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
    return run(GATED, _named(gate, factors, out), _OPTIONS[_gelu(approximate)][len(factors)])


def compute_gated(
    call: Call,
    activation: str,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    backward: bool = False,
    clamping: tuple[float, float | None, float] = (_ONE, None, _ZERO),
) -> None:
    """The inputs, of one shape, are the gate, the factors and, going backward, the incoming gradient.

    The outputs are the result, or else the gradients of the gate and the factors, None where not wanted.
    `clamping` is `swiglu`'s alpha, limit and offset.
    """
    if inputs[0].size:
        call.compute(cpu.gated, cuda.gated, activation, inputs, outputs, backward, *clamping)


def _named(gate: Array, factors: Sequence[Array], out: Array | None) -> dict[str, Array]:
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


def plan_gated(call: Call, options: GatedOptions) -> View:
    inputs, shape = _read_inputs(call, options.factors)
    out = call.output("out", shape, inputs[0].dtype, may_be=_INPUTS)
    operands = [view.broadcast_to(shape) for view in inputs]
    compute_gated(call, options.activation, operands, [out], clamping=options.clamping)
    return out


def plan_gated_backward(call: Call, options: GatedOptions) -> tuple[View, ...]:
    inputs, shape = _read_inputs(call, options.factors)
    incoming, outgoing = incoming_gradient(call, "grad_out", inputs[0], shape), Outgoing(call, options.wrt)
    operands = [*(view.broadcast_to(shape) for view in inputs), incoming]
    gradients = [outgoing.of(view, shape) for view in inputs]
    compute_gated(call, options.activation, operands, gradients, backward=True, clamping=options.clamping)
    return outgoing.finish()


GATED_BACKWARD = Op("gated_backward", plan_gated_backward, GatedOptions)
GATED = Op(
    "gated",
    plan_gated,
    GatedOptions,
    Gradient(("gate", "factors"), backward_by(GATED_BACKWARD, "grad_out")),
    Autocast(("gate", "factors"), "widest"),
)
