"""Launches the decode kernel."""

from __future__ import annotations

from ..problem import Problem
from ..views import FLOAT32, INT64
from . import attention_params as params
from . import tiles
from .attention_params import Lengths, Packing
from .compiler import Kernel
from .program import Program
from .structs import divisor

MAX_TEAM_SIZE = 8
_PLACES, _ROW_PADDING, _MAX_PIECES = 4, 8, 32 * 32  # as in attention/partial_states.cuh


def launch_decode(program: Program, problem: Problem, lengths: Lengths, typical_queries: int) -> None:
    batch, dims, target = problem.batch, params.padded_dims(problem), program.target
    choices = tiles.decode_tiles(*dims, problem.group * typical_queries)
    tile = next(tile for tile in choices if tile.shared_bytes(*dims) <= target.shared_bytes)
    units_per_kv_head = -(-problem.group // tile.rows)
    packing = Packing.of(problem, tile.rows, -(-problem.group // units_per_kv_head))
    kernel = Kernel.of(
        "attention/decode.cu",
        "decode",
        **params.macros(problem, tile.rows, tile.keys),
        **tile.macros(*dims, target),
    )

    team_size = max(size for size in range(1, MAX_TEAM_SIZE + 1) if packing.units % size == 0)
    team_units = packing.units // team_size
    resident_teams = tile.blocks_per_processor(*dims, target) * target.processors // team_size
    teams = _team_count(min(max(resident_teams, 1), _MAX_PIECES), max(batch.count, 1) * team_units)
    if batch.q_offsets is None:  # no more than there can be key tiles
        token_tiles = batch.count * -(-batch.q_rows // packing.tokens)
        teams = min(teams, token_tiles * team_units * (-(-batch.capacity // tile.keys) + 1))
    blocks, rows = teams * team_size, min(packing.tokens, batch.q_rows) * packing.heads
    values = {
        "attention": params.values(problem, packing, lengths),
        "team_size": divisor(team_size),
        "teams": teams,
        "team_units": team_units,
        "partials": {
            "states": program.scratch((blocks, _PLACES, rows, dims[1] + _ROW_PADDING), FLOAT32),
            "counters": program.scratch((blocks, _PLACES), INT64),
            "rows": rows,
        },
    }
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(*dims))


def _team_count(most: int, jobs: int) -> int:
    """Nearly `most`. If the jobs turn out equally long, a count that fits them evenly saves cuts and merges."""
    even = most // jobs * jobs if jobs <= most else next(n for n in range(most, 0, -1) if jobs % n == 0)
    return even if even >= 0.85 * most else most
