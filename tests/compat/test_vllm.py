"""The grids of vLLM's own tests, with scores and lists that wrong code cannot pass."""

import itertools
import math

import pytest
import torch

from cupyattn.compat import vllm_flash_attn as vllm
from tests.support.kinds import KINDS

from .data import UNUSED, assert_sequences, ints, paged, queries, random, store, totals

HALVES = [torch.float16, torch.bfloat16]
FLOAT8 = torch.float8_e4m3fn
HEADS = [(4, 4), (8, 2), (16, 2)]
DECODES = [[(1, n) for n in lengths] for lengths in ([1328, 18, 463], [1, 54, 293, 70])]
MIXED = [(1, 1328), (5, 18), (129, 463)]


def check_paged(kind, caches, lengths, heads, softcap, pool=None):
    """One query each goes to the cache call and anything else to the varlen one, in both versions.

    The same pages, spread over `pool`, must then give the same bits.
    """
    (page_size, kv_heads, dim), like = caches[0].shape[1:], {"device": kind.device, "dtype": caches[0].dtype}
    q_lens, kv_lens = zip(*lengths, strict=True)
    q = queries(sum(q_lens), heads, dim, **like) * max(softcap / 3, 1)  # scores reach past the cap
    sequences = [random(2, n, kv_heads, dim, **like) for n in kv_lens]
    options = {"block_table": store(sequences, caches), "causal": True, "softcap": softcap}
    if max(q_lens) == 1:
        function, arguments = vllm.flash_attn_with_kvcache, (q[:, None], *caches)
        options.update(cache_seqlens=ints(kv_lens))
    else:
        function, arguments = (
            vllm.flash_attn_varlen_func,
            (q, *caches, max(q_lens), totals(q_lens), max(kv_lens)),
        )
        options.update(seqused_k=ints(kv_lens))
    result = kind.call(function, *arguments, **options, return_softmax_lse=True)
    assert_sequences(result, q.split(q_lens), sequences, causal=True, softcap=softcap or None)
    metadata = kind.call(
        vllm.get_scheduler_metadata, len(lengths), 1, max(kv_lens), heads, kv_heads, dim, ints(kv_lens),
        qkv_dtype=q.dtype, page_size=page_size, causal=True,
    )  # fmt: skip
    assert metadata.dtype == torch.int32
    out = kind.call(function, *arguments, **options, fa_version=3, scheduler_metadata=metadata)
    assert torch.equal(out, result[0])
    if pool is not None:
        table = options["block_table"]
        options["block_table"] = table.where(table == UNUSED, 16 * table + 15)
        arguments = (arguments[0], *spread(caches, pool), *arguments[3:])
        for version in ({}, {"fa_version": 3, "scheduler_metadata": metadata}):
            assert torch.equal(kind.call(function, *arguments, **options, **version), out)


@pytest.mark.parametrize("softcap", [0, 50.0])
@pytest.mark.parametrize("lengths", [DECODES[1], MIXED], ids=["decode", "varlen"])
def test_paged(kind, lengths, softcap):
    caches = torch.full((2, 130, 16, 2, 128), math.nan, dtype=torch.bfloat16, device=kind.device)
    check_paged(kind, caches, lengths, 4, softcap, caches.new_full((9 * caches.numel(),), math.nan))


def spread(caches, pool):
    """Caches of 16 times the pages, with page p at 16 * p + 15. To halve the memory, V is K one page on."""
    shape = (16 * len(caches[0]) + 1, *caches[0].shape[1:])
    memory = pool[: math.prod(shape)].view(shape)
    memory[15::16], memory[16::16] = caches
    return memory[:-1], memory[1:]


