"""Stands in for ``colossalai.kernel.triton``, whose names are also found here."""

from . import kernel
from .kernel.triton import (
    Llama2TokenAttentionForwards,
    LlamaActCombine,
    rotary_embedding,
    token_attention_fwd,
)

__all__ = [
    "Llama2TokenAttentionForwards",
    "LlamaActCombine",
    "kernel",
    "rotary_embedding",
    "token_attention_fwd",
]
