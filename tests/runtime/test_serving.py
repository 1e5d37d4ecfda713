"""A loop whose sizes, numbers and host lists change at every step settles to no planning, and stays right."""

from functools import partial

import numpy as np
import pytest

import cupyattn as ca
from cupyattn.runtime import dispatch
from tests.runtime import serving
from tests.runtime.test_changing_lengths import Arrays
from tests.support.fake_gpu import FakeGpu, fake


def misses(calls):
    before = dispatch.count_misses()
    for call in calls:
        call()
    return dispatch.count_misses() - before


@pytest.mark.parametrize("build", serving.CALLS)
def test_a_serving_loop_settles(build):
    calls = [build(Arrays(), step) for step in serving.steps(600)]
    with FakeGpu() as gpu:
        assert 2 <= misses(calls[:450]) <= 24  # about one for each mix of kernels
        assert misses(calls[450:]) == 0
        for call in calls[::60]:
            record = gpu.record(call)
            assert record[-1][0] == "returned" and record == gpu.record_fresh(call)


def decode(**options):
    x = Arrays()
    given = x(3, 1, 8, 64), x(50, 16, 2, 64), x(50, 16, 2, 64), x.ints(3, 4)
    return partial(ca.paged_attention, *given, **options)


@pytest.mark.parametrize("kind", [list, tuple, np.array, partial(np.array, dtype=np.int32)])
def test_a_stored_plan_sends_and_checks_each_calls_lengths(kind):
    with FakeGpu() as gpu:
        assert misses([decode(kv_lens=kind([n, 2, 3])) for n in range(60)]) == 1
        call = decode(kv_lens=kind([61, 5, 0]))
        assert gpu.record(call) == gpu.record_fresh(call) != gpu.record(decode(kv_lens=kind([61, 5, 1])))
        gpu.events.clear()
        with pytest.raises(IndexError, match=r"kv_lens\[1\] is 65"):
            decode(kv_lens=kind([1, 65, 3]))()
        assert not gpu.events


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"window": (64, 0)}, {"window": (64.0, 0)}),
        ({"window": [64, 0]}, {"window": [-64, 0]}),
        ({"causal": True}, {"causal": 1.0}),
        ({"scale": 1.0}, {"scale": float("nan")}),
        ({"softcap": 1.0}, {"softcap": -1.0}),
        ({"kv_lens": [1, 2, 3]}, {"kv_lens": [1.0, 2.0, 3.0]}),
        ({"kv_lens": [1, 2, 3]}, {"kv_lens": [True, True, True]}),
        ({"kv_lens": [1, 2, 3]}, {"kv_lens": [1, 2]}),
        ({"sinks": [0.0] * 8}, {"sinks": ["a"] * 8}),
    ],
    ids=str,
)
def test_a_stored_plan_refuses_what_a_first_call_does(good, bad):
    call = decode(kv_lens=[1, 2, 3])
    with FakeGpu():
        with pytest.raises((TypeError, ValueError)) as first:
            call(**bad)
        for scale in (0.1, 0.2, 0.3):
            call(**{"scale": scale} | good)
        with pytest.raises(first.type) as later:
            call(**{"scale": 0.3} | bad)
    assert str(later.value) == str(first.value) and next(iter(bad)) in str(first.value)


@pytest.mark.parametrize(
    "functions", [{}, {"mask_mod": lambda b, h, i, j: i >= j}], ids=["plain", "mask_mod"]
)
def test_a_list_that_is_changed_in_place_is_read_and_checked_again(functions):
    x, window = fake((1, 256, 2, 64)), [64, 0]

    def call():
        return ca.attention(x, x, x, window=window, **functions)

    with FakeGpu() as gpu:
        wide = [gpu.record(call) for _ in range(3)][-1]
        window[0] = 32
        assert wide != gpu.record(call) == gpu.record_fresh(call)
        window[0] = 32.0
        with pytest.raises(TypeError, match="window"):
            call()


def test_an_argument_may_change_its_kind_between_calls():
    x = fake((2, 16, 2, 64))
    kinds = [None, fake((2,), "int32"), [3, 4], 5, np.array([3, 4])]
    calls = [lambda lens=lens: ca.attention(x, x, x, kv_lens=lens) for lens in kinds]
    with FakeGpu() as gpu:
        expected = [gpu.record_fresh(call) for call in calls]
        for before in calls:
            for call, events in zip(calls, expected, strict=True):
                before()
                assert gpu.record(call) == events
