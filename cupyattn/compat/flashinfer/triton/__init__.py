"""Stands in for `flashinfer.triton`."""

from . import cascade

__all__ = ["cascade"]
