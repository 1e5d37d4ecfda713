"""The attention primitives of language models, as NumPy-style functions on CuPy arrays."""

from .attend import attention, paged_attention, sparse_attention, token_attention, varlen_attention
from .dispatch import checked

__version__ = "0.1.0"

__all__ = [
    "attention",
    "checked",
    "paged_attention",
    "sparse_attention",
    "token_attention",
    "varlen_attention",
]
