"""What the stand-ins share: upstream's conventions for options, and upstream's names in errors."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import Array, adopt
from ..ops.attention.operands import SPARSE_NAMES
from ..runtime.entry import run
from ..runtime.registry import NO_OPTIONS, Arrays, Op, Options

FLASH_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "return_lse": "return_softmax_lse",
    "sinks": "s_aux",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "page_table": "block_table",
    "q_offsets": "cu_seqlens_q",
    "kv_offsets": "cu_seqlens_k",
    **{name: name.removeprefix("index.") for name in SPARSE_NAMES},
}
VARLEN_NAMES = {**FLASH_NAMES, "k_cache": "k", "v_cache": "v", "kv_lens": "seqused_k"}


def run_as(names: Mapping[str, str], op: Op, arrays: Arrays, options: Options = NO_OPTIONS) -> Any:
    """`entry.run`, with each of `names` in an error replaced by the name that the caller used."""
    try:
        return run(op, arrays, options)
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        error.args = (re.sub(r"\w+(?:\.\w+)?", lambda word: names.get(word[0], word[0]), str(error)),)
        raise


def score_options(softmax_scale: Any, softcap: Any, causal: Any, window_size: Any) -> dict[str, Any]:
    """Fields of `AttentionOptions`. Upstream turns the cap off with 0, and opens a side with -1."""
    try:
        softcap = None if softcap is None or softcap <= 0 else softcap
    except TypeError:
        raise TypeError(f"softcap must be a number, but is {type(softcap).__name__}.") from None
    try:
        left, right = (-1, -1) if window_size is None else window_size
        left, right = operator.index(left), operator.index(right)  # upstream takes tensors too
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}, but must be two integers (left, right).") from None
    return {"scale": softmax_scale, "softcap": softcap, "causal": causal, "window": window}


def refuse(**arguments: Any) -> None:
    """Raise if any of these is not None."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise NotImplementedError(f"cupyattn does not support {' or '.join(given)}. Leave it at its default.")


def shape_of(name: str, array: Array, *axes: str) -> tuple[int, ...]:
    """The shape of an argument that is about to be sliced, which must have these axes."""
    if not hasattr(array, "shape"):
        raise TypeError(f"{name} must be a CuPy, NumPy or torch array, but is {type(array).__name__}.")
    if len(array.shape) != len(axes):
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but needs the axes ({', '.join(axes)}).")
    return array.shape


def as_indices(name: str, values: Any) -> Any:
    """A list as a NumPy array, so that it has a shape. Anything else stays as it is."""
    if not isinstance(values, list | tuple):
        return values
    try:
        return np.array(values)
    except ValueError as error:
        raise ValueError(f"{name} must be an array or a rectangular list of numbers: {error}") from None


def nothing_like(name: str, array: Array, dtype: Any = None) -> Array:
    """An array of size 0, of the same kind and on the same device."""
    if dtype is None and hasattr(array, "new_empty"):  # which torch's compiler can trace
        return array.new_empty(0)
    library, array = adopt(array)
    if library is None:
        raise TypeError(f"{name} must be a CuPy, NumPy or torch array, but is {type(array).__name__}.")
    layout = library.layout(name, array)
    return library.allocator((0,), dtype or layout.dtype, layout.device)()
