"""What the stand-ins share: upstream's conventions for options, and upstream's names in errors."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import Array, adopt_argument, is_proxy
from ..core.environment import loaded
from ..ops.attention.mods import run_with_functions
from ..ops.attention.operands import SPARSE_NAMES
from ..ops.attention.options import number_or_array
from ..runtime.dispatch import needs_autograd
from ..runtime.entry import run
from ..runtime.registry import NO_OPTIONS, Arrays, Op, Options
from .any_kind import as_array

FLASH_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "return_lse": "return_softmax_lse",
    "sinks": "s_aux",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "page_table": "block_table",
    "q_offsets": "cu_seqlens_q",
    "kv_offsets": "cu_seqlens_k",
    **{name: name.removeprefix("index.") for name in SPARSE_NAMES},
}
VARLEN_NAMES = {**FLASH_NAMES, "k_cache": "k", "v_cache": "v", "kv_lens": "seqused_k"}


def run_as(
    names: Mapping[str, str], op: Op, arrays: Arrays, options: Options = NO_OPTIONS,
    written: tuple[str, ...] = ("out",), mask_mod: Any = None,
) -> Any:  # fmt: skip
    """`entry.run`, with each of `names` in an error replaced by the name that the caller used.

    A gradient that cannot be given is refused in the backward pass. `written` are the arrays with results.
    """
    torch = loaded.torch
    if torch is None or not torch.compiler.is_dynamo_compiling() or not _lacks_gradient(op, arrays):
        try:
            if mask_mod is not None:
                return run_with_functions(op, dict(arrays), options, None, mask_mod)
            return run(op, arrays, options)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            if not _lacks_gradient(op, arrays):  # asking first would cost each call a microsecond
                rename(names, error)
                raise
    from .forward_only import run_forward_only

    call = functools.partial(run_as, names, op, arrays, options, written, mask_mod)
    return run_forward_only(call, names, arrays, written)


def _lacks_gradient(op: Op, arrays: Arrays) -> bool:
    for_inference = any(arrays.get(name) is not None for name in ("k_cache", "token_table", "out"))
    return (op.gradient is None or for_inference) and needs_autograd(arrays)


def rename(names: Mapping[str, str], error: Exception) -> None:
    error.args = (re.sub(r"\w+(?:\.\w+)?", lambda word: names.get(word[0], word[0]), str(error)),)


def number(name: str, value: Any) -> Any:
    """Upstream reads an array of one element where it wants a number. One on a GPU is waited for."""
    if not hasattr(value, "shape"):
        return value
    if needs_autograd({name: value}):
        raise NotImplementedError(
            f"{name} requires a gradient, but is read as a number. Pass {name}.detach()."
        )
    if any(length != 1 for length in value.shape):
        raise TypeError(f"{name} must be a number, but is an array of shape {tuple(value.shape)}.")
    return as_array(name, value).item() if not isinstance(value, np.generic) else value.item()


def _is_unknown(value: Any) -> bool:
    """Whether it is a NumPy scalar under torch's compiler. The op reads that each time it runs."""
    compiling = loaded.torch is not None and loaded.torch.compiler.is_dynamo_compiling()
    return compiling and isinstance(value, np.ndarray) and value.ndim == 0


def score_options(softmax_scale: Any, softcap: Any, causal: Any, window_size: Any) -> dict[str, Any]:
    """Fields of `AttentionOptions`. Upstream turns the cap off with 0, and opens a side with -1."""
    if softmax_scale is not None and type(softmax_scale) is not float and not _is_unknown(softmax_scale):
        softmax_scale = number("softmax_scale", softmax_scale)
    if type(softcap) is not float:
        softcap = number("softcap", softcap)
    if type(causal) is not bool:
        causal = number("causal", causal)
    try:
        softcap = None if softcap is None or softcap <= 0 else softcap
    except TypeError:
        raise TypeError(f"softcap must be a number, but is {type(softcap).__name__}.") from None
    try:
        left, right = (-1, -1) if window_size is None else window_size
        if type(left) is not int or type(right) is not int:
            left, right = (-1 if n is None else operator.index(number("", n)) for n in (left, right))
        window = (None if left < 0 else left, None if right < 0 else right)
    except (TypeError, ValueError):
        raise TypeError(f"window_size is {window_size!r}, but must be two integers (left, right).") from None
    return {"scale": softmax_scale, "softcap": softcap, "causal": causal, "window": window}


def descales(
    q: Array,
    k: Array,
    q_descale: Any,
    k_descale: Any,
    v_descale: Any,
    arrays: Arrays,
    options: dict[str, Any],
) -> None:
    """Adds them to `arrays` or `options`. Servers pass them whatever the dtype, but only float8 has any."""
    if getattr(getattr(k, "dtype", None), "itemsize", None) != 1:
        return
    if getattr(getattr(q, "dtype", None), "itemsize", None) == 1:
        options["q_scale"] = number_or_array(arrays, "q_scale", q_descale)
    options["k_scale"] = number_or_array(arrays, "k_scale", k_descale)
    options["v_scale"] = number_or_array(arrays, "v_scale", v_descale)


def refuse(**arguments: Any) -> None:
    """Raise if any of these is not None."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise NotImplementedError(f"cupyattn does not support {' or '.join(given)}. Leave it at its default.")


def shape_of(name: str, array: Array, *axes: str) -> tuple[int, ...]:
    """The shape of an argument that is about to be sliced, which must have these axes."""
    if not hasattr(array, "shape"):
        array = as_array(name, array)
    if not isinstance(array.shape, tuple) and is_proxy(array):
        raise TypeError(f"{name} has no shape under torch.fx.symbolic_trace. Use torch.export.")
    if len(array.shape) != len(axes):
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but needs the axes ({', '.join(axes)}).")
    return array.shape


def grouped_heads(qkv: Array, num_heads_q: int | None) -> tuple[slice, slice, slice] | None:
    """Where Q, K and V lie on the third axis, or None if that axis has just those three."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        return None
    if qkv.ndim == 4 and num_heads_q and qkv.shape[2] > num_heads_q > 0 == (qkv.shape[2] - num_heads_q) % 2:
        end = (qkv.shape[2] + num_heads_q) // 2
        return slice(num_heads_q), slice(num_heads_q, end), slice(end, None)
    raise ValueError(
        f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}, but qkv needs "
        "(batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, dim)."
    )


def as_indices(name: str, values: Any) -> Any:
    """A list as a NumPy array, so that it has a shape. Anything else stays as it is."""
    if not isinstance(values, (list, tuple)):
        return values
    try:
        array = np.array(values)
    except ValueError as error:
        raise ValueError(f"{name} must be an array or a rectangular list of numbers: {error}") from None
    return array if array.size else array.astype(np.int64)


def nothing_like(name: str, array: Array, dtype: Any = None) -> Array:
    """An array of size 0, of the same kind and on the same device."""
    if dtype is None and hasattr(array, "new_empty"):  # which torch's compiler can trace
        return array.new_empty(0)
    library, array = adopt_argument(name, as_indices(name, array))
    layout = library.layout(name, array)
    return library.allocator((0,), dtype or layout.dtype, layout.device)()
