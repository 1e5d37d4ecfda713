import itertools
import math

import numpy as np
import pytest
import torch

from cupyattn.compat import flashinfer
from cupyattn.compat.flashinfer.triton import cascade
from tests.support import reference
from tests.support.rowwise import assert_merged, assert_segments, large, normal, states


def test_both_import_paths():
    for name in ("merge_state", "merge_state_in_place", "merge_states"):
        assert getattr(flashinfer, name) is getattr(flashinfer.triton.cascade, name)


@pytest.mark.parametrize("s_dtype", [torch.float32, torch.float16])
def test_merges_are_in_base_2(kind, s_dtype):
    v, s = states(kind, (7, 5, 4, 128), torch.float16)
    s = s.to(s_dtype)
    assert_merged(kind.call(cascade.merge_state, v[0], s[0], v[1], s[1]), v[:2], s[:2], base=2)
    assert_merged(kind.call(cascade.merge_states, v, s), v.transpose(0, 1), s.transpose(0, 1), base=2)
    indptr = torch.tensor([0, 1, 1, 7], dtype=torch.int32)
    result = kind.call(cascade.variable_length_merge_states, v[:, 0], s[:, 0], indptr)
    assert_segments(result, v[:, 0], s[:, 0], indptr.tolist(), base=2)


def test_split_attention_merges_to_the_whole(backend):
    q, k, v = (normal(backend, (length, 4, 32), torch.float64) for length in (5, 40, 40))

    def state(keys):
        out, lse = reference.attention(q, k[keys], v[keys])
        return out.float(), (lse / math.log(2)).float()

    result = backend.call(cascade.merge_state, *state(slice(9)), *state(slice(9, None)))
    torch.testing.assert_close(result, state(slice(None)))


@pytest.mark.parametrize("masked", [False, True])
def test_in_place(kind, masked):
    v, s = states(kind, (2, 21, 3, 128), torch.float16)
    old_v, old_s = v.clone(), s.clone()
    chosen = torch.arange(21, device=kind.device) % 3 >= masked
    mask = chosen if masked else None
    assert kind.call(cascade.merge_state_in_place, v[0], s[0], v[1], s[1], mask=mask) is None
    assert_merged((v[0, chosen], s[0, chosen]), old_v[:, chosen], old_s[:, chosen], base=2)
    assert torch.equal(v[0, ~chosen], old_v[0, ~chosen]) and torch.equal(s[0, ~chosen], old_s[0, ~chosen])


def test_either_infinity_is_empty(backend):
    v, s = states(backend, (2, 3, 3, 128), torch.float16)
    s[0, 0], s[0, 1], s[1, :, 0], s[1, :, 1] = math.inf, -math.inf, math.inf, -math.inf
    v[s.isinf()] = math.nan
    expected = v, s.where(s.isfinite(), -math.inf)
    assert_merged(backend.call(cascade.merge_state, v[0], s[0], v[1], s[1]), *expected, base=2)
    assert_merged(backend.call(cascade.merge_states, v.transpose(0, 1), s.transpose(0, 1)), *expected, base=2)


def test_bad_arguments():
    v, s = np.ones((3, 2, 8), np.float16), np.ones((3, 2), np.float32)
    with pytest.raises(ValueError, match="v_b has shape"):
        cascade.merge_state(v, s, v[:1], s[:1])
    with pytest.raises(TypeError, match="s has dtype float16"):
        cascade.merge_state_in_place(v, s.astype(np.float16), v.copy(), s)
    with pytest.raises(ValueError, match="mask has shape"):
        cascade.merge_state_in_place(v, s, v.copy(), s.copy(), np.ones(2, bool))
    with pytest.raises(ValueError, match="v has shape"):
        cascade.merge_states(v, s)
    with pytest.raises(IndexError, match=r"indptr\[1\] is 4"):
        cascade.variable_length_merge_states(v, s, [0, 4])


def upstream_states(*leading):
    v = torch.randn(*leading, 32, 128, dtype=torch.float16, device="cuda")
    return v, 3 * torch.randn(*leading, 32, device="cuda")


@pytest.mark.gpu
def test_2048_pairs():
    v, s = upstream_states(2, 2048)
    result = cascade.merge_state(v[0], s[0], v[1], s[1])
    assert_merged(result, v, s, base=2)
    cascade.merge_state_in_place(v[0], s[0], v[1], s[1])
    assert torch.equal(v[0], result[0]) and torch.equal(s[0], result[1])


@large
def test_2048_stacks_of_100():
    v, s = upstream_states(2048, 100)
    out, lse = cascade.merge_states(v, s)
    for token in (0, 1, 777, 1311, 2047):
        assert_merged((out[token], lse[token]), v[token], s[token], base=2)


@large
def test_2048_segments_past_2_to_the_31_elements():
    indptr = [0, *itertools.accumulate([1, *(1 + 37 * i % 511 for i in range(2037)), *[511] * 9, 1])]
    v, s = upstream_states(indptr[-1])
    assert v[: indptr[-2]].numel() > 2**31
    result = cascade.variable_length_merge_states(
        v, s, torch.tensor(indptr, dtype=torch.int32, device="cuda")
    )
    assert_segments(result, v, s, indptr, segments=[0, 1, 2, 500, 1024, 1500, 2045, 2046, 2047], base=2)
