"""Stands in for the state merges of `flashinfer`."""

from . import cascade, triton
from .cascade import merge_state, merge_state_in_place, merge_states

__all__ = ["cascade", "merge_state", "merge_state_in_place", "merge_states", "triton"]
