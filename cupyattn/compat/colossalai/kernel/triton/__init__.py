"""Stands in for ``colossalai.kernel.triton``."""

from .llama_act_combine_kernel import LlamaActCombine
from .no_pad_rotary_embedding import rotary_embedding
from .token_attention_kernel import Llama2TokenAttentionForwards, token_attention_fwd

__all__ = ["Llama2TokenAttentionForwards", "LlamaActCombine", "rotary_embedding", "token_attention_fwd"]
