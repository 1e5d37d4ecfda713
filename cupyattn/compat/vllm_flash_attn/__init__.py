"""Stands in for vLLM's fork of FlashAttention."""

from ..vertical_slash import convert_vertical_slash_indexes
from .flash_attn_interface import (
    FA2_AVAILABLE,
    FA3_AVAILABLE,
    compile_flash_attn_varlen_func_from_specs,
    fa_version_unsupported_reason,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
    is_fa_version_supported,
    sparse_attn_func,
    sparse_attn_varlen_func,
)

__all__ = [
    "FA2_AVAILABLE",
    "FA3_AVAILABLE",
    "compile_flash_attn_varlen_func_from_specs",
    "convert_vertical_slash_indexes",
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa_version_supported",
    "sparse_attn_func",
    "sparse_attn_varlen_func",
]
