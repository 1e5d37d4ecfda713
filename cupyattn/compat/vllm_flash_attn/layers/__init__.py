"""Stands in for ``vllm_flash_attn.layers``."""
