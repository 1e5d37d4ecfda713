"""Turns transformers' description of a mask into options of `attention`, once for all layers.

To a model, the result is eager attention's additive mask, so one that edits it or applies it by itself stays
right. The options travel on it as an attribute, and its elements are computed only if something reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

Options = dict[str, Any]

_IN_FULL = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class LazyMask(torch.Tensor):
    """Has a shape but no memory. Any operation on it acts on what `build` returns."""

    build: Callable[[], torch.Tensor]
    options: Options
    built: torch.Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, build: Callable[[], torch.Tensor], options: Options, shape: Any, **kind: Any) -> LazyMask:
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, **kind)
        mask.build, mask.options = build, options
        return mask

    def elements(self) -> torch.Tensor:
        if self.built is None:
            self.built = self.build().contiguous()
        return self.built

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and (mask := args[0]).built is None:  # checkpointing
            return cls.of(mask.elements, mask.options, mask.shape, dtype=mask.dtype, device=mask.device)
        args, kwargs = tree_map_only(cls, cls.elements, (args, kwargs or {}))
        return function(*args, **kwargs)


def mask_options(mask: torch.Tensor) -> Options:
    """For any 4-D mask. One of ours whose elements were asked for may have been changed."""
    if isinstance(mask, LazyMask) and mask.built is not None:
        return {"bias": mask.built}
    if hasattr(mask, "options"):
        return dict(mask.options)
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **pattern: Any,
) -> torch.Tensor | None:
    """Takes the arguments of transformers' `sdpa_mask`."""
    pattern |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device}
    if isinstance(pattern.get("q_offset"), torch.Tensor):  # a static cache will advance it in place
        pattern["q_offset"] = pattern["q_offset"].clone()
    options = _by_rule(**pattern)
    if options == {}:
        return None
    # A step on a static cache is about to enter compiled code, which wants plain tensors. It is one row.
    plain = torch.compiler.is_compiling() or (options is None and q_length == 1)
    if options is None:
        visible = sdpa_mask(**pattern | _IN_FULL)
        options = _by_length(visible[:, 0, 0]) if q_length == 1 else {"mask": visible}
    build = functools.partial(eager_mask, dtype=dtype, **pattern | _IN_FULL)
    if not plain:
        return LazyMask.of(build, options, (batch_size, 1, q_length, kv_length), dtype=dtype, device=device)
    mask = build().contiguous()
    mask.options = options
    return mask


def _by_rule(
    batch_size: int,
    q_length: int,
    kv_length: int,
    device: torch.device | str,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    **ignored: Any,
) -> Options | None:
    """None unless the mask is only causality, a window and padding, which is what allowing a skip says."""
    causal = allow_is_causal_skip
    if not causal and not allow_is_bidirectional_skip:
        return None
    keys = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    keys = None if keys is None else keys[:, kv_offset : kv_offset + kv_length].bool()
    if not causal and local_size is None:
        return {} if keys is None or _surely(keys) else _by_length(keys)

    options: Options = {"causal": causal}
    if local_size is not None:
        window, chunk = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        if local_size != window or local_size == chunk:
            return None
        options["window"] = (local_size - 1, 0) if causal else (local_size, local_size)

    # Our positions count back from a sequence's end, so that must be the last query's own key.
    end = q_offset + q_length - kv_offset
    if isinstance(end, torch.Tensor) or end != kv_length:
        if not causal or (not isinstance(end, torch.Tensor) and end > kv_length):
            return None
        options["kv_lens"] = torch.zeros(batch_size, dtype=torch.int64, device=device) + end
    if keys is not None and not _surely(keys | (torch.arange(kv_length, device=device) >= end)):
        options["mask"] = keys[:, None, None]
    return options


def _by_length(keys: torch.Tensor) -> Options:
    """For queries that all see the same `keys`, of shape (batch, kv_length)."""
    lengths = (keys * torch.arange(1, keys.shape[1] + 1, device=keys.device)).amax(-1)
    if _surely(keys.sum(-1) == lengths):
        return {"kv_lens": lengths}
    return {"kv_lens": lengths, "mask": keys[:, None, None]}


def _surely(conditions: torch.Tensor) -> bool:
    """Waits for the device, unless a graph is being traced or captured."""
    return not is_tracing(conditions) and bool(conditions.all())
