"""Turns a problem into the macros and the struct of attention/shared/params.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ...core.problem import MAX_LENGTH, Dropout, Problem, SparseLists
from ...core.tracing import computed, least
from ...core.views import FLOAT8, VECTOR_BYTES, View
from ...jit.compiler import Constant
from ...jit.structs import divisor, indices, per_head, scalar
from ..batch import batch_values
from .functions import Functions
from .tiles import Widths, padded_dim

# Folding a smaller, or negative, scale into the exponent would break the online softmax's row max.
_SMALLEST_FOLDED_SCALE = 1e-20
HALF_CHUNK_BYTES = 8
CHUNK_KEYS = 2048  # with fewer, an invariant decode would split further, and a prefill fold more often


class Packing(NamedTuple):
    """GQA packing: a tile's rows are `tokens` queries with `heads` heads each. Such a set is a pack."""

    heads: int
    tokens: int
    packs_per_kv_head: int
    packs: int

    @classmethod
    def of(cls, problem: Problem, rows: int, heads: int) -> Packing:
        per_kv_head = -(-problem.group // heads)
        return cls(heads, rows // heads, per_kv_head, per_kv_head * problem.k.shape[2])


class Lengths(NamedTuple):
    """The sequences that one kernel takes, by their number of queries."""

    shortest: int = 1
    longest: int = MAX_LENGTH


def most_token_tiles(problem: Problem, packing: Packing) -> int:
    batch = problem.batch
    if batch.q_offsets is None:
        return batch.count * -(-batch.q_rows // packing.tokens)
    partial_tiles = least(batch.count + 2, batch.q_rows)  # each sequence may end in one
    return batch.q_rows // packing.tokens + partial_tiles


def widths(problem: Problem) -> Widths:
    q, v = problem.q, problem.v
    return Widths(padded_dim(q.shape[3]), padded_dim(v.shape[3]), q.dtype.itemsize, problem.k.dtype.itemsize)


def may_be_latent(problem: Problem) -> bool:
    """Whether V is K's first columns (MLA) if they start at one address, which only the kernel sees."""
    k, v = problem.k, problem.v
    return k.shape[3] > 256 and v.shape[3] <= k.shape[3] and k.strides == v.strides


def source(problem: Problem) -> str:
    return "SPARSE" if problem.sparse else "PAGED" if problem.batch.page_table else "CONTIGUOUS"


def has_vector_rows(problem: Problem) -> bool:
    return all(view.vectorizes() for view in (problem.q, problem.k, problem.v, problem.out))


def piece_bytes(problem: Problem, *others: View) -> int:
    """The widest piece of q, k, v, out and `others`."""
    return widest_piece(problem.q, problem.k, problem.v, problem.out, *others)


def widest_piece(*views: View) -> int:
    """The bytes of the widest copy that all their rows allow; 0 if no kernel's is so narrow."""
    sizes = VECTOR_BYTES, HALF_CHUNK_BYTES
    return next((size for size in sizes if all(view.vectorizes(size) for view in views)), 0)


def has_half_chunks(problem: Problem) -> bool:
    """Whether its rows need attention/shared/half_chunks.cuh, and that can read them."""
    if source(problem) != "CONTIGUOUS" or problem.k.dtype.itemsize != 2 or not problem.v.size:
        return False
    return piece_bytes(problem) == HALF_CHUNK_BYTES


def prescales(problem: Problem) -> bool:
    needs_true_scores = problem.bias is not None or problem.score_mod is not None
    return needs_true_scores or (problem.softcap or problem.scale) < _SMALLEST_FOLDED_SCALE


def has_key_mask(problem: Problem) -> bool:
    """Whether all queries and heads share the mask, as for padding. It is then read once for each key."""
    mask = problem.mask
    return mask is not None and not problem.sparse and not (mask.varies_along(1) or mask.varies_along(2))


def mask_macros(problem: Problem, by_key: bool) -> dict[str, Constant]:
    return {"MASK": problem.mask is not None and not by_key, "KEY_MASK": by_key}


def chunk_tiles(problem: Problem, tile_keys: int) -> int:
    """See attention/forward/key_chunks.cuh. Sparse lists are never split."""
    return CHUNK_KEYS // tile_keys if problem.invariant and not problem.sparse else 0


def macros(problem: Problem, rows: int, keys: int, tile_map: bool = False) -> dict[str, Constant]:
    dim, value_dim = widths(problem)[:2]
    eight_bits = problem.q.dtype.itemsize == 1
    return {
        "ELEMENT": problem.out.dtype if eight_bits else problem.q.dtype,
        "STORED": problem.k.dtype,
        "EIGHT_BITS": eight_bits,
        "SCALED": problem.k.dtype == FLOAT8,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "PADDED": (dim, value_dim) != (problem.q.shape[3], problem.v.shape[3]),
        "TILE_ROWS": rows,
        "KEYS": keys,
        "CHUNK_TILES": chunk_tiles(problem, keys),
        "SOURCE": source(problem),
        "TILE_MAP": tile_map,
        "VECTORS": has_vector_rows(problem),
        "PIECE_BYTES": VECTOR_BYTES,
        "SOFTCAP": problem.softcap is not None,
        "PRESCALE": prescales(problem),
        "BIASED": problem.bias is not None,
        "BIAS": problem.bias.dtype if problem.bias else "float",
        **mask_macros(problem, has_key_mask(problem)),
        "DROPOUT": problem.dropout is not None,
        **Functions(problem).macros(),
    }


def values(problem: Problem, packing: Packing, lengths: Lengths) -> dict[str, Any]:
    multiplier = problem.softcap or problem.scale
    scale = 1.0 if prescales(problem) else multiplier
    cap_input = problem.scale / problem.softcap if problem.softcap else 0.0
    numbers = {
        "cap_input": max(-1e38, min(cap_input, 1e38)),
        "prescale": multiplier,
        "softmax_scale": scale,
        "softmax_scale_log2": scale / math.log(2),
        "inverse_scale_log2": math.log(2) / scale,
        "value_scale": problem.v_scale / (1 - problem.dropout.rate if problem.dropout else 1),
    }
    return {
        "batch": batch_values(problem.batch),
        "packing": {"group": problem.group} | {name: divisor(n) for name, n in packing._asdict().items()},
        **{name: strided(getattr(problem, name)) for name in ("q", "k", "v", "out", "lse", "bias", "mask")},
        "dim": problem.q.shape[3],
        "value_dim": problem.v.shape[3],
        "left": problem.left,
        "right": problem.right,
        "min_queries": lengths.shortest,
        "max_queries": lengths.longest,
        **{name: scalar(number) for name, number in numbers.items()},
        **{name: per_head(getattr(problem, name)) for name in ("q_scales", "k_scales", "v_scales")},
        "sinks": sinks(problem),
        "dropout": problem.dropout and _dropout(problem.dropout),
        "sparse": problem.sparse and _sparse(problem.sparse),
        "lse_remainder": strided(problem.lse_remainder),
        "first_sequence": problem.first_sequence,
        "sequence_step": problem.sequence_step,
        "captured": Functions(problem).captured.values(),
    }


def sinks(problem: Problem) -> dict[str, Any] | None:
    view = problem.sinks
    return per_head(
        view if view is None or view.ndim == 2 else view.restride((1, *view.shape), (0, *view.strides))
    )


def strided(view: View | None) -> dict[str, Any] | None:
    """An axis of length 1 gets stride 0, so that all sequences of a packed batch index the same rows."""
    return view and {
        "data": view,
        "strides": [s * (n > 1) for n, s in zip(view.shape, view.strides, strict=True)],
    }


def _dropout(dropout: Dropout) -> dict[str, Any]:
    return {
        "seeds": dropout.seed,
        "seed_stride": dropout.seed.strides[0],
        "first_head": dropout.first_head,
        "threshold": least(computed(int, dropout.rate * 2**32), 2**32 - 1),
    }


def _sparse(lists: SparseLists) -> dict[str, Any]:
    limit = MAX_LENGTH // 128  # so that the keys of a list can be counted in 32 bits
    return {name: indices(view) for name, view in lists._asdict().items()} | {
        "row_groups": lists.block_count.shape[2],
        "max_blocks": min(lists.block_offset.shape[3], 2 * limit),
        "max_columns": min(lists.column_index.shape[3], 64 * limit),
    }
