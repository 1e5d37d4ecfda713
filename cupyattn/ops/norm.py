"""RMS normalisation, alone or of a sum with the residual."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

from ..core.arrays import Array
from ..core.checks import finite
from ..core.environment import loaded
from ..core.views import View
from ..cpu import norm as cpu
from ..cuda import norm as cuda
from ..cuda.rows import MAX_COLUMNS
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import backward_by, differentiable
from ..runtime.registry import Arrays, Gradient, Op
from .backward import Outgoing, incoming_gradient
from .summation import clear, sum_into

_ZERO = 0.0  # the default offset, which `is` tells apart faster than any check
_IN_PLACE = ("x", "residual")


class NormOptions(NamedTuple):
    eps: float = 1e-6
    wrt: tuple[str, ...] = ()
    offset: float = _ZERO

    def checked(self) -> NormOptions:
        eps, wrt, offset = self
        if type(eps) is not float and not isinstance(eps, numbers.Real):
            raise TypeError(f"eps must be a number, but is {type(eps).__name__}.")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps is {eps}, but must be finite and not negative.")
        if type(eps) is float and offset is _ZERO:
            return self
        return NormOptions(float(eps), wrt, finite("offset", offset))


_latest = NormOptions()


def _options(eps: Any, offset: Any) -> NormOptions:
    """The same objects give the same record as last time, which saves making and checking another."""
    global _latest
    if (torch := loaded.torch) is not None and torch.compiler.is_dynamo_compiling():
        return NormOptions(eps, (), offset)
    options = _latest
    if eps is not options.eps or offset is not options.offset:
        options = _latest = NormOptions(eps, (), offset)
    return options


@differentiable
def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    offset: float = _ZERO,
    residual: Array | None = None,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Compute ``x / sqrt(mean(x ** 2) + eps) * (weight + offset)`` over the last axis, with one rounding.

    Parameters
    ----------
    x : array, shape (..., D)
        A CuPy or NumPy array, or a torch tensor.
    weight : array, shape (D,)
        Of any float dtype. It may have leading axes that broadcast to those of `x`, such as ``(heads, D)``.
    eps : float
    offset : float
        Added to the weights in float32 or better. Gemma's is 1.
    residual : array, shape (..., D), optional
        Normalise ``total = x + residual``, rounded to the dtype of `x`, in the same pass. It may have any
        float dtype, and leading axes that broadcast to those of `x`.
    out : array, or with `residual` a pair of them, optional
        Where the result goes. It may be `x`, or ``(x, residual)``.

    Returns
    -------
    array, shape (..., D), or with `residual` the pair ``(normalised, total)``
        Of the dtype of `x`.

    Examples
    --------
    >>> ca.rms_norm(np.array([1.0, 7.0]), np.array([5.0, 10.0]), eps=0)
    array([ 1., 14.])
    >>> x, residual = np.array([1.0, 3.0]), np.array([0.0, 4.0])
    >>> ca.rms_norm(x, np.array([4.0, 9.0]), eps=0, offset=1, residual=residual)
    (array([ 1., 14.]), array([1., 7.]))
    """
    options = _options(eps, offset)
    if residual is None:
        return run(RMS_NORM, {"x": x, "weight": weight, "out": out}, options)
    arrays = {"x": x, "weight": weight, "residual": residual}
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            got = f"has {len(out)} members" if isinstance(out, (tuple, list)) else f"is {type(out).__name__}"
            raise TypeError(f"With residual, out must be a pair of arrays, such as (x, residual), but {got}.")
        arrays["out[0]"], arrays["out[1]"] = out
    return run(RESIDUAL_NORM, arrays, options)


def _read_inputs(call: Call, *names: str) -> list[View]:
    """x, and then the arguments `names`, which are not broadcast yet."""
    x, *others = views = [call.array(name) for name in ("x", *names)]
    if x.ndim == 0 or x.shape[-1] > MAX_COLUMNS:
        raise ValueError(f"x has shape {x.shape}, but needs a last axis, of at most 2**30 elements.")
    for view in others:
        if view.shape[-1:] != x.shape[-1:]:
            raise ValueError(
                f"{view.name} has shape {view.shape}, but x of shape {x.shape} needs a last axis of "
                f"{x.shape[-1]}."
            )
    return views


