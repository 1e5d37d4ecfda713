"""Stands in for ``colossalai.kernel``."""

from . import triton

__all__ = ["triton"]
