"""A plan that is reused for other lengths does exactly what a fresh plan would."""

import gc
import itertools
import math
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from cupyattn.core import arrays
from cupyattn.core.arrays import Torch, cupy_library
from cupyattn.core.signature import read_anew
from cupyattn.core.tracing import Trace, computed, least, most, spell
from cupyattn.runtime import dispatch, entry, variants
from tests.support.fake_gpu import SCRATCH, STREAM, FakeGpu, fake


class Arrays:
    """Makes a call's arrays, far apart. The one numbered `odd` gets one row too many."""

    def __init__(self, shift=0, odd=-1):
        self.shift, self.odd, self.made = shift, odd, 0

    def __call__(self, *shape, dtype="float16"):
        shape = (shape[0] + 1, *shape[1:]) if self.made == self.odd else shape
        self.made += 1
        return fake(shape, dtype, address=(self.made << 40) + self.shift)

    def ints(self, *shape):
        return self(*shape, dtype="int32")

    def floats(self, *shape):
        return self(*shape, dtype="float32")


def prefill(x, n, m, b):
    return partial(ca.attention, x(b, n, 8, 64), x(b, m, 2, 64), x(b, m, 2, 64), causal=True, return_lse=True)


def sliced_keys(x, n, m, b):
    return partial(ca.attention, x(b, n, 8, 128), *(x(b, 9000, 8, 128)[:, :m] for _ in "kv"))


def decode(x, n, m, b):
    return partial(ca.attention, x(b, 32, 1, 128), x(b, 8, m, 128), x(b, 8, m, 128), layout="hsd")


def biased(x, n, m, b):
    q, k, v = x(b, n, 4, 64), x(b, m, 4, 64), x(b, m, 4, 64)
    return partial(ca.attention, q, k, v, bias=x(n, m), window=(100, 0), kv_lens=x.ints(b))


def any_heads(x, n, m, b):
    return partial(ca.attention, x(2, 70, 2 * b, n), x(2, m, b, n), x(2, m, b, n))


def out_near_q(x, n, m, b):
    rows = x(20000, 8, 64)
    return partial(ca.attention, rows[:n], x(m, 8, 64), x(m, 8, 64), out=rows[128 : 128 + n])


def varlen(x, n, m, b):
    return partial(ca.varlen_attention, x(n, 8, 64), x(m, 2, 64), x(m, 2, 64), x.ints(b + 1), x.ints(b + 1))


def paged(x, n, m, b):
    caches = x(500, 16, 2, 128), x(500, 16, 2, 128)
    return partial(ca.paged_attention, x(b, 1, 8, 128), *caches, x.ints(b, m), x.ints(b))


def paged_ragged(x, n, m, b):
    caches = x(500, 16, 2, 128), x(500, 16, 2, 128)
    return partial(
        ca.paged_attention, x(n, 8, 128), *caches, x.ints(b, m), x.ints(b), q_offsets=x.ints(b + 1)
    )


def tokens(x, n, m, b):
    return partial(ca.token_attention, x(b, 8, 64), x(n, 2, 64), x(n, 2, 64), x.ints(b, m), x.ints(b))


