"""Refuses the options, tensors and tracers that a function over several ranks cannot honour."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..core.arrays import Array, is_proxy, torch_library


def refuse_options(function: str, options: dict[str, Any], known: tuple[str, ...], reason: str) -> None:
    """A known option may be given if it is switched off."""
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.")
        if value is not None and (name not in ("causal", "dropout") or value):
            raise ValueError(f"{function} was given {name}, which {reason}.")


def refuse_tracers(function: str, name: str, array: Array, transforms: bool = True) -> None:
    """They would not see the transfers, or not wait for them. `transforms` refuses `torch.func` as well."""
    library = torch_library()
    if (
        (transforms and library.transforms())
        or library.traces()
        or get_proxy_mode()
        or is_proxy(array)
        or isinstance(array, FakeTensor)
    ):
        raise NotImplementedError(
            f"{name} is being traced or transformed by torch, which cannot follow the transfers of "
            f"{function}. torch.compile without fullgraph=True leaves it out of the graph."
        )


def sendable(name: str, array: Array) -> Array:
    """A tensor as one that has its values in its own memory. Anything else stays as it is."""
    library = torch_library()
    if not isinstance(array, torch.Tensor) or library.is_plain(array):
        return array
    if isinstance(array, AsyncCollectiveTensor):
        return array.clone() if array.requires_grad else array.wait()
    if library.is_plain(library.bare(array := array.resolve_neg())):
        return array.as_subclass(torch.Tensor)
    raise TypeError(
        f"{name} must be a plain strided tensor with memory of its own, to be sent between ranks, but is "
        f"a {type(array).__name__} on {array.device}. For a DTensor, pass {name}.to_local()."
    )
