"""Latent attention (MLA), where V is the first 512 of K's 576 columns. Hopper has a kernel for it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import functions
from tests.support.cases import LATENT, Case, check, draw_lengths
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.storage import WILD

SKEWED = [(1, n) for n in (9000, 1, 64, 0, 777)]
MANY = [(1, n) for n in (1000, 64, 3)] * 30  # each block takes several


def test_heads_queries_and_pages(backend):
    check(
        backend,
        Case("paged", SKEWED, (16, 1), page_size=64, **LATENT),
        Case("paged", SKEWED, (64, 1), page_size=64, sinks=True, **LATENT),
        Case("paged", [(3, n) for n in (3, 1000, 130)], (20, 1), page_size=24, **LATENT),
        Case("paged", [(2, 300), (2, 64)], (128, 1), return_lse=False, **LATENT),
        Case("paged_ragged", [(100, 300), (1, 700), (0, 5), (3, 0)], (16, 1), page_size=3, **LATENT),
    )


@pytest.mark.gpu
def test_blocks_that_share_their_keys(gpu_kind):
    check(
        gpu_kind,
        Case("paged", SKEWED, (128, 1), page_size=64, **LATENT),
        Case("paged", MANY, (128, 1), page_size=256, **LATENT),
        Case("paged", [(4, n) for n in (4, 3000, 130)], (96, 2), window=(1000, 0), **LATENT),
    )


@pytest.mark.gpu
def test_top_k_slots(gpu_kind):
    check(
        gpu_kind,
        Case("tokens", [(1, 2048)] * 5, (128, 1), **LATENT),
        Case("tokens", draw_lengths(300, [1], range(200)), (32, 1), **LATENT),
    )


def with_values_apart(kind, inputs):
    """V has K's strides, so only the kernel can tell that it is another array."""
    cache = inputs.arguments["k_cache"]
    inputs.arguments["v_cache"], inputs.v = (-cache.float()).to(cache.dtype)[..., :512], -inputs.v
    inputs.judge(inputs.run(kind))


def with_a_bad_page(kind, inputs):
    inputs.arguments["page_table"][0, 2] = WILD
    inputs.judge(inputs.run(kind), inputs.rows_of(0))


@pytest.mark.gpu
@pytest.mark.parametrize("examine", [with_values_apart, with_a_bad_page])
def test_unusual_caches(gpu_kind, examine):
    cases = [
        Case("paged", lengths, (heads, 1), **LATENT) for lengths in (SKEWED, MANY) for heads in (48, 128)
    ]
    check(gpu_kind, *cases, Case("paged", MANY, (48, 1), float8="number", **LATENT), examine=examine)


@pytest.mark.gpu
def test_float8(gpu_kind):
    check(
        gpu_kind,
        Case("paged", SKEWED, (24, 1), float8="bh", **LATENT),
        Case("tokens", MANY, (128, 1), float8="number", **LATENT),
    )


@pytest.mark.gpu
def test_options(gpu_kind):
    lengths = [(2, n) for n in (3000, 2, 64, 777)]
    mods = {"score_mod": functions.relative, "mask_mod": functions.same_document, "softcap": 20.0}
    narrower = LATENT | {"dtype": torch.float16, "dim": 544, "value_dim": 480}
    check(
        gpu_kind,
        Case("paged", lengths, (32, 1), float8="h", alibi_slopes="h", **mods, **LATENT),
        Case("padded", lengths, (128, 1), bias="bhk", mask="bqk", dropout=0.2, **narrower),
    )


def planned(batch=64, queries=1, heads=128, page_size=64, stored="bfloat16", **options):
    cache, table = fake((999, page_size, 1, 576), stored), fake((batch, 8192 // page_size), "int32")
    q, lengths = fake((batch, queries, heads, 576)), fake((batch,), "int32")
    return plan(ca.paged_attention, q, cache, cache[..., :512], table, lengths, **options)


@pytest.mark.parametrize("options", [{}, {"stored": "float8_e4m3fn"}], ids=["paired", "float8"])
def test_it_compiles_without_spills(options):
    assert_compiles(planned(**options))


def test_it_compiles_with_a_function():
    assert_compiles(planned(page_size=1, score_mod=lambda score, b, h, i, j: score - 0.1 * abs(i - j)))


@settings(max_examples=40)
@given(st.integers(1, 5000), st.integers(1, 4), st.integers(2, 8), st.sampled_from([1, 16, 24, 64]))
def test_every_block_is_full_and_scratch_is_bounded(batch, queries, sixteens, page_size):
    program = planned(batch, queries, 16 * sixteens, page_size)
    attend, merge = program.launches
    assert (attend.kernel.entry, merge.kernel.entry) == ("latent_sm90", "merge_splits")
    assert attend.blocks == merge.blocks >= 0.95 * program.target.processors
    assert program.scratch_bytes <= 64 << 20
    packing = attend.values["attention"]["packing"]
    tiles = -(-queries // packing["tokens"]["value"]) * packing["packs"]["value"]
    assert tiles <= -(-queries * sixteens // 4) + (queries == 3)
    assert page_size % (attend.values["box_keys"] or 1) == 0


def test_a_prefill_with_a_window_skips_its_hidden_keys():
    entries = [planned(1, n, window=(100, 0)).launches[0].kernel.entry for n in (4, 4000)]
    assert entries == ["latent_sm90", "prefill_sm80"]
