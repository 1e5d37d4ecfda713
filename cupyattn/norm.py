"""RMS normalisation."""

from __future__ import annotations

import math
import numbers

from .arrays import Array
from .call import Call
from .cpu import norm as cpu
from .cuda import norm as cuda
from .cuda.rows import MAX_COLUMNS
from .dispatch import run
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
    return run(_plan, {"x": x, "weight": weight, "out": out}, eps)


def _plan(call: Call, eps: float) -> View:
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
    weight = weight.broadcast_to(x.shape, "the shape of x")
    out = call.output("out", x.shape, x.dtype, may_be=("x",))
    if x.size and call.program is None:
        cpu.rms_norm(x, weight, float(eps), out)
    elif x.size and call.program is not None:
        cuda.rms_norm(call.program, x, weight, float(eps), out)
    return out