def plan_rms_norm(call: Call, options: NormOptions) -> View:
    x, weight = _read_inputs(call, "weight")
    weight = weight.broadcast_to(x.shape, "the shape of x")
    out = call.output("out", x.shape, x.dtype, may_be=("x",))
    if x.size:
        call.compute(cpu.rms_norm, cuda.rms_norm, x, weight, options.eps, options.offset, out, None, None)
    return out


def plan_residual_norm(call: Call, options: NormOptions) -> tuple[View, View]:
    x, *others = _read_inputs(call, "weight", "residual")
    weight, residual = (view.broadcast_to(x.shape, "the shape of x") for view in others)
    out, total = (call.output(name, x.shape, x.dtype, may_be=_IN_PLACE) for name in ("out[0]", "out[1]"))
    if x.size:
        call.compute(
            cpu.rms_norm, cuda.rms_norm, x, weight, options.eps, options.offset, out, residual, total
        )
    return out, total


def plan_rms_norm_backward(call: Call, options: NormOptions) -> tuple[View, ...]:
    """After a norm with a residual, x is the total, and either incoming gradient may be missing."""
    x, weight = _read_inputs(call, "weight")
    d_out, d_total = (
        incoming_gradient(call, name, x, x.shape) if call.has(name) else None
        for name in ("grad_out", "grad_total")
    )
    outgoing = Outgoing(call, options.wrt)
    d_x, d_weight = (outgoing.of(view, view.shape) for view in (x, weight))
    d_residual = outgoing.of(call.array("residual"), x.shape) if call.has("residual") else None
    if d_out is None or not x.size:
        if d_weight is not None:
            clear(call, d_weight)
        for gradient in (d_x, d_residual):
            if gradient is not None and d_total is not None:
                sum_into(call, d_total, gradient)
        return outgoing.finish()

    operands = x, weight, options.eps, options.offset, d_out, d_total, d_x, d_residual
    if call.program is not None:
        partial = cuda.rms_norm_backward(call.program, *operands, d_weight is not None)
        if partial is not None and d_weight is not None:
            sum_into(call, partial, d_weight)
    elif call.computes:
        cpu.rms_norm_backward(*operands, d_weight)
    return outgoing.finish()


def _residual_forward(arrays: Arrays, options: NormOptions, wrt: tuple[str, ...]) -> tuple[Any, tuple[Array]]:
    result = run(RESIDUAL_NORM, arrays, options)
    return result, result[1:]


def _residual_backward(
    arrays: Arrays, options: NormOptions, wrt: tuple[str, ...], saved: tuple, d_out: Array, d_total: Array
) -> tuple:
    """It reads the total, so torch keeps neither of its terms.

    Autograd then gets one gradient for both, as from an addition, and fits it to the residual itself.
    """
    sources = ["x" if name == "residual" and arrays[name] is None else name for name in wrt]
    needed = tuple(dict.fromkeys(sources))
    operands = {"x": saved[0], "weight": arrays["weight"], "residual": arrays["residual"]}
    operands |= {"grad_out": d_out, "grad_total": d_total}
    gradients = run(RMS_NORM_BACKWARD, operands, options._replace(wrt=needed))
    return tuple(gradients[needed.index(name)] for name in sources)


RMS_NORM_BACKWARD = Op("rms_norm_backward", plan_rms_norm_backward, NormOptions)
RMS_NORM = Op(
    "rms_norm",
    plan_rms_norm,
    NormOptions,
    Gradient(("x", "weight"), backward_by(RMS_NORM_BACKWARD, "grad_out")),
)
RESIDUAL_NORM = Op(
    "residual_norm",
    plan_residual_norm,
    NormOptions,
    Gradient(("x", "weight", "residual"), _residual_backward, _residual_forward, unread=("x", "residual")),
)
