"""What shows in a call's plan, with no GPU: its limits, its memory, its device and its kernels."""

import math
import re
from unittest import mock

import numpy as np
import pytest

import cupyattn as ca
from cupyattn.core import arrays, devices
from cupyattn.jit import target
from cupyattn.runtime import dispatch
from cupyattn.runtime.call import Call
from tests.support.fake_gpu import FakeGpu, fake
from tools import sanitize, scaling

cupy = pytest.importorskip("cupy")


def empty(shape, dtype="float16"):
    return fake(shape, dtype)


def upload(values):
    return empty(values.shape, values.dtype)


def ints(*shape):
    return empty(shape, "int32")


@pytest.fixture
def gpu():
    with FakeGpu() as gpu:
        yield gpu


ONE, BEYOND = (1, 1, 1, 8), 2**30
REFUSED = {
    "queries": ("q has", lambda: ca.attention(empty((BEYOND, 1, 8)), empty(ONE), empty(ONE))),
    "keys": ("k has", lambda: ca.attention(empty(ONE), *[empty((BEYOND, 1, 8))] * 2)),
    "sequences": ("q has", lambda: ca.attention(empty((BEYOND, 1, 1, 8)), empty(ONE), empty(ONE))),
    "heads": ("q has", lambda: ca.attention(empty((1, BEYOND, 8)), empty(ONE), empty(ONE))),
    "tiles": ("q has", lambda: ca.attention(*[empty((2**15, 1, 2**15, 8))] * 3, invariant=True)),
    "pages": (
        "k_cache has",
        lambda: ca.paged_attention(empty(ONE), *[empty((2 * BEYOND, 1, 1, 8))] * 2, ints(1, 1), ints(1)),
    ),
    "gradients": ("q has", lambda: scaling.backward(ca.attention, *[empty((2**15, 2**15, 8))] * 3)()),
    "appended token": (
        "k has",
        lambda: ca.append_kv(*[empty((1, 1, 2**27, 64)) for _ in range(4)], ints(1, 1), ints(1)),
    ),
    "rotated token": ("x has", lambda: ca.rotary(empty((1, 2**28, 8)), empty((1, 4)), empty((1, 4)))),
    "normed row": ("x has", lambda: ca.rms_norm(*[empty((BEYOND + 8,))] * 2)),
    "merged row": ("outs has", lambda: ca.merge_states(empty((2, BEYOND + 8)), empty((2,), "float32"))),
    "listed keys": ("kv_len is", lambda: ca.lines_to_index(ints(1, 1, 1), ints(1, 1, 1), 1, BEYOND)),
    "estimates": (
        "thread blocks",
        lambda: ca.vertical_slash_index(empty((BEYOND - 1, 1, 4, 8)), empty(ONE), verticals=1, slashes=1),
    ),
}


@pytest.mark.parametrize("limit", REFUSED)
def test_a_call_beyond_a_limit_is_refused(gpu, limit):
    message, call = REFUSED[limit]
    with pytest.raises(ValueError, match=message):
        call()
    launched = [event[1].entry for event in gpu.events if event[0] == "launch"]
    assert launched == (["prefill_sm90"] if limit == "gradients" else [])


def test_calls_just_inside_the_limits_are_planned(gpu):
    for shape in ((BEYOND - 1, 1, 1, 8), (1, BEYOND - 1, 1, 8), (1, 1, BEYOND - 1, 8)):
        assert ca.attention(*[empty(shape)] * 3).shape == shape


@pytest.mark.parametrize("name", scaling.WORKLOADS)
def test_ten_times_the_size_takes_at_most_ten_times_the_memory(gpu, name):
    def cost(size):
        events = gpu.record(prepare(scaling.Arrays(empty, upload), size))
        assert events[-1][0] == "returned"
        results = sum(math.prod(e[1]) * np.dtype(e[3]).itemsize for e in events if e[0] == "empty")
        return results + sum(e[1] for e in events if e[0] == "scratch"), sum(e[0] == "launch" for e in events)

    prepare, size, _ = scaling.WORKLOADS[name]
    (memory, launches), (more_memory, more_launches) = cost(size), cost(10 * size)
    assert more_memory <= 10 * memory and 0 < more_launches <= 10 * launches


@pytest.mark.parametrize("wrt", ["qkv", "q"])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        ((256, 16, 8, 128), (2048, 8, 128)),
        ((256, 512, 1, 64), (1, 2048, 1, 64)),
        ((2048, 8, 128), (256, 16, 8, 128)),
        ((16, 16, 16, 8, 128), (16, 1, 2048, 8, 128)),
        ((16, 16, 16, 8, 128), (1, 16, 2048, 8, 128)),
        ((1, 8192, 32, 256), (1, 256, 1, 256)),
    ],
    ids=str,
)
def test_a_backward_pass_takes_four_times_its_inputs_at_most(gpu, queries, keys, wrt):
    given = empty(queries), empty(keys), empty(keys)
    out, pullback = ca.vjp(ca.attention, *given, wrt=tuple(wrt), causal=True)
    events = gpu.record(lambda: pullback(out))
    results = sum(2 * math.prod(e[1]) for e in events if e[0] == "empty")
    scratch = sum(e[1] for e in events if e[0] == "scratch")
    assert 0 < results + scratch <= 4 * sum(x.nbytes for x in given) + (64 << 20)


def test_a_call_runs_on_the_device_of_its_arrays_and_leaves_the_current_one(gpu):
    current, launched_on = [0], []

    def device(number):
        entered = {"__enter__.side_effect": lambda: current.append(number)}
        return mock.MagicMock(**entered, **{"__exit__.side_effect": lambda *_: current.pop() and None})

    with (
        mock.patch.object(arrays.cupy_library(), "is_current", lambda number: number == current[-1]),
        mock.patch.object(devices, "on_device", device),
        mock.patch.object(
            sanitize.Launch, "start", lambda _, bench: launched_on.append((bench.device, current[-1]))
        ),
    ):
        for x in [empty(ONE), fake(ONE, "float16", device=1)] * 2:
            ca.attention(x, x, x)
    assert launched_on == [(0, 0), (1, 1)] * 2 and current == [0]
    with pytest.raises(ValueError, match="k is on"):
        ca.attention(empty(ONE), fake(ONE, "float16", device=1), empty(ONE))


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_process_with_several_devices_asks_which_is_current(gpu, count):
    is_current = mock.Mock(return_value=True)
    with (
        mock.patch.object(target, "device_properties", lambda device: (90, 132)),
        mock.patch.object(cupy.cuda.runtime, "getDeviceCount", lambda: count),
        mock.patch.object(dispatch, "Call", Call),
        mock.patch.object(arrays.cupy_library(), "is_current", is_current),
    ):
        ca.attention(*[empty(ONE)] * 3)
    assert is_current.called == (count > 1)


@pytest.mark.parametrize("card", [75, 86, 90])
def test_the_sanitizers_cases_launch_every_kernel(gpu, card):
    launches = sanitize.launches_of(sanitize.CASES.values(), card, upload)
    assert not sanitize.kernels_missed(launches, card)
    assert sanitize.kernels_missed([x for x in launches if x.kernel.entry != "append"], card) == {"append"}


def test_the_sanitizers_excuse_only_what_the_kernels_still_have():
    sources = "".join(path.name + path.read_text() for path in sanitize.compiler.SOURCES.rglob("*.cu*"))
    for pattern in (pattern for excuses in sanitize.FALSE_REPORTS.values() for pattern in excuses):
        assert max(re.findall(r"\w+", pattern), key=len) in sources
