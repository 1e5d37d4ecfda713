"""Launches the decode kernel."""

from __future__ import annotations

from ...core.problem import Problem
from ...core.views import INT64, sum_dtype
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.structs import divisor
from . import params as params
from . import tiles
from .params import Lengths, Packing

MAX_TEAM_SIZE = 8
_LEVELS, _FAN_IN = 2, 32  # as in attention/partial_states.cuh


def choose_tile(program: Program, problem: Problem, typical_queries: int) -> tiles.WarpTile | None:
    """None where the rows are too wide for the card's shared memory."""
    batch, target = problem.batch, program.target
    streams = max(batch.count, 1) * problem.k.shape[2]
    long = streams <= target.processors and streams * batch.capacity >= 256 * target.processors
    rows = problem.group * typical_queries
    return tiles.decode_tile(params.widths(problem), target, rows, long, params.may_be_latent(problem))


def launch_decode(
    program: Program, problem: Problem, tile: tiles.WarpTile, prefilled_from: int | None = None
) -> None:
    """With `prefilled_from`, the prefill just launched takes sequences with that many queries or more."""
    lengths = Lengths() if prefilled_from is None else Lengths(longest=prefilled_from - 1)
    batch, widths, target = problem.batch, params.widths(problem), program.target
    units_per_kv_head = -(-problem.group // tile.rows)
    packing = Packing.of(problem, tile.rows, -(-problem.group // units_per_kv_head))

    team_size = max(size for size in range(1, MAX_TEAM_SIZE + 1) if packing.units % size == 0)
    team_units = packing.units // team_size
    resident_teams = tile.blocks_per_processor(widths, target) * target.processors // team_size
    most_tiles = (
        params.most_token_tiles(problem, packing) * team_units * (-(-batch.capacity // tile.keys) + 2)
    )
    teams = min(max(resident_teams, 1), _FAN_IN**_LEVELS, most_tiles)
    kernel = Kernel.of(
        "attention/decode.cu",
        "decode",
        **params.macros(problem, tile.rows, tile.keys),
        **tile.macros(widths, target),
        COST="int" if most_tiles < 2**29 else "i64",
    )
    blocks, rows = teams * team_size, min(packing.tokens, batch.q_rows) * packing.heads
    values = {
        "attention": params.values(problem, packing, lengths),
        "sharing": {
            "all_teams": divisor(teams),
            "even_teams": divisor(_even_teams(teams, max(batch.count, 1) * team_units)),
            "team_size": divisor(team_size),
            "team_units": team_units,
        },
        "beside_prefill": prefilled_from is not None,
        "partials": {
            "states": program.scratch(
                (_LEVELS, 2 * blocks, rows, widths.state_row), sum_dtype(problem.q.dtype)
            ),
            "counters": program.scratch((_LEVELS, 2 * blocks), INT64),
            "places": 2 * blocks,
            "rows": rows,
        },
    }
    program.launch(kernel, blocks, tile.threads, values, tile.shared_bytes(widths))


def _even_teams(most: int, jobs: int) -> int:
    """Nearly `most`. If the jobs turn out equally long, a count that fits them saves cuts and merges."""
    even = most // jobs * jobs if jobs <= most else next(n for n in range(most, 0, -1) if jobs % n == 0)
    one_level = min(even, _FAN_IN * jobs)
    return next(count for count in (one_level, even, most) if 100 * count >= 93 * most)
