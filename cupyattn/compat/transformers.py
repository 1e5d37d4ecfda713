"""Adds ``attn_implementation="cupyattn"`` to Hugging Face transformers 5."""

from __future__ import annotations

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ..ops.attention.functions import attention
from ..ops.merge import merge_state
from .transformers_mask import make_mask, mask_options

__all__ = ["register"]


def register() -> None:
    """Let models be loaded with ``attn_implementation="cupyattn"``. Calling it again does no harm.

    Examples
    --------
    >>> import torch
    >>> from transformers import AutoModel, LlamaConfig
    >>> ca.compat.transformers.register()
    >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> model = AutoModel.from_config(config, attn_implementation="cupyattn")
    >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
    torch.Size([1, 3, 64])
    """
    AttentionInterface.register("cupyattn", attention_forward)
    AttentionMaskInterface.register("cupyattn", make_mask)


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    **ignored: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, seq, dim), and returns (batch, seq, heads, dim) and no weights."""
    if block_indices is not None:
        raise NotImplementedError('block_indices is not supported. Use attn_implementation="sdpa".')
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    q_len, kv_len = q.shape[1], k.shape[1]

    if attention_mask is not None:
        options = mask_options(attention_mask)
    elif q_len == 1 or not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        options = {}
    elif q_len <= kv_len:  # causal from the top left: later keys are the unfilled part of a static cache
        k, v, options = k[:, :q_len], v[:, :q_len], {"causal": True}
        position_bias = None if position_bias is None else position_bias[..., :q_len]
    else:
        options = {"mask": q.new_ones((q_len, kv_len), dtype=torch.bool).tril()}

    # Top-k models either fold their choice of keys into a new mask, or pass ours on and leave that to us.
    if indices is not None and hasattr(attention_mask, "options"):
        chosen = q.new_zeros((*indices.shape[:-1], kv_len), dtype=torch.bool).scatter(
            -1, indices.long(), True
        )
        options["mask"] = chosen[:, None] & options.get("mask", True)
    if position_bias is not None:
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias

    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    if sinks is None:
        return attention(q, k, v, **options), None
    # A sink for each query is a second state, whose output is 0.
    out, lse = attention(q, k, v, return_lse=True, **options)
    sink_lse = sinks[..., 0].transpose(1, 2).to(lse.dtype).expand_as(lse)
    return merge_state(out, lse, torch.zeros_like(out), sink_lse)[0], None
