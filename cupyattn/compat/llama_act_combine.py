"""Stands in for ColossalAI's `LlamaActCombine`."""

from __future__ import annotations

from typing import NamedTuple

from ..core.arrays import Array
from ..core.views import View
from ..ops.activations import compute_gated
from ..ops.backward import Outgoing, incoming_gradient
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import backward_by, differentiable
from ..runtime.registry import Autocast, Gradient, Op


class CombineOptions(NamedTuple):
    activation: str = "swiglu"
    wrt: tuple[str, ...] = ()

    def checked(self) -> CombineOptions:
        if self.activation != "swiglu":
            raise ValueError(f'activation is {self.activation!r}, but must be "swiglu".')
        return self


class LlamaActCombine:
    """Used like the torch autograd function of that name, but needs no torch for other arrays."""

    @staticmethod
    @differentiable
    def apply(x_gate: Array, x_up: Array, activation: str = "swiglu") -> Array:
        """Compute ``a * silu(b) * x_up``, where `a` and `b` are the halves of the last axis of `x_gate`."""
        return run(_COMBINE, {"x_gate": x_gate, "x_up": x_up}, CombineOptions(activation))


def _gate_and_factor(x_gate: View) -> list[View]:
    half = x_gate.shape[-1] // 2
    return [x_gate.narrow(-1, half, half), x_gate.narrow(-1, 0, half)]


def _read_inputs(call: Call) -> tuple[View, View]:
    x_gate = call.array("x_gate")
    x_up = call.array("x_up", like=x_gate)
    if x_up.ndim == 0 or x_gate.shape != (*x_up.shape[:-1], 2 * x_up.shape[-1]):
        raise ValueError(
            f"x_gate has shape {x_gate.shape} and x_up has {x_up.shape}, "
            "but they need (..., 2 * d) and (..., d)."
        )
    return x_gate, x_up


def _plan(call: Call, options: CombineOptions) -> View:
    x_gate, x_up = _read_inputs(call)
    out = call.empty("out", x_up.shape, x_up.dtype)
    compute_gated(call, "silu", [*_gate_and_factor(x_gate), x_up], [out])
    return out


def _plan_backward(call: Call, options: CombineOptions) -> tuple[View, ...]:
    x_gate, x_up = _read_inputs(call)
    inputs = [*_gate_and_factor(x_gate), x_up, incoming_gradient(call, "grad_out", x_up, x_up.shape)]
    outgoing = Outgoing(call, options.wrt)
    d_gate, d_up = (outgoing.of(view, view.shape) for view in (x_gate, x_up))
    halves = (None, None) if d_gate is None else _gate_and_factor(d_gate)
    compute_gated(call, "silu", inputs, [*halves, d_up], backward=True)
    return outgoing.finish()


_COMBINE_BACKWARD = Op("llama_act_combine_backward", _plan_backward, CombineOptions)
_COMBINE = Op(
    "llama_act_combine",
    _plan,
    CombineOptions,
    Gradient(("x_gate", "x_up"), backward_by(_COMBINE_BACKWARD, "grad_out")),
    Autocast(("x_gate", "x_up"), "widest"),
)
