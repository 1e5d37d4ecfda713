import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import reference
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.rowwise import (
    LAYOUTS,
    assert_merged,
    assert_segments,
    backwards,
    captured,
    every_dtype,
    laid_out,
    normal,
    states,
)


def pair(outs, lses):
    return outs[0], lses[0], outs[1], lses[1]


def constant_state(value, lse):
    return torch.full((1, 1, 64), value, dtype=torch.float16), torch.full((1, 1), lse)


@every_dtype
@pytest.mark.parametrize("dim", [8, 80, 128, 1032])
def test_pair_matches_float64(backend, dtype, dim):
    outs, lses = states(backend, (2, 13, 3, dim), dtype)
    assert_merged(backend.call(ca.merge_state, *pair(outs, lses)), outs, lses)


@every_dtype
@pytest.mark.parametrize(
    ("count", "dim"), [(0, 8), (1, 128), (3, 80), (9, 1032), (17, 8), (100, 128), (511, 40)]
)
def test_stack_matches_float64(backend, dtype, count, dim):
    outs, lses = states(backend, (count, 5, 3, dim), dtype)
    assert_merged(backend.call(ca.merge_states, outs, lses), outs, lses)


@pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
def test_axis_counts_in_lses(kind, axis):
    outs, lses = states(kind, (4, 5, 6, 16))
    result = kind.call(ca.merge_states, outs, lses, axis=axis)
    assert_merged(result, outs.movedim(axis % 3, 0), lses.movedim(axis, 0))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64, list])
def test_segments(kind, index_type):
    offsets = [2, 3, 3, 514, 516, 523, 523]
    outs, lses = states(kind, (530, 3, 64), torch.bfloat16)
    for unused in (slice(2), slice(523, None)):
        outs[unused], lses[unused] = math.nan, math.nan
    given = offsets
    if index_type is not list:
        given = torch.tensor(offsets, dtype=index_type, device=kind.device).repeat_interleave(2)[::2]
    assert_segments(kind.call(ca.merge_states, outs, lses, offsets=given), outs, lses, offsets)


def test_split_attention_merges_to_the_whole(backend):
    q, k, v = (normal(backend, (length, 4, 32), torch.float64, 2) for length in (5, 40, 40))
    parts = [reference.attention(q, k[a:b], v[a:b]) for a, b in itertools.pairwise([0, 3, 20, 40])]
    whole = reference.attention(q, k, v)
    first_two = backend.call(ca.merge_state, *parts[0], *parts[1])
    stacked = [torch.stack(members) for members in zip(*parts, strict=True)]
    for result in (
        backend.call(ca.merge_state, *first_two, *parts[2]),
        backend.call(ca.merge_states, *stacked),
    ):
        torch.testing.assert_close(result, whole, rtol=1e-12, atol=1e-12)


def test_lse_is_a_natural_log(backend):
    out, lse = backend.call(ca.merge_state, *constant_state(0.5, 0.693147), *constant_state(4.5, 1.791759))
    assert (out == 3.5).all() and lse.item() == pytest.approx(2.079442, abs=1e-5)


@pytest.mark.parametrize("junk", [0.0, math.nan, math.inf])
def test_empty_states_are_neutral(backend, junk):
    empty, full = constant_state(junk, -math.inf), constant_state(3.0, 2.0)
    for a, b, expected in [(empty, empty, (0, -math.inf)), (empty, full, (3, 2)), (full, empty, (3, 2))]:
        stacked = [torch.stack(members) for members in zip(a, b, strict=True)]
        for out, lse in (backend.call(ca.merge_state, *a, *b), backend.call(ca.merge_states, *stacked)):
            assert (out == expected[0]).all() and lse.item() == expected[1]


