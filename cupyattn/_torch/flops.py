"""What `FlopCounterMode` counts for our ops: as for torch's own, the matrix products alone.

Like torch, it takes nothing off for masks. Lengths, offsets and sparse lists count where they have values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import flop_counter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..core.problem import SPARSE_BLOCK
from ..ops.attention.operands import SPARSE_NAMES
from ..ops.attention.options import AttentionOptions
from ..ops.attention.plan import Attention
from ..ops.sequences import Form
from ..runtime.registry import OPS, Arrays
from . import recipes
from .shape_call import ShapeCall

# For each pair of a query and a key: the dot products over the keys' dim, and those over the values'.
_PRODUCTS = {
    "attention": (1, 1),
    "attention_backward": (3, 2),
    "attention_weights": (1, 0),
    "key_mass": (1, 0),
    "flash_attn_kvcache": (1, 1),
}
_formulas: dict[Any, Any] = {}


def register() -> None:
    for name in _PRODUCTS.keys() & OPS.keys():
        _formulas.update({getattr(torch.ops.cupyattn, name + suffix): _count for suffix in ("", "_")})
    flop_counter.flop_registry.update(_formulas)


def tell_active_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the ops were defined."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", mode), flop_counter.FlopCounterMode):
            counter.flop_registry = _formulas | counter.flop_registry


def _count(*arguments: Any, out_val: Any = None) -> int:
    *lists, text = arguments
    recipe = recipes.read(text)
    arrays, options = recipe.arrays([x for tensors in lists for x in tensors]), recipe.options
    if not isinstance(options, AttentionOptions):
        keys: Any = "dense" if arrays.get("page_table") is None else "paged"
        options = options.for_attention(Form(keys, appended=options.appended, kv_len=options.kv_len))
    attention = Attention(ShapeCall(arrays, differentiable=True), options)
    by_keys, by_values = _PRODUCTS[recipe.op.name]
    return (
        2 * _pairs(attention, arrays) * (by_keys * attention.q.shape[-1] + by_values * attention.v.shape[-1])
    )


def _pairs(attention: Attention, arrays: Arrays) -> int:
    """Of a query and a key, over all heads. Packed sequences of unknown lengths count as equally long."""
    batch, sequences = attention.batch, attention.sequences
    queries: Any = batch.q_rows
    keys: Any = batch.capacity
    offsets = [view and _values(arrays[view.name]) for view in (batch.q_offsets, batch.kv_offsets)]
    if batch.q_offsets:
        queries = queries / max(batch.count, 1) if offsets[0] is None else np.diff(offsets[0])
    if offsets[1] is not None:
        keys = np.diff(offsets[1])
    elif attention.form.keys == "packed":
        keys = keys / max(batch.count, 1)
    elif (lengths := _values(arrays.get("kv_lens"))) is not None:
        keys = lengths + batch.appended
    blocks, columns = (_values(arrays.get(name)) for name in SPARSE_NAMES[::2])
    if blocks is not None and columns is not None:
        first_rows = SPARSE_BLOCK * np.arange(blocks.shape[-1])
        rows = np.clip(np.asarray(queries)[..., None, None] - first_rows, 0, SPARSE_BLOCK)
        listed = np.minimum(SPARSE_BLOCK * blocks + columns, np.asarray(keys)[..., None, None])
        return int((np.ones((*sequences, attention.heads, 1), np.int64) * rows * listed).sum())
    if isinstance(pairs := queries * keys, np.ndarray):
        return attention.heads * int(np.broadcast_to(pairs, sequences).sum())
    return torch.sym_int(attention.heads * batch.count * pairs)


def _values(x: Any) -> np.ndarray | None:
    if isinstance(x, torch.Tensor):
        x = None if x.is_meta or is_fake(x) else x.tolist()
    return None if x is None else np.asarray(x, np.int64)
