"""Rows that are not aligned 16-byte pieces: a heavy call copies them, and a light one reads them in place."""

import pytest
import torch

import cupyattn as ca
from tests.support.cases import Case, check
from tests.support.compiling import assert_compiles, sampled
from tests.support.fake_gpu import fake, plan
from tests.support.gradient_cases import check_gradients
from tests.support.kinds import KINDS

CUPY = KINDS["cupy"]


@pytest.mark.parametrize(
    ("queries", "keys", "dim", "entries"),
    [
        (4096, 4096, 100, ["copy_rows"] * 3 + ["prefill_sm90", "copy_rows"]),
        (1024, 1024, 100, ["prefill_sm90"]),
        (1024, 1024, 102, ["copy_rows"] * 3 + ["prefill_sm90", "copy_rows"]),
        (4096, 200, 102, ["prefill_sm80"]),
        (1, 4096, 100, ["decode"]),
    ],
)
def test_a_copy_is_made_only_where_each_row_is_used_often(queries, keys, dim, entries):
    program = plan(ca.attention, fake((4, queries, 16, dim)), *[fake((4, keys, 16, dim))] * 2)
    assert [launch.kernel.entry for launch in program.launches] == entries


def test_keys_that_the_batch_shares_are_copied_once():
    q, k = fake((64, 256, 16, 128)), fake((4096, 16, 130))[..., 2:]
    program = plan(ca.attention, q, k, k)
    assert program.launches[0].kernel.entry == "copy_rows" and program.scratch_bytes < 2.01 * k.nbytes
    program.launches = program.launches[:1]
    assert_compiles(program)


@pytest.mark.parametrize(("dim",), sampled([(36,), (76,), (100,), (180,), (252,)], [(100,)]))
def test_half_chunks_compile_with_no_spill(dim):
    assert_compiles(plan(ca.attention, *[fake((16, 1024, 16, dim))] * 3))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(4, 36), (100, 100), (252, 132)])
def test_rows_of_half_chunks(small_card, dim, value_dim):
    """Between the rows of a slice lies NaN. On the small card, a block takes many work tiles."""
    size = {"dim": dim, "value_dim": value_dim}
    check(
        CUPY,
        Case("dense", [(257, 384)] * 2, (3, 3), **size),
        Case("padded", [(150, 300), (150, 0), (150, 129)], (8, 2), layouts=("sliced",) * 4, **size),
        Case("ragged", [(200, 400), (0, 9), (3, 0), (70, 150)], (16, 1), window=(90, 0), **size),
        Case("dense", [(300, 300)], (6, 1), causal=True, layouts=("heads_first",) * 4, **size),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(4, 36), (100, 100), (252, 132)])
def test_gradients_of_half_chunks(small_card, dim, value_dim):
    size = {"dim": dim, "value_dim": value_dim}
    check_gradients(
        CUPY,
        Case("dense", [(257, 384)] * 2, (3, 3), **size),
        Case("padded", [(150, 300), (150, 0), (150, 129)], (4, 2), layouts=("sliced",) * 4, **size),
        Case("ragged", [(200, 400), (0, 9), (3, 0), (70, 150)], (4, 1), window=(90, 0), **size),
        Case("dense", [(600, 100)], (2, 1), layouts=("heads_first",) * 4, **size),
    )


@pytest.mark.gpu
def test_half_chunks_with_split_keys_and_with_options():
    check(
        CUPY,
        Case("dense", [(130, 5000)], (2, 1), dim=100),
        Case("dense", [(200, 601)] * 2, dim=100, bias="hqk", mask="bk", softcap=9.0, sinks=True),
        Case("padded", [(130, 2200), (130, 700)], dim=100, invariant=True),
    )


@pytest.mark.gpu
def test_copied_rows(small_card):
    check_gradients(
        CUPY,
        Case("padded", [(130, 260), (130, 20)], heads=(2, 1), dim=58, causal=True),
        Case("ragged", [(200, 400), (70, 150)], heads=(2, 1), dim=59, value_dim=62),
        Case("dense", [(130, 260)] * 2, heads=(2, 1), layouts=("odd_rows", "plain", "dim_first", "spaced")),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [60, 62])
def test_rows_of_whole_words_read_in_place(dim):
    check(CUPY, Case("paged_ragged", [(1, 300), (70, 133), (3, 0)], dim=dim, dtype=torch.float16))
