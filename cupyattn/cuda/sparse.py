"""Launches the kernels that build and expand sparse indexes."""

from __future__ import annotations

import math
from typing import Any

from ..core.pattern import PROBE_ROWS, Budget, Estimate, Groups
from ..core.problem import SPARSE_BLOCK, Batch, SparseLists
from ..core.views import BFLOAT16, FLOAT16, FLOAT32, INT32, View, sum_dtype
from ..jit.compiler import Kernel
from ..jit.program import Program
from ..jit.structs import indices
from .batch import batch_values

_MOST_SPLITS, _LEAST_TILES = 64, 16  # blocks that share the keys of a head, and tiles of 64 keys for each
_MOST_RESIDENT_DIM = 256  # up to it, 16-bit queries stay in registers
_SLICE_BYTES = 256  # of a row, otherwise; two slices and the weights fit in 64 KB
_WEIGHT_BYTES = 64 * 72 * 4  # of Shared in estimate.cu


def list_estimate(program: Program, estimate: Estimate, groups: Groups, index: SparseLists) -> None:
    key_sums, distance_sums = _line_sums(program, estimate, groups.batch)
    verticals = _highest(program, key_sums, estimate.verticals, groups.batch)
    slashes = _highest(program, distance_sums, estimate.slashes, groups.batch)
    _write_lists(program, verticals, slashes, groups, index)


def list_lines(
    program: Program, verticals: View, slashes: View, limit: int, groups: Groups, index: SparseLists
) -> None:
    _write_lists(program, _sort(program, verticals, limit), _sort(program, slashes, limit), groups, index)


def list_blocks(program: Program, mask: View, index: SparseLists) -> None:
    _, heads, groups, blocks = mask.shape
    values = {
        **{"mask": mask, "strides": mask.strides, "heads": heads, "groups": groups, "blocks": blocks},
        **{name: getattr(index, name) for name in ("block_count", "block_offset", "column_count")},
    }
    program.launch(Kernel.of("sparse/masks.cu", "list_blocks"), index.block_count.size, 32, values)


def fill_mask(program: Program, index: SparseLists, mask: View) -> None:
    count, heads, q_len, kv_len = mask.shape
    values = {
        **{name: indices(view) for name, view in index._asdict().items()},
        **{"block_capacity": index.block_offset.shape[3], "column_capacity": index.column_index.shape[3]},
        **{"mask": mask, "sequence_stride": mask.strides[0], "heads": heads},
        **{"q_len": q_len, "kv_len": kv_len},
    }
    blocks = count * heads * -(-q_len // SPARSE_BLOCK)
    program.launch(Kernel.of("sparse/masks.cu", "fill_mask"), blocks, 256, values)


def _line_sums(program: Program, estimate: Estimate, batch: Batch) -> tuple[View, View]:
    """The weight of each key and of each distance, laid out as the keys are: (B or 1, H, capacity)."""
    q, k = estimate.q, estimate.k
    sequences, _, heads, dim = q.shape
    splits = min(_MOST_SPLITS, -(-batch.capacity // (_LEAST_TILES * SPARSE_BLOCK)))
    sums = [program.scratch((sequences, heads, batch.capacity), FLOAT32) for _ in range(2)]
    key_sums, distance_sums = (view.broadcast_to((batch.count, *view.shape[1:])) for view in sums)
    q, k = (view.broadcast_to((batch.count, *view.shape[1:])) for view in (q, k))
    values = {
        **{"batch": batch_values(batch), "q": q, "k": k, "q_strides": q.strides, "k_strides": k.strides},
        **{"heads": heads, "group": heads // k.shape[2], "dim": dim},
        **{"splits": splits, "least_tiles": _LEAST_TILES, "scale": estimate.scale},
        "lses": program.scratch((batch.count, heads, splits, PROBE_ROWS), sum_dtype(q.dtype)),
        **{"key_sums": key_sums, "distance_sums": distance_sums, "sum_strides": key_sums.strides[:2]},
    }
    half_mma = q.dtype == FLOAT16 or (q.dtype == BFLOAT16 and program.target.arch >= 80)
    resident = half_mma and dim <= _MOST_RESIDENT_DIM
    columns = -(-dim // 64) * 64 if resident else _SLICE_BYTES // q.dtype.itemsize
    macros = {"SLICE_DIM": columns, "RESIDENT": resident, "VECTORS": q.vectorizes() and k.vectorizes()}
    slice_bytes = (1 if resident else 2) * SPARSE_BLOCK * columns * q.dtype.itemsize
    for entry, shared_bytes in (("find_lses", slice_bytes), ("sum_lines", slice_bytes + _WEIGHT_BYTES)):
        kernel = Kernel.of("sparse/estimate.cu", entry, ELEMENT=q.dtype, **macros)
        program.launch(kernel, batch.count * heads * splits, 128, values, shared_bytes)
    return key_sums, distance_sums


def _highest(program: Program, sums: View, budget: Budget, batch: Batch) -> View:
    lines = program.scratch((*sums.shape[:2], budget.capacity), INT32)
    values = {
        **{"batch": batch_values(batch), "sums": sums, "sum_strides": sums.strides[:2]},
        **{"lines": lines, "heads": sums.shape[1], "forced": budget.forced, "capacity": budget.capacity},
    }
    if isinstance(budget.counts, View):
        values.update(counts=indices(budget.counts), least=budget.least)
    else:
        values.update(least=budget.capacity)
    program.launch(Kernel.of("sparse/select.cu", "select_lines"), math.prod(sums.shape[:2]), 1024, values)
    return lines


def _sort(program: Program, lines: View, limit: int) -> View:
    count, heads, width = lines.shape
    ordered = program.scratch(lines.shape, INT32)
    values = {"lines": indices(lines), "sorted": ordered, "heads": heads, "width": width, "limit": limit}
    program.launch(Kernel.of("sparse/lists.cu", "sort_lines"), count * heads * -(-width // 128), 128, values)
    return ordered


def _write_lists(
    program: Program, verticals: View, slashes: View, groups: Groups, index: SparseLists
) -> None:
    """Each head's lines ascend."""

    def kind(lines: View, counts: View, entries: View) -> dict[str, Any]:
        return {
            **{"lines": lines, "width": lines.shape[2], "capacity": entries.shape[3]},
            **{"counts": counts, "entries": entries},
        }

    count, heads, lists = index.block_count.shape
    values = {
        **{"batch": batch_values(groups.batch), "q_lens": indices(groups.q_lens)},
        **{"blocks": kind(slashes, *index[:2]), "columns": kind(verticals, *index[2:])},
        **{"heads": heads, "groups": lists, "causal": groups.causal, "after_keys": groups.after_keys},
        "sequence_stride": index.block_count.strides[0],
    }
    program.launch(Kernel.of("sparse/lists.cu", "write_lists"), count * heads * -(-lists // 32), 32, values)
