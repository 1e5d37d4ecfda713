"""A mask function that spells out `causal` or a window runs as those options do."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import and_masks

import cupyattn as ca
from tests.support.cases import Case, check
from tests.support.fake_gpu import fake, plan
from tests.support.functions import Written
from tests.support.gradient_cases import check_gradients


def launches(**options):
    x = fake((2, 4096, 8, 128))
    return [(launch.kernel, launch.blocks) for launch in plan(ca.attention, x, x, x, **options).launches]


@pytest.mark.parametrize(
    ("mask_mod", "window"),
    [
        (lambda b, h, i, j: j <= i, (None, 0)),
        (lambda b, h, i, j: (i >= j) & (i - j < 1024), (1023, 0)),
        (lambda b, h, i, j: abs(j - i) <= 7, (7, 7)),
        (and_masks(lambda b, h, i, j: i + 1 > j, lambda b, h, i, j: j + 9 >= i), (9, 0)),
    ],
)
def test_the_kernels_are_those_of_the_option(mask_mod, window):
    assert launches(mask_mod=mask_mod) == launches(window=window)


def test_a_function_that_reads_an_array_is_left_whole():
    ids = np.zeros(3, int)
    x = np.ones((4, 1, 8))
    out = ca.attention(x, x, x, mask_mod=lambda b, h, i, j: (j <= i) & (ids[j] == 0))
    assert np.isnan(out).all()  # the bad index of key 3 counts for the queries before it too


_SIDES = st.sampled_from(
    ["i", "j", "(i - j)", "(j - i)", "(i + 3)", "(j - 2)", "-(i - j)", "(i + j)", "abs(i - j)",
     "abs(j - i + 1)", "(0 * i + 2)", "(i - i)", "(i - i + 4)", "(j.long() + 1)", "i % 3",
     "(i + (2**31 - 4))", "h"]
)  # fmt: skip
_TESTS = st.builds(
    "({} {} {})".format, _SIDES, st.sampled_from(["<", "<=", ">", ">=", "=="]), _SIDES | st.integers(-3, 5)
)


@settings(max_examples=300)
@given(st.lists(_TESTS, min_size=1, max_size=3), st.sampled_from([None, (2, None), (None, 1)]))
def test_any_conjunction_hides_the_same_pairs(tests, window):
    function = Written("b, h, i, j", " & ".join(tests))
    q, k, v = torch.zeros(9, 1, 7), torch.zeros(7, 1, 7), torch.eye(7)[:, None]
    i, j = torch.meshgrid(torch.arange(-2, 7).int(), torch.arange(7).int(), indexing="ij")
    mask = function(0, torch.tensor(0), i, j).expand(9, 7)
    expected = ca.attention(q, k, v, mask=mask, window=window)
    assert torch.equal(ca.attention(q, k, v, mask_mod=function, window=window), expected)


def test_beside_other_terms(backend):
    def dilated(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & (q_idx - kv_idx < 300) & ((q_idx - kv_idx) % (h + 1) == 0)

    check(backend, Case("paged", [(1, 3000), (1, 77)], mask_mod=dilated))
    check_gradients(backend, Case("ragged", [(700, 900), (130, 70)], mask_mod=dilated))
