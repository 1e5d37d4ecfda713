"""RMS normalisation."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from ..core.arrays import Array
from ..core.views import View, sum_dtype
from ..cpu import norm as cpu
from ..cuda import norm as cuda
from ..cuda.rows import MAX_COLUMNS
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import backward_by, differentiable
from ..runtime.registry import Autocast, Gradient, Op
from .backward import Outgoing, incoming_gradient
from .summation import clear, sum_into


class NormOptions(NamedTuple):
    eps: float = 1e-6
    wrt: tuple[str, ...] = ()

    def checked(self) -> NormOptions:
        eps = self.eps
        if type(eps) is not float and not isinstance(eps, numbers.Real):
            raise TypeError(f"eps must be a number, but is {type(eps).__name__}.")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps is {eps}, but must be finite and not negative.")
        return self if type(eps) is float else self._replace(eps=float(eps))


@differentiable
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
    return run(RMS_NORM, {"x": x, "weight": weight, "out": out}, NormOptions(eps))


def _read_inputs(call: Call) -> tuple[View, View]:
    x = call.array("x")
    weight = call.array("weight", tuple(dict.fromkeys([x.dtype, sum_dtype(x.dtype)])))
    if x.ndim == 0 or x.shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x has shape {x.shape}, but needs a last axis, of at most 2**30 elements.")
    if weight.shape[-1:] != x.shape[-1:]:
        raise ValueError(f"weight has shape {weight.shape}, but x of shape {x.shape} needs {x.shape[-1:]}.")
    return x, weight


def plan_rms_norm(call: Call, options: NormOptions) -> View:
    x, weight = _read_inputs(call)
    weight = weight.broadcast_to(x.shape, "the shape of x")
    out = call.output("out", x.shape, x.dtype, may_be=("x",))
    if x.size:
        call.compute(cpu.rms_norm, cuda.rms_norm, x, weight, options.eps, out)
    return out


def plan_rms_norm_backward(call: Call, options: NormOptions) -> tuple[View, ...]:
    x, weight = _read_inputs(call)
    d_out, outgoing = incoming_gradient(call, "grad_out", x, x.shape), Outgoing(call, options.wrt)
    d_x, d_weight = (outgoing.of(view, view.shape) for view in (x, weight))
    if not x.size:
        if d_weight is not None:
            clear(call, d_weight)
    elif call.program is not None:
        partial = cuda.rms_norm_backward(
            call.program, x, weight, options.eps, d_out, d_x, d_weight is not None
        )
        if partial is not None and d_weight is not None:
            sum_into(call, partial, d_weight)
    elif call.computes:
        cpu.rms_norm_backward(x, weight, options.eps, d_out, d_x, d_weight)
    return outgoing.finish()


RMS_NORM_BACKWARD = Op("rms_norm_backward", plan_rms_norm_backward, NormOptions)
RMS_NORM = Op(
    "rms_norm",
    plan_rms_norm,
    NormOptions,
    Gradient(("x", "weight"), backward_by(RMS_NORM_BACKWARD, "grad_out")),
    Autocast(("weight",), "float32"),
)
