"""Stands in for ``vllm_flash_attn.layers.rotary``, which is the same as ``flash_attn``'s."""

from ...flash_attn.layers.rotary import *  # noqa: F403
from ...flash_attn.layers.rotary import __getattr__ as __getattr__
