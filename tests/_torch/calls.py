"""A small call of every public function, with every option in some call, on tensors from one pool."""

import functools
import inspect

import torch

import cupyattn as ca
from cupyattn.compat import flash_attn, flashinfer, scaled_dot_product_attention
from cupyattn.compat.llama_act_combine import LlamaActCombine

TRAINED = (
    "q",
    "k",
    "v",
    "kv",
    "x",
    "y",
    "lse",
    "lse_b",
    "rows",
    "weight",
    "bias",
    "sinks",
    "slopes",
    "learned",
)
CACHES = ("k_cache", "v_cache", "pool", "cache8")
HEADS, KV_HEADS = 4, 2


def pool(device="cpu", seed=0, batch=2, length=9):
    """Another seed gives other values, lengths and offsets in the same shapes."""
    generator = torch.Generator().manual_seed(seed)
    dtype, dim = (torch.float32, 8) if device == "cpu" else (torch.bfloat16, 64)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(dtype)

    def ints(high, *shape):
        return torch.randint(high, shape, generator=generator, dtype=torch.int32)

    wide = functools.partial(normal, dtype=torch.float32)
    tokens, pages = batch * length, 5 * batch
    tensors = {
        **{name: normal(batch, length, HEADS, dim) for name in "qxy"},
        **{name: normal(batch, length, KV_HEADS, dim) for name in "kv"},
        **{name: normal(pages, 16, KV_HEADS, dim) for name in ("k_cache", "v_cache")},
        **{name: wide(batch, length, HEADS) for name in ("lse", "lse_b")},
        **{name: wide(length, dim // 2) for name in ("cos", "sin")},
        "rows": normal(tokens, HEADS, dim),
        "new": normal(batch, 2, KV_HEADS, dim),
        "last": normal(batch, HEADS, dim),
        "kv": normal(batch, length, 2, KV_HEADS, dim),
        "pool": normal(50, KV_HEADS, dim),
        "cache8": normal(pages, 16, KV_HEADS, dim).to(torch.float8_e4m3fn),
        "scales": wide(KV_HEADS).abs() + 0.5,
        "weight": normal(dim),
        "bias": normal(HEADS, length, length),
        "mask": wide(batch, 1, length, length) > -0.5,
        "sinks": wide(HEADS),
        "slopes": wide(HEADS).abs() / 4,
        "learned": wide(HEADS, 7),
        "document": ints(2, batch, tokens),
        "lens": 3 + ints(length - 3, batch),
        "cached": length + ints(9, batch),
        "offsets": (torch.arange(batch + 1) * (length - 2) + ints(3, batch + 1)).int(),  # with spare rows
        "table": torch.randperm(pages, generator=generator).view(batch, 5).int(),
        "slots": ints(50, batch, length),
        "positions": ints(length, batch, length),
        "lines": ints(length, batch, HEADS, 3),
        "blocks": wide(batch, HEADS, 1, 1) > -1,
    }
    return {name: x.to(device) for name, x in tensors.items()}


def functions(learned, document):
    """They read `b` and `h`, and both kinds of array."""
    return {
        "score_mod": lambda score, b, h, i, j: score + learned[h, (i - j) % 7] * (b + 1),
        "mask_mod": lambda b, h, i, j: (document[b, i] == document[b, j]) | (j == h),
    }


def attention(q, k, v):
    return ca.attention(q, k, v, causal=True, scale=q.shape[-1] ** -0.25)


def attention_with_arrays(q, k, v, lens, bias, mask, sinks, slopes):
    options = {"kv_lens": lens, "bias": bias, "mask": mask, "sinks": sinks, "alibi_slopes": slopes}
    out, lse = ca.attention(q, k, v, **options, return_lse=True, invariant=True)
    return out, lse


def attention_with_functions(q, k, v, learned, document):
    return ca.attention(q, k, v, **functions(learned, document))


def attention_with_dropout(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ca.attention(q, k, v, layout="hsd", softcap=2.0, window=(3, 1), dropout=0.5, seed=7)


def varlen_attention(rows, offsets, sinks):
    return ca.varlen_attention(
        rows, rows, rows, offsets, kv_offsets=offsets, sinks=sinks, dropout=0.5, seed=7
    )


def sparse_attention(q, k, v, lines):
    index = ca.lines_to_index(lines, lines, 64, 9)
    return ca.sparse_attention(q, k, v, index, causal=True)


def merge_state(x, lse, y, lse_b):
    out, lse = ca.merge_state(x, lse, y, lse_b)
    return out, lse


def merge_states(x, lse):
    stacked, stacked_lse = ca.merge_states(x, lse, axis=1)
    ragged, ragged_lse = ca.merge_states(x, lse, offsets=[0, 1, 1])
    return stacked, stacked_lse, ragged, ragged_lse


def rotary(q, k, cos, sin, positions):
    q, k = ca.rotary((q, k), cos, sin, positions=positions)
    return k, ca.rotary(q, cos, sin, interleaved=True)


def activations(x, y, weight):
    return ca.swiglu(x, y, alpha=1.7, limit=1.0, offset=1.0), ca.geglu(x, y, weight, approximate="tanh")


def rms_norm(x, weight, y):
    normed, total = ca.rms_norm(x, weight, eps=0.1, offset=1.0, residual=y)
    return ca.rms_norm(x, weight), normed, total


def sdpa(q, k, v):
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)


def stand_ins(q, kv, k, v):
    return (
        flash_attn.flash_attn_kvpacked_func(q, kv, causal=True),
        LlamaActCombine.apply(torch.cat([k, v], -1), v),
    )


def paged_attention(q, k_cache, v_cache, table, cached):
    return ca.paged_attention(q, k_cache, v_cache, table, cached, causal=True)


def packed_queries(rows, cache8, table, cached, offsets, scales):
    return ca.paged_attention(
        rows, cache8, cache8, table, cached, q_offsets=offsets, k_scale=scales, v_scale=0.5
    )


def eight_bits(q, k, v, cache8, scales):
    return ca.attention(q, k, v, precision="8bit"), ca.attention(
        cache8, cache8, cache8, q_scale=scales, k_scale=0.5
    )


def token_attention(last, pool, slots, lens):
    return ca.token_attention(last, pool, pool, slots, lens)


def attention_weights(q, k, bias, lens):
    return ca.attention_weights(q, k, bias=bias, kv_lens=lens)


def key_mass(q, k, sinks, k_cache, table, cached):
    return ca.key_mass(q, k, sinks=sinks), ca.key_mass(q, k_cache, page_table=table, kv_lens=cached)


def vertical_slash_index(q, k):
    return tuple(ca.vertical_slash_index(q, k, verticals=30, slashes=50))


def lines_to_index(lines):
    index = ca.lines_to_index(lines, lines, 70, 200, causal=True)
    return *index, index.to_mask(70, 200)


def block_mask_to_index(blocks):
    return tuple(ca.block_mask_to_index(blocks))


def rotary_table(q):
    scaling = {"local": {"rope_type": "linear", "factor": 2.0}}
    cos, sin = ca.rotary_table(9, 8, base=100.0, scaling=scaling, layer_type="local", like=q)
    return cos, sin


def append_kv(k, v, k_cache, v_cache, table, cached):
    caches = k_cache.clone(), v_cache.clone()
    ca.append_kv(*caches, k, v, table, cached)
    return caches


def attention_into_out(q, k, v):
    ca.attention(q, k, v, causal=True, out=(out := q.clone()))
    return out


def in_place(x, y, lse, lse_b, weight, cos, sin):
    x, y, lse = x.clone(), y.clone(), lse.clone()
    ca.swiglu(x, y, out=x)
    ca.rms_norm(x, weight, residual=y, out=(x, y))
    ca.rotary(x, cos, sin, out=x)
    ca.merge_state(x, lse, y, lse_b, out=(x, lse))
    return x, y, lse


def serving_stand_ins(q, new, k_cache, v_cache, table, lens, lse):
    caches = k_cache.clone(), v_cache.clone()
    out = flash_attn.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=lens, block_table=table)
    out, lse = flashinfer.merge_states(out, lse)
    return *caches, out, lse


# By the columns of the table in docs/torch.md.
COLUMNS = {
    "Trainable": [
        *(attention, attention_with_arrays, attention_with_dropout),
        *(
            varlen_attention,
            sparse_attention,
            merge_state,
            merge_states,
            rotary,
            activations,
            rms_norm,
            sdpa,
            stand_ins,
        ),
    ],
    "With functions": [attention_with_functions],
    "Inference": [
        *(paged_attention, packed_queries, eight_bits, token_attention, attention_weights, key_mass),
        *(vertical_slash_index, lines_to_index, block_mask_to_index, rotary_table),
    ],
    "Writing": [append_kv, attention_into_out, in_place, serving_stand_ins],
}
TRAINABLE = COLUMNS["Trainable"] + COLUMNS["With functions"]


@functools.cache
def parameters(call):
    return tuple(inspect.signature(call).parameters)


def together(calls):
    """One function of a dict of tensors, which gives all results in one list, and the names that it reads."""
    plan = [(call, parameters(call), call in TRAINABLE) for call in calls]
    mixed = len({trains for *_, trains in plan}) > 1

    def function(tensors):
        results = []
        for call, names, trains in plan:
            result = call(*[tensors[n].detach() if mixed and not trains else tensors[n] for n in names])
            results += list(result) if isinstance(result, tuple) else [result]
        return results

    return function, list(dict.fromkeys(name for _, names, _ in plan for name in names))
