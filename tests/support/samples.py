"""One small call of every function, in each direction, for the tests of rules that hold everywhere.

Other tests judge these calls' accuracy. Here a call is compared with itself: on other strides, on another
stream, in a graph. So each repeats bit for bit, and another seed gives other values in the same shapes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import cupyattn as ca
from cupyattn.compat import flash_attn, flashinfer, vllm_flash_attn
from cupyattn.compat.colossalai.kernel import triton as colossalai

from . import functions
from .cases import MEDIUM, Case, Inputs
from .sparse_lists import Lists

BATCH, QKV = 3, ("q", "k", "v")
MIXED = [(1, 700), (150, 200), (0, 5), (3, 0), (20, 300)]


class Sample(NamedTuple):
    function: Callable  # takes the arrays by name, and returns a tuple with all that it makes or writes to
    arrays: dict
    batched: tuple = ()  # the arrays whose first axis is the results' first, of BATCH independent entries

    def run(self, kind, **replacements):
        """On copies, since some functions write to their arguments."""
        arrays = {name: x.clone() for name, x in self.arrays.items() if name not in replacements}
        return kind.call(self.function, **arrays, **replacements)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(high, *shape):
    return torch.randint(high, shape, dtype=torch.int32)


def with_gradients(function, *args, incoming, **options):
    result, pullback = ca.vjp(function, *args, **options)
    return *(result if isinstance(result, tuple) else [result]), *pullback(*incoming)


def attention(form, lengths, wrt=(), omitted=(), **settings):
    """With `wrt`, the results are followed by those gradients."""

    def build(seed):
        turn = seed % len(lengths)
        options = {**MEDIUM, "causal": True, "invariant": bool(wrt), "seed": seed, **settings}
        inputs = Inputs(Case(form, lengths[turn:] + lengths[:turn], **options), "cpu")
        arguments = {name: x for name, x in inputs.arguments.items() if name not in omitted}
        arguments.update(zip(ca.SparseIndex._fields, arguments.pop("index", ()), strict=False))
        bound = {name: arguments.pop(name) for name in ("score_mod", "mask_mod") if name in arguments}
        for partial in bound.values():
            arguments.update(partial.keywords)
        if wrt:
            shape = arguments.pop("out").shape
            arguments.update(d_out=normal(*shape, dtype=options["dtype"]), d_lse=torch.randn(shape[:-1]))
        arrays = {name: x.contiguous() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        others = {name: x for name, x in arguments.items() if name not in arrays}

        def function(d_out=None, d_lse=None, **arrays):
            for name, partial in bound.items():
                arrays[name] = functools.partial(
                    partial, **{key: arrays.pop(key) for key in partial.keywords}
                )
            if inputs.case.lists:
                arrays["index"] = ca.SparseIndex(*[arrays.pop(name) for name in ca.SparseIndex._fields])
            if wrt:
                return with_gradients(inputs.function, **arrays, **others, wrt=wrt, incoming=(d_out, d_lse))
            return inputs.function(**arrays, **others)

        pools = {"k", "v"} if form == "tokens" else {"k_cache", "v_cache"}
        return Sample(function, arrays, () if "ragged" in form or bound else tuple(arrays.keys() - pools))

    return build


def all_batched(function, **arrays):
    return Sample(function, arrays, tuple(arrays))


def activations(seed, shape=(BATCH, 5, 4, 64)):
    def function(gate, up, d_out):
        return with_gradients(ca.swiglu, gate, up, incoming=[d_out])

    return all_batched(function, gate=normal(*shape), up=normal(*shape), d_out=normal(*shape))


def clamped_swiglu(seed, shape=(BATCH, 5, 4, 64)):
    def function(fused, d_out):
        halves = fused[..., ::2], fused[..., 1::2]
        return with_gradients(ca.swiglu, *halves, alpha=1.702, limit=1.0, offset=1.0, incoming=[d_out])

    return all_batched(function, fused=normal(*shape[:-1], 2 * shape[-1]), d_out=normal(*shape))


def residual_norm(seed, shape=(BATCH, 5, 4, 64)):
    def function(x, weight, residual, d_out, d_total):
        options = {"residual": residual, "offset": 1.0, "wrt": ("x", "weight", "residual")}
        return with_gradients(ca.rms_norm, x, weight, **options, incoming=[d_out, d_total])

    arrays = {name: normal(*shape) for name in ("x", "residual", "d_out", "d_total")}
    return all_batched(function, weight=normal(shape[0], 1, *shape[2:]), **arrays)


def rms_norm(seed, shape=(BATCH, 5, 4, 64)):
    def function(x, weight, d_out):
        return with_gradients(ca.rms_norm, x, weight, incoming=[d_out])

    weight = normal(shape[0], 1, *shape[2:])
    return all_batched(function, x=normal(*shape), weight=weight, d_out=normal(*shape))


def states(names, shape):
    outs = {f"out_{name}": normal(*shape) for name in names}
    return outs | {f"lse_{name}": 3 * torch.randn(shape[:-1]) for name in names}


def merge_state(seed, shape=(BATCH, 5, 4, 64)):
    def function(out_d, lse_d, **arrays):
        return with_gradients(ca.merge_state, **arrays, incoming=(out_d, lse_d))

    return all_batched(function, **states("abd", shape))


def merge_states(seed, shape=(BATCH, 5, 4, 64)):
    def function(out_s, lse_s, out_d, lse_d):
        return with_gradients(ca.merge_states, out_s, lse_s, axis=1, incoming=(out_d, lse_d))

    return all_batched(function, **states("s", shape), **states("d", (shape[0], *shape[2:])))


def merge_segments(seed, shape=(BATCH, 5, 4, 64)):
    def function(out_s, lse_s, out_d, lse_d, offsets):
        return with_gradients(ca.merge_states, out_s, lse_s, offsets=offsets, incoming=(out_d, lse_d))

    count = shape[0] * shape[1]
    arrays = states("s", (count, *shape[2:])) | states("d", (shape[0], *shape[2:]))
    return Sample(function, {**arrays, "offsets": ints(count, shape[0] + 1).sort().values})


def rotary(seed, shape=(BATCH, 5, 4, 64)):
    def function(x, cos, sin, positions, d_out):
        return with_gradients(ca.rotary, x, cos, sin, positions=positions, incoming=[d_out])

    length = shape[0] * shape[1]
    cos, sin = torch.randn(2, length, shape[3] // 2)
    arrays = {"x": normal(*shape), "d_out": normal(*shape), "positions": ints(length, *shape[:2])}
    return Sample(function, {**arrays, "cos": cos, "sin": sin}, tuple(arrays))


def append_kv(seed, shape=(BATCH, 5, 4, 64)):
    def function(**arrays):
        ca.append_kv(**arrays)
        return arrays["k_cache"], arrays["v_cache"]

    count, new = shape[:2]
    entries = new // 2 + 2
    arrays = {name: normal(count * entries, 2, *shape[2:]) for name in ("k_cache", "v_cache")}
    arrays.update(page_table=torch.randperm(count * entries).view(count, -1), kv_lens=new + ints(3, count))
    return Sample(function, {**arrays, "k": normal(*shape), "v": normal(*shape)})


def append_packed_float8(seed):
    sample = append_kv(seed)
    arrays = {name: x.flatten(0, 1) if name in "kv" else x for name, x in sample.arrays.items()}
    arrays.update({name: arrays[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")})
    arrays.update(q_offsets=torch.tensor([0, 4, 9, 13]) + seed % 2, k_scale=1 + torch.rand(4))
    return Sample(sample.function, arrays)


def weights(seed):
    def function(q, k, kv_lens):
        options = {"kv_lens": kv_lens, "causal": True}
        return ca.attention_weights(q, k, **options), ca.key_mass(q, k, **options)

    arrays = {"q": normal(BATCH, 150, 4, 128), "k": normal(BATCH, 300, 2, 128)}
    return all_batched(function, **arrays, kv_lens=ints(301, BATCH))


def paged_key_mass(seed):
    def function(**arrays):
        return (ca.key_mass(**arrays, causal=True),)

    arrays = {"q": normal(90, 4, 128), "k": normal(60, 16, 2, 128), "kv_lens": 90 + ints(200, BATCH)}
    arrays.update(
        page_table=torch.randperm(60).view(BATCH, -1), q_offsets=torch.tensor([0, 1, 80 + seed % 3, 88])
    )
    return Sample(function, arrays)


def latent(seed):
    def function(q, cache, page_table, kv_lens):
        return ca.paged_attention(q, cache, cache[..., :512], page_table, kv_lens, return_lse=True)

    arrays = {
        "q": normal(BATCH, 1, 128, 576),
        "cache": normal(12, 64, 1, 576),
        "kv_lens": 70 + ints(180, BATCH),
    }
    arrays["page_table"] = torch.randperm(12).view(BATCH, -1)
    return Sample(function, arrays, ("q", "page_table", "kv_lens"))


def vertical_slash_index(seed):
    def function(q, k):
        return tuple(ca.vertical_slash_index(q, k, verticals=50, slashes=110))

    return all_batched(function, q=normal(BATCH, 1000, 2, 128), k=normal(BATCH, 1000, 1, 128))


def lines_to_index(seed, shape=(BATCH, 4, 9)):
    def function(verticals, slashes):
        index = ca.lines_to_index(verticals, slashes, 70, 300)
        return *index, index.to_mask(70, 300)

    return all_batched(function, verticals=ints(300, *shape), slashes=ints(300, *shape) - 50)


def block_mask_to_index(seed, shape=(BATCH, 4, 5, 40)):
    return all_batched(lambda mask: tuple(ca.block_mask_to_index(mask)), mask=torch.rand(shape) < 0.5)


def flash_attn_with_kvcache(seed):
    def function(**arrays):
        out = flash_attn.flash_attn_with_kvcache(**arrays, causal=True)
        return out, arrays["k_cache"], arrays["v_cache"]

    arrays = {name: normal(BATCH, 2, heads, 128) for name, heads in (("q", 4), ("k", 2), ("v", 2))}
    arrays.update({name: normal(4, 200, 2, 128) for name in ("k_cache", "v_cache")})
    arrays.update(rotary_cos=normal(200, 64), rotary_sin=normal(200, 64), cache_leftpad=ints(9, BATCH))
    arrays.update(cache_seqlens=9 + ints(180, BATCH), cache_batch_idx=torch.randperm(4)[:BATCH])
    return Sample(function, arrays)


def vllm_converter(seed):
    def function(lengths, verticals, slashes):
        convert = vllm_flash_attn.convert_vertical_slash_indexes
        return tuple(convert(lengths, lengths, verticals, slashes, 300, 64, 64))

    return all_batched(function, lengths=ints(301, BATCH), **lines_to_index(seed).arrays)


def flashinfer_merge_in_place(seed):
    def function(out_a, lse_a, out_b, lse_b, mask):
        flashinfer.merge_state_in_place(out_a, lse_a, out_b, lse_b, mask)
        return out_a, lse_a

    return Sample(function, {**states("ab", (9, 4, 64)), "mask": torch.rand(9) < 0.7})


def colossalai_step(seed):
    def function(q, k, cos, sin, k_cache, tables, lengths, pool, slots, out):
        colossalai.rotary_embedding(q, k, cos, sin, k_cache, tables, lengths)
        colossalai.token_attention_fwd(q, pool, pool, out, slots, None, lengths, 12)
        return q, k_cache, out

    arrays = {name: normal(BATCH, heads, 128) for name, heads in (("q", 4), ("k", 2), ("out", 4))}
    arrays.update(cos=normal(BATCH, 64), sin=normal(BATCH, 64), k_cache=normal(9, 2, 4, 128))
    arrays.update(tables=torch.randperm(9).view(BATCH, 3), lengths=1 + ints(12, BATCH))
    return Sample(function, {**arrays, "pool": normal(50, 2, 128), "slots": ints(50, BATCH, 12)})


_SHORT = {"heads": (20, 5), "invariant": False}  # enough tiles for their kernels, which always repeat
_PREFILLS, _DECODES = ([(queries, keys) for keys in (600, 70, 200)] for queries in (150, 1))
BUILDERS = {
    "decode": attention("paged", _DECODES),
    "tokens": attention("tokens", _DECODES),
    "invariant_decode": attention("paged", [(1, keys) for keys in (4200, 70, 200)], invariant=True),
    "prefill": attention("paged", _PREFILLS),
    "mixed": attention("paged_ragged", MIXED, sinks=True),
    "float8": attention("paged_ragged", MIXED, float8="bh"),
    "float8_queries": attention("paged_ragged", MIXED, float8="bh", float8_q=True),
    "quantised": attention("ragged", MIXED, precision="8bit"),
    "training": attention("dense", [(150, 150)] * BATCH, QKV, heads=(2, 2)),
    "ragged_training": attention("ragged", MIXED, (*QKV, "sinks"), sinks=True),
    "biased_training": attention(
        "padded", _PREFILLS, (*QKV, "bias"), bias="bhqk", mask="bhqk", alibi_slopes="bh"
    ),
    "training_with_functions": attention(
        "padded",
        _PREFILLS,
        (*QKV, "by_bucket"),
        score_mod=functions.bucketed,
        mask_mod=functions.same_document,
    ),
    "short_training": attention("padded", [(150, n) for n in (60, 7, 33)], QKV, **_SHORT),
    "packed_short_training": attention(
        "ragged", [(n, n) for n in (5, 0, 17, 70, 1, 9, 2, 30)], QKV, ["kv_offsets"], **_SHORT
    ),
    "sparse_training": attention("dense", [(150, 150)] * BATCH, QKV, lists=Lists()),
    "ragged_sparse_training": attention("ragged", MIXED, QKV, lists=Lists()),
    **{
        builder.__name__: builder
        for builder in (
            *(activations, rms_norm, merge_state, merge_states, merge_segments, rotary),
            *(clamped_swiglu, residual_norm),
            *(append_kv, append_packed_float8, vertical_slash_index, lines_to_index, block_mask_to_index),
            *(weights, paged_key_mass, latent),
            *(flash_attn_with_kvcache, vllm_converter, flashinfer_merge_in_place, colossalai_step),
        )
    },
}
each_sample = pytest.mark.parametrize("name", BUILDERS)


def make(name, device="cuda", seed=0, **sizes):
    torch.manual_seed(seed)
    sample = BUILDERS[name](seed, **sizes)
    return sample._replace(arrays={name: x.to(device) for name, x in sample.arrays.items()})


def bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def assert_same_bits(actual, expected, when=""):
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == b.shape and a.dtype == b.dtype
        differing = (bits(a) != bits(b)).nonzero()
        assert not len(differing), (
            f"{when}: result {i} differs in {len(differing)} places: {differing[:3].tolist()}"
        )
