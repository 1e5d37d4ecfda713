"""What holds for a native call holds for its stand-ins, and what upstream takes they take."""

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.compat import colossalai, flash_attn, flashinfer, kvcache, vllm_flash_attn
from cupyattn.compat import flash_attn_interface as hopper
from cupyattn.ops.attention import plan
from tests.support.reference import assert_attention

from .data import ints, paged, queries, random

SEQUENCES = ("flash_attn", "vllm", "hopper")
CACHES = {"flash_attn": flash_attn, "vllm": vllm_flash_attn, "hopper": hopper}
FLOAT32 = {"device": "cpu", "dtype": torch.float32}


def ragged(library, q, k, v, offsets, **options):
    function = CACHES[library].flash_attn_varlen_func
    return function(
        q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=9, max_seqlen_k=9, **options
    )


@pytest.mark.parametrize("library", SEQUENCES)
@pytest.mark.parametrize("scalar", [torch.tensor, np.array, lambda x: np.array(x)[()]])
def test_arrays_of_one_element_are_numbers_and_lists_are_indices(library, scalar):
    q, (k, v) = queries(9, 2, 8, **FLOAT32), random(2, 9, 2, 8, **FLOAT32)
    out = ragged(
        library, q, k, v, [0, 9], softmax_scale=scalar(0.5), softcap=scalar(2.0), causal=scalar(True),
        window_size=(scalar(3), scalar(-1)),
    )  # fmt: skip
    assert_attention(out, q, k, v, scale=0.5, softcap=2.0, causal=True, window=(3, None))


def test_a_scale_is_read_at_each_call(kind):
    q, (k, v) = queries(1, 9, 2, 64, device=kind.device), random(2, 1, 9, 2, 64, device=kind.device)
    scale = torch.tensor(0.125, device=kind.device)
    for _ in range(2):
        out = kind.call(flash_attn.flash_attn_func, q, k, v, torch.tensor(0.0), scale)
        assert_attention(out, q, k, v, scale=scale.item())
        scale *= 0.5


def test_a_scale_that_is_no_number_is_refused_by_name():
    q = torch.zeros(1, 2, 1, 8)
    with pytest.raises(TypeError, match=r"softmax_scale .* shape \(2,\)"):
        flash_attn.flash_attn_func(q, q, q, softmax_scale=torch.ones(2))
    with pytest.raises(NotImplementedError, match="softmax_scale requires a gradient"):
        flash_attn.flash_attn_func(q, q, q, softmax_scale=torch.ones((), requires_grad=True))


@pytest.mark.parametrize("library", CACHES)
@pytest.mark.parametrize(
    "length", [5, np.int64(5), torch.tensor(5), [5, 5], (5, 5), np.array([5, 5])], ids=repr
)
def test_every_way_to_give_cache_lengths(library, length):
    q, (k, v) = queries(2, 1, 2, 8, **FLOAT32), random(2, 3, 9, 2, 8, **FLOAT32)
    out = CACHES[library].flash_attn_with_kvcache(q, k, v, cache_seqlens=length, cache_batch_idx=[2, 0])
    assert_attention(out, q, k[[2, 0], :5], v[[2, 0], :5])


def test_descales_may_be_numbers():
    q, caches = queries(1, 1, 2, 8, **FLOAT32), random(2, 1, 16, 2, 8, **FLOAT32).to(torch.float8_e4m3fn)
    options = {"block_table": [[0]], "k_descale": 0.5, "v_descale": 3}
    for out in (
        vllm_flash_attn.flash_attn_varlen_func(q[0], *caches, 1, [0, 1], 16, seqused_k=[16], **options)[None],
        vllm_flash_attn.flash_attn_with_kvcache(q, *caches, **options),
    ):
        assert_attention(out, q, caches[0].float() * 0.5, caches[1].float() * 3)


def test_scheduler_metadata_takes_a_list():
    assert vllm_flash_attn.get_scheduler_metadata(1, 1, 5, 2, 2, 8, [5]).shape == (0,)


def into(function):
    def call(q, *rest):
        out = torch.empty_like(q)
        function(q, *rest, out)
        return out

    return call


INFERENCE = {
    "paged": lambda q, k, v, table: flash_attn.flash_attn_varlen_func(
        q, k, v, [0, 1], [0, 20], 1, 20, block_table=table
    ),
    "kvcache": lambda q, k, v, table: flash_attn.flash_attn_with_kvcache(
        q[None], k, v, cache_seqlens=20, block_table=table, return_softmax_lse=True
    )[0][0],
    "hopper": lambda q, k, v, table: hopper.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=20, page_table=table, cu_seqlens_q=[0, 1]
    ),
    "vllm": into(lambda q, k, v, table, out: vllm_flash_attn.flash_attn_varlen_func(
        q, k, v, 1, [0, 1], 20, seqused_k=[20], block_table=table, out=out
    )),
    "colossalai": into(lambda q, k, v, table, out: colossalai.token_attention_fwd(
        q, k.flatten(0, 1), v.flatten(0, 1), out.view(1, -1),
        (16 * table[:, :2, None] + torch.arange(16, device=q.device)).flatten(1), None, [20], 20,
    )),
}  # fmt: skip


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", INFERENCE)
def test_a_call_with_no_gradient_raises_only_in_the_backward_pass(name, device):
    q, (k, v) = queries(1, 2, 64, device=device).requires_grad_(), random(2, 20, 2, 64, device=device)
    k_cache, v_cache, table = paged([(k, v)], 16)
    out = INFERENCE[name](q, k_cache, v_cache, table.to(device))
    assert_attention(out.detach(), q.detach(), k, v)
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        out.sum().backward()


