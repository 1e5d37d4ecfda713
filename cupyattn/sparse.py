"""Sparse patterns: which keys each group of 64 queries attends to."""

from __future__ import annotations

from typing import NamedTuple

from .arrays import Array


class SparseIndex(NamedTuple):
    """The keys of `sparse_attention`, as one list of blocks and one of columns for each 64 queries."""

    block_count: Array
    block_offset: Array
    column_count: Array
    column_index: Array


block_mask_to_index = lines_to_index = vertical_slash_index = None
