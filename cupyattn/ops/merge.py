"""Merges of attention states: from attention over disjoint sets of keys to attention over their union."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.checks import integer
from ..core.index_checks import check_offsets
from ..core.problem import State
from ..core.views import FLOATS, Shape, View, broadcast_shapes, sum_dtype
from ..cpu import merge as cpu
from ..cuda import merge as cuda
from ..cuda.rows import MAX_COLUMNS
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import backward_by, differentiable
from ..runtime.registry import Autocast, Gradient, NoOptions, Op
from .backward import Outgoing, incoming_gradient
from .summation import clear


class StackOptions(NamedTuple):
    axis: int = 0
    wrt: tuple[str, ...] = ()

    def checked(self) -> StackOptions:
        return self if type(self.axis) is int else self._replace(axis=integer("axis", self.axis))


@differentiable
def merge_state(
    out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, *, out: tuple[Array, Array] | None = None
) -> tuple[Array, Array]:
    """Combine attention over two disjoint sets of keys into attention over both.

    Each call of attention counts its `sinks`, so pass them to only one of the two.

    Parameters
    ----------
    out_a, out_b : array, shape (..., D)
        The outputs of attention: CuPy or NumPy arrays, or torch tensors. Their leading axes broadcast.
    lse_a, lse_b : array, shape (...)
        The natural logs of the softmax sums, in float32 (float64 for float64). Where one is ``-inf`` that
        state is empty, whatever its output holds.
    out : (array, array), optional
        Where the result goes. ``out=(out_a, lse_a)`` merges in place.

    Returns
    -------
    out, lse : array
        The merged state, which can be merged again. Two empty states give 0 and ``-inf``.

    Examples
    --------
    >>> ca.merge_state(np.array([[1.0]]), np.log([1.0]), np.array([[5.0]]), np.log([3.0]))[0]
    array([[4.]])
    """
    arrays = {"out_a": out_a, "lse_a": lse_a, "out_b": out_b, "lse_b": lse_b}
    return run(MERGE_STATE, arrays if out is None else _with_out(arrays, out))


@differentiable
def merge_states(
    outs: Array,
    lses: Array,
    *,
    axis: int = 0,
    offsets: Array | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Combine attention over any number of disjoint sets of keys into attention over all.

    Parameters
    ----------
    outs, lses : array, shapes (..., D) and (...)
        States as in `merge_state`, stacked along `axis`.
    axis : int
        The axis to merge, counted in `lses`.
    offsets : int array or list, shape (N + 1,), optional
        Merge each segment ``offsets[i]:offsets[i + 1]`` of axis 0 by itself. On the GPU, a segment whose
        offsets are out of range gives NaN.
    out : (array, array), optional
        Where the result goes. It must not overlap the inputs.

    Returns
    -------
    out, lse : array
        The merged state, without `axis`, or with `N` entries along it. No states give 0 and ``-inf``.

    Examples
    --------
    >>> outs, lses = np.array([[1.0], [3.0], [8.0]]), np.zeros(3)
    >>> ca.merge_states(outs, lses)[0]
    array([4.])
    >>> ca.merge_states(outs, lses, offsets=[0, 2, 3])[0].ravel()
    array([2., 8.])
    """
    arrays = {"outs": outs, "lses": lses, "offsets": offsets}
    return run(MERGE_STATES, arrays if out is None else _with_out(arrays, out), StackOptions(axis))


def read_state(
    call: Call, out_name: str, lse_name: str, like: View | None = None, any_lse: bool = False
) -> State:
    """With `any_lse`, the log-sum-exp may have any float dtype."""
    out = call.array(out_name, like=like)
    lse = call.array(lse_name, FLOATS if any_lse else (sum_dtype(out.dtype),))
    if out.ndim == 0 or out.shape[-1] > MAX_COLUMNS:
        raise ValueError(
            f"{out_name} has shape {out.shape}, but needs a last axis, of at most 2**30 elements."
        )
    if lse.shape != out.shape[:-1]:
        raise ValueError(
            f"{lse_name} has shape {lse.shape}, but {out_name} of shape {out.shape} needs {out.shape[:-1]}: "
            "one value per row."
        )
    return out, lse


def result_state(call: Call, shape: Shape, dtype: np.dtype) -> State:
    out = call.output("out[0]", shape, dtype, may_be=("out_a", "out_b"))
    return out, call.output("out[1]", shape[:-1], sum_dtype(dtype), may_be=("lse_a", "lse_b"))


def compute_pair(
    call: Call, a: State, b: State, result: State, mask: View | None = None, base2: bool = False
) -> State:
    """The states have one shape. Rows where `mask` is false are not written. In base 2, +inf is empty too."""
    call.compute(cpu.merge_pair, cuda.merge_pair, a, b, result, mask, base2)
    return result


def compute_stack(
    call: Call, stack: State, axis: int, offsets: View | None = None, base2: bool = False
) -> State:
    outs, lses = (view.moveaxis(axis, 0) for view in stack)
    result = result_state(call, _merged_shape(outs, offsets), outs.dtype)
    call.compute(cpu.merge_stack, cuda.merge_stack, (outs, lses), offsets, result, base2)
    return result


