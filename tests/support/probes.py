"""Inputs whose results can be worked out by hand.

With q = 0 all scores are equal. If row j of v holds j, a query's output is then the mean of the positions
that it sees, and its lse is the log of their number.
"""

import math

import pytest
import torch

from . import reference

# Two ways to take a probe to both kernels: repeat its only query, or give its few queries many heads.
each_query_count = pytest.mark.parametrize("queries", [1, 600], ids=["decode", "prefill"])
each_head_count = pytest.mark.parametrize("heads", [1, 96], ids=["decode", "prefill"])


def zeros(*shape, dim=64, dtype=torch.float16):
    return torch.zeros(*shape, dim, dtype=dtype)


def rows(values, dim=64, dtype=torch.float16):
    """Shaped (..., 1, dim): one head, with every feature of a row the same."""
    return torch.as_tensor(values).to(dtype)[..., None, None].repeat_interleave(dim, dim=-1)


def ramp(length, **kwargs):
    """Shaped (1, length, 1, dim). It serves as k too, which needs only to be finite."""
    return rows(torch.arange(length)[None], **kwargs)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def assert_rows(result, means, counts=None, lse=None, lse_error=1e-5):
    """Give one mean, and one count of keys or `lse`, for each row; they hold for all its heads."""
    out, actual_lse = (x.cpu() for x in result)
    means = torch.as_tensor(means, dtype=torch.float64)
    lse = torch.as_tensor(lse if counts is None else counts, dtype=torch.float64)
    lse = lse if counts is None else lse.log()
    out = out.reshape(len(means), -1)
    means = means[:, None].expand(out.shape)
    last_place = torch.finfo(out.dtype).eps * 2 ** means.abs().log2().floor()
    reference.assert_close(out, means, last_place, "out", ("row", "head and dim"))
    assert actual_lse.dtype == torch.float32
    actual_lse = actual_lse.reshape(len(lse), -1)
    reference.assert_close(
        actual_lse, lse[:, None].expand(actual_lse.shape), lse_error, "lse", ("row", "head")
    )


def cache_of_21_keys():
    """Pages 3 and 1 of 4 hold the ramp, and every other slot is NaN."""
    cache = torch.full((4, 16, 1, 64), math.nan, dtype=torch.float16)
    cache[3], cache[1, :5] = ramp(21)[0].split(16)
    return cache
