"""Hopper's backward kernel, which loads by TMA and multiplies by wgmma."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...core.problem import SPARSE_BLOCK, Gradients, Problem
from ...core.views import VECTOR_BYTES, View
from ...jit.compiler import Constant, Kernel
from ...jit.target import Target
from ...jit.tensor_map import PANEL, TensorMap, mappable
from ...jit.wgmma import wgmma_functions
from . import params
from .backward_passes import Passes
from .key_schedule import KeySchedule
from .tile_map import has_map

THREADS = 384
INTERLEAVED_SUMS = False


class Tile(NamedTuple):
    keys: int  # with 64, one consumer warpgroup keeps dV and the other dK
    rows: int  # the queries of a step
    subtile_rows: int  # as many of them as have their scores in registers at one time
    d_q_columns: int  # likewise
    stages: int  # of Q and dO
    key_stages: int = 1


def choose_tile(problem: Problem) -> Tile:
    """A thread has registers for 192 sums: those of dK and dV, and either those of S and dP or of dQ."""
    dim, value_dim = params.widths(problem)[:2]
    widest = max(dim, value_dim)
    if widest <= 64:
        terms = problem.softcap, problem.score_mod, problem.mask_mod, problem.bias, problem.mask
        plain = not (any(terms) or problem.dropout)
        rows = SPARSE_BLOCK if problem.sparse else 128
        return Tile(128, rows, rows if plain else 64, dim, stages=3, key_stages=2)
    if widest <= 128:
        return Tile(128, 64, 64, dim, stages=3, key_stages=2)
    columns = dim if dim < 128 else PANEL
    if widest == 256:
        return Tile(64, 64, 64, 128 if dim % 128 == 0 else columns, stages=2)
    if dim == value_dim:
        return Tile(64, 64, 64, columns, stages=3)
    return Tile(128, 64, 64 if dim + value_dim <= 256 else 32, columns, stages=2)


def takes(gradients: Gradients, target: Target) -> bool:
    return not gradients.problem.sparse and takes_arrays(gradients, target)


def takes_arrays(gradients: Gradients, target: Target) -> bool:
    problem, piece = gradients.problem, params.widest_piece(gradients.d_k, gradients.d_v)
    if target.arch != 90 or problem.q.dtype.itemsize != 2 or params.widths(problem).widest > 256:
        return False
    if params.has_half_chunks(problem):
        return piece > 0
    return piece == VECTOR_BYTES and all(map(mappable, _mapped(problem)))


def launch(passes: Passes) -> None:
    schedule = plan_schedule(passes, has_map(passes.problem) or _takes_heads_in_turn(passes.problem))
    launch_with_map(passes, schedule, passes.classify_tiles(schedule))


def plan_schedule(passes: Passes, tile_map: bool) -> KeySchedule:
    tile = choose_tile(passes.problem)
    return KeySchedule.of_key_tiles(
        passes.problem, tile.rows, tile.keys, passes.program.target.processors, tile_map
    )


def launch_with_map(
    passes: Passes, schedule: KeySchedule, tile_map: Any, listed_keys: View | None = None
) -> None:
    """With `listed_keys`, the kernel takes the blocks of a sparse index."""
    problem, target, tile = passes.problem, passes.program.target, choose_tile(passes.problem)
    gathers = params.has_half_chunks(problem)
    fixed: dict[str, Constant] = {
        "VECTORS": True,
        "PIECE_BYTES": params.HALF_CHUNK_BYTES if gathers else VECTOR_BYTES,
        "SOURCE": "CONTIGUOUS",
        "LISTED_BLOCKS": listed_keys is not None,
    }
    d_k, d_v = parts = passes.split_gradients(schedule.splits)
    columns = tile.subtile_rows, tile.d_q_columns, *params.widths(problem)[:2]
    kernel = Kernel.of(
        "attention/backward/backward_sm90.cu",
        "backward_sm90",
        **passes.macros(schedule) | fixed,
        SUBTILE_ROWS=tile.subtile_rows,
        D_Q_COLUMNS=tile.d_q_columns,
        STAGES=tile.stages,
        KEY_STAGES=tile.key_stages,
        SHARED_BYTES=target.shared_bytes,
        WGMMA_FUNCTIONS=wgmma_functions(problem.q.dtype, *columns),
    )
    q, k, v = _mapped(problem)
    query_box, key_box = (1, tile.rows, 1, PANEL), (1, tile.keys, 1, PANEL)
    values: dict[str, Any] = {
        "backward": passes.values(schedule, d_k, d_v, tile_map) | {"listed_keys": params.strided(listed_keys)}
    }
    if not gathers:
        values |= {
            "q_map": TensorMap(q, query_box),
            "k_map": TensorMap(k, key_box),
            "v_map": TensorMap(v, key_box),
            "d_out_map": TensorMap(passes.d_out, query_box),
        }
    passes.program.launch(kernel, schedule.blocks, THREADS, values, target.shared_bytes)
    passes.add_splits(schedule.splits, parts)


def _takes_heads_in_turn(problem: Problem) -> bool:
    """As the steps of a tile map do, even with no map.

    Under a window, the next tile of keys comes to the same queries a few steps later. If each step were taken
    for every head of a group, their dQ would have left L2 by then.
    """
    return problem.group > 1 and problem.batch.capacity >= max(4 * (problem.left + problem.right), 4096)


def _mapped(problem: Problem) -> list[View]:
    return [view.without_broadcast(0, 2) for view in (problem.q, problem.k, problem.v)]
