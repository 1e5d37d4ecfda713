"""``flash_attn.layers.rotary.RotaryEmbedding``. Models subclass it, so it has upstream's private names."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from .rotary import apply_rotary_emb, apply_rotary_emb_kv_, apply_rotary_emb_qkv_


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and rotates in place. With `scale_base` it scales by position too (XPos)."""

    inv_freq: torch.Tensor
    scale: torch.Tensor | None

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None, *, pos_idx_in_fp32: bool = True,
    ) -> None:  # fmt: skip
        super().__init__()
        if dim < 0 or dim % 2:
            raise ValueError(f"dim is {dim}, but must be even: features are rotated in pairs.")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32  # of older versions; positions are always exact here
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decay(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> torch.Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device).float() / self.dim)

    def _decay(self, device: Any) -> torch.Tensor:
        return (torch.arange(0, self.dim, 2, device=device).float() / self.dim + 0.4) / 1.4

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        if (
            kept is not None
            and seqlen <= self._seq_len_cached
            and (kept.device, kept.dtype) == (device, dtype)
        ):
            return
        with torch.inference_mode(False):  # so that training can use the tables later
            # `model.half()` rounds the buffers, and a model that was built on the meta device has none.
            exact = self.inv_freq.dtype == torch.float32 and not self.inv_freq.is_meta
            frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, device=frequencies.device, dtype=torch.float64)[:, None]
            cos, sin = torch.cos(positions * frequencies), torch.sin(positions * frequencies)
            if self.scale_base is not None:
                factor = self._decay(cos.device) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / factor).to(dtype), (sin / factor).to(dtype)
                cos, sin = cos * factor, sin * factor
            self._cos_cached, self._sin_cached, self._seq_len_cached = cos.to(dtype), sin.to(dtype), seqlen

    def forward(
        self, qkv: torch.Tensor, kv: torch.Tensor | None = None, seqlen_offset: Any = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """Returns `qkv`. Beside `kv` of shape (B, S, 2, Hk, D), `qkv` is Q alone, and both are returned."""
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif isinstance(seqlen_offset, numbers.Integral):
            longest = max(qkv.shape[1], 0 if kv is None else kv.shape[1])
            self._update_cos_sin_cache(longest + int(seqlen_offset), qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is an array, so max_seqlen must say how long the tables are.")
        for_q, for_k = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if self.scale_base is None:
            for_k = for_q
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        kv = apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
        return apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset), kv