def test_so_does_a_compiled_one():
    q, (k, v) = queries(1, 2, 8, **FLOAT32).requires_grad_(), random(2, 20, 2, 8, **FLOAT32)
    out = torch.compile(INFERENCE["paged"], backend="aot_eager")(q, *paged([(k, v)], 16))
    assert_attention(out.detach(), q.detach(), k, v)
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        out.sum().backward()


def test_so_do_merges_and_rotations_in_place():
    leaf, s = torch.ones(2, 1, 4, requires_grad=True), torch.zeros(2, 1)
    merged, q = 3 * leaf, 1 * leaf
    flashinfer.merge_state_in_place(merged, s.clone(), leaf, s)
    colossalai.rotary_embedding(q, 1 * leaf, torch.zeros(2, 2), torch.ones(2, 2))
    for result, row in (
        (merged, [2] * 4),
        (flashinfer.merge_state(leaf, s, 5 * leaf, s)[0], [3] * 4),
        (q, [-1, -1, 1, 1]),
    ):
        assert result[1, 0].tolist() == pytest.approx(row)
        with pytest.raises(NotImplementedError, match="requires a gradient"):
            result.sum().backward()
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        colossalai.rotary_embedding(leaf, 1 * leaf, torch.zeros(2, 2), torch.ones(2, 2))
    assert (leaf == 1).all()


@pytest.mark.parametrize("library", SEQUENCES)
def test_vjp(library):
    q, k, v, incoming = np.random.default_rng(0).normal(size=(4, 9, 2, 8))
    options = {"cu_seqlens_q": [0, 4, 9], "cu_seqlens_k": [0, 4, 9], "max_seqlen_q": 5, "max_seqlen_k": 5}
    actual = ca.vjp(CACHES[library].flash_attn_varlen_func, q, k, v, **options)[1](incoming)
    np.testing.assert_allclose(actual, ca.vjp(ca.varlen_attention, q, k, v, [0, 4, 9])[1](incoming))


def test_autocast():
    q, k, v = random(3, 1, 1, 2, 8, **FLOAT32)
    caches = torch.zeros(2, 1, 4, 2, 8, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
        merged, _ = flashinfer.merge_state(out[0], torch.zeros(1, 2), v[0], torch.zeros(1, 2))
        combined = colossalai.LlamaActCombine.apply(out, v[..., :4])
    assert torch.equal(out, v.bfloat16()) and torch.equal(caches[0, :, :1], k.bfloat16())
    assert merged.dtype == combined.dtype == torch.float32


@pytest.mark.parametrize("num_splits", [0, 1, 4])
def test_one_split_means_invariant(num_splits, monkeypatch):
    seen = []
    for module in (plan, kvcache):
        monkeypatch.setattr(module, "attend", lambda call, problem: seen.append(problem.invariant))
    q = torch.zeros(1, 2, 1, 8)
    ragged("vllm", q[0], q[0], q[0], [0, 2], num_splits=num_splits)
    for library in CACHES.values():
        library.flash_attn_with_kvcache(q, q, q, num_splits=num_splits)
    assert seen == [num_splits == 1] * 4


def test_one_split_gives_the_same_bits_in_any_batch(gpu_kind):
    q, like = queries(33, 8, 128, device="cuda"), {"device": "cuda"}
    k, v, table = paged([random(2, n, 2, 128, **like) for n in [2001] + [5] * 32], 16)

    def first(count):
        return gpu_kind.call(
            vllm_flash_attn.flash_attn_varlen_func, q[:count], k, v, 1, ints(range(count + 1)), 2001,
            seqused_k=ints(([2001] + [5] * 32)[:count]), block_table=table[:count], num_splits=1,
        )[0]  # fmt: skip

    assert torch.equal(first(1), first(33))


NEWER = [
    "output_scale", "dynamic_causal", "mask_mod", "block_sparse_tensors", "aux_tensors",
    "aux_tensor_leading_dims",
]  # fmt: skip


@pytest.mark.parametrize("name", NEWER)
def test_what_vllm_passes_for_version_4_must_be_none(name):
    q, k, v = random(3, 9, 2, 8, **FLOAT32)
    assert_attention(ragged("vllm", q, k, v, [0, 9], **dict.fromkeys(NEWER)), q, k, v)
    with pytest.raises(NotImplementedError, match=f"support {name}\\."):
        ragged("vllm", q, k, v, [0, 9], **{name: torch.ones(1)})


@pytest.mark.parametrize("library", ["vllm", "hopper"])
def test_float8_queries_take_their_descale(library):
    stored = (8 * random(3, 9, 2, 8, **FLOAT32)).to(torch.float8_e4m3fn)
    scales = torch.tensor([[[0.5, 0.125]], [[0.0625, 0.125]], [[2.0, 4.0]]])
    options = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    meant = (stored.float() * scales[..., None]).bfloat16()
    assert_attention(ragged(library, *stored, [0, 9], **options), *meant)
    assert_attention(CACHES[library].flash_attn_with_kvcache(*stored[:, None], **options)[0], *meant)
    with pytest.raises(ValueError, match=r"q_descale has shape \(3,\)"):
        ragged(library, *stored, [0, 9], q_descale=torch.ones(3))