def sparse(x, n, m, b):
    lists = b, 4, -(-n // 64)
    index = ca.SparseIndex(x.ints(*lists), x.ints(*lists, 5), x.ints(*lists), x.ints(*lists, m // 4))
    return partial(ca.sparse_attention, x(b, n, 4, 64), x(b, m, 4, 64), x(b, m, 4, 64), index)


def rotary(x, n, m, b):
    return partial(ca.rotary, x(b, n, 8, 64), x.floats(n, 32), x.floats(n, 32))


def fused_rotary(x, n, m, b):
    qkv = x(n, 12, 64)
    q_and_k = qkv[:, :8], qkv[:, 8 - (b == 3) : 10 - (b == 3)]  # with b == 3, they share a head
    return partial(ca.rotary, q_and_k, x.floats(m, 32), x.floats(m, 32), positions=x.ints(n), out=q_and_k)


def swiglu(x, n, m, b):
    return partial(ca.swiglu, x(n, 1000 + b), x(n, 1000 + b))


def fused_swiglu(x, n, m, b):
    both = x(n, 512)
    return partial(ca.swiglu, both[:, :256], both[:, 256:], out=both[:, 8 * (b == 3) :][:, :256])


def rms_norm(x, n, m, b):
    return partial(ca.rms_norm, x(n, 1024 * b), x(1024 * b))


def merge_state(x, n, m, b):
    return partial(ca.merge_state, x(n, b, 64), x.floats(n, b), x(n, b, 64), x.floats(n, b))


def merge_states(x, n, m, b):
    return partial(ca.merge_states, x(m, n, 64), x.floats(m, n))


def append_kv(x, n, m, b):
    given = x(500, 16, 2, 64), x(500, 16, 2, 64), x(n, 2, 64), x(n, 2, 64), x.ints(b, m), x.ints(b)
    return partial(ca.append_kv, *given, q_offsets=x.ints(b + 1))


def append_one(x, n, m, b):
    given = x(500, 16, 2, 64), x(500, 16, 2, 64), x(n, 1, 2, 64), x(n, 1, 2, 64), x.ints(n, m), x.ints(n)
    return partial(ca.append_kv, *given)


SERVING = [
    *(
        prefill,
        sliced_keys,
        decode,
        biased,
        varlen,
        paged,
        paged_ragged,
        tokens,
        sparse,
        rotary,
        fused_rotary,
    ),
    *(swiglu, fused_swiglu, rms_norm, merge_state, merge_states, append_kv, append_one),
]
EDGES = [0, 1, 2, 8, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 4096, 8192]
lengths = st.builds(lambda edge, step: max(edge + step, 0), st.sampled_from(EDGES), st.integers(-2, 2))
changes = st.one_of(
    st.fixed_dictionaries({"n": lengths}),
    st.fixed_dictionaries({"m": lengths}),
    st.fixed_dictionaries({"n": lengths, "m": lengths}),
    st.fixed_dictionaries({"b": st.sampled_from([0, 1, 2, 3, 4, 33, 200])}),
    st.fixed_dictionaries({"step": st.integers(1, 40)}),
)
steps = st.tuples(
    changes, st.sampled_from([0, 256, 512, 4096, 4]), st.sampled_from([-1] * 20 + [0, 1, 2, 3, 4])
)


@pytest.mark.parametrize("build", [*SERVING, any_heads, out_near_q])
@settings(max_examples=8)
@given(st.sampled_from([90, 80]), st.lists(steps, min_size=20, max_size=30))
def test_reused_plans_match_fresh_ones(build, arch, steps):
    sizes = {"n": 100, "m": 300, "b": 2}
    with FakeGpu(arch) as gpu:
        for change, shift, odd in steps:
            step = change.get("step")
            sizes |= {"n": sizes["n"] + step, "m": sizes["m"] + step} if step else change
            call = build(Arrays(shift, odd), **sizes)
            assert gpu.record(call) == gpu.record_fresh(call)


@pytest.mark.parametrize("build", SERVING)
def test_new_lengths_are_seldom_planned(build):
    with FakeGpu() as gpu:
        for i in range(200):
            call = build(Arrays(256 * i), 300 + i, 1100 + 3 * i, 2)
            record = gpu.record(call)
            assert record[-2][0] == "launch"
        assert len(gpu.programs) <= 15
        assert record == gpu.record_fresh(call)


def test_decodes_too_small_to_fill_the_card_are_seldom_planned():
    with FakeGpu() as gpu:
        for keys in range(1100, 9000, 37):
            x = Arrays()
            ca.attention(x(1, 1, 2, 128), x(1, keys, 2, 128), x(1, keys, 2, 128))
        assert len(gpu.programs) <= 15


def test_one_plan_serves_every_seed():
    with FakeGpu() as gpu:
        for i, seed in enumerate([5, -1, 2**64 + 3, None, np.int64(7), None, 0]):
            call = partial(prefill(Arrays(), 300 + i, 400, 2), dropout=0.5, seed=seed)
            record = gpu.record(call)
            (upload,) = [event[3] for event in record if event[0] == "launch"][:-1]
            assert seed is None or int.from_bytes(upload[8:], "little") == int(seed) % 2**64
        assert len(gpu.programs) == 3  # two lengths, and the trace between them
        assert record == gpu.record_fresh(call)


def test_an_integer_length_is_checked_in_every_call():
    with FakeGpu():
        prefill(Arrays(), 300, 400, 2)(kv_lens=400)
        with pytest.raises(IndexError, match="kv_lens"):
            prefill(Arrays(), 300, 400, 2)(kv_lens=401)


@pytest.mark.parametrize(("build", "good", "bad"), [(out_near_q, 128, 129), (varlen, 99, 2**30)])
def test_a_reused_plan_still_refuses(build, good, bad):
    with FakeGpu() as gpu:
        for n in (70, 80, 90, good):
            assert gpu.record(build(Arrays(), n, 200, 2))[-1][0] == "returned"
        assert [event[0] for event in gpu.record(build(Arrays(), bad, 200, 2))] == ["refused"]


@given(st.integers(1, 4), st.lists(st.integers(0, 11), min_size=4, max_size=4), st.integers(0, 2))
def test_interleaved_slices_are_refused_only_if_they_touch(rows, numbers, later):
    width, starts = numbers[0] % 4 + 1, numbers[1:3]
    cells = np.arange(7 * 16).reshape(7, 16)
    cuts = [np.s_[i * later : i * later + rows, at : at + width] for i, at in enumerate(starts)]
    gate, out = (cells[cut] for cut in cuts)
    touch = np.intersect1d(gate, out).size and not np.array_equal(gate, out)
    x = Arrays()
    fused = x(7, 16)
    with FakeGpu() as gpu:
        record = gpu.record(partial(ca.swiglu, fused[cuts[0]], x(rows, width), out=fused[cuts[1]]))
    assert record[-1][0] == ("refused" if touch else "returned")


def test_tensor_maps_are_touched_only_where_they_change():
    with FakeGpu() as gpu:
        for keys in (200, 201, 202):
            sliced_keys(Arrays(), 300, keys, 1)()
        for shift, keys, expected in (
            (0, 203, ["encode"] * 2),
            (256, 203, ["replace"] * 3),
            (0, 200, []),
        ):
            gpu.driver_calls.clear()
            sliced_keys(Arrays(shift), 300, keys, 1)()
            assert gpu.driver_calls == expected


def test_torch_tensors_take_the_same_path(monkeypatch):
    borrowed, returned = [], []
    native = SimpleNamespace(
        _cuda_getDevice=lambda: 0,
        _cuda_getCurrentRawStream=lambda device: STREAM,
        _cuda_cudaCachingAllocator_raw_alloc=lambda nbytes, stream: borrowed.append(stream) or SCRATCH,
        _cuda_cudaCachingAllocator_raw_delete=returned.append,
        _dynamo=SimpleNamespace(
            guards=SimpleNamespace(_empty_strided_cuda=torch._C._dynamo.guards._empty_strided_cpu)
        ),
    )
    library = Torch()
    library._bind_cuda(native)
    monkeypatch.setattr(pytest.importorskip("cupy").cuda.runtime, "getDevice", lambda: 0)
    for module in (arrays, entry):
        monkeypatch.setattr(module, "library_of", lambda kind: library)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # host tensors say that they are on GPU 0
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    q, k, out = (torch.zeros(2, n, 4, 64).half() for n in (1, 400, 1))
    with FakeGpu() as gpu:
        for keys in range(300, 320):
            result, lse = ca.attention(q, k[:, :keys], k[:, :keys], out=out, return_lse=True)
        assert len(gpu.programs) == 3
        assert result is out and out._version == 20
        assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((2, 1, 4), torch.float32, True)
        assert (borrowed, returned) == ([STREAM] * 20, [SCRATCH] * 20)

        def call():
            ca.attention(q, k[:, :333], k[:, :333], out=out)

        for keys in (330, 331):
            ca.attention(q, k[:, :keys], k[:, :keys], out=out)
        assert gpu.record(call) == gpu.record_fresh(call)
    # A lazy negation has the layout and the address of its base, but must not find its plan.
    assert read_anew(library, {"v": k}, None, ())
    assert not library.readers["v",]({"v": torch._neg_view(k)}, None, ())


def test_threads_share_a_plan_but_not_its_parameters():
    calls = [prefill(Arrays(256 * i), 300 + i, 400 + i, 2) for i in range(40)]
    with FakeGpu() as gpu:
        cupy_library().empty = lambda shape, strides, dtype: fake(shape, dtype, address=1 << 50)
        expected = {event for call in calls for event in gpu.record_fresh(call) if event[0] == "launch"}
        gpu.events = []
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda call: call(), calls * 20))
    assert {event for event in gpu.events if event[0] == "launch"} == expected


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_PLANS", 20)
    with FakeGpu() as gpu:
        for columns in range(1, 100):  # the kernel is given 1 / columns, so no plan serves two of them
            x = Arrays()
            ca.rms_norm(x(3, columns), x(columns))
        (route,) = [route for route in dispatch._plans.values() if type(route) is dispatch.Route]
        assert len(route.exact) <= 20 and len(route.family.variants) <= variants._MAX_VARIANTS

        def count_objects(lengths):
            for n in lengths:
                gpu.record(swiglu(Arrays(), n, 0, 8))
            gc.collect()
            return len(gc.get_objects())

        assert count_objects(range(1000, 1100)) + 100 > count_objects(range(1100, 3000))


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.or_, operator.and_),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt, min, max, math.gcd),
    *(lambda a, b: abs(a), lambda a, b: -a, lambda a, b: a.bit_length(), lambda a, b: round(a / b)),
    *(lambda a, b: a << b % 5, lambda a, b: a >> b % 5, lambda a, b: a >= 2.5, lambda a, b: a and b),
    *(least, most, lambda a, b: computed(math.gcd, a, b)),
]
small = st.integers(-6, 6)
programs = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 99), st.integers(0, 99)), max_size=6
)


