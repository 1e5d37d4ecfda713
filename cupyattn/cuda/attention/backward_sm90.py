"""Launches Hopper's backward kernel."""

from __future__ import annotations

from typing import NamedTuple

from ...core.problem import Gradients, Problem
from ...core.views import View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.tensor_map import PANEL, TensorMap, mappable
from ...jit.wgmma import wgmma_functions
from . import params
from .backward_passes import Passes

THREADS = 384


class Tile(NamedTuple):
    keys: int  # with 64, each consumer warpgroup keeps half of the columns of dK and dV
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
        plain = problem.softcap is None and problem.alibi_slopes is None and problem.dropout is None
        return Tile(128, 128, 128 if plain else 64, dim, stages=3, key_stages=2)
    if widest <= 128:
        return Tile(128, 64, 64, dim, stages=3, key_stages=2)
    columns = dim if dim < 128 else PANEL
    if widest == 256:
        return Tile(64, 64, 64, 128 if dim % 128 == 0 else columns, stages=2)
    if dim == value_dim:
        return Tile(64, 64, 64, columns, stages=3)
    return Tile(128, 64, 64 if dim + value_dim <= 256 else 32, columns, stages=2)


def takes(program: Program, gradients: Gradients) -> bool:
    problem = gradients.problem
    return (
        program.target.arch == 90
        and problem.q.dtype.itemsize == 2
        and not (problem.bias or problem.mask or problem.sparse)
        and all(map(mappable, _mapped(problem)))
        and gradients.d_k.vectorizes()
        and gradients.d_v.vectorizes()
    )


def launch(program: Program, gradients: Gradients) -> None:
    problem, target = gradients.problem, program.target
    tile = choose_tile(problem)
    passes = Passes(program, gradients, tile.rows, tile.keys, target.processors)
    columns = [dim if tile.keys == 128 else -(-dim // 128) * PANEL for dim in params.widths(problem)[:2]]
    kernel = Kernel.of(
        "attention/backward/backward_sm90.cu",
        "backward_sm90",
        **params.macros(problem, tile.rows, tile.keys) | {"VECTORS": True},
        SUBTILE_ROWS=tile.subtile_rows,
        D_Q_COLUMNS=tile.d_q_columns,
        STAGES=tile.stages,
        KEY_STAGES=tile.key_stages,
        SHARED_BYTES=target.shared_bytes,
        WGMMA_FUNCTIONS=wgmma_functions(problem.q.dtype, tile.subtile_rows, tile.d_q_columns, *columns),
    )
    q, k, v = _mapped(problem)
    query_box, key_box = (1, tile.rows, 1, PANEL), (1, tile.keys, 1, PANEL)
    values = {
        "q_map": TensorMap(q, query_box),
        "k_map": TensorMap(k, key_box),
        "v_map": TensorMap(v, key_box),
        "d_out_map": TensorMap(passes.d_out, query_box),
        "backward": passes.values(),
    }
    passes.before()
    program.launch(kernel, passes.blocks, THREADS, values, target.shared_bytes)
    passes.after()


def _mapped(problem: Problem) -> list[View]:
    return [view.without_broadcast(0, 2) for view in (problem.q, problem.k, problem.v)]
