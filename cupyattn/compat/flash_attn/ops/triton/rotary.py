"""Stands in for ``flash_attn.ops.triton.rotary``."""

from __future__ import annotations

from cupyattn.compat.flash_attn.layers.rotary import apply_rotary_emb
from cupyattn.core.arrays import Array


def apply_rotary(
    x: Array, cos: Array, sin: Array, seqlen_offsets: int | Array = 0, cu_seqlens: Array = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Array:  # fmt: skip
    """`apply_rotary_emb`, by the negated angles if `conjugate`."""
    return apply_rotary_emb(
        x, cos, -sin if conjugate else sin, interleaved, inplace, seqlen_offsets, cu_seqlens
    )
