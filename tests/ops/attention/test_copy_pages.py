"""A Hopper prefill that reads each key very often works on a contiguous copy of small or float8 pages."""

from dataclasses import replace

import pytest

import cupyattn as ca
from tests.support.cases import MEDIUM, SMALL, Case, Inputs, check
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.storage import WILD

from .test_kernels import entries

COPIES = ["copy_pages", "prefill_sm90"]
PREFILL = Case("paged", [(130, 700), (130, 333)], heads=(64, 2), page_size=1, causal=True, **MEDIUM)


def prefill(queries=2048, keys=16384, batch=1, page_size=1, dtype="bfloat16", **options):
    q, cache = fake((batch, queries, 32, 128)), fake((99999, page_size, 8, 128), dtype)
    table, lens = fake((batch, keys // page_size), "int32"), fake((batch,), "int32")
    return plan(ca.paged_attention, q, cache, cache, table, lens, **options)


def test_which_calls_copy():
    assert entries(prefill()) == entries(prefill(page_size=16, dtype="float8_e4m3fn")) == COPIES
    assert entries(prefill(4096, 4096, batch=50)) == COPIES
    for program in (prefill(page_size=16), prefill(512, 4096), prefill(window=(100, 0)), prefill(batch=2)):
        assert "copy_pages" not in entries(program)


@pytest.mark.parametrize("keys", [1 << n for n in range(11, 20)])
def test_the_scratch_is_bounded(keys):
    q_bytes = 2048 * 32 * 128 * 2
    assert prefill(keys=keys).scratch_bytes <= (33 << 20) + 2 * q_bytes


def test_the_kernels_compile():
    assert_compiles(prefill(page_size=16, dtype="float8_e4m3fn", k_scale=fake((8,), "float32")))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [SMALL, MEDIUM, {**MEDIUM, "dim": 112}], ids=["64", "128", "112"])
def test_small_and_float8_pages(size):
    case = replace(PREFILL, **size)
    windowed = replace(case, lengths=[(130, 900), (130, 0), (130, 70)], window=(200, 0), page_size=3)
    check(
        KINDS["cupy"],
        case,
        windowed,
        replace(case, float8="bh", page_size=16),
        replace(case, float8="number"),
    )


@pytest.mark.gpu
def test_beside_decodes_and_split_keys():
    mixed = replace(
        PREFILL, form="paged_ragged", lengths=[(1, 500), (520, 800), (0, 9), (20, 30)], float8="h"
    )
    split = replace(PREFILL, lengths=[(128, 5000)], heads=(32, 1), float8="bh", sinks=True)
    check(KINDS["cupy"], mixed, split)


@pytest.mark.gpu
def test_float8_queries():
    check(KINDS["cupy"], replace(PREFILL, float8="bh", float8_q=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "place"), [("page_table", (1, 0)), ("page_table", (1, 332)), ("kv_lens", 1)]
)
def test_a_bad_index_spoils_its_sequence_alone(name, place):
    inputs = Inputs(PREFILL, "cuda")
    inputs.arguments[name][place] = WILD
    inputs.judge(inputs.run(KINDS["cupy"]), inputs.rows_of(1))
