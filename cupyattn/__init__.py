"""The attention primitives of language models, as NumPy-style functions on CuPy arrays."""

import importlib
from typing import TYPE_CHECKING

from . import _released, compat
from .ops.activations import geglu, swiglu
from .ops.attention.functions import (
    attention,
    paged_attention,
    sparse_attention,
    token_attention,
    varlen_attention,
)
from .ops.attention.weights import attention_weights, key_mass
from .ops.cache import append_kv
from .ops.merge import merge_state, merge_states
from .ops.norm import rms_norm
from .ops.precompile import precompile
from .ops.rotary import rotary, rotary_table
from .ops.sparse.functions import SparseIndex, block_mask_to_index, lines_to_index, vertical_slash_index
from .runtime.dispatch import checked
from .runtime.gradients import vjp
from .runtime.graphs import capture
from .runtime.interop import from_torch, to_torch

__version__ = "0.2.0"

__all__ = [
    "SparseIndex",
    "append_kv",
    "attention",
    "attention_weights",
    "block_mask_to_index",
    "capture",
    "checked",
    "compat",
    "from_torch",
    "geglu",
    "key_mass",
    "lines_to_index",
    "merge_state",
    "merge_states",
    "paged_attention",
    "precompile",
    "rms_norm",
    "rotary",
    "rotary_table",
    "sparse_attention",
    "swiglu",
    "to_torch",
    "token_attention",
    "varlen_attention",
    "vertical_slash_index",
    "vjp",
]

_released.alias_moved_modules()

if TYPE_CHECKING:
    from . import distributed as distributed
else:

    def __getattr__(name: str) -> object:
        if name == "distributed":  # on first use, because it imports torch
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