def _merged_shape(outs: View, offsets: View | None) -> Shape:
    if offsets is None:
        return outs.shape[1:]
    if offsets.ndim != 1 or offsets.size == 0:
        raise ValueError(f"{offsets.name} has shape {offsets.shape}, but needs (segments + 1,).")
    check_offsets(offsets, outs.shape[0])
    return offsets.size - 1, *outs.shape[1:]


def _with_out(arrays: dict[str, Array], out: Sequence[Array]) -> dict[str, Array]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        got = f"has {len(out)} members" if isinstance(out, (tuple, list)) else f"is {type(out).__name__}"
        raise TypeError(f"out must be a pair of arrays, (out, lse), but {got}.")
    arrays["out[0]"], arrays["out[1]"] = out
    return arrays


def _read_pair(call: Call) -> tuple[State, State, Shape]:
    """The states as given, and the shape of the merged output."""
    out_a, lse_a = read_state(call, "out_a", "lse_a")
    out_b, lse_b = read_state(call, "out_b", "lse_b", like=out_a)
    try:
        shape = broadcast_shapes(out_a.shape, out_b.shape)
    except ValueError:
        shape = None
    if shape is None or out_a.shape[-1] != out_b.shape[-1]:
        raise ValueError(
            f"out_b has shape {out_b.shape}, but out_a has {out_a.shape}. Their last axes must be equal, "
            "and the others must broadcast."
        )
    return (out_a, lse_a), (out_b, lse_b), shape


def _broadcast(state: State, shape: Shape) -> State:
    return state[0].broadcast_to(shape), state[1].broadcast_to(shape[:-1])


def _read_stack(call: Call, axis: int) -> tuple[State, int, View | None]:
    outs, lses = read_state(call, "outs", "lses")
    if not -lses.ndim <= axis < lses.ndim:
        raise ValueError(f"axis is {axis}, but counts in lses, which has shape {lses.shape}.")
    if call.has("offsets") and axis % lses.ndim:
        raise ValueError(
            f"axis is {axis}, but offsets cut axis 0. Move that axis first, which copies nothing."
        )
    offsets = call.indices("offsets") if call.has("offsets") else None
    return (outs, lses), axis % lses.ndim, offsets


def plan_merge_state(call: Call, options: NoOptions) -> State:
    a, b, shape = _read_pair(call)
    return compute_pair(
        call, _broadcast(a, shape), _broadcast(b, shape), result_state(call, shape, a[0].dtype)
    )


def plan_merge_states(call: Call, options: StackOptions) -> State:
    return compute_stack(call, *_read_stack(call, options.axis))


def plan_merge_state_backward(call: Call, options: NoOptions) -> tuple[View, ...]:
    a, b, shape = _read_pair(call)
    incoming, outgoing = _incoming(call, a, shape), Outgoing(call, options.wrt)
    sides = [
        (*_broadcast((out, lse), shape), outgoing.of(out, shape), outgoing.of(lse, shape[:-1]))
        for out, lse in (a, b)
    ]
    call.compute(cpu.pair_backward, cuda.pair_backward, *sides, incoming)
    return outgoing.finish()


def plan_merge_states_backward(call: Call, options: StackOptions) -> tuple[View, ...]:
    stack, axis, offsets = _read_stack(call, options.axis)
    shape = _merged_shape(stack[0].moveaxis(axis, 0), offsets)
    incoming, outgoing = _incoming(call, stack, shape), Outgoing(call, options.wrt)
    gradients = [outgoing.of(view, view.shape) for view in stack]
    if offsets is not None:  # some states may be in no segment
        gradients = [view and clear(call, view) for view in gradients]
    side = tuple(view and view.moveaxis(axis, 0) for view in (*stack, *gradients))
    call.compute(cpu.stack_backward, cuda.stack_backward, side, offsets, incoming)
    return outgoing.finish()


def _incoming(call: Call, like: State, shape: Shape) -> tuple[View | None, ...]:
    expected = ("grad_out", like[0], shape), ("grad_lse", like[1], shape[:-1])
    return tuple(incoming_gradient(call, *member) if call.has(member[0]) else None for member in expected)


MERGE_STATE_BACKWARD = Op("merge_state_backward", plan_merge_state_backward)
MERGE_STATE = Op(
    "merge_state",
    plan_merge_state,
    gradient=Gradient(
        ("out_a", "lse_a", "out_b", "lse_b"), backward_by(MERGE_STATE_BACKWARD, "grad_out", "grad_lse")
    ),
    autocast=Autocast(("out_a", "out_b"), "widest"),
)
MERGE_STATES_BACKWARD = Op("merge_states_backward", plan_merge_states_backward, StackOptions)
MERGE_STATES = Op(
    "merge_states",
    plan_merge_states,
    StackOptions,
    Gradient(("outs", "lses"), backward_by(MERGE_STATES_BACKWARD, "grad_out", "grad_lse")),
)