@settings(max_examples=300)
@given(programs, st.tuples(small, small), st.tuples(small, small), st.tuples(small, small))
def test_traced_arithmetic_is_that_of_integers(program, now, before, constants):
    def evaluate(inputs):
        values = [*inputs, *constants]
        try:
            for operation, i, j in program:
                values.append(operation(values[-1 - i % len(values)], values[j % len(values)]))
        except ZeroDivisionError:
            return None
        return tuple(values)

    trace = Trace((now,), (before,), [(0, 0), (0, 1)])
    if (traced := evaluate(trace.layouts[0])) is None:
        assert evaluate(now) is None
        return
    body, names = [f"return {spell(traced)}"], trace.names
    exec("\n ".join(["def replay(layouts):", *trace.lines(body), *body]), names)
    assert names["replay"]((now,)) == evaluate(now)
    for inputs in itertools.product(range(-8, 9), repeat=2):
        assert names["replay"]((inputs,)) in (NotImplemented, evaluate(inputs))


def test_a_sweep_of_lengths_gives_the_right_results(gpu_kind):
    q, k, v = (torch.randn(2, 300, 4, 64, device="cuda").half() for _ in "qkv")
    for n, m in [(1, m) for m in range(120, 136)] + [(n, 2 * n - 5) for n in range(120, 136)]:
        given = 3 * q[:, :n], k[:, :m].contiguous(), v[:, :m]
        scores = torch.einsum("bqhd,bkhd->bhqk", given[0].double(), given[1].double()) / 8
        expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), given[2].double())
        out = gpu_kind.call(ca.attention, *given)
        torch.testing.assert_close(out.double(), expected, rtol=2e-3, atol=4e-3)
        gated = gpu_kind.call(ca.swiglu, *given[1:])
        expected = torch.nn.functional.silu(given[1].double()) * given[2].double()
        torch.testing.assert_close(gated.double(), expected, rtol=2e-3, atol=1e-4)
