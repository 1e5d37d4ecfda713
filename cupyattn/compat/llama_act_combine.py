"""Stands in for ColossalAI's `LlamaActCombine`."""

from __future__ import annotations

from ..activations import compute_gated
from ..arrays import Array
from ..backward import Outgoing, incoming_gradient
from ..call import Call
from ..entry import forward_of, run
from ..gradients import RULES, Arrays, Rule
from ..views import View


class LlamaActCombine:
    """Used like the torch autograd function of that name, but needs no torch for other arrays."""

    @staticmethod
    def apply(x_gate: Array, x_up: Array, activation: str = "swiglu") -> Array:
        """Compute ``a * silu(b) * x_up``, where `a` and `b` are the halves of the last axis of `x_gate`."""
        return run(_plan, {"x_gate": x_gate, "x_up": x_up}, activation)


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


def _plan(call: Call, activation: str) -> View:
    if activation != "swiglu":
        raise ValueError(f'activation is {activation!r}, but must be "swiglu".')
    x_gate, x_up = _read_inputs(call)
    out = call.empty("out", x_up.shape, x_up.dtype)
    compute_gated(call, "silu", [*_gate_and_factor(x_gate), x_up], [out])
    return out


def _plan_backward(call: Call, wrt: tuple[str, ...]) -> tuple[View, ...]:
    x_gate, x_up = _read_inputs(call)
    inputs = [*_gate_and_factor(x_gate), x_up, incoming_gradient(call, "grad_out", x_up, x_up.shape)]
    outgoing = Outgoing(call, wrt)
    d_gate, d_up = (outgoing.of(view, view.shape) for view in (x_gate, x_up))
    halves = (None, None) if d_gate is None else _gate_and_factor(d_gate)
    compute_gated(call, "silu", inputs, [*halves, d_up], backward=True)
    return outgoing.finish()


def _backward(arrays: Arrays, options: tuple, wrt: tuple[str, ...], saved: tuple, grad_out: Array) -> tuple:
    return run(_plan_backward, {**arrays, "grad_out": grad_out}, wrt)


RULES[_plan] = Rule(forward_of(_plan), _backward, ("x_gate", "x_up"), (LlamaActCombine.apply,))
