"""Stands in for ``flash_attn.layers.rotary``. Every function is differentiable in what it rotates."""

from __future__ import annotations

import numbers
from typing import Any

from ....core.arrays import Array
from ....ops.rotary import rotary
from ....runtime.dispatch import needs_autograd
from ....runtime.gradients import differentiable
from ...any_kind import as_array, beside, indices_beside, namespace
from ...translate import grouped_heads, rename, shape_of

__all__ = [
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

Part = tuple[Any, Array, Array]  # an index on the third axis, and the cos and sin for what it picks


def __getattr__(name: str) -> Any:
    if name == "RotaryEmbedding":  # on first use, because it imports torch
        from .rotary_module import RotaryEmbedding

        return RotaryEmbedding
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@differentiable
def apply_rotary_emb(
    x: Array, cos: Array, sin: Array, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Array = 0, cu_seqlens: Array = None, max_seqlen: int | None = None,
) -> Array:  # fmt: skip
    """Token i of sequence b takes row ``seqlen_offsets[b] + i`` of the tables.

    `x` is (B, S, H, D), or with `cu_seqlens` (T, H, D).
    """
    x = as_array("x", x)
    shape_of("x", x, *(("batch", "seq") if cu_seqlens is None else ("tokens",)), "heads", "dim")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    if inplace and needs_autograd({"x": x}):
        return _overwrite(x, _rotate("x", x, cos, sin, positions, interleaved))
    return _rotate("x", x, cos, sin, positions, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Array, cos: Array, sin: Array, cos_k: Array = None, sin_k: Array = None, interleaved: bool = False,
    seqlen_offsets: int | Array = 0, num_heads_q: int | None = None,
) -> Array:  # fmt: skip
    """Rotates Q and K in place. `qkv` is (B, S, 3, H, D), or (B, S, num_heads_q + 2 * Hk, D)."""
    qkv = as_array("qkv", qkv)
    heads = grouped_heads(qkv, num_heads_q)
    q, k = (0, 1) if heads is None else heads[:2]
    parts = [(q, cos, sin), (k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)]
    return _rotate_parts("qkv", qkv, parts, seqlen_offsets, interleaved)


def apply_rotary_emb_kv_(
    kv: Array, cos: Array, sin: Array, interleaved: bool = False, seqlen_offsets: int | Array = 0
) -> Array:
    """Rotates K in place. `kv` is (B, S, 2, H, D)."""
    kv = as_array("kv", kv)
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}, but needs (batch, seq, 2, heads, dim).")
    return _rotate_parts("kv", kv, [(0, cos, sin)], seqlen_offsets, interleaved)


@differentiable
def apply_rotary_emb_torch(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """`cupyattn.rotary`, with tables of shape (S, r / 2) or (B, S, r / 2)."""
    return rotary(x, cos, sin, interleaved=interleaved)


def rotate_half(x: Array, interleaved: bool = False) -> Array:
    """Turns each pair ``(a, b)`` into ``(-b, a)``."""
    x = as_array("x", x)
    if interleaved:
        return namespace(x).stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return namespace(x).concatenate((-x[..., half:], x[..., :half]), -1)


def _positions(x: Array, offsets: Any, cu_seqlens: Any) -> Any:
    """Each token's row of the tables, or a slice of them that serves every sequence."""
    shared = isinstance(offsets, numbers.Integral)
    if cu_seqlens is None and shared:
        return slice(offsets, offsets + x.shape[1])
    totals = None if cu_seqlens is None else indices_beside(x, "cu_seqlens", cu_seqlens, "batch + 1")
    count = x.shape[0] if totals is None else totals.shape[0] - 1
    if not shared:
        offsets = offsets[None] if getattr(offsets, "ndim", 1) == 0 else offsets
        offsets = indices_beside(x, "seqlen_offsets", offsets, "batch")
        if offsets.shape[0] not in (1, count):
            raise ValueError(
                f"seqlen_offsets has {offsets.shape[0]} entries, but there are {count} sequences."
            )
    if totals is None:
        return offsets[:, None] + beside(x, "arange", x.shape[1])
    tokens = beside(x, "arange", x.shape[0])
    if count < 1:
        return tokens * 0
    sequence = namespace(x).searchsorted(totals[1:-1], tokens, side="right")
    return (tokens - (totals[:-1] - offsets)[sequence]) * (tokens < totals[-1])  # others stay as they are


def _rotate(
    name: str, x: Any, cos: Array, sin: Array, positions: Any, interleaved: bool, inplace: bool = False
) -> Any:
    rows = min(shape_of(label, t, "positions", "pairs")[0] for label, t in (("cos", cos), ("sin", sin)))
    if isinstance(positions, slice):
        if positions.start < 0 or positions.stop > rows:
            raise IndexError(
                f"cos and sin have {rows} rows, but with seqlen_offsets of {positions.start}, {name} needs "
                f"those from {positions.start} to {positions.stop - 1}."
            )
        cos, sin, positions = as_array("cos", cos)[positions], as_array("sin", sin)[positions], None
    try:
        return rotary(x, cos, sin, positions=positions, interleaved=interleaved, out=x if inplace else None)
    except (TypeError, ValueError, IndexError) as error:
        rename({"x": name, "positions": "(seqlen_offsets + i)"}, error)
        raise


def _rotate_parts(name: str, packed: Array, parts: list[Part], offsets: Any, interleaved: bool) -> Array:
    positions = _positions(packed, offsets, None)
    if needs_autograd({name: packed}):
        result = packed.clone()
        for index, cos, sin in parts:
            result[:, :, index] = _rotate(name, packed[:, :, index], cos, sin, positions, interleaved)
        return _overwrite(packed, result)
    if all(cos is parts[0][1] and sin is parts[0][2] for _, cos, sin in parts):
        members = tuple(packed[:, :, index] for index, _, _ in parts)
        _rotate(name, members, *parts[0][1:], positions, interleaved, inplace=True)
    else:  # nothing is written until both pairs of tables have been checked
        rotated = [_rotate(name, packed[:, :, i], cos, sin, positions, interleaved) for i, cos, sin in parts]
        for (index, _, _), values in zip(parts, rotated, strict=True):
            packed[:, :, index] = values
    return packed


def _overwrite(x: Array, result: Array) -> Array:
    """Puts a result that requires a gradient in the place of `x`."""
    try:
        return x.copy_(result)
    except RuntimeError:  # autograd cannot follow a write to a leaf, or to a view from `unbind` or `split`
        x.data.copy_(result.detach())
        return result