@pytest.mark.gpu
@pytest.mark.parametrize("softcaps", [[0], [10.0, 50.0]], ids=["plain", "capped"])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("dtype", HALVES)
@torch.inference_mode()
def test_paged_grid_on_2048_and_32768_pages(dtype, dim, softcaps):
    small, large = (
        torch.full((pages * 32 * 4 * dim,), math.nan, dtype=dtype, device="cuda")
        for pages in (2 * 2048, 32769)
    )
    grid = itertools.product([*DECODES, MIXED], HEADS, [16, 32], softcaps)
    for lengths, (heads, kv_heads), page_size, softcap in grid:
        shape = (2048, 2, page_size, kv_heads, dim)
        caches = small[: math.prod(shape)].view(shape).unbind(1)
        check_paged(KINDS["torch_cuda"], caches, lengths, heads, softcap, large)
    del small, large, caches
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@torch.inference_mode()
def test_a_pool_past_2_to_the_31_elements():
    pool = torch.empty(32769 * 2 * 32 * 4 * 256, dtype=torch.float16, device="cuda")
    for lengths in (DECODES[0], MIXED):  # the last page, which is always used, starts at element 2**31
        check_paged(KINDS["torch_cuda"], pool.view(-1, 2, 32, 4, 256).unbind(1), lengths, 4, 0)
    del pool
    torch.cuda.empty_cache()


@pytest.mark.parametrize("keys", ["packed", "padded", "paged"])
@pytest.mark.parametrize("feature", ["window", "alibi", "sinks"])
def test_varlen_options_with_empty_rows_and_a_strided_out(backend, keys, feature):
    q_lens, kv_lens, device = [9, 1, 70, 2], [4, 33, 90, 0], backend.device
    q, sequences = (
        queries(82, 6, 64, device=device)[:, :4],
        [random(2, n, 2, 64, device=device) for n in kv_lens],
    )
    where = {"seqused_k": ints(kv_lens)}
    if keys == "packed":
        (k, v), where = torch.cat(sequences, dim=1), {"cu_seqlens_k": totals(kv_lens)}
    elif keys == "padded":
        k, v = (torch.nn.utils.rnn.pad_sequence(x, True, math.nan) for x in zip(*sequences, strict=True))
    else:
        k, v, where["block_table"] = paged(sequences, 16)
    sinks, slopes = random(4, device=device, dtype=torch.bfloat16), torch.rand(4, device=device)
    theirs, ours = {
        "window": ({"window_size": [20, 0]}, {"window": (20, 0)}),
        "alibi": ({"alibi_slopes": slopes},) * 2,
        "sinks": ({"s_aux": sinks, "fa_version": 3}, {"sinks": sinks}),
    }[feature]
    out = torch.full((82, 2, 4, 64), math.nan, dtype=q.dtype, device=device)
    returned, lse = backend.call(
        vllm.flash_attn_varlen_func, q, k, v, 70, totals(q_lens), 90, causal=True, return_attn_probs=True,
        return_softmax_lse=True, out=out[:, 1], **where, **theirs,
    )  # fmt: skip
    assert returned.data_ptr() == out[:, 1].data_ptr() and out[:, 0].isnan().all()
    assert_sequences((out[:, 1], lse), q.split(q_lens), sequences, causal=True, **ours)


