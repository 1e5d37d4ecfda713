"""What each function does to its arguments' dtypes under ``torch.autocast``."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .gradients import Arrays, parameter_of

_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)  # as in torch, float64 is left alone
_OWNERS = ("k_cache", "token_table")  # of calls whose keys are a cache, which is never copied
_PROMOTED = {
    "plan_gated": ("gate", "factors"),
    "plan_merge_state": ("out_a", "out_b"),
    "plan_rotary": ("x",),
}


def autocast(planner: str, arrays: Arrays) -> Arrays:
    """Attention runs in the autocast dtype or its cache's. Other functions promote where dtypes differ."""
    leader = next(iter(arrays.values()))
    device = leader.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arrays
    if any(parameter_of(name) == "out" and value is not None for name, value in arrays.items()):
        return arrays
    lower = torch.get_autocast_dtype(device)
    if planner in ("plan_attention", "plan_append"):
        if all(arrays.get(name) is None for name in _OWNERS):
            return _cast(arrays, ("q", "k", "v", "qkv", "kv"), lower)
        cache: Any = arrays.get("k_cache", arrays.get("k"))
        return _cast(
            arrays, ("q",) if "q" in arrays else ("k", "v"), cache.dtype if _eligible(cache) else lower
        )
    if planner == "plan_rms_norm" and _eligible(leader) and _eligible(arrays["weight"]):
        return arrays if arrays["weight"].dtype == leader.dtype else _cast(arrays, ("weight",), torch.float32)
    parameters = _PROMOTED.get(planner, ())
    dtypes = {x.dtype for name, x in arrays.items() if parameter_of(name) in parameters and _eligible(x)}
    return _cast(arrays, parameters, functools.reduce(torch.promote_types, dtypes)) if dtypes else arrays


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _ELIGIBLE


def _cast(arrays: Arrays, parameters: tuple[str, ...], dtype: torch.dtype) -> Arrays:
    return {
        name: x.to(dtype) if parameter_of(name) in parameters and _eligible(x) and x.dtype != dtype else x
        for name, x in arrays.items()
    }
