"""RMS normalisation."""

from __future__ import annotations

import math
import numbers

from .arrays import Array
from .backward import Outgoing, incoming_gradient
from .call import Call
from .cpu import norm as cpu
from .cuda import norm as cuda
from .cuda.rows import MAX_COLUMNS
from .entry import forward_of, run
from .gradients import RULES, Arrays, Rule
from .summation import clear, sum_into
from .views import View, sum_dtype


def rms_norm(x: Array, weight: Array, *, eps: float = 1e-6, out: Array | None = None) -> Array:
    """Compute ``x / sqrt(mean(x ** 2) + eps) * weight`` over the last axis, with one rounding.

    Parameters
    ----------
    x : array, shape (..., D)
        A CuPy or NumPy array, or a torch tensor.
    weight : array, shape (D,)
        Of the dtype of `x`, or float32 beside half precision. It may have leading axes that broadcast to
        those of `x`, such as ``(heads, D)``.
    eps : float
    out : array, optional
        Where the result goes. It may be `x`.

    Returns
    -------
    array, shape (..., D)

    Examples
    --------
    >>> ca.rms_norm(np.array([1.0, 7.0]), np.array([5.0, 10.0]), eps=0)
    array([ 1., 14.])
    """
    return run(plan_rms_norm, {"x": x, "weight": weight, "out": out}, eps)


def _read_inputs(call: Call, eps: float) -> tuple[View, View]:
    x = call.array("x")
    weight = call.array("weight", tuple(dict.fromkeys([x.dtype, sum_dtype(x.dtype)])))
    if not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, but is {type(eps).__name__}.")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}, but must be finite and not negative.")
    if x.ndim == 0 or x.shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x has shape {x.shape}, but needs a last axis, of at most 2**30 elements.")
    if weight.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"weight has shape {weight.shape}, but x of shape {x.shape} needs {x.shape[-1:]}.")
    return x, weight


def plan_rms_norm(call: Call, eps: float) -> View:
    x, weight = _read_inputs(call, eps)
    weight = weight.broadcast_to(x.shape, "the shape of x")
    out = call.output("out", x.shape, x.dtype, may_be=("x",))
    if x.size:
        call.compute(cpu.rms_norm, cuda.rms_norm, x, weight, float(eps), out)
    return out


def plan_rms_norm_backward(call: Call, eps: float, wrt: tuple[str, ...]) -> tuple[View, ...]:
    x, weight = _read_inputs(call, eps)
    d_out, outgoing = incoming_gradient(call, "grad_out", x, x.shape), Outgoing(call, wrt)
    d_x, d_weight = (outgoing.of(view, view.shape) for view in (x, weight))
    if not x.size:
        if d_weight is not None:
            clear(call, d_weight)
    elif call.program is not None:
        partial = cuda.rms_norm_backward(
            call.program, x, weight, float(eps), d_out, d_x, d_weight is not None
        )
        if partial is not None and d_weight is not None:
            sum_into(call, partial, d_weight)
    elif call.computes:
        cpu.rms_norm_backward(x, weight, float(eps), d_out, d_x, d_weight)
    return outgoing.finish()


def _backward(arrays: Arrays, options: tuple, wrt: tuple[str, ...], saved: tuple, grad_out: Array) -> tuple:
    return run(plan_rms_norm_backward, {**arrays, "grad_out": grad_out}, *options, wrt)


RULES[plan_rms_norm] = Rule(forward_of(plan_rms_norm), _backward, ("x", "weight"), (rms_norm,))