def random_lists(lengths, heads, blocks, columns, device):
    """Lists that differ by head and row group, some empty, with unaligned, clipped and repeated entries.

    Also returns, for each sequence, the reference's option that says how often each key is listed.
    """
    shape = (len(lengths), heads, -(-max(m for m, _ in lengths) // 64))
    kv_lens = torch.tensor([n for _, n in lengths], device=device)[:, None, None, None]
    keys = torch.arange(max(n for _, n in lengths), device=device)
    lists, listings = [], 0
    for capacity, width in ((blocks, 64), (columns, 1)):
        counts = torch.randint(capacity + 1, shape, device=device, dtype=torch.int32)
        counts[:, 0, 0], counts[:, 0, 1:2] = capacity, 0
        entries = torch.randint(UNUSED, (*shape, capacity), device=device) % kv_lens
        entries[torch.arange(capacity, device=device) >= counts[..., None]] = UNUSED
        lists += counts, entries.int()
        listings += ((keys >= entries[..., None]) & (keys < entries[..., None] + width)).sum(-2)
    by_row = listings.repeat_interleave(64, dim=2)
    return lists, [{"listings": by_row[b, :, :m, :n]} for b, (m, n) in enumerate(lengths)]


def check_sparse(kind, lengths, heads, blocks, columns, dtype, causal, packed):
    q_lens, kv_lens = zip(*lengths, strict=True)
    q = queries(sum(q_lens), heads, 128, device=kind.device, dtype=dtype)
    kv = random(2, sum(kv_lens), heads, 128, device=kind.device, dtype=dtype)
    lists, listings = random_lists(lengths, heads, blocks, columns, kind.device)
    if packed:
        function = vllm.sparse_attn_varlen_func
        arguments = (q, *kv, *lists, totals(q_lens), totals(kv_lens), max(q_lens), max(kv_lens))
    else:
        function = vllm.sparse_attn_func
        arguments = (*(x.unflatten(0, (len(lengths), -1)) for x in (q, *kv)), *lists)
    out = torch.full_like(arguments[0], math.nan)
    _, lse = kind.call(function, *arguments, causal=causal, return_softmax_lse=True, out=out)
    assert_sequences((out, lse), q.split(q_lens), kv.split(kv_lens, dim=1), listings, causal=causal)
    return arguments, (out, lse)


def check_sparse_and_its_parts(kind, pair, blocks, dtype, causal):
    """Two sequences of four heads are checked against the reference, and smaller batches against them."""
    arguments, (out, lse) = check_sparse(kind, [pair] * 2, 4, blocks, 70, dtype, causal, packed=False)
    for count, heads in [(1, 1), (1, 2), (1, 4), (2, 1), (2, 2)]:
        qkv, lists = (x[:count, :, :heads] for x in arguments[:3]), (x[:count, :heads] for x in arguments[3:])
        part = vllm.sparse_attn_func(*qkv, *lists, causal=causal, return_softmax_lse=True)
        torch.testing.assert_close(part, (out[:count, :, :heads], lse[:count, :heads]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("blocks", "columns"), [(3, 20), (0, 70), (2, 0)])
def test_sparse(kind, blocks, columns, causal):
    check_sparse(kind, [(129, 200)] * 2, 2, blocks, columns, torch.bfloat16, causal, packed=False)
    check_sparse(kind, [(130, 100), (2, 300)], 2, blocks, columns, torch.bfloat16, causal, packed=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
@torch.inference_mode()
def test_sparse_grid(dtype):
    pairs = [(1, 1), (1, 1024), (1, 2048), (1023, 2049), (1023, 1023), (32, 32), (65, 65), (129, 129)]
    for i, (pair, blocks) in enumerate(itertools.product(pairs, [0, 1, 2, 3, 7, 15, 32])):
        check_sparse_and_its_parts(KINDS["torch_cuda"], pair, blocks, dtype, causal=bool(i % 2))


@pytest.mark.parametrize("dtype", HALVES)
def test_sparse_varlen_grid(gpu_kind, dtype):
    for lengths in (
        [(1024, 1328)],
        [(1024, 1328), (1, 2048)],
        [(1025, 1328), (2, 2048)],
        [(1025, 2049), (2, 1281)],
    ):
        for causal in (False, True):
            check_sparse(gpu_kind, lengths, 1, 20, 768, dtype, causal, packed=True)


ONES = torch.ones(2, 1, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *[({name: ONES}, NotImplementedError, name) for name in ("q_v", "cp_tot_seqused_k")],
        ({"dropout_p": 0.5}, NotImplementedError, "dropout_p"),
        ({"cp_world_size": 2}, NotImplementedError, "cp_world_size"),
        ({"cp_rank": 1}, ValueError, "cp_rank"),
        ({"fa_version": 4}, ValueError, "fa_version is 4"),
        ({"fa_version": 3, "alibi_slopes": torch.ones(1)}, ValueError, "alibi_slopes"),
        ({"seqused_k": ints([2])}, ValueError, "Exactly one"),
        ({"cu_seqlens_k": None}, ValueError, "Exactly one"),
        ({"block_table": ints([[0]])}, ValueError, "needs seqused_k"),
        ({"s_aux": torch.ones(2)}, ValueError, "s_aux has shape"),
    ],
)
def test_what_cannot_be_honoured_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        vllm.flash_attn_varlen_func(
            ONES, ONES, ONES, 2, totals([2]), 2, **{"cu_seqlens_k": totals([2]), **changes}
        )


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
def test_descales_are_for_float8_only(name):
    """vLLM passes them on every call."""
    q, kv = queries(1, 1, 2, 8, device="cpu"), random(2, 1, 16, 1, 8, device="cpu")
    options = {"fa_version": 3, "return_softmax_lse": True, name: torch.full((1, 1), 2.0)}

    def varlen(q, k, v, **options):
        return vllm.flash_attn_varlen_func(q[0], k[0], v[0], 1, totals([1]), 16, totals([16]), **options)

    for function in (varlen, vllm.flash_attn_with_kvcache):
        assert_sequences(function(q, *kv, **options), q, kv.transpose(0, 1))


def test_descales_of_a_float8_cache(kind):
    """They come as vLLM has them: one number, expanded to (B, Hk), or one for each."""
    kv_lens, like = [40, 7, 130], {"device": kind.device}
    q, stored = queries(3, 1, 4, 64, **like), [(20 * random(2, n, 2, 64, **like)).to(FLOAT8) for n in kv_lens]
    *caches, table = paged([x.half() for x in stored], 16)
    caches = [cache.to(FLOAT8) for cache in caches]
    k_descale, v_descale = torch.tensor(0.04, **like).expand(3, 2), 0.1 * torch.rand(3, 2, **like)
    scales = torch.stack([k_descale, v_descale], dim=1)[:, :, None, :, None]
    sequences = [x.double() * scale for x, scale in zip(stored, scales, strict=True)]
    options = {"k_descale": k_descale, "v_descale": v_descale, "q_descale": k_descale, "block_table": table}
    options.update(fa_version=3, return_softmax_lse=True)
    packed = (q[:, 0], *caches, 1, totals([1] * 3), 130)
    for result in (
        kind.call(vllm.flash_attn_varlen_func, *packed, seqused_k=ints(kv_lens), **options),
        kind.call(vllm.flash_attn_with_kvcache, q, *caches, cache_seqlens=ints(kv_lens), **options),
    ):
        assert_sequences(result, q, sequences)
    with pytest.raises(NotImplementedError, match="k and v cannot be appended to a float8 cache"):
        kind.call(vllm.flash_attn_with_kvcache, q, *caches, *[q[:, :, :2]] * 2, cache_seqlens=1, **options)
    options["v_descale"] = v_descale.T
    with pytest.raises(ValueError, match=r"v_descale has shape \(2, 3\)"):
        kind.call(vllm.flash_attn_with_kvcache, q, *caches, cache_seqlens=1, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [None, 0, "cuda", "cuda:0", torch.device("cuda", 0)])
def test_versions_2_and_3_are_supported_on_a_gpu(device):
    assert [vllm.is_fa_version_supported(version, device) for version in (2, 3, 4)] == [True, True, False]
    assert vllm.fa_version_unsupported_reason(3, device) is None


def test_an_unsupported_device_gives_a_reason():
    assert "cpu" in vllm.fa_version_unsupported_reason(2, torch.device("cpu"))
    assert "GPU" in vllm.fa_version_unsupported_reason(2, 999)
    with pytest.raises(ValueError, match="fa_version is 1"):
        vllm.is_fa_version_supported(1)