@pytest.mark.parametrize("count", [2, 100])
@pytest.mark.parametrize("shift", [-131072.0, 131072.0])
def test_large_lse_costs_the_output_no_accuracy(backend, count, shift):
    outs, lses = states(backend, (count, 7, 32))
    assert_merged(backend.call(ca.merge_states, outs, lses + shift), outs, lses + shift)


@pytest.mark.parametrize("count", [2, 100])
def test_nan_lse_spoils_its_own_row_only(backend, count):
    outs, lses = states(backend, (count, 7, 32))
    lses[1:, 0] = -math.inf
    lses[1, 0] = math.nan
    out, lse = backend.call(ca.merge_states, outs, lses)
    assert out[0].isnan().all() and lse[0].isnan()
    assert_merged((out[1:], lse[1:]), outs[:, 1:], lses[:, 1:])


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("dim", [128, 4104])
def test_in_place(kind, target, dim):
    outs, lses = states(kind, (2, 67, dim), torch.float16)
    before, arrays = (outs.clone(), lses.clone()), [kind(x) for x in pair(outs, lses)]
    out = tuple(arrays[2 * target : 2 * target + 2])
    result = ca.merge_state(*arrays, out=out)
    assert result[0] is out[0] and result[1] is out[1]
    assert_merged((outs[target], lses[target]), *before)


def test_leading_axes_broadcast(backend):
    a, b = states(backend, (5, 1, 16)), states(backend, (3, 16))
    stacked = [torch.stack(torch.broadcast_tensors(x, y)) for x, y in zip(a, b, strict=True)]
    assert_merged(backend.call(ca.merge_state, *a, *b), *stacked)


def test_reversed_axes(backend):
    outs, lses = states(backend, (5, 3, 16), torch.float16)
    result = ca.merge_states(backwards(backend, outs), backwards(backend, lses))
    assert_merged([backend.tensor(x) for x in result], outs, lses)


@pytest.mark.parametrize("shape", [(2, 8), (2, 0, 8), (2, 3, 0), (2, 2, 3, 2, 3, 2, 8)])
def test_few_axes_many_axes_and_no_elements(backend, shape):
    outs, lses = (laid_out(x, "padded") for x in states(backend, shape))
    assert_merged(backend.call(ca.merge_state, *pair(outs, lses)), outs, lses)
    assert_merged(backend.call(ca.merge_states, outs, lses), outs, lses)
    assert_segments(backend.call(ca.merge_states, outs, lses, offsets=[0, 2, 2]), outs, lses, [0, 2, 2])
    assert backend.call(ca.merge_states, outs, lses, offsets=[0])[0].shape == (0, *shape[1:])


@settings(max_examples=25)
@given(st.data(), st.sampled_from([2, 5, 40]), st.integers(1, 9), st.sampled_from([1, 3, 8, 72, 520]))
def test_any_shape_and_layout(backend, data, count, rows, dim):
    outs, lses = states(backend, (count, rows, 2, dim), torch.float16)
    empty = lses < -2
    outs[empty], lses[empty] = math.nan, -math.inf
    outs, lses, *out = (
        laid_out(x, data.draw(st.sampled_from(LAYOUTS))) for x in (outs, lses, outs[0], lses[0])
    )
    backend.call(ca.merge_state, *pair(outs, lses), out=tuple(out))
    assert_merged(out, outs[:2], lses[:2])
    backend.call(ca.merge_states, outs, lses, out=tuple(out))
    assert_merged(out, outs, lses)


def test_overlaps_are_refused_before_any_write(backend):
    outs, lses = states(backend, (3, 4, 8))
    before = outs.clone()
    with pytest.raises(ValueError, match=r"out\[1\] shares memory with lse_a"):
        backend.call(ca.merge_state, *pair(outs, lses), out=(outs[0], lses.flatten()[1:5]))
    with pytest.raises(ValueError, match=r"out\[0\] shares memory with outs"):
        backend.call(ca.merge_states, outs, lses, out=(outs[0], lses[0].clone()))
    assert torch.equal(outs, before)


