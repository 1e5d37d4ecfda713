"""After `precompile`, calls of any size compile nothing."""

import functools
import logging
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from cupyattn.compat import vllm_flash_attn
from cupyattn.runtime import call, rehearsal
from cupyattn.runtime.rehearsal import Phantom
from tests.support.fake_gpu import FakeGpu, fake

FLOAT8 = ml_dtypes.float8_e4m3fn
TABLE = functools.cache(lambda: fake((8, 4096), "float32"))


def ints(*shape):
    return fake(shape, "int32")


def qkv(b, m, n, heads=(32, 8), dim=128, dtype="bfloat16"):
    return fake((b, m, heads[0], dim), dtype), *(fake((b, n, heads[1], dim), dtype) for _ in "kv")


def cache(b, n, dtype="bfloat16", page_size=16):
    pools = [fake((5000, page_size, 8, 128), dtype) for _ in "kv"]
    return *pools, ints(b, -(-n // page_size)), ints(b)


def state(*rows):
    return fake((*rows, 8, 128)), fake((*rows, 8), "float32")


def latent(b, m, n):
    pool = fake((999, 64, 1, 576))
    return (fake((b, m, 16, 576)), pool, pool[..., :512], ints(b, -(-n // 64)), ints(b)), {"causal": True}


def fused(b, m, n):
    x = fake((b, m, 3, 12, 64), "float16")
    return (*(x[:, :, i].transpose(0, 2, 1, 3) for i in range(3)),), {"layout": "hsd"}


def sparse(b, m, n):
    lists = b, 4, -(-m // 64)
    index = ca.SparseIndex(ints(*lists), ints(*lists, 5), ints(*lists), ints(*lists, 70))
    return (*qkv(b, m, n, (4, 2)), index), {"causal": True}


def functions(b, m, n):
    def relative(score, b, h, i, j):
        return score + table[h, i - j]

    table = TABLE()
    return qkv(b, m, n, (8, 8), 64), {"score_mod": relative, "mask_mod": lambda b, h, i, j: i % 7 != j % 5}


def paged_mass(b, m, n):
    k, _, table, lens = cache(b, n)
    return (fake((m, 32, 128)), k), {"page_table": table, "kv_lens": lens, "q_offsets": ints(b + 1)}


def served(b, m, n):
    k, v, table, lens = cache(b, n)
    options = {"seqused_k": lens, "block_table": table, "causal": True, "out": fake((m, 32, 128))}
    return (fake((m, 32, 128)), k, v, m, ints(b + 1), n), options


def rotated(b, m, n):
    x, table = fake((b, m, 48, 128)), fake((4096, 64), "float32")
    return ((x[:, :, :32], x[:, :, 32:40]), table, table), {"positions": ints(b, m)}


def halves(b, m, n):
    x = fake((b, m, 2 * 1408))
    return (x[..., :1408], x[..., 1408:]), {}


# The function, and its arguments for a batch size and two lengths. Those with "training" go through vjp.
CALLS = {
    "dense": (ca.attention, lambda *sizes: (qkv(*sizes), {"causal": True})),
    "fused training": (ca.attention, fused),
    "odd group": (ca.attention, lambda b, m, n: (qkv(b, m, n, (14, 2), 64), {"kv_lens": [1] * b})),
    "padding mask": (ca.attention, lambda b, m, n: (qkv(b, m, n), {"mask": fake((b, 1, 1, n), "bool")})),
    "biased training": (
        ca.attention,
        lambda b, m, n: (qkv(b, m, n, (4, 4), 64), {"bias": fake((1, 4, m, n)), "wrt": ("q", "k", "bias")}),
    ),
    "float32": (ca.attention, lambda *sizes: (qkv(*sizes, (8, 2), 64, "float32"), {"dropout": 0.1})),
    "functions": (ca.attention, functions),
    "ragged training": (
        ca.varlen_attention,
        lambda b, m, n: ((*(x[0] for x in qkv(1, m, n)), ints(b + 1), ints(b + 1)), {"causal": True}),
    ),
    "paged": (ca.paged_attention, lambda b, m, n: ((fake((b, m, 32, 128)), *cache(b, n)), {"causal": True})),
    "mixed": (
        ca.paged_attention,
        lambda b, m, n: ((fake((m, 32, 128)), *cache(b, n, FLOAT8)), {"q_offsets": ints(b + 1)}),
    ),
    "vllm": (vllm_flash_attn.flash_attn_varlen_func, served),
    "latent": (ca.paged_attention, latent),
    "tokens": (
        ca.token_attention,
        lambda b, m, n: ((fake((b, 32, 128)), *[fake((9999, 8, 128))] * 2, ints(b, n), ints(b)), {}),
    ),
    "sparse training": (ca.sparse_attention, sparse),
    "weights": (ca.attention_weights, lambda *sizes: (qkv(*sizes)[:2], {"causal": True})),
    "mass": (ca.key_mass, paged_mass),
    "append": (
        ca.append_kv,
        lambda b, m, n: ((*cache(b, n)[:2], *qkv(b, m, m)[1:], *cache(b, n)[2:]), {}),
    ),
    "merge training": (ca.merge_state, lambda b, m, n: ((*state(b, m), *state(b, m)), {})),
    "stack training": (ca.merge_states, lambda b, m, n: (state(b, m), {"axis": 1})),
    "segments training": (ca.merge_states, lambda b, m, n: (state(m), {"offsets": ints(b + 1)})),
    "rotary training": (ca.rotary, rotated),
    "table": (ca.rotary_table, lambda b, m, n: ((m, 64), {"like": fake((1,))})),
    "swiglu training": (ca.swiglu, halves),
    "geglu": (ca.geglu, lambda b, m, n: ((fake((b, m, 20)), fake((b, m, 20))), {})),
    "norm training": (ca.rms_norm, lambda b, m, n: ((fake((b, m, 4096)), fake((4096,))), {})),
    "residual training": (
        ca.rms_norm,
        lambda b, m, n: ((fake((b, m, 4096)), fake((4096,))), {"residual": fake((b, m, 4096)), "offset": 1}),
    ),
    "estimate": (ca.vertical_slash_index, lambda *sizes: (qkv(*sizes)[:2], {"verticals": 99, "slashes": 99})),
    "lines": (ca.lines_to_index, lambda b, m, n: ((ints(b, 4, 9), ints(b, 4, 9), m, n), {})),
    "blocks": (ca.block_mask_to_index, lambda b, m, n: ((fake((b, 4, m, n), "bool"),), {})),
}
LONG_SWEEPS = ("biased training", "fused training", "padding mask", "segments training")


def lengths(most_bits):
    """Evenly over the orders of magnitude, and as often round as not."""
    return st.builds(
        lambda bits, rest, zeros: max((1 << bits) + rest % (1 << bits) >> zeros << zeros, 1),
        *(st.integers(0, most_bits), st.integers(0, 2**20), st.sampled_from([0, 0, 3, 4, 7])),
    )


def run(name, sizes):
    function, build = CALLS[name]
    args, options = build(*sizes)
    if "training" not in name:
        return function(*args, **options)
    result, pullback = ca.vjp(function, *args, **options)
    return pullback(*[fake(x.shape, x.dtype) for x in (result if isinstance(result, tuple) else [result])])


def precompile(name, sizes, gpu):
    function, build = CALLS[name]
    args, options = build(*sizes)
    with mock.patch.object(call, "find_target", lambda device: gpu.target):
        assert ca.precompile(*[ca.vjp] * ("training" in name), function, *args, **options) is None


@pytest.mark.parametrize(
    ("name", "arch", "example"),
    [
        *[
            pytest.param(
                name,
                90,
                (2, 100, 300) if "training" in name else (1, 1, 32),
                marks=[pytest.mark.exhaustive] * (name in LONG_SWEEPS),
            )
            for name in CALLS
        ],
        ("paged", 80, (1, 1, 1)),
    ],
    ids=str,
)
def test_no_size_compiles_anything(name, arch, example):
    with FakeGpu(arch) as gpu:
        precompile(name, example, gpu)
        assert not gpu.events, "it allocates and launches nothing"
        compiled = set(gpu.kernels)

        @settings(max_examples=20)
        @given(st.tuples(lengths(7), lengths(13), lengths(16)))
        def check(sizes):
            run(name, sizes)
            assert set(gpu.kernels) == compiled

        check()


@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        ((8, 2), [(1, m, 999) for m in range(2000, 3200, 50)]),  # three consumers, but too few tiles to pair
        ((12, 12), [(b, 40, 999) for b in range(1, 20)]),  # a decode of few sequences, but too many to split
    ],
    ids=["queries", "batch"],
)
def test_kernels_for_a_narrow_range_of_sizes_are_found(heads, sizes):
    def arguments(b, m, n):
        q, k, v = qkv(b, m, n, heads, 64)
        return (q[0], k[0], v[0], ints(2), ints(2)) if packed else (q, k, v)

    packed = heads[0] > heads[1]
    function = ca.varlen_attention if packed else ca.attention
    with FakeGpu() as gpu, mock.patch.object(call, "find_target", lambda device: gpu.target):
        ca.precompile(function, *arguments(2, 9, 9))
        compiled = set(gpu.kernels)
        for size in sizes:
            function(*arguments(*size))
        assert set(gpu.kernels) == compiled


@pytest.mark.parametrize(
    ("heads", "sizes"), [(40, (1, 155, 54884)), (32, (2, 33, 583)), (2, (36, 60, 490))], ids=str
)
def test_kernels_for_a_narrow_range_of_two_sizes_are_found(heads, sizes):
    def arguments(b, m, n):
        if heads == 40:
            return qkv(b, m, n, (heads, heads))
        pool = fake((5000, 16, heads, 128), FLOAT8)
        return fake((b, m, heads, 128)), pool, pool, ints(b, -(-n // 16)), ints(b)

    function = ca.attention if heads == 40 else ca.paged_attention
    with FakeGpu() as gpu, mock.patch.object(call, "find_target", lambda device: gpu.target):
        ca.precompile(function, *arguments(1, 16, 32), causal=True)
        compiled = set(gpu.kernels)
        function(*arguments(*sizes), causal=True)
        assert set(gpu.kernels) == compiled


def test_every_function_on_arrays_is_covered():
    others = {"SparseIndex", "capture", "checked", "compat", "from_torch", "to_torch", "precompile", "vjp"}
    assert {function.__name__ for function, _ in CALLS.values()} >= set(ca.__all__) - others


@pytest.mark.parametrize(
    ("view", "axes"),
    [
        (lambda b, m: np.empty((b, m, 4, 8)), (0, 1)),
        (lambda b, m: np.empty((b, 4, m, 8)).swapaxes(1, 2), (0, 1)),
        (lambda b, m: np.empty((m, b, 3, 4, 8))[:, :, 1].swapaxes(0, 1), (0, 1)),
        (lambda b, m: np.empty((b, m, 1, 72))[..., :64], (0, 1)),
        (lambda b, m: np.broadcast_to(np.empty((4, m)), (b, 4, m))[..., ::-1], (0, 2)),
    ],
)
def test_a_resized_phantom_keeps_its_layout(view, axes):
    def phantom(x):
        return Phantom(x.dtype, x.shape, tuple(stride // x.itemsize for stride in x.strides))

    assert phantom(view(2, 5)).resized(dict(zip(axes, (7, 33), strict=True))) == phantom(view(7, 33))


def test_on_the_host_it_only_checks():
    q, out = torch.randn(1, 9, 2, 8), torch.full((1, 9, 2, 8), 7.0)
    generator = torch.get_rng_state()
    ca.precompile(functools.partial(ca.attention, dropout=0.5), q, q, q, out=out)
    ca.precompile(ca.append_kv, out, out.clone(), q, q, [[0]], [9])
    assert (out == 7).all() and torch.equal(torch.get_rng_state(), generator)
    huge = np.broadcast_to(np.float32(0), (2**24, 8))
    ca.precompile(ca.attention_weights, huge, huge)
    with pytest.raises(ValueError, match=r"^k has shape"):
        ca.precompile(ca.attention, q, q[..., :4], q)
    with pytest.raises(IndexError, match="kv_lens"):
        ca.precompile(ca.attention, q, q, q, kv_lens=[10])


def test_inside_compiled_code():
    def layer(q):
        ca.precompile(ca.attention, q, q, q)
        return ca.attention(q, q, q)

    q = torch.randn(1, 9, 2, 8)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(q), ca.attention(q, q, q))


def test_a_tensor_that_requires_a_gradient_brings_in_the_backward_pass():
    q, k, planned = torch.randn(1, 9, 2, 8, requires_grad=True), torch.randn(1, 9, 2, 8), []
    real = rehearsal.Rehearsal._plan_one

    def spy(self, op, arrays, options):
        planned.append((op.name, options.wrt))
        return real(self, op, arrays, options)

    with mock.patch.object(rehearsal.Rehearsal, "_plan_one", spy):
        with torch.no_grad():
            ca.precompile(ca.attention, q, k, k)
        ca.precompile(ca.key_mass, q, k)
        assert planned == [("attention", ()), ("key_mass", ())]
        ca.precompile(ca.attention, q, k, k)
        assert planned[-1] == ("attention_backward", ("q",))
    with pytest.raises(NotImplementedError, match="q requires a gradient"):
        ca.precompile(ca.paged_attention, q, k, k, [[0]], [9])
    with pytest.raises(ValueError, match="out was given"):
        ca.precompile(ca.attention, q, k, k, out=k.clone())


@pytest.mark.parametrize(
    "function", [None, print, lambda x: x, ca.checked, ca.precompile, ca.SparseIndex, ca.vjp]
)
def test_only_the_librarys_functions_are_taken(function):
    with pytest.raises(TypeError, match=r"^function is"):
        ca.precompile(function)


@pytest.mark.gpu
def test_training_on_a_gpu_then_loads_nothing(caplog):
    def inputs(batch, queries, keys):
        shapes = (batch, queries, 4, 128), *[(batch, keys, 2, 128)] * 2
        return [torch.randn(x, dtype=torch.bfloat16, device="cuda", requires_grad=True) for x in shapes]

    ca.precompile(ca.attention, *inputs(1, 16, 16), causal=True)
    with caplog.at_level(logging.DEBUG, "cupyattn"):
        for sizes in (2 ** (np.random.default_rng(0).random((40, 3)) * (5, 12, 13))).astype(int).tolist():
            ca.attention(*inputs(*sizes), causal=True).sum().backward()
    assert not [line for line in caplog.messages if line.startswith(("Compiled", "Loaded"))]
