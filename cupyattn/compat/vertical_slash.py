"""The converter from lines to sparse lists that vLLM and MInference have."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core import index_checks
from ..core.arrays import Array
from ..core.checks import flag
from ..core.pattern import NO_LINE, Groups
from ..core.problem import MAX_LENGTH, SPARSE_BLOCK, Batch, SparseLists
from ..ops.sequences import expect_axes
from ..ops.sparse import plan as sparse_plan
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.registry import Op


class ConvertOptions(NamedTuple):
    context_size: int
    block_size_M: int = SPARSE_BLOCK
    block_size_N: int = SPARSE_BLOCK
    causal: bool = True

    def checked(self) -> ConvertOptions:
        for name, size in (("block_size_M", self.block_size_M), ("block_size_N", self.block_size_N)):
            if sparse_plan.length(name, size) != SPARSE_BLOCK:
                raise ValueError(f"{name} is {size}, but must be {SPARSE_BLOCK}.")
        return ConvertOptions(
            sparse_plan.length("context_size", self.context_size), causal=flag("causal", self.causal)
        )


def _with_minference_form(convert: Callable[..., Any]) -> Callable[..., Any]:
    """MInference passes one `seqlens` for the first two arguments, so its calls are one argument short."""

    @functools.wraps(convert)
    def either(*args: Any, **options: Any) -> Any:
        if "seqlens" in options:
            options["q_seqlens"] = options["kv_seqlens"] = options.pop("seqlens")
        elif args and len(args) + len(options.keys() - {"causal"}) == 6 and "kv_seqlens" not in options:
            args = (args[0], *args)
        return convert(*args, **options)

    return either


@_with_minference_form
def convert_vertical_slash_indexes(
    q_seqlens: Array,
    kv_seqlens: Array,
    vertical_indexes: Array,
    slash_indexes: Array,
    context_size: int,
    block_size_M: int,
    block_size_N: int,
    causal: bool = True,
) -> tuple[Array, Array, Array, Array]:
    """vLLM's function of this name, or with one `seqlens` for the first two arguments MInference's.

    Unlike upstream it takes lines in any order, lists a repeated vertical once, and loses no vertical when
    distance 0 is missing. A sequence whose length on the GPU is out of range gets empty lists.

    Parameters
    ----------
    q_seqlens, kv_seqlens : int array, shape (B,)
    vertical_indexes, slash_indexes : int array, shapes (B, H, NV) and (B, H, NS)
    context_size : int
        The most queries of a sequence.
    block_size_M, block_size_N : int
        Both must be 64.
    causal : bool
        If false, distances are measured as if query ``i`` sat at ``Lk + i``.

    Returns
    -------
    block_count, block_offset, column_count, column_index : int32 array
        Padded with zeros to (B, H, R), (B, H, R, NS), (B, H, R) and (B, H, R, NV), where `R` is
        ``ceil(context_size / 64)``.
    """
    arrays = {
        "vertical_indexes": vertical_indexes,
        "slash_indexes": slash_indexes,
        "q_seqlens": q_seqlens,
        "kv_seqlens": kv_seqlens,
    }
    options = ConvertOptions(context_size, block_size_M, block_size_N, causal)
    return run(_CONVERT, sparse_plan.gpu_first(arrays), options)


def _plan(call: Call, options: ConvertOptions) -> SparseLists:
    lists = sparse_plan.count_blocks(options.context_size)
    verticals, slashes = sparse_plan.read_lines(call, "vertical_indexes", "slash_indexes")
    count, heads = verticals.shape[:2]
    q_lens, kv_lens = (
        expect_axes(call.indices(name), "batch").broadcast_to((count,), "(batch,)")
        for name in ("q_seqlens", "kv_seqlens")
    )
    batch = Batch(count, lists * SPARSE_BLOCK, MAX_LENGTH - 1, kv_lens=kv_lens)
    index_checks.check_range(q_lens, 0, batch.q_rows, f"context_size is {options.context_size}")
    index_checks.check_batch(batch)
    groups = Groups(batch, causal=True, q_lens=q_lens, after_keys=not options.causal)
    index = sparse_plan.empty_index(call, (count, heads, lists), slashes.shape[2], verticals.shape[2])
    sparse_plan.list_lines(call, verticals, slashes, NO_LINE, groups, index)
    return index


_CONVERT = Op("convert_vertical_slash", _plan, ConvertOptions)
