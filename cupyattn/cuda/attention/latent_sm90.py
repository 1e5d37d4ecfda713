"""Hopper's kernel for latent attention (MLA), where V is the first 512 of K's 576 columns."""

from __future__ import annotations

import math

from ...core.problem import MAX_LENGTH, Problem
from ...core.tracing import computed, least, most
from ...core.views import FLOAT8, FLOAT16, FLOAT32
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...jit.target import Target
from ...jit.tensor_map import PANEL, TensorMap, mappable
from ...jit.wgmma import wgmma_add_rows, wgmma_functions
from . import params, split_keys, stream_k
from .params import Lengths, Packing

ROWS = KEYS = 64
MAX_BLOCKS_PER_GROUP = 4  # that read the same keys together
_SCHEDULER_BYTES, _SPLIT_BYTES = 32 * 128, 256  # room for a warp's StreamKScheduler, and for a SplitWork


def takes(problem: Problem, target: Target, lengths: Lengths) -> bool:
    """All of a sequence's queries meet the same key tiles, so many queries that see few keys go elsewhere."""
    if target.arch != 90 or params.widths(problem)[:3] != (576, 512, 2) or not params.may_be_latent(problem):
        return False
    if problem.invariant or problem.sparse or lengths != Lengths() or not params.has_vector_rows(problem):
        return False
    queries, hides_tiles = (
        _typical_queries(problem),
        problem.mask or problem.mask_mod or problem.left < MAX_LENGTH,
    )
    return problem.group * queries > 16 and (not hides_tiles or queries <= 16)


def launch(program: Program, problem: Problem, lengths: Lengths) -> None:
    heads = int(computed(_packed_heads, problem.group, _typical_queries(problem)))
    target, packing = program.target, Packing.of(problem, ROWS, heads)
    split = stream_k.split(problem, packing, KEYS, target.processors, MAX_BLOCKS_PER_GROUP)
    k = problem.k.without_broadcast(0, 2)
    box_keys = _box_keys(problem) if k.dtype != FLOAT8 and mappable(k) else 0
    paired = box_keys > 0 and packing.packs_per_kv_head % 2 == 0 and split.blocks_per_group % 2 == 0
    box_keys = min(box_keys, KEYS // 2) if paired else box_keys
    factor = FLOAT16 if k.dtype == FLOAT8 else k.dtype
    kernel = Kernel.of(
        "attention/forward/latent_sm90.cu",
        "latent_sm90",
        **params.macros(problem, ROWS, KEYS),
        COST=split.cost_type,
        PAIRED=paired,
        EVICT_FIRST=box_keys > 0,
        STAGES=2 if _scores_need_registers(problem) else 3,
        SHARED_BYTES=target.shared_bytes,
        WGMMA_FUNCTIONS=f"{wgmma_functions(factor, KEYS)} {wgmma_add_rows(factor, 256)}",
    )
    rows, slots = least(packing.tokens, problem.batch.q_rows) * packing.heads, 2 * split.blocks
    states = {
        "works": program.scratch((slots, _SPLIT_BYTES)),
        "states": program.scratch((slots, rows, params.widths(problem).state_row), FLOAT32),
        "works_per_block": 2,
        "rows": rows,
    }
    values = {
        "attention": params.values(problem, packing, lengths),
        "splits": states,
        "k_map": TensorMap(k, (1, box_keys, 1, PANEL)) if box_keys else None,
        "stream_k": split.values,
        "schedulers": program.scratch((split.blocks, _SCHEDULER_BYTES)),
        "box_keys": box_keys,
    }
    program.launch(kernel, split.blocks, 384, values, target.shared_bytes)
    split_keys.merge(program, problem, packing, split.blocks, states)


def _typical_queries(problem: Problem) -> int:
    batch = problem.batch
    return most(batch.q_rows // most(batch.count, 1), 1) if batch.q_offsets else batch.q_rows


def _scores_need_registers(problem: Problem) -> bool:
    """If so, most of the queries stay in shared memory, in place of a third stage."""
    return any((problem.bias, problem.mask, problem.score_mod, problem.mask_mod, problem.dropout))


def _packed_heads(group: int, queries: int) -> int:
    """The fewest tiles, and then the most queries to one: only tiles of the same queries share their keys."""
    queries = queries if queries <= 4 else 1  # perhaps a prefill among decodes

    def cost(heads: int) -> tuple[int, int]:
        token_tiles = -(-queries // (ROWS // heads))
        return token_tiles * -(-group // heads), token_tiles

    packs = [-(-group // (ROWS // tokens)) for tokens in (1, 2, 3, 4)]
    return min((-(-group // count) for count in packs), key=cost)


def _box_keys(problem: Problem) -> int:
    """The keys that one TMA copy can take: consecutive in memory, and whole periods of the swizzle."""
    batch = problem.batch
    if batch.page_table is None:
        return KEYS
    keys = 0 if batch.kv_starts or batch.right_aligned else math.gcd(batch.page_size, KEYS)
    return keys if keys % 8 == 0 else 0
