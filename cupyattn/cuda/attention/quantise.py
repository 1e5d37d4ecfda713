"""Launches attention/forward/quantise.cu, and Hopper's prefill on its results."""

from __future__ import annotations

from dataclasses import replace

from ...core.problem import Problem
from ...core.tracing import computed
from ...core.views import FLOAT8, FLOAT32, FLOAT64, INT8, INT32
from ...jit.compiler import Constant, Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from ...jit.target import Target
from ..batch import batch_values
from . import params, prefill_sm90
from .params import Lengths
from .tiles import padded_dim

_KEY_GROUPS = 4  # as in attention/forward/quantised.cuh
_SAMPLE_THREADS, _VALUE_THREADS = 1024, 256  # as in attention/forward/quantise.cu
_PAIRS_PER_ROW = 1000  # visible pairs of a query and a key that win back the time for one row of q, k or v
_FEWEST_PAIRS = 2**20  # for each multiprocessor, to win back three launches
_NARROWEST = 64  # with narrower heads the exponentials take the time, and not the products


def pays(problem: Problem, target: Target) -> bool:
    """Not with options that take the time themselves, or may hide keys that would then shape the scales."""
    q, k, batch = problem.q, problem.k, problem.batch
    options = problem.softcap, problem.mask, problem.mask_mod, problem.dropout
    if any(options) or params.prescales(problem) or problem.invariant or q.dtype.itemsize != 2:
        return False
    if not prefill_sm90.takes_by_tma(problem, target) or min(params.widths(problem)[:2]) < _NARROWEST:
        return False
    if any(
        stride == 0 and length > 1
        for x in (q, k, problem.v)
        for length, stride in zip(x.shape, x.strides, strict=True)
    ):
        return False  # the copies would be larger than what they copy
    sequences = batch.count if batch.q_offsets else 1
    sizes = q.shape[0], sequences, batch.q_rows, batch.capacity, q.shape[2], k.shape[2]
    dims = q.shape[3], problem.v.shape[3]
    return batch.count > 0 and computed(_pays, *sizes, *dims, problem.left, problem.right, target.processors)


def _pays(
    outer: int, sequences: int, queries: int, keys: int, heads: int, kv_heads: int, dim: int, value_dim: int,
    left: int, right: int, processors: int,
) -> bool:  # fmt: skip
    """Whether the sizes win the time back, leave no keys to split, and need less scratch than the inputs.

    Packed sequences count as equally long, which is when they have the fewest pairs.
    """
    q_rows, kv_rows = outer * queries * heads, outer * keys * kv_heads
    q_len, kv_len = queries / sequences, keys / sequences
    seen = min(kv_len - max(min(q_len, kv_len) - right, 0) / 2, left + right + 1)
    widest = max(dim, value_dim)
    tile_rows, worth = 192 if widest <= 128 else 128, 0.5 if widest <= _NARROWEST else 1
    gains = worth * q_rows * seen > _PAIRS_PER_ROW * (q_rows + 3 * kv_rows) + _FEWEST_PAIRS * processors

    padded, padded_values = _padded_dims(dim, value_dim)
    spare_rows = outer * (sequences + 2) * kv_heads * 256  # fill up slots, and stand for the channels' scales
    scratch = q_rows * (padded + 8) + (kv_rows + spare_rows) * (padded + padded_values + 1)
    scratch += processors * 4 * tile_rows * (padded_values + 8)  # the runs' states
    fits = scratch <= 2 * (q_rows * dim + kv_rows * (dim + value_dim))
    return gains and fits and q_rows > 2 * tile_rows * processors


def _padded_dims(dim: int, value_dim: int) -> tuple[int, int]:
    """The rotation takes 32 channels at a time."""
    return padded_dim(-(-dim // 32) * 32), padded_dim(value_dim)


def attend(program: Program, problem: Problem) -> None:
    q, k, v, batch = problem.q, problem.k, problem.v, problem.batch
    (dim, value_dim), kv_heads = _padded_dims(q.shape[3], v.shape[3]), k.shape[2]
    q_bytes = program.scratch((*q.shape[:3], dim), INT8)
    quantised = replace(problem, q=q_bytes, k=q_bytes.narrow(2, 0, kv_heads))
    keys = prefill_sm90.choose_tile(quantised, program.target.processors).keys
    q_tiles, slots = (
        rows // keys + batch.count + 2 if batch.q_offsets else batch.count * -(-rows // keys)
        for rows in (batch.q_rows, batch.capacity)
    )
    k_bytes = program.scratch((slots, kv_heads, keys, dim), INT8)
    v_bytes = program.scratch((slots, kv_heads, value_dim, keys), FLOAT8)
    scales = {
        "rows": params.strided(program.scratch(q.shape[:3], FLOAT64)),
        "keys": program.scratch((slots, kv_heads, _KEY_GROUPS), FLOAT32),
        "channels": program.scratch((batch.count, kv_heads, 3 * dim + 2 * value_dim), FLOAT32),
        "first_slots": program.scratch((batch.count,), INT32),
        "kv_heads": kv_heads,
    }
    values = {
        "batch": batch_values(batch),
        **{name: params.strided(view) for name, view in {"q": q, "k": k, "v": v, "q_bytes": q_bytes}.items()},
        "k_bytes": k_bytes,
        "v_bytes": v_bytes,
        "scales": scales,
        "heads": divisor(q.shape[2]),
        "kv_heads": divisor(kv_heads),
        "group": problem.group,
        "dim": q.shape[3],
        "value_dim": v.shape[3],
        "left": problem.left,
        "q_tiles": q_tiles,
        "slots": slots,
    }
    row_lanes = 1 << (dim // 32 - 1).bit_length()
    row_threads = -(-keys // _KEY_GROUPS * row_lanes // 32) * 32
    row_blocks = _KEY_GROUPS * q_tiles * q.shape[2] + (_KEY_GROUPS + 1) * slots * kv_heads
    macros: dict[str, Constant] = {
        "ELEMENT": q.dtype,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "KEYS": keys,
        "ROW_THREADS": row_threads,
    }
    for entry, blocks, threads in (
        ("sample_channels", batch.count * kv_heads, _SAMPLE_THREADS),
        ("quantise_rows", row_blocks, row_threads),
        ("quantise_values", slots * kv_heads, _VALUE_THREADS),
    ):
        program.launch(Kernel.of("attention/forward/quantise.cu", entry, **macros), blocks, threads, values)
    quantised.k = k_bytes.moveaxis(1, 2)
    prefill_sm90.launch(program, quantised, Lengths(), scales, v_bytes.moveaxis(1, 2))
