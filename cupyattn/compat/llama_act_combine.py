"""Stands in for ColossalAI's `LlamaActCombine`."""

from __future__ import annotations

from ..activations import compute_gated, incoming_gradient
from ..arrays import Array
from ..call import Call
from ..dispatch import forward_of, run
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
    inputs = [*_gate_and_factor(x_gate), x_up, incoming_gradient(call, x_up, x_up.shape)]
    gradients = {v.name: call.empty(v.name, v.shape, v.dtype) for v in (x_gate, x_up) if v.name in wrt}
    halves = _gate_and_factor(gradients["x_gate"]) if "x_gate" in wrt else (None, None)
    compute_gated(call, "silu", inputs, [*halves, gradients.get("x_up")], backward=True)
    return tuple(gradients[name] for name in wrt)


def _backward(arrays: Arrays, options: tuple, wrt: tuple[str, ...], saved: tuple, grad_out: Array) -> tuple:
    return run(_plan_backward, {**arrays, "grad_out": grad_out}, wrt)


RULES[_plan] = Rule(forward_of(_plan), _backward, ("x_gate", "x_up"), (LlamaActCombine.apply,))
