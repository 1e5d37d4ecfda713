"""The kernel that does the whole backward pass of many sequences with few keys."""

from __future__ import annotations

from ...core.problem import Gradients, Problem
from ...core.tracing import least, most
from ...core.views import View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from ..summation import sum_last_axis
from . import aligned, params, short
from .backward_passes import Passes, needs_own_bias_pass
from .key_schedule import KeySchedule
from .params import strided
from .tiles import tile_bytes

INTERLEAVED_SUMS = None  # there is no dQ accumulator
_MOST_SPLITS = 64  # which one thread adds up


def takes(gradients: Gradients, target: Target) -> bool:
    problem, batch, d_bias = gradients.problem, gradients.problem.batch, gradients.d_bias
    if batch.q_offsets and not (batch.kv_offsets is batch.q_offsets and batch.capacity == batch.q_rows):
        return False
    if choose_tile(problem, target) is None or not _piece_bytes(gradients):
        return False
    repeats = d_bias is not None and d_bias.shape[0] < batch.count
    return sums_bias(gradients, target) or not (repeats or needs_own_bias_pass(gradients))


def sums_bias(gradients: Gradients, target: Target) -> bool:
    """Whether each block sums its own tile of the gradient of a bias that the sequences share."""
    problem, d_bias = gradients.problem, gradients.d_bias
    if d_bias is None or not all(d_bias.strides[2:]):
        return False
    shared = d_bias.shape[0] < problem.batch.count or (d_bias.shape[0] > 1 and not d_bias.strides[0])
    assert problem.bias is not None
    same_period = d_bias.shape[0] == problem.bias.shape[0]
    return shared and same_period and _steps(problem, target) <= _MOST_SPLITS


def choose_tile(problem: Problem, target: Target) -> short.Tile | None:
    if not (shape := short.tile_shape(problem, target)) or (widths := params.widths(problem)).widest > 256:
        return None
    (rows, keys), columns = shape, widths.dim + widths.value_dim
    # A thread should keep 64 sums of dK and dV, and can keep 128.
    warps = keys // 16 * (1 if columns <= 128 else 2 if columns <= 256 else 4)
    warps = warps if warps <= 8 else 8 if keys % 32 == 0 else keys // 16
    if keys * columns > 128 * 32 * warps:
        return None
    inputs = sum(tile_bytes(rows + keys, dim, widths.itemsize) for dim in widths[:2])
    out, scores = (
        tile_bytes(rows, widths.value_dim, widths.itemsize),
        tile_bytes(keys, 2 * rows, widths.itemsize),
    )
    stage, terms = inputs + max(out, scores), 2048 if problem.dropout and rows > 32 else 1024
    registers = 72 + keys * (columns + rows * (4 if problem.bias else 2)) // (32 * warps)
    registers += 64 * (problem.batch.q_offsets is not None) + 32 * (widths.itemsize > 2)
    return short.fit(rows, keys, warps, registers, (stage + terms, 2 * stage + terms), target)


def launch(passes: Passes) -> None:
    program, gradients, problem = passes.program, passes.gradients, passes.problem
    target, piece_bytes = program.target, _piece_bytes(gradients)
    tile = choose_tile(problem, target)
    assert tile is not None
    if not passes.d_out.vectorizes(piece_bytes):
        passes.d_out = aligned.copy_in(program, passes.d_out)

    steps, d_bias = _steps(problem, target), gradients.d_bias if passes.leaves_bias else None
    idle = tile.blocks * target.processors // (problem.batch.count * problem.k.shape[2])
    splits = steps if d_bias else most(least(least(idle, steps), _MOST_SPLITS // 2), 1)
    schedule = short.schedule(problem, tile, target, problem.k.shape[2], splits)
    slices = d_bias and program.scratch((schedule["slices"], *d_bias.shape[1:]), d_bias.dtype)
    d_k, d_v = parts = passes.split_gradients(splits)

    key_schedule = KeySchedule(problem, tile.rows, tile.keys, tile_map=False, splits=1, tiles=1, blocks=1)
    kernel = Kernel.of(
        "attention/short/short_backward.cu",
        "short_backward",
        **passes.macros(key_schedule) | tile.macros(problem, piece_bytes),
        ONE_STEP=problem.batch.q_offsets is None and splits == steps,
        SUMS_BIAS=d_bias is not None,
    )
    values = {
        "backward": passes.values(key_schedule, d_k, d_v) | {"d_bias": strided(slices)},
        "schedule": schedule,
        "d_q": strided(gradients.d_q),
        "d_lse": strided(gradients.d_lse),
    }
    program.launch(kernel, short.blocks(schedule), 32 * tile.warps, values, tile.shared_bytes)
    passes.add_splits(splits, parts)
    if d_bias and slices:
        _add_slices(program, slices, d_bias.without_broadcast(0, 1))


def _steps(problem: Problem, target: Target) -> int:
    """That a tile of keys has, or that can be split in a packed batch."""
    batch, shape = problem.batch, short.tile_shape(problem, target)
    assert shape is not None
    return problem.group * (1 if batch.q_offsets else -(-batch.q_rows // shape[0]))


def _piece_bytes(gradients: Gradients) -> int:
    return params.piece_bytes(gradients.problem, gradients.d_q, gradients.d_k, gradients.d_v)


def _add_slices(program: Program, slices: View, total: View) -> None:
    """Slice i belongs to entry i % period of the first axis."""
    period, (count, *shape), (stride, *strides) = total.shape[0], slices.shape, slices.strides
    terms = slices.restride((period, *shape, count // period), (stride, *strides, period * stride))
    if total.shape[1] < shape[0]:  # the heads share the bias too
        by_head = program.scratch(terms.shape[:-1], total.dtype)
        sum_last_axis(program, terms, by_head, adds=False)
        terms = by_head.moveaxis(1, -1).expand_dims(1)
    sum_last_axis(program, terms, total, adds=True)
