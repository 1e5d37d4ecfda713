"""Stands in for ``torch.nn.functional.scaled_dot_product_attention``."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any

from ..core.arrays import Array, is_proxy, is_tensor
from ..core.checks import finite, flag
from ..core.environment import loaded
from ..ops.attention.gradients import ATTENTION
from ..ops.attention.options import NO_DROPOUT, AttentionOptions, one_seed
from ..ops.sequences import Form
from .any_kind import as_array, namespace
from .translate import number, run_as

_HEADS_FIRST, _TOKENS_FIRST = Form("dense", layout="hsd"), Form("dense")
_RAGGED = Form("packed", packed=True)
_NAMES = {"q": "query", "k": "key", "v": "value", "bias": "attn_mask", "mask": "attn_mask"}


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`attention` with the signature and the conventions of torch's function of this name.

    It takes CuPy and NumPy arrays too. A query that sees no key gives 0.

    Parameters
    ----------
    query, key, value : array, shapes (..., L, E), (..., S, E) and (..., S, Ev)
        The leading axes broadcast. Jagged nested tensors of shape (B, H, j, E) work too, with no mask.
    attn_mask : array that broadcasts to (..., L, S), optional
        True where a key is visible, or floats to add to the scores, or a ``torch.nn.attention.bias``.
    dropout_p : float
        The share of weights to drop. The pattern follows ``torch.manual_seed``, but is not torch's own.
    is_causal : bool
        Query ``i`` sees the keys up to ``i``, counted from the top left. With `attn_mask`, both apply.
    scale : float, optional
        ``E ** -0.5`` by default.
    enable_gqa : bool
        Let `key` and `value` have fewer heads (axis -3), each shared by a group of neighbouring query heads.

    Returns
    -------
    array, shape (..., L, Ev)

    Examples
    --------
    >>> query, key = np.zeros((2, 1)), np.zeros((3, 1))
    >>> value = np.array([[0.0], [2.0], [7.0]])
    >>> ca.compat.scaled_dot_product_attention(query, key, value, is_causal=True).ravel()
    array([0., 1.])
    """
    if is_proxy(query):
        arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return query.tracer.create_proxy("call_function", scaled_dot_product_attention, arguments, {})
    q, k, v = as_array("query", query), as_array("key", key), as_array("value", value)
    scale, dropout_p = _read("scale", scale), _read("dropout_p", dropout_p)
    rate = NO_DROPOUT if dropout_p is None or dropout_p == 0 else finite("dropout_p", dropout_p)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be from 0 to 1.")
    top_left, bottom_right = flag("is_causal", is_causal), False
    if type(attn_mask).__name__ == "CausalBias":
        bottom_right = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[union-attr]
        top_left, attn_mask = top_left or not bottom_right, None
    options = {"scale": scale, "causal": bottom_right, "dropout": NO_DROPOUT if rate == 1 else rate}
    if getattr(q, "is_nested", False):
        result = _jagged(q, k, v, attn_mask, top_left, options)
    else:
        result = _dense(q, k, v, attn_mask, top_left, flag("enable_gqa", enable_gqa), options)
    return result * 0 if rate == 1 else result


def _read(name: str, value: Any) -> Any:
    """Torch takes a 0-d tensor for a number. A tracer leaves it to the op, which reads it at each run."""
    if isinstance(value, (float, int)) or not hasattr(value, "shape"):  # dynamo fails on a float's hasattr
        return value
    traced = loaded.torch is not None and (
        loaded.torch.compiler.is_compiling() or loaded.torch.jit.is_tracing()
    )
    return value if traced else number(name, value)


def _attend(form: Form, arrays: dict[str, Array], options: dict[str, Any]) -> Array:
    if options["dropout"]:
        arrays["seed"] = one_seed(None, arrays["q"])
    return run_as(_NAMES, ATTENTION, arrays, AttentionOptions(form, **options))