OUTS, LSES = np.ones((3, 2, 4), np.float16), np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((OUTS, LSES, OUTS, LSES[:2]), {}, ValueError, "lse_b has shape"),
        ((OUTS, LSES, OUTS[:2], LSES[:2]), {}, ValueError, "out_b has shape"),
        ((OUTS, LSES, OUTS[..., :1], LSES), {}, ValueError, "out_b has shape"),
        ((OUTS, LSES, OUTS.astype(np.float32), LSES), {}, TypeError, "out_b has dtype"),
        ((OUTS, LSES.astype(np.float16), OUTS, LSES), {}, TypeError, "lse_a has dtype float16"),
        ((OUTS, LSES, OUTS, LSES), {"out": OUTS}, TypeError, "out must be a pair"),
        ((OUTS, LSES), {"axis": 2}, ValueError, "axis is 2"),
        ((OUTS, LSES), {"axis": 1.0}, TypeError, "axis must be an integer"),
        ((OUTS, LSES), {"axis": 1, "offsets": [0, 2]}, ValueError, "offsets cut axis 0"),
        ((OUTS, LSES), {"offsets": []}, ValueError, "offsets has shape"),
        ((OUTS, LSES), {"offsets": [0.0, 1.0]}, TypeError, "offsets has dtype"),
        ((OUTS, LSES), {"offsets": [0, 4]}, IndexError, r"offsets\[1\] is 4"),
        ((OUTS, LSES), {"offsets": [0, 2, 1]}, IndexError, r"offsets\[2\] is 1"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        (ca.merge_state if len(args) == 4 else ca.merge_states)(*args, **options)


@pytest.mark.parametrize("bad", [-1, 201, 2**31 - 1, 2**32 + 90, -(2**63)])
def test_bad_device_offsets_spoil_their_segments_only(gpu_kind, bad):
    outs, lses = states(gpu_kind, (200, 3, 64), torch.float16)
    offsets = [0, 60, bad, 130, 200]
    out, lse = gpu_kind.call(ca.merge_states, outs, lses, offsets=torch.tensor(offsets))
    assert out[1:3].isnan().all() and lse[1:3].isnan().all()
    assert_segments((out, lse), outs, lses, offsets, segments=[0, 3])
    with ca.checked(), pytest.raises(IndexError, match=r"offsets\[2\]"):
        gpu_kind.call(ca.merge_states, outs, lses, offsets=torch.tensor(offsets))


@pytest.mark.gpu
def test_graph_replays_with_new_offsets():
    outs, lses = states(KINDS["torch_cuda"], (50, 3, 64), torch.float16)
    offsets = torch.tensor([0, 1, 2, 3], device="cuda")
    graph, result = captured(lambda: ca.merge_states(outs, lses, offsets=offsets))
    offsets.copy_(torch.tensor([4, 45, 45, 50]))
    graph.replay()
    assert_segments(result, outs, lses, offsets.tolist())


@pytest.mark.parametrize(
    ("arch", "dtypes"),
    list(zip(ARCHS, [("float16", "float32"), ("float64",) * 2, ("float32",) * 2] * 2, strict=False)),
)
def test_compiles(arch, dtypes):
    outs, lses = fake((9, 32, 128), dtypes[0]), fake((9, 32), dtypes[1])
    assert_compiles(plan(ca.merge_state, outs, lses, outs, lses, arch=arch))
    assert_compiles(plan(ca.merge_states, outs, lses, offsets=fake((4,), "int32"), arch=arch))


@pytest.mark.parametrize(("rows", "count", "shared"), [(65536, 100, False), (32, 100, True), (32, 3, False)])
def test_threads_share_a_rows_states_only_where_rows_are_few(rows, count, shared):
    (launch,) = plan(ca.merge_states, fake((count, rows, 128)), fake((count, rows), "float32")).launches
    assert bool(launch.values["split_bits"]) == shared
