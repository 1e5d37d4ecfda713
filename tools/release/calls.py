"""Small calls that between them reach every op that torch can trace, with every option that it stores."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

import cupyattn as ca
from cupyattn.compat import colossalai, flash_attn, flashinfer, vllm_flash_attn

Tensors = dict[str, torch.Tensor]
Results = Iterator[tuple[str, Any]]

# The inputs that `training` differentiates. There are 2 sequences of 3 queries and 4 keys.
WEIGHTS = {
    "q": (2, 3, 2, 4), "k": (2, 4, 1, 4), "v": (2, 4, 1, 4), "qkv": (2, 2, 3, 1, 4), "bias": (2, 3, 4),
    "sinks": (2,), "a": (3, 2, 4), "b": (3, 2, 4), "lse_a": (3, 2), "lse_b": (3, 2), "weight": (4,),
}  # fmt: skip


def make_inputs() -> Tensors:
    torch.manual_seed(0)
    shapes = WEIGHTS | {"k_cache": (4, 2, 1, 4), "v_cache": (4, 2, 1, 4), "cos": (6, 2), "sin": (6, 2)}
    indices = {
        "q_offsets": [0, 2, 6], "kv_offsets": [0, 3, 8], "kv_lens": [4, 3], "used": [2, 1], "pads": [1, 0],
        "pages": [[2, 0], [3, 1]], "slots": [[5, 0, 2, 7], [1, 6, 3, 4]], "positions": [[4, 0, 2], [1, 5, 3]],
        "block_count": [[[1], [0]]] * 2, "block_offset": [[[[2]], [[0]]]] * 2,
        "column_count": [[[1], [2]]] * 2, "column_index": [[[[0, 0]], [[0, 2]]]] * 2,
        "lines": [[[70, 3], [0, 9]]] * 2,
    }  # fmt: skip
    return (
        {name: torch.randn(shape) for name, shape in shapes.items()}
        | {name: torch.tensor(values, dtype=torch.int32) for name, values in indices.items()}
        | {"slopes": torch.tensor([0.5, 0.25]), "scales": torch.tensor([0.5]), "seed": torch.tensor([11])}
        | {"mask": torch.rand(2, 3, 4) < 0.7}
    )


def training(inputs: Tensors) -> Results:
    """The calls that have a gradient."""
    t = SimpleNamespace(**inputs)
    qkv, kv = (t.q, t.k, t.v), torch.stack([t.k, t.v], 2)
    packed = [x.flatten(0, 1) for x in qkv]
    offsets, index = (t.q_offsets, t.kv_offsets), ca.SparseIndex(*map(inputs.get, ca.SparseIndex._fields))
    score: Any = {"scale": 0.7, "softcap": 1.5, "causal": True, "window": (1, None), "return_lse": True}
    arrays: Any = {"alibi_slopes": t.slopes, "bias": t.bias, "mask": t.mask, "sinks": t.sinks}
    yield "attention", ca.attention(*qkv)
    yield "score options", ca.attention(*qkv, **score)
    yield "array options", ca.attention(*qkv, kv_lens=t.kv_lens, **arrays)
    yield "lists", ca.attention(*qkv, kv_lens=[4, 2], window=[1, 1])  # type: ignore[call-overload]
    yield (
        "heads first",
        ca.attention(t.q.transpose(1, 2), t.k.transpose(1, 2), t.v.transpose(1, 2), layout="hsd"),
    )
    yield "dropout", ca.attention(*qkv, dropout=0.3, seed=7)
    yield "seed array", ca.attention(*qkv, dropout=0.3, seed=t.seed, invariant=True, **score)
    yield "varlen", ca.varlen_attention(packed[0], packed[1], packed[2], *offsets, **score)
    yield "sparse", ca.sparse_attention(*qkv, index, causal=True)
    yield "merge_state", ca.merge_state(t.a, t.lse_a, t.b, t.lse_b)
    yield "merge_states", ca.merge_states(t.a, t.lse_a, axis=1)
    yield "merge segments", ca.merge_states(t.a, t.lse_a, offsets=[0, 1, 3])
    yield "rotary", ca.rotary(t.q, t.cos, t.sin, positions=t.positions)
    yield "rotary pair", ca.rotary((t.q, t.k[:, :3]), t.cos, t.sin, positions=t.positions, interleaved=True)
    yield "swiglu", ca.swiglu(t.a, t.b, t.a)
    yield "geglu", ca.geglu(t.a, t.b)
    yield "geglu tanh", ca.geglu(t.a, t.b, approximate="tanh")
    yield "rms_norm", ca.rms_norm(t.a, t.weight, eps=0.1)

    flash: Any = {"softmax_scale": 0.7, "softcap": 1.5, "window_size": (1, 0), "return_attn_probs": True}
    yield "flash", flash_attn.flash_attn_func(*qkv, alibi_slopes=t.slopes, deterministic=True, **flash)[:2]
    yield "flash qkv", flash_attn.flash_attn_qkvpacked_func(t.qkv, causal=True)
    yield "flash kv", flash_attn.flash_attn_kvpacked_func(t.q, kv)
    yield "flash varlen", flash_attn.flash_attn_varlen_func(packed[0], packed[1], packed[2], *offsets, 4, 5)
    yield "flash varlen qkv", flash_attn.flash_attn_varlen_qkvpacked_func(t.qkv.flatten(0, 1), [0, 1, 4], 3)
    yield (
        "flash varlen kv",
        flash_attn.flash_attn_varlen_kvpacked_func(packed[0], kv.flatten(0, 1), *offsets, 4, 5),
    )
    yield "vllm sparse", vllm_flash_attn.sparse_attn_func(*qkv, *index, deterministic=True)
    yield "LlamaActCombine", colossalai.LlamaActCombine.apply(t.a, t.b[..., :2])


def inference(inputs: Tensors) -> Results:
    """The calls that read a cache, write to an argument or build an index."""
    t = SimpleNamespace(**inputs)
    packed = t.q.flatten(0, 1), t.k.flatten(0, 1), t.v.flatten(0, 1)
    caches, paging = (t.k_cache, t.v_cache), (t.pages, t.kv_lens)
    float8 = t.k_cache.to(torch.float8_e4m3fn), t.v_cache.to(torch.float8_e4m3fn)
    index = ca.SparseIndex(*map(inputs.get, ca.SparseIndex._fields))
    offsets: Any = {"q_offsets": t.q_offsets, "kv_offsets": t.kv_offsets}
    yield "attention out", ca.attention(t.q, t.k, t.v, return_lse=True, out=torch.zeros_like(t.q))
    yield "paged", ca.paged_attention(t.q, *caches, *paging, causal=True, sinks=t.sinks, invariant=True)
    yield (
        "paged ragged",
        ca.paged_attention(packed[0], *caches, [[2, 0], [3, 1]], [4, 4], q_offsets=[0, 2, 6]),
    )
    yield "float8", ca.paged_attention(t.q.half(), *float8, *paging, k_scale=0.5, v_scale=2.0)
    yield (
        "float8 arrays",
        ca.paged_attention(t.q.half(), *float8, *paging, k_scale=t.scales, v_scale=t.scales),
    )
    yield "tokens", ca.token_attention(t.q[:, 0], *packed[1:], t.slots, t.kv_lens, return_lse=True)
    yield "sparse ragged", ca.sparse_attention(*packed, index, **offsets)

    state, x = (t.a.clone(), t.lse_a.clone()), t.q.clone()
    yield "merge_state out", ca.merge_state(*state, t.b, t.lse_b, out=state)
    yield "merge_states out", ca.merge_states(t.a, t.lse_a, out=(t.b[0].clone(), t.lse_b[0].clone()))
    yield "rotary in place", ca.rotary(x, t.cos, t.sin, positions=t.positions, out=x)
    pair = t.q.clone(), t.k[:, :3].clone()
    yield "rotary pair in place", ca.rotary(pair, t.cos, t.sin, positions=t.positions, out=pair)
    yield "rotary out", ca.rotary(t.q, t.cos, t.sin, positions=t.positions, out=torch.zeros_like(t.q))
    yield "rotary_table", ca.rotary_table(3, 4, base=100.0, like=t.q)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    yield "rotary_table yarn", ca.rotary_table(3, 8, scaling=yarn, like=t.q)
    yield "swiglu out", ca.swiglu(t.a, t.b, out=torch.zeros_like(t.a))
    yield "rms_norm out", ca.rms_norm(t.a, t.weight, out=torch.zeros_like(t.a))
    written = t.k_cache.clone(), t.v_cache.clone()
    ca.append_kv(*written, t.k[:, :2], t.v[:, :2], *paging)
    yield "append_kv", written
    written = float8[0].clone(), float8[1].clone()
    new = packed[1][:3].half(), packed[2][:3].half()
    ca.append_kv(*written, *new, *paging, q_offsets=[0, 1, 3], k_scale=0.5, v_scale=t.scales)
    yield "append_kv float8", (written[0].float(), written[1].float())

    yield "estimate", ca.vertical_slash_index(t.q, t.k, verticals=31, slashes=60, scale=0.7)
    offsets = {"q_offsets": [0, 2, 6], "kv_offsets": [0, 3, 8]}
    yield "estimate ragged", ca.vertical_slash_index(*packed[:2], verticals=[30, 31], slashes=50, **offsets)
    yield "lines", ca.lines_to_index(t.lines, t.lines, 70, 200, causal=True)
    yield "block mask", ca.block_mask_to_index(t.mask[None])
    yield "to_mask", index.to_mask(3, 5)
    yield from _stand_ins(t)


def _stand_ins(t: SimpleNamespace) -> Results:
    q, k, v = t.q.flatten(0, 1), t.k.flatten(0, 1), t.v.flatten(0, 1)
    caches, new = (t.k_cache, t.v_cache), (t.k[:, :1], t.v[:, :1])
    written = t.k.clone(), t.v.clone()
    options: Any = {"softmax_scale": 0.7, "softcap": 1.5, "window_size": (2, 0), "return_softmax_lse": True}
    attend = flash_attn.flash_attn_with_kvcache
    yield "kvcache append", (*attend(t.q[:, :1], *written, *new, t.cos, t.sin, t.used, **options), *written)
    written = t.k_cache.clone(), t.v_cache.clone()
    options = {"block_table": t.pages, "rotary_interleaved": False, "causal": True}
    yield "kvcache paged", (attend(t.q[:, :1], *written, *new, t.cos, t.sin, 2, **options), *written)
    yield "kvcache rows", attend(t.q, t.k, t.v, cache_seqlens=t.kv_lens, cache_batch_idx=t.pads)
    yield "kvcache leftpad", attend(t.q, t.k, t.v, cache_seqlens=t.kv_lens, cache_leftpad=t.pads)
    yield (
        "flash paged",
        flash_attn.flash_attn_varlen_func(q, *caches, t.q_offsets, [0, 3, 7], 4, 4, block_table=t.pages),
    )

    vllm = vllm_flash_attn
    yield "vllm ragged", vllm.flash_attn_varlen_func(q, k, v, 4, t.q_offsets, 5, t.kv_offsets, causal=True)
    yield "vllm padded", vllm.flash_attn_varlen_func(q, t.k, t.v, 4, t.q_offsets, 4, seqused_k=t.kv_lens)
    options = {
        "block_table": t.pages,
        "s_aux": t.sinks,
        "return_softmax_lse": True,
        "out": torch.zeros_like(q),
    }
    yield "vllm paged", vllm.flash_attn_varlen_func(q, *caches, 4, t.q_offsets, 4, None, t.kv_lens, **options)
    yield (
        "vllm kvcache",
        vllm.flash_attn_with_kvcache(t.q, t.k, t.v, s_aux=t.sinks, out=torch.zeros_like(t.q)),
    )
    index = t.block_count, t.block_offset, t.column_count, t.column_index
    yield "vllm sparse ragged", vllm.sparse_attn_varlen_func(q, k, v, *index, t.q_offsets, t.kv_offsets, 4, 5)
    lens = t.kv_lens * 30
    yield "vllm lines", vllm.convert_vertical_slash_indexes(lens, lens, t.lines, t.lines, 128, 64, 64, False)

    yield "flashinfer pair", flashinfer.merge_state(t.a, t.lse_a, t.b, t.lse_b)
    state = t.a.clone(), t.lse_a.clone()
    flashinfer.merge_state_in_place(*state, t.b, t.lse_b, t.lse_a[:, 0] > t.lse_a[:, 0].min())
    yield "flashinfer in place", state
    yield "flashinfer stack", flashinfer.merge_states(t.a[None], t.lse_a[None])
    yield "flashinfer segments", flashinfer.cascade.variable_length_merge_states(q, q[..., 0], t.q_offsets)

    out = torch.zeros_like(t.q[:, 0])
    colossalai.token_attention_fwd(t.q[:, 0], k, v, out, t.slots, t.used, t.kv_lens, 4, t.slopes)
    yield "colossalai tokens", out
    pair = t.a.clone(), t.b.clone()
    colossalai.rotary_embedding(*pair, t.cos, t.sin)
    yield "colossalai rotary", pair
    query, cache = t.a[:2].clone(), t.k_cache.transpose(1, 2).clone()
    colossalai.rotary_embedding(query, t.k[:, 0], t.cos, t.sin, cache, t.pages, t.kv_lens)
    yield "colossalai rotary cache", (query, cache)