def _dense(
    q: Array, k: Array, v: Array, mask: Any, top_left: bool, gqa: bool, options: dict[str, Any]
) -> Array:
    for name, x in (("query", q), ("key", k), ("value", v)):
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but needs the axes (..., seq, dim).")
    q, k, v = _match_heads(q, k, v, gqa)
    mask = None if mask is None else as_array("attn_mask", mask)
    arrays = {"q": q, "k": k, "v": v}
    if top_left:
        queries, keys = q.shape[-2], k.shape[-2]
        width = mask.shape[-1] if mask is not None and mask.ndim else 1
        unguarded = is_tensor(q) and loaded.torch.jit.is_tracing()  # one trace must serve all lengths
        # No query sees the later keys. Lengths that disagree stay, to be refused.
        if (unguarded or queries < keys) and v.shape[-2] == keys and width in (1, keys):
            arrays["k"], arrays["v"] = k[..., :queries, :], v[..., :queries, :]
            mask = mask if width == 1 else mask[..., :queries]
        if unguarded:
            options["window"] = None, queries - arrays["k"].shape[-2]
        elif queries <= keys:
            options["causal"] = True
        elif not options["causal"]:  # query i is at position i - (queries - keys)
            options["window"] = None, queries - keys
    if mask is not None:
        if "int" in str(mask.dtype):
            raise TypeError(
                f"attn_mask has dtype {mask.dtype}, but must be bool, or floats to add to the scores."
            )
        arrays["mask" if str(mask.dtype).endswith("bool") else "bias"] = mask
    if not _tokens_lie_first(q, k, v):
        return _attend(_HEADS_FIRST, arrays, options)
    if not options["dropout"] and _batch_joins_heads(q, k, v, mask):  # a pattern must not follow strides
        return _attend_as_one_sequence(arrays, options)
    arrays |= {name: arrays[name].transpose(1, 2) for name in "qkv"}
    return _attend(_TOKENS_FIRST, arrays, options).transpose(1, 2)


def _batch_joins_heads(q: Array, k: Array, v: Array, mask: Any) -> bool:
    """Whether the memory is (seq, batch, heads, dim), as in ``nn.MultiheadAttention``."""
    torch = loaded.torch
    if torch.jit.is_tracing() or any(type(x) is not torch.Tensor for x in (q, k, v)):
        return False  # a DTensor would lose the sharding of its heads
    joins = q.shape[0] > 1 and _heads_follow_batch(q) and _heads_follow_batch(k) and _heads_follow_batch(v)
    return joins and (mask is None or _is_shared(mask, q.shape[2], k.shape[2]))


def _heads_follow_batch(x: Array) -> bool:
    return x.stride(0) == x.shape[1] * x.stride(1) and x.stride(0) < x.stride(2)


def _is_shared(mask: Array, queries: int, keys: int) -> bool:
    """Spelled out, since an older dynamo cannot trace `all` or `in` on symbolic sizes."""
    batch, heads, rows, columns = (1, 1, 1, 1, *mask.shape)[-4:]
    fits = (rows == 1 or rows == queries) and (columns == 1 or columns == keys)
    return mask.ndim <= 4 and batch == 1 and heads == 1 and fits


def _attend_as_one_sequence(arrays: dict[str, Array], options: dict[str, Any]) -> Array:
    """The result and the gradients then have that order too, which spares the model four copies."""
    leading = arrays["q"].shape[:2]
    arrays |= {name: arrays[name].permute(2, 0, 1, 3).flatten(1, 2)[None] for name in "qkv"}
    return _attend(_TOKENS_FIRST, arrays, options).squeeze(0).unflatten(1, leading).permute(1, 2, 0, 3)


def _tokens_lie_first(q: Array, k: Array, v: Array) -> bool:
    """Torch's result has the query's order in memory, so a model merges the heads with no copy.

    Shapes that disagree go the other way, so that the error shows them as the caller has them.
    """
    if not (is_tensor(q) and is_tensor(k) and is_tensor(v) and q.ndim == k.ndim == v.ndim == 4):
        return False
    (batch, _, _, dim), keys, values = q.shape, k.shape, v.shape
    agree = batch == keys[0] == values[0] and dim == keys[3] and keys[2] == values[2]
    return agree and 0 < q.stride(1) < q.stride(2)


