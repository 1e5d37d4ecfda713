"""The calls of a serving loop, on arrays that `x` makes. Each step has other sizes and another scale."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np

import cupyattn as ca
from cupyattn.compat.flash_attn import flash_attn_with_kvcache

HEADS, KV_HEADS, DIM, PAGES = 32, 8, 128, 500


def steps(count, seed=0):
    """Half of the batches only decode, and the others have prompts among them."""
    draw = random.Random(seed)
    for _ in range(count):
        batch = draw.randint(2, 256)
        prompts = draw.choice([0, draw.randint(1, 4096)])
        yield SimpleNamespace(
            batch=batch, tokens=batch + prompts, pages=draw.randint(8, 512), scale=draw.uniform(0.05, 0.2)
        )


def _caches(x, dtype="float16"):
    return [x(PAGES, 16, KV_HEADS, DIM, dtype=dtype) for _ in "kv"]


def _lists(x, s):
    return x.ints(s.batch, s.pages), x.ints(s.batch)


def _host_offsets(s):
    return [*range(s.batch), s.tokens]


def mixed(x, s, **options):
    given = x(s.tokens, HEADS, DIM), *_caches(x), *_lists(x, s)
    return partial(
        ca.paged_attention, *given, q_offsets=x.ints(s.batch + 1), causal=True, scale=s.scale, **options
    )


def capped_in_a_window(x, s):
    return mixed(x, s, softcap=300 * s.scale, window=[s.tokens, 0])


def with_functions(x, s):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score * s.scale + (q_idx - kv_idx) / s.tokens

    return mixed(x, s, score_mod=score_mod, mask_mod=lambda b, h, q_idx, kv_idx: q_idx - kv_idx < s.tokens)


def documents(x, s):
    length = s.tokens + 512
    document, given = x.ints(length), [x(1, length, KV_HEADS, DIM) for _ in "qkv"]
    return partial(ca.attention, *given, mask_mod=lambda b, h, q, kv: document[q] == document[kv])


def paged(x, s):
    return partial(ca.paged_attention, x(s.batch, 1, HEADS, DIM), *_caches(x), *_lists(x, s), scale=s.scale)


def float8(x, s):
    given = x(s.batch, 1, HEADS, DIM), *_caches(x, "float8_e4m3fn"), *_lists(x, s)
    return partial(ca.paged_attention, *given, k_scale=s.scale, v_scale=2 * s.scale)


def lengths_in_a_list(x, s):
    given = x(s.batch, 1, HEADS, DIM), *_caches(x), x.ints(s.batch, s.pages), [s.pages] * s.batch
    return partial(ca.paged_attention, *given, scale=s.scale)


def all_on_the_host(x, s):
    table, lens = np.zeros((s.batch, s.pages // 8), np.int32), np.full(s.batch, 9)
    given = x(s.tokens, HEADS, DIM), *_caches(x), table, lens
    return partial(ca.paged_attention, *given, q_offsets=_host_offsets(s), sinks=[s.scale] * HEADS)


def varlen(x, s):
    given = x(s.tokens, HEADS, DIM), x(s.tokens, KV_HEADS, DIM), x(s.tokens, KV_HEADS, DIM)
    return partial(ca.varlen_attention, *given, x.ints(s.batch + 1), causal=True, scale=s.scale)


def float8_queries(x, s):
    given = x(s.tokens, HEADS, DIM, dtype="float8_e4m3fn"), *_caches(x, "float8_e4m3fn"), *_lists(x, s)
    return partial(ca.paged_attention, *given, q_offsets=x.ints(s.batch + 1), q_scale=s.scale)


def quantised(x, s):
    return partial(varlen(x, s), precision="8bit")


def varlen_with_context(x, s):
    keys = s.tokens + s.batch * s.pages
    given = x(s.tokens, HEADS, DIM), x(keys, KV_HEADS, DIM), x(keys, KV_HEADS, DIM)
    offsets = _host_offsets(s), x.ints(s.batch + 1)
    return partial(ca.varlen_attention, *given, *offsets, causal=True, scale=s.scale)


def tokens(x, s):
    given = x(s.batch, HEADS, DIM), x(9000, KV_HEADS, DIM), x(9000, KV_HEADS, DIM)
    return partial(ca.token_attention, *given, x.ints(s.batch, 16 * s.pages), x.ints(s.batch), scale=s.scale)


def dense(x, s):
    batch, queries = s.batch // 8 + 1, s.tokens - s.batch + 1
    given = [x(batch, queries + s.pages, KV_HEADS, DIM) for _ in "kv"]
    return partial(ca.attention, x(batch, queries, HEADS, DIM), *given, causal=True, scale=s.scale)


def dropout(x, s):
    return partial(dense(x, s), dropout=s.scale, seed=s.tokens)


def append(x, s):
    given = *_caches(x, "float8_e4m3fn"), x(s.tokens, KV_HEADS, DIM), x(s.tokens, KV_HEADS, DIM)
    return partial(ca.append_kv, *given, *_lists(x, s), q_offsets=x.ints(s.batch + 1), k_scale=s.scale)


def append_by_lists(x, s):
    given = *_caches(x, "float8_e4m3fn"), x(s.batch, 1, KV_HEADS, DIM), x(s.batch, 1, KV_HEADS, DIM)
    lists = x.ints(s.batch, s.pages), [s.pages] * s.batch
    return partial(ca.append_kv, *given, *lists, k_scale=[s.scale] * KV_HEADS)


def rotary(x, s):
    q_and_k, tables = (
        (x(s.tokens, HEADS, DIM), x(s.tokens, KV_HEADS, DIM)),
        [x.floats(8192, 64) for _ in "cs"],
    )
    return partial(ca.rotary, q_and_k, *tables, positions=np.arange(s.tokens), out=q_and_k)


def norm(x, s):
    return partial(ca.rms_norm, x(s.tokens, 4096), x(4096), eps=s.scale)


def swiglu(x, s):
    return partial(ca.swiglu, x(s.tokens, 14336), x(s.tokens, 14336))


def clamped_swiglu(x, s):
    return partial(swiglu(x, s), limit=50 * s.scale)


def stand_in_with_a_window(x, s):
    new = [x(s.batch, 1, KV_HEADS, DIM) for _ in "kv"]
    given = x(s.batch, 1, HEADS, DIM), *_caches(x), *new, x(8192, 64), x(8192, 64), x.ints(s.batch)
    options = {"block_table": x.ints(s.batch, s.pages), "window_size": (s.tokens, 0)}
    return partial(flash_attn_with_kvcache, *given, **options)


def key_mass(x, s):
    table, lens = _lists(x, s)
    given = x(s.batch, s.pages // 16 + 1, HEADS, DIM), _caches(x)[0]
    return partial(ca.key_mass, *given, page_table=table, kv_lens=lens, causal=True, scale=s.scale)


def merge_pair(x, s):
    states = [array for _ in "ab" for array in (x(s.tokens, HEADS, DIM), x.floats(s.tokens, HEADS))]
    return partial(ca.merge_state, *states)


def merge_stack(x, s):
    count = s.pages // 8 + 1
    return partial(ca.merge_states, x(count, s.batch, HEADS, DIM), x.floats(count, s.batch, HEADS))


def merge_segments(x, s):
    return partial(
        ca.merge_states, x(s.tokens, HEADS, DIM), x.floats(s.tokens, HEADS), offsets=_host_offsets(s)
    )


CALLS = [
    *(mixed, capped_in_a_window, paged, float8, lengths_in_a_list, all_on_the_host),
    *(with_functions, documents, float8_queries, quantised),
    *(varlen, varlen_with_context, tokens, dense, dropout, append, append_by_lists),
    *(rotary, norm, swiglu, merge_pair, merge_stack, merge_segments),
    *(clamped_swiglu, stand_in_with_a_window, key_mass),
]
