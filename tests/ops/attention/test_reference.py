"""The judges must be right, and able to fail."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support import reference
from tests.support.cases import Case, Inputs
from tests.support.kinds import KINDS


def test_the_reference_agrees_with_torch():
    q, k, v = (torch.randn(2, heads, 9, 8, dtype=torch.float64) for heads in (6, 2, 2))
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    out, _ = reference.attention(*[x.transpose(1, 2) for x in (q, k, v)], causal=True)
    torch.testing.assert_close(out.transpose(1, 2), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1.03])
def test_one_wrong_element_fails(value):
    exact = torch.ones(3, 4, dtype=torch.float64)
    actual = exact.half()
    reference.assert_accurate(actual + 0.02, exact, exact + 0.01)
    actual[2, 1] = value
    with pytest.raises(AssertionError, match=r"1 of 12 are wrong.*\n.*at \(2, 1\)"):
        reference.assert_accurate(actual, exact, exact + 0.01)


def test_one_key_in_a_thousand_is_missed_and_located():
    inputs = Inputs(Case("paged", [(2, 30), (2, 1000)], dtype=torch.bfloat16), "cpu")
    inputs.arguments["kv_lens"][1] -= 1
    with pytest.raises(AssertionError, match=r"in 1 of 2 sequences: sequence 1 \(2 x 1000\), rows 0-1"):
        inputs.judge(inputs.run(KINDS["numpy"]))


def test_spoilt_rows_must_be_nan_and_no_others():
    inputs = Inputs(Case("ragged", [(2, 30), (3, 40)]), "cpu")
    out, lse = inputs.run(KINDS["numpy"])
    out[2:5] = lse[2:5] = math.nan
    inputs.judge((out, lse), inputs.rows_of(1))
    for spoilt in (None, inputs.rows_of(0), inputs.rows_of(0, 1)):
        with pytest.raises(AssertionError, match="are wrong"):
            inputs.judge((out, lse), spoilt)


def test_a_stray_write_is_noticed():
    inputs = Inputs(Case("dense", [(2, 3)]), "cpu")
    inputs.guard_zone[inputs.arguments["out"].storage_offset() - 1] = 0
    with pytest.raises(AssertionError, match="element offsets -1"):
        inputs.assert_guard_intact()
