"""Stand-ins for other libraries, with their names, signatures and conventions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from . import colossalai, flash_attn, flash_attn_interface, flashinfer, vllm_flash_attn
from .importing import install
from .sdpa import patch_sdpa, scaled_dot_product_attention

__all__ = [
    "colossalai",
    "flash_attn",
    "flash_attn_interface",
    "flashinfer",
    "install",
    "patch_sdpa",
    "scaled_dot_product_attention",
    "vllm_flash_attn",
]

if TYPE_CHECKING:
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name == "transformers":  # on first use, because it imports torch
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