def _match_heads(q: Array, k: Array, v: Array, gqa: bool) -> tuple[Array, Array, Array]:
    """To torch, axis -3 broadcasts like any other. `attention` shares one key among heads, but no query."""
    heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    if heads == k_heads == v_heads:
        return q, k, v
    if heads == 1 and not gqa:
        heads = v_heads if k_heads == 1 else k_heads
        q = _repeat_heads(q, heads)
    for name, count in (("key", k_heads), ("value", v_heads)):
        if count not in (1, heads) and not (gqa and count and heads % count == 0):
            rule = "a divisor of that" if gqa else "as many or one, or enable_gqa=True"
            raise ValueError(
                f"{name} has {count} heads on axis -3 and query has {heads}, but it needs {rule}."
            )
    if k_heads == v_heads:
        return q, k, v
    common = math.lcm(int(k_heads), int(v_heads))
    return q, _repeat_heads(k, common), _repeat_heads(v, common)


def _repeat_heads(x: Array, heads: int) -> Array:
    """A view if `x` has one head."""
    x = x if x.ndim > 2 else x[None]
    *leading, own, length, dim = x.shape
    copies = heads // own if own else 0
    repeated = namespace(x).broadcast_to(x[..., None, :, :], (*leading, own, copies, length, dim))
    return repeated.reshape(*leading, heads, length, dim)


def _jagged(q: Any, k: Any, v: Any, mask: Any, top_left: bool, options: dict[str, Any]) -> Array:
    import torch

    for name, x in (("query", q), ("key", k), ("value", v)):
        if (
            getattr(x, "layout", None) != torch.jagged
            or x.ndim != 4
            or x._ragged_idx != 2
            or x.lengths() is not None
        ):
            raise TypeError(
                f"{name} must be a jagged tensor of shape (batch, heads, j, dim) with no gaps, since "
                "query is nested."
            )
    if mask is not None:
        raise NotImplementedError("attn_mask cannot be given with nested tensors.")
    if top_left and q.shape[2] != k.shape[2]:
        raise NotImplementedError("is_causal needs a nested query and key that share their offsets.")
    if v.shape[2] != k.shape[2]:
        raise ValueError("value and key are nested, so they must share their offsets.")
    arrays = {name: x.transpose(1, 2).values() for name, x in (("q", q), ("k", k), ("v", v))}
    arrays |= {"q_offsets": q.offsets(), "kv_offsets": k.offsets()}
    options["causal"] |= top_left
    rows = _attend(_RAGGED, arrays, options)
    lengths = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(rows, q.offsets(), **lengths).transpose(1, 2)


class _Patch(contextlib.AbstractContextManager):
    """One use of the patch, which holds until the last open one is closed, in whatever order."""

    _lock = threading.Lock()
    _open: set[_Patch] = set()  # noqa: RUF012
    _torch_had: tuple[Any, bool]

    def __init__(self) -> None:
        import torch

        with self._lock:
            if not self._open:
                functional, mha = torch.nn.functional, torch.backends.mha
                _Patch._torch_had = functional.scaled_dot_product_attention, mha.get_fastpath_enabled()
                self._set(scaled_dot_product_attention, False)
            self._open.add(self)

    def close(self) -> None:
        """Undo the patch. Calling it again does no harm."""
        with self._lock:
            if self._open == {self}:
                self._set(*self._torch_had)
            self._open.discard(self)

    def __exit__(self, *error: object) -> None:
        self.close()

    @staticmethod
    def _set(function: Any, fast_path: bool) -> None:
        import torch

        torch.nn.functional.scaled_dot_product_attention = function
        torch.backends.mha.set_fastpath_enabled(fast_path)


def patch_sdpa() -> _Patch:
    """Make ``torch.nn.functional.scaled_dot_product_attention`` ours, in all threads.

    It also turns off the fused inference path of ``nn.MultiheadAttention`` and ``nn.TransformerEncoder``,
    which bypasses that function. A module that has imported the function by name keeps torch's.

    Returns
    -------
    context manager
        The patch holds from this call until the ``with`` block ends, or until the result's ``close()``.

    Examples
    --------
    >>> import torch
    >>> layer, x = torch.nn.TransformerEncoderLayer(8, 2), torch.randn(5, 3, 8)
    >>> with ca.compat.patch_sdpa():
    ...     layer(x).shape
    torch.Size([5, 3, 8])
    """
    return _Patch()
