"""Hopper's prefill on long caches: split keys, float8 and tiny pages."""

from dataclasses import replace

import pytest
import torch

import cupyattn as ca
from tests.support import functions
from tests.support.cases import LARGE, MEDIUM, SMALL, Case, Inputs, check
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.storage import WILD

from .test_kernels import assert_tuned, dense, entries, paged

SPLIT = ["prefill_sm90", "merge_splits"]
CHUNK = Case("paged", [(128, 9000)], heads=(8, 2), causal=True, **MEDIUM)


def test_which_calls_split():
    assert entries(paged(queries=128, batch=1, keys=98304)) == SPLIT
    assert entries(paged(tokens=128, batch=1, keys=98304)) == SPLIT
    assert entries(paged(tokens=192, batch=65, keys=98304)) == [*SPLIT, "decode"]
    assert entries(dense(queries=100, keys=9000)) == SPLIT
    assert entries(dense(queries=100, keys=9000, invariant=True)) == ["prefill_sm90"]
    assert entries(dense(queries=100, keys=9000, window=(200, 0))) != SPLIT
    assert entries(dense(queries=2048, keys=9000)) == ["prefill_sm90"]
    # Seven heads to a group would leave most rows of Hopper's tiles empty.
    assert entries(paged(queries=16, batch=1, heads=56, keys=98304)) == ["decode"]


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_scratch_is_bounded(dim):
    assert paged(dim, tokens=160, batch=9, keys=1 << 20).scratch_bytes <= 64 << 20


def test_the_kernels_compile():
    assert_tuned(paged(queries=128, batch=1, keys=98304))
    q, cache = fake((1, 2048, 32, 128)), fake((999, 16, 8, 128), "float8_e4m3fn")
    program = plan(ca.paged_attention, q, cache, cache, fake((1, 9999), "int32"), fake((1,), "int32"))
    assert entries(program) == ["prefill_sm90"]
    assert_compiles(program, spills_allowed=True)


def test_a_cache_too_large_for_32_bit_places_is_left_to_mma_sync():
    def kernels(pages):
        q, cache = fake((1, 2048, 32, 128)), fake((pages, 16, 8, 128))
        return entries(plan(ca.paged_attention, q, cache, cache, fake((1, 99), "int32"), fake((1,), "int32")))

    assert kernels(2**21) == ["prefill_sm90"] and kernels(2**21 + 1) == ["prefill_sm80"]


@pytest.mark.gpu
def test_any_lengths():
    """From no split at all to more pieces than blocks, some of them empty."""
    lengths = [[(128, 130)], [(128, 1100)], [(128, 40000)], [(128, n) for n in (20000, 0, 77, 3000, 129)]]
    lengths += [[(1250, 6000)], [(750, 1024)]]
    cases = [replace(CHUNK, lengths=each) for each in lengths]
    cases += [replace(CHUNK, page_size=1), replace(CHUNK, window=(3000, 0), sinks=True, return_lse=False)]
    check(KINDS["cupy"], CHUNK, *cases)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [SMALL, LARGE], ids=["64", "256"])
def test_packed_batches(size):
    lengths = [(1, 700), (150, 7000), (0, 20), (3, 0), (70, 70), (2, 5000)]
    check(KINDS["cupy"], Case("paged_ragged", lengths, causal=True, **size))


@pytest.mark.gpu
def test_every_option():
    options = {"softcap": 4.0, "bias": "bhqk", "sinks": True, "dropout": 0.25, "causal": True}
    mods = {"score_mod": functions.relative, "mask_mod": functions.same_document}
    check(KINDS["cupy"], Case("padded", [(150, 5000), (150, 600)], **options, **mods))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "size", [SMALL, MEDIUM, {"dtype": torch.bfloat16, "dim": 208}], ids=["64", "128", "208"]
)
def test_float8_caches(size):
    split = replace(CHUNK, float8="bh", **size)
    many_tiles = replace(split, lengths=[(700, n) for n in (700, 1500, 0, 900)])
    check(KINDS["cupy"], split, replace(split, page_size=1), many_tiles, replace(many_tiles, page_size=3))


@pytest.mark.gpu
@pytest.mark.parametrize("entry", [0, 300, 562])
def test_a_bad_page_in_one_piece_spoils_its_sequence_alone(entry):
    inputs = Inputs(replace(CHUNK, lengths=[(128, 3000), (128, 9000)]), "cuda")
    inputs.arguments["page_table"][1, entry] = WILD
    inputs.judge(inputs.run(KINDS["cupy"]), inputs.rows_of(1))
