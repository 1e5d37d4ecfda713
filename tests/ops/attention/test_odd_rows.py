"""Rows that are not aligned 16-byte pieces: a heavy call copies them, and a light one reads them in place."""

import pytest
import torch

import cupyattn as ca
from tests.support.cases import Case, check
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.gradient_cases import check_gradients
from tests.support.kinds import KINDS

CUPY = KINDS["cupy"]


@pytest.mark.parametrize(
    ("queries", "keys", "entries"),
    [
        (4096, 4096, ["copy_rows"] * 3 + ["prefill_sm90", "copy_rows"]),
        (4096, 200, ["prefill_sm80"]),
        (1, 4096, ["decode"]),
    ],
)
def test_a_copy_is_made_only_where_each_row_is_used_often(queries, keys, entries):
    program = plan(ca.attention, fake((4, queries, 16, 100)), *[fake((4, keys, 16, 100))] * 2)
    assert [launch.kernel.entry for launch in program.launches] == entries


def test_keys_that_the_batch_shares_are_copied_once():
    q, k = fake((64, 256, 16, 128)), fake((4096, 16, 130))[..., 2:]
    program = plan(ca.attention, q, k, k)
    assert program.launches[0].kernel.entry == "copy_rows" and program.scratch_bytes < 2.01 * k.nbytes
    program.launches = program.launches[:1]
    assert_compiles(program)


@pytest.mark.gpu
def test_copied_rows(small_card):
    check_gradients(
        CUPY,
        Case("padded", [(130, 260), (130, 20)], heads=(2, 1), dim=60, causal=True),
        Case("ragged", [(200, 400), (70, 150)], heads=(2, 1), dim=59, value_dim=62),
        Case("dense", [(130, 260)] * 2, heads=(2, 1), layouts=("odd_rows", "plain", "dim_first", "spaced")),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [60, 62])
def test_rows_of_whole_words_read_in_place(dim):
    check(CUPY, Case("paged_ragged", [(1, 300), (70, 133), (3, 0)], dim=dim, dtype=torch.float16))
