"""Sparse patterns: which keys each group of 64 queries attends to."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...core.arrays import Array
from ...runtime.entry import run
from ..attention.operands import SPARSE_NAMES
from ..sequences import Form
from .plan import BLOCK_MASK, ESTIMATE, LINES, MASK, EstimateOptions, PatternOptions, gpu_first

_DENSE, _RAGGED = Form("dense"), Form("packed", packed=True)
_ONE_VALUE = (int, float, str, np.generic)


class SparseIndex(NamedTuple):
    """The keys of `sparse_attention`: a list of blocks and a list of columns for each 64 queries of a head.

    Keys are counted from their sequence's start, and entries past a list's count are never read. The
    builders give int32 lists that ascend, name no key twice and are padded with zeros.

    Attributes
    ----------
    block_count : int array, shape (B, H, R)
        `H` is the number of query heads, and `R` is at least ``ceil(Lq / 64)``.
    block_offset : int array, shape (B, H, R, NS)
        An entry ``o`` stands for the keys ``o`` to ``o + 63``. It need not be a multiple of 64.
    column_count : int array, shape (B, H, R)
    column_index : int array, shape (B, H, R, NV)
        Single keys.
    """

    block_count: Array
    block_offset: Array
    column_count: Array
    column_index: Array

    def to_mask(self, q_len: int, kv_len: int) -> Array:
        """The listed keys as a mask, to test with or to plot. No causal mask is applied.

        An entry that is out of range raises ``IndexError`` on the host, and marks nothing on a GPU.

        Parameters
        ----------
        q_len, kv_len : int
            For a ragged batch, the longest lengths: each sequence's mask starts at the top left.

        Returns
        -------
        bool array, shape (B, H, q_len, kv_len)

        Examples
        --------
        >>> ca.SparseIndex([[[1]]], [[[[3]]]], [[[1]]], [[[[0]]]]).to_mask(1, 5)
        array([[[[ True, False, False,  True,  True]]]])
        """
        return run(MASK, gpu_first(dict(zip(SPARSE_NAMES, self, strict=True))), PatternOptions(q_len, kv_len))


def vertical_slash_index(
    q: Array,
    k: Array,
    *,
    verticals: Any,
    slashes: Any,
    scale: float | None = None,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
) -> SparseIndex:
    """Choose the keys and diagonals that hold most of a causal attention's weight, as MInference does.

    The causal softmax of each sequence's last 64 queries is summed for each key and for each distance
    ``p - j``. Each head keeps the lines with the highest sums, and of equal ones the first. The first 30 keys
    and the 100 nearest diagonals rank above all others, so every query keeps its own key.

    Parameters
    ----------
    q, k : array
        As in `attention`, or with `q_offsets` as in `varlen_attention`.
    verticals, slashes : int, or int list or array of shape (H,) or (B, H)
        The keys and the diagonals that a head keeps, the forced ones included. A count below 30 keys or 50
        diagonals is raised to that. For long sequences give per-head counts as lists or NumPy arrays: counts
        on the GPU make the index far larger (see Notes).
    scale : float, optional
        ``D ** -0.5`` by default.
    q_offsets, kv_offsets : int array or list, shape (B + 1,), optional

    Returns
    -------
    SparseIndex
        What ``lines_to_index(..., causal=True)`` makes of those lines, for ``causal=True`` attention.

    Notes
    -----
    The index takes ``4 * B * H * ceil(Lq / 64) * (verticals + min(slashes, ceil(Lk / 64)) + 2)`` bytes, with
    the largest counts and lengths. For 32 heads, 1,000 verticals and 1,000 slashes that is 0.5 GB at 131,072
    tokens and 4.2 GB at 1,048,576.

    What the host cannot see gets room for the worst case. Counts that are on the GPU are taken as `Lk`, so
    the index grows with ``Lq * Lk / 64``: 35 GB in place of that 0.5. With offsets on the GPU, each of the
    `B` sequences is taken to be as long as the whole batch. Lists and NumPy arrays avoid both.

    Examples
    --------
    >>> q, k = np.ones((1, 512, 1, 8)), np.zeros((1, 512, 1, 8))
    >>> k[0, 200] = 5
    >>> index = ca.vertical_slash_index(q, k, verticals=31, slashes=100)
    >>> index.column_index[0, 0, -1, -3:], index.block_offset[0, 0, -1, :3]
    (array([ 28,  29, 200], dtype=int32), array([349, 413, 477], dtype=int32))
    """
    if q_offsets is None and kv_offsets is not None:
        raise ValueError("kv_offsets was given without q_offsets, but a ragged batch needs both.")
    q, k = (
        x.detach() if getattr(x, "requires_grad", False) is not False else x for x in (q, k)
    )  # it has no gradient
    arrays = {"q": q, "k": k, "v": k, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    if not isinstance(verticals, _ONE_VALUE):
        arrays["verticals"], verticals = verticals, None
    if not isinstance(slashes, _ONE_VALUE):
        arrays["slashes"], slashes = slashes, None
    form = _DENSE if q_offsets is None else _RAGGED
    return SparseIndex(*run(ESTIMATE, arrays, EstimateOptions(form, verticals, slashes, scale)))


def lines_to_index(
    verticals: Array, slashes: Array, q_len: int, kv_len: int, *, causal: bool = False
) -> SparseIndex:
    """List given keys and diagonals for `sparse_attention`.

    Each group of 64 queries gets the fewest blocks that cover its part of the diagonals, and as columns the
    verticals that lie in none of them. No line is added, not even the main diagonal.

    Lines may come in any order and may repeat. One that meets no key, such as a negative vertical or any
    line from `kv_len` on, is ignored, so `kv_len` can pad both arrays.

    Parameters
    ----------
    verticals : int array or list, shape (B, H, NV)
        Key positions ``j``. `B` and `H` broadcast with those of `slashes`.
    slashes : int array or list, shape (B, H, NS)
        Distances ``p - j``, where query ``i`` sits at ``p = kv_len - q_len + i``. A negative one is a
        diagonal above the main one, so -1 is not padding.
    q_len, kv_len : int
    causal : bool
        Leave out of each list the verticals after its 64 positions, which causal attention would hide.

    Returns
    -------
    SparseIndex
        On the GPU if either argument is. Each list has room for ``min(NS, ceil(kv_len / 64))`` blocks and
        ``min(NV, kv_len)`` columns.

    Examples
    --------
    >>> index = ca.lines_to_index([[[5, 70]]], [[[0]]], 128, 128)
    >>> index.block_offset.ravel(), index.column_count.ravel(), index.column_index[0, 0, :, 0]
    (array([ 0, 64], dtype=int32), array([1, 1], dtype=int32), array([70,  5], dtype=int32))
    """
    arrays = gpu_first({"verticals": verticals, "slashes": slashes})
    return SparseIndex(*run(LINES, arrays, PatternOptions(q_len, kv_len, causal)))


def block_mask_to_index(block_mask: Array) -> SparseIndex:
    """List the blocks of 64 queries by 64 keys that a mask keeps.

    Parameters
    ----------
    block_mask : bool array, shape (B, H, ceil(Lq / 64), ceil(Lk / 64))

    Returns
    -------
    SparseIndex
        With no columns, and `block_offset` shaped like `block_mask`.

    Examples
    --------
    >>> index = ca.block_mask_to_index(np.array([[[[False, True, True]]]]))
    >>> index.block_count.ravel(), index.block_offset.ravel()
    (array([2], dtype=int32), array([ 64, 128,   0], dtype=int32))
    """
    return SparseIndex(*run(BLOCK_MASK, {"block_mask": block_mask}))
