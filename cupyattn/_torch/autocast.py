"""Applies an op's `Autocast` rule under ``torch.autocast``."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..runtime.registry import Arrays, Op, parameter_of

_ELIGIBLE = (torch.float16, torch.bfloat16, torch.float32)  # as in torch, float64 is left alone
_OWNERS = ("k_cache", "page_table", "token_table")  # of calls whose keys are a cache, which is never copied


def autocast(op: Op, arrays: Arrays) -> Arrays:
    leader = next(iter(arrays.values()))
    device = leader.device.type
    if op.autocast is None or device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arrays
    if any(parameter_of(name) == "out" and value is not None for name, value in arrays.items()):
        return arrays
    parameters, dtype = op.autocast
    if dtype == "lower":
        lower = torch.get_autocast_dtype(device)
        if all(arrays.get(name) is None for name in _OWNERS):
            return _cast(arrays, parameters, lower)
        cache: Any = arrays.get("k_cache", arrays.get("k"))
        new = parameters if "k_cache" in arrays else ("q",)  # with no k_cache, k and v are the cache
        return _cast(arrays, new, cache.dtype if _eligible(cache) else lower)
    dtypes = {x.dtype for name, x in arrays.items() if parameter_of(name) in parameters and _eligible(x)}
    return _cast(arrays, parameters, functools.reduce(torch.promote_types, dtypes)) if dtypes else arrays


def _eligible(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _ELIGIBLE


def _cast(arrays: Arrays, parameters: tuple[str, ...], dtype: torch.dtype) -> Arrays:
    return {
        name: x.to(dtype) if parameter_of(name) in parameters and _eligible(x) and x.dtype != dtype else x
        for name, x in arrays.items()
    }
