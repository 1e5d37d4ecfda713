"""Turns transformers' description of a mask into options of `attention`, once for all layers.

To a model, the result is eager attention's additive mask, so one that edits it or applies it by itself stays
right. The options travel on it as a `Pattern`, and hold for as long as its elements cannot have changed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import get_current_node
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from .transformers_packing import Options, PositionReader, Samples, can_be_read, samples_of_mask_function


@dataclass
class Pattern:
    options: Options
    visible: Callable[[], torch.Tensor]
    samples: Samples
    reader: PositionReader | None  # if the positions may yet show that samples are packed
    elements: torch.Tensor | None = None


class LazyMask(torch.Tensor):
    """Has a shape but no memory. Any operation on it acts on its elements, which the first one computes."""

    pattern: Pattern
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, pattern: Pattern, shape: Any, dtype: torch.dtype, device: Any) -> LazyMask:
        mask = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.pattern = pattern
        return mask

    def elements(self) -> torch.Tensor:
        if self.pattern.elements is None:
            self.pattern.elements = _additive(self.pattern.visible(), self.dtype)
        return self.pattern.elements

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # as checkpointing does
            return cls.of(args[0].pattern, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(cls, cls.elements, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_elements(name: str) -> Callable[..., Any]:
    return lambda mask, *args, **kwargs: getattr(mask.elements(), name)(*args, **kwargs)


# These reach a tensor's memory without any operation being dispatched.
for _name in (
    "numpy",
    "tolist",
    "data_ptr",
    "untyped_storage",
    "__dlpack__",
    "__deepcopy__",
    "__reduce_ex__",
):
    setattr(LazyMask, _name, _on_elements(_name))


# The compiler runs the next two functions on its fake tensors, which count edits in place as real ones do.
# So it learns of an edit while it traces. A mask that enters its graph from outside counts as edited.
@torch.compiler.allow_in_graph
def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # whose tensors count nothing
        mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    mask.masked_fill_(visible, 0)
    mask.first_version = mask._version  # type: ignore[attr-defined]
    return mask


@torch.compiler.allow_in_graph
def _empty_if_edited(mask: torch.Tensor) -> torch.Tensor:
    """The answer is a size, which the compiler can branch on."""
    same_count = hasattr(mask, "first_version") and mask.first_version == mask._version
    return mask.new_empty(int(same_count and not _assigned_uncounted(mask)))


def _assigned_uncounted(mask: torch.Tensor) -> bool:
    """An older compiler puts `mask[index] = number` in its graph, but does not run it on the fake tensor."""
    if get_current_node() is None or torch.__version__ >= "2.12":  # the second test is slow
        return False
    output: Any = InstructionTranslator.current_tx().output
    finished = [x for x in output.nn_modules.values() if isinstance(x, torch.fx.GraphModule)]
    for part in (*output.tracers, *finished):  # a checkpointed layer has a graph of its own
        for node in part.graph.find_nodes(op="call_function", target=operator.setitem):
            x = node.args[0].meta.get("example_value")
            if torch.is_tensor(x) and torch._C._has_storage(x) and torch._C._is_alias_of(x, mask):  # type: ignore[attr-defined]
                return True
    return False


def mask_options(mask: torch.Tensor, q_len: int, kv_len: int) -> Options:
    """For any 4-D mask."""
    pattern = getattr(mask, "pattern", None)
    if pattern is None:
        return {"mask" if mask.dtype == torch.bool else "bias": mask}
    lazy = isinstance(mask, LazyMask)
    intact = pattern.elements is None if lazy else _empty_if_edited(mask).shape[0] == 1
    # Some models make one row of a mask, and broadcast it over their queries.
    by_position = "causal" in pattern.options or "mask_mod" in pattern.options
    fits = mask.shape[3] == kv_len and (mask.shape[2] == q_len or not by_position)
    if intact and fits:
        return dict(pattern.options)
    options = {"bias": mask.elements() if isinstance(mask, LazyMask) else mask}
    if fits and q_len == 1:  # most of a static cache may be unfilled
        options["kv_lens"] = _lengths(options["bias"][:, 0, 0] != torch.finfo(mask.dtype).min)
    return options


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **description: Any,
) -> torch.Tensor | None:
    """Takes the arguments of transformers' `sdpa_mask`. As eager's, it is None only if all keys are seen."""
    description |= {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "device": device}
    for name in ("q_offset", "attention_mask"):  # which may change in place before the elements are computed
        if isinstance(description.get(name), torch.Tensor):
            description[name] = description[name].clone()
    in_full = description | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = functools.partial(sdpa_mask, **in_full)

    options, samples, reader = _by_rule(**description), Samples(), None
    if options is not None and not options:  # torch 2.11's compiler fails on None == {}
        return None
    if options is not None:
        unpadded = description.get("attention_mask") is None
        reader = PositionReader() if unpadded and options.get("causal") and q_length == kv_length else None
    elif packed := samples_of_mask_function(**description):
        options, samples = packed
        visible = functools.partial(sdpa_mask, **in_full | {"mask_function": samples.mask_function(options)})
    elif torch.compiler.is_compiling() and q_length == kv_length and _is_self_contained(**description):
        options = {"mask_mod": description["mask_function"]}  # the compiler lets nobody look inside it

    # A step on a static cache is about to enter compiled code, which wants plain tensors. It is one row.
    plain = torch.compiler.is_compiling() or (options is None and q_length == 1)
    if options is None:
        dense = visible()  # now, because a user's function may read anything, and needs torch.vmap
        options = _by_length(dense[:, 0, 0]) if q_length == 1 else {"mask": dense}
        visible = functools.partial(torch.Tensor.detach, dense)
    pattern = Pattern(options, visible, samples, reader)
    if not plain:
        return LazyMask.of(pattern, (batch_size, 1, q_length, kv_length), dtype, device)
    mask = _additive(visible(), dtype)
    mask.pattern = pattern
    return mask


def _by_rule(
    batch_size: int,
    q_length: int,
    kv_length: int,
    device: torch.device | str,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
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
    if local_size is None and mask_function is not (
        causal_mask_function if causal else bidirectional_mask_function
    ):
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


def _is_self_contained(
    mask_function: Any = None, q_offset: Any = 0, kv_offset: int = 0, attention_mask: Any = None,
    use_vmap: bool = False, **ignored: Any,
) -> bool:  # fmt: skip
    """Whether one of transformers' own functions says it all, as for packed samples. A user's needs vmap."""
    starts_at_0 = not isinstance(q_offset, torch.Tensor) and q_offset == kv_offset == 0
    return mask_function is not None and starts_at_0 and attention_mask is None and not use_vmap


def _by_length(keys: torch.Tensor) -> Options:
    """For queries that all see the same `keys`, of shape (batch, kv_length)."""
    lengths = _lengths(keys)
    if _surely(keys.sum(-1) == lengths):
        return {"kv_lens": lengths}
    return {"kv_lens": lengths, "mask": keys[:, None, None]}


def _lengths(keys: torch.Tensor) -> torch.Tensor:
    return (keys * torch.arange(1, keys.shape[1] + 1, device=keys.device)).amax(-1)


def _surely(conditions: torch.Tensor) -> bool:
    """Waits for the device. False if the values cannot be read."""
    return can_be_read(conditions) and bool(conditions.all())
