"""FlashInfer's merges. Here `s` is a log-sum-exp in base 2, and both infinities mark an empty state."""

from __future__ import annotations

from ...core.arrays import Array
from ...core.views import View
from ...ops.merge import State, compute_pair, compute_stack, read_state, result_state
from ...ops.sequences import expect_axes
from ...runtime.call import Call
from ...runtime.registry import NO_OPTIONS, Autocast, NoOptions, Op
from ..translate import run_as

_ROWS = ("tokens", "heads", "dim")


def merge_state(v_a: Array, s_a: Array, v_b: Array, s_b: Array) -> tuple[Array, Array]:
    """Merge two states with `v` of shape (T, H, D) and `s` of shape (T, H) into a new ``(v, s)``."""
    return run_as({}, _PAIR, {"v_a": v_a, "s_a": s_a, "v_b": v_b, "s_b": s_b})


def merge_state_in_place(
    v: Array, s: Array, v_other: Array, s_other: Array, mask: Array | None = None
) -> None:
    """Merge the other state into `v` and `s`, except for tokens where the bool `mask` (T,) is false."""
    arrays = {"v": v, "s": s, "v_other": v_other, "s_other": s_other, "mask": mask}
    run_as({}, _IN_PLACE, arrays, NO_OPTIONS, written=("v", "s"))


def merge_states(v: Array, s: Array) -> tuple[Array, Array]:
    """Merge `v` (T, N, H, D) and `s` (T, N, H) over their `N` states."""
    return run_as({}, _STACK, {"v": v, "s": s})


def variable_length_merge_states(v: Array, s: Array, indptr: Array) -> tuple[Array, Array]:
    """Row ``t`` of the result merges ``indptr[t]:indptr[t + 1]`` of `v` (M, H, D) and `s` (M, H)."""
    return run_as({}, _SEGMENTS, {"v": v, "s": s, "indptr": indptr})


def _read_other(call: Call, v_name: str, s_name: str, first: View) -> State:
    expect_axes(first, *_ROWS)
    v, s = read_state(call, v_name, s_name, like=first, any_lse=True)
    if v.shape != first.shape:
        raise ValueError(f"{v_name} has shape {v.shape}, but must have {first.name}'s shape, {first.shape}.")
    return v, s


def _plan_pair(call: Call, options: NoOptions) -> State:
    v, s = read_state(call, "v_a", "s_a", any_lse=True)
    other = _read_other(call, "v_b", "s_b", v)
    return compute_pair(call, (v, s), other, result_state(call, v.shape, v.dtype), base2=True)


def _plan_in_place(call: Call, options: NoOptions) -> None:
    v, s = read_state(call, "v", "s")
    other, mask = _read_other(call, "v_other", "s_other", v), None
    if call.has("mask"):
        mask = call.mask("mask")
        if mask.shape != s.shape[:1]:
            raise ValueError(f"mask has shape {mask.shape}, but needs {s.shape[:1]}: one flag per token.")
        mask = mask.expand_dims(1).broadcast_to(s.shape)
    result = call.writes(v, may_be=("v_other",)), call.writes(s, may_be=("s_other",))
    compute_pair(call, (v, s), other, result, mask, base2=True)


def _plan_stack(call: Call, options: NoOptions) -> State:
    v, s = read_state(call, "v", "s", any_lse=True)
    expect_axes(v, "tokens", "states", "heads", "dim")
    return compute_stack(call, (v, s), 1, base2=True)


def _plan_segments(call: Call, options: NoOptions) -> State:
    v, s = read_state(call, "v", "s", any_lse=True)
    expect_axes(v, "states", "heads", "dim")
    return compute_stack(call, (v, s), 0, call.indices("indptr"), base2=True)


_PAIR = Op("flashinfer_merge_state", _plan_pair, autocast=Autocast(("v_a", "v_b"), "widest"))
_IN_PLACE = Op("flashinfer_merge_state_in_place", _plan_in_place)
_STACK = Op("flashinfer_merge_states", _plan_stack)
_SEGMENTS = Op("flashinfer_merge_segments", _plan_segments)
