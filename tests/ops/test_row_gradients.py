"""The gradients of the merges, rotary, rms_norm and broadcast activations, against float64 autograd."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from cupyattn.cuda import rows
from cupyattn.ops.summation import assign
from cupyattn.runtime.dispatch import forget_plans
from cupyattn.runtime.registry import OPS
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS, kind_params
from tests.support.rowwise import LAYOUTS, assert_rounded, every_dtype, laid_out, normal, states, sum_dtype

on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))


def plain_merge(outs, lses, axis=0):
    present = lses > -math.inf
    safe = torch.where(present, lses, -1e300)
    weights = torch.where(present, safe.softmax(axis), 0)
    out = (weights[..., None] * torch.where(present[..., None], outs, 0)).sum(axis % lses.ndim)
    return out, safe.logsumexp(axis)


def plain_pair(out_a, lse_a, out_b, lse_b):
    return plain_merge(*(torch.stack(torch.broadcast_tensors(*x)) for x in ((out_a, out_b), (lse_a, lse_b))))


def plain_segments(outs, lses, offsets):
    merged = [plain_merge(outs[a:b], lses[a:b]) for a, b in itertools.pairwise(offsets)]
    return tuple(map(torch.stack, zip(*merged, strict=True)))


def plain_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def plain_rotary(x, cos, sin, interleaved):
    cos, sin, r = cos.double()[..., None, :], sin.double()[..., None, :], 2 * cos.shape[-1]
    a, b = (x[..., 0:r:2], x[..., 1:r:2]) if interleaved else x[..., :r].chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., r:]], -1)


def check(kind, function, plain, inputs, layout="contiguous", unused=None, terms=1, **options):
    """Compares the gradients of all `inputs`, each a sum of about `terms` products. Returns them."""
    before = [x.clone() for x in inputs]
    result, pullback = ca.vjp(function, *map(kind, inputs), **options)
    results = [kind.tensor(x) for x in (result if isinstance(result, tuple) else [result])]
    incoming = [None if i == unused else normal(kind, x.shape, x.dtype) for i, x in enumerate(results)]
    gradients = kind.call(pullback, *(None if x is None else laid_out(x, layout) for x in incoming))

    leaves = [x.double().clone().requires_grad_() for x in inputs]
    expected = plain(*leaves, **options)
    pairs = zip(expected if isinstance(expected, tuple) else [expected], incoming, strict=True)
    loss = sum((x * gradient.double()).sum() for x, gradient in pairs if gradient is not None)
    exact = torch.autograd.grad(loss, leaves, materialize_grads=True)
    for i, (gradient, x) in enumerate(zip(gradients, inputs, strict=True)):
        assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape)
        assert_rounded(gradient, exact[i], 4 * math.sqrt(terms), f"gradient {i}")
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0, equal_nan=True)
    return gradients


def with_empties(out, lse):
    empty = torch.rand(lse.shape, device=lse.device) < 0.4
    return out.masked_fill(empty[..., None], math.nan), lse.masked_fill(empty, -math.inf)


@every_dtype
def test_merge_state_with_empty_states(backend, dtype):
    a, b = (with_empties(*states(backend, (9, 7, 72), dtype)) for _ in "ab")
    d_out, d_lse, *_ = check(backend, ca.merge_state, plain_pair, (*a, *b), terms=72)
    assert not d_out[a[1].isinf()].any() and not d_lse[a[1].isinf()].any()


@pytest.mark.parametrize("unused", [None, 0, 1])
def test_merge_state_broadcasts_and_takes_one_gradient(backend, unused):
    inputs = *states(backend, (5, 1, 3, 600)), *states(backend, (4, 1, 600))
    check(backend, ca.merge_state, plain_pair, inputs, unused=unused, terms=2400)


def test_merge_weights_are_accurate_at_a_large_lse(backend):
    (out_a, lse_a), (out_b, lse_b) = (states(backend, (33, 8)) for _ in "ab")
    check(backend, ca.merge_state, plain_pair, (out_a, lse_a + 3e4, out_b, lse_b + 3e4), terms=8)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 9, 64), 0, torch.bfloat16),
        ((3, 41, 2, 16), 1, torch.float32),
        ((6, 1, 520), -1, torch.float32),
        ((4, 8), 0, torch.float32),
        ((0, 3, 8), 0, torch.float32),
        ((3, 2, 0), 0, torch.float32),
    ],
)
def test_merge_states(backend, shape, axis, dtype):
    inputs = with_empties(*states(backend, shape, dtype))
    check(backend, ca.merge_states, plain_merge, inputs, terms=1 + shape[-1], axis=axis)


@pytest.mark.parametrize("offsets", [[2, 2, 9, 10, 10, 27], [0, 30]])
def test_states_outside_every_segment_get_zeros(backend, offsets):
    outs, lses = with_empties(*states(backend, (30, 3, 16)))
    outs[: offsets[0]] = outs[offsets[-1] :] = math.nan
    check(backend, ca.merge_states, plain_segments, (outs, lses), terms=16, offsets=offsets)


def test_a_segment_with_bad_offsets_leaves_the_others_right(gpu_kind):
    outs, lses = states(gpu_kind, (9, 16))
    incoming, gradients = states(gpu_kind, (2, 16)), []
    for offsets in ([0, 4, 4], [0, 4, 99]):
        offsets = gpu_kind(torch.tensor(offsets, dtype=torch.int32))
        _, pullback = ca.vjp(ca.merge_states, gpu_kind(outs), gpu_kind(lses), offsets=offsets)
        gradients.append(gpu_kind.call(pullback, *incoming))
    assert all(map(torch.equal, *gradients)) and gradients[0][0][:4].all()


@every_dtype
@pytest.mark.parametrize("shape", [(70, 3, 64), (5, 1032)])
def test_rms_norm(backend, dtype, shape):
    inputs = normal(backend, shape, dtype), normal(backend, shape[-1:], dtype)
    check(backend, ca.rms_norm, plain_norm, inputs, terms=math.prod(shape[:-1]))


@pytest.mark.parametrize(
    ("shape", "weight"),
    [
        ((9, 3, 40), (3, 40)),
        ((3, 5, 2, 40), (3, 1, 2, 40)),
        ((1, 40), (1, 40)),
        ((40,), (40,)),
        ((0, 40), (40,)),
        ((300, 4200), (4200,)),  # longer than the registers hold, and more rows than thread groups
    ],
)
def test_rms_norm_shapes(backend, shape, weight):
    inputs = normal(backend, shape), normal(backend, weight)
    check(backend, ca.rms_norm, plain_norm, inputs, terms=1 + math.prod(shape[:-1]), eps=0)


def test_rms_norm_with_float32_weights_repeats_and_picks(backend):
    incoming, x = normal(backend, (2, 9000, 128), torch.bfloat16)
    inputs = backend(x), backend(normal(backend, (128,)))
    check(backend, ca.rms_norm, plain_norm, (x, backend.tensor(inputs[1])), terms=9000)
    both = backend.call(ca.vjp(ca.rms_norm, *inputs)[1], incoming)
    for name, expected in zip(("x", "weight"), both, strict=True):
        assert torch.equal(*backend.call(ca.vjp(ca.rms_norm, *inputs, wrt=(name,))[1], incoming), expected)


def test_totals_in_float32(backend):
    parts = torch.randn(5, 3, 7, 33, device=backend.device).bfloat16().mT
    total, rounded = torch.full_like(parts[0], math.nan, dtype=torch.float32), torch.empty_like(parts[0])
    for i, part in enumerate(parts):
        backend.call(assign, total, part, adds=i > 0)
    backend.call(assign, rounded, total)
    assert torch.equal(total, sum(parts.float())) and torch.equal(rounded, total.bfloat16())


def test_plans_serve_changing_lengths(gpu_kind):
    for n in (130, 200, 700, 4100, 75):
        a, b = (states(gpu_kind, (n, 40)) for _ in "ab")
        check(gpu_kind, ca.rms_norm, plain_norm, (a[0], b[0][0]), terms=n)
        check(gpu_kind, ca.merge_state, plain_pair, (*a, b[0][:1], b[1][:1]), terms=40 * n)


def test_rms_norm_in_several_launches(backend, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ITEMS", 64)
    forget_plans()
    check(backend, ca.rms_norm, plain_norm, (normal(backend, (9, 3, 40)), normal(backend, (3, 40))), terms=9)
    forget_plans()


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides(backend, layout):
    def strided(*tensors):
        return [laid_out(x, layout) for x in tensors]

    a, b = (states(backend, (3, 5, 24)) for _ in "ab")
    check(backend, ca.merge_state, plain_pair, (*a, *strided(*b)), layout, terms=24)
    check(backend, ca.merge_states, plain_merge, strided(*a), layout, terms=24)
    check(backend, ca.rms_norm, plain_norm, strided(a[0], b[0][0, 0]), layout, terms=15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("interleaved", "by_position"), [(False, True), (True, False)])
def test_rotary_of_a_tuple_with_partial_width(backend, dtype, interleaved, by_position):
    xs = normal(backend, (2, 7, 5, 48), dtype), normal(backend, (2, 7, 1, 48), dtype)
    tables, incoming = normal(backend, (2, 7, 16), sum_dtype(dtype)), [torch.randn_like(x) for x in xs]
    positions = torch.randint(7, (2, 7), device=backend.device) if by_position else None
    options = {"positions": backend(positions), "interleaved": interleaved}
    _, pullback = ca.vjp(ca.rotary, tuple(map(backend, xs)), *map(backend, tables), **options)
    for x, gradient, actual in zip(xs, incoming, backend.call(pullback, *incoming), strict=True):
        x = x.double().clone().requires_grad_()
        out = plain_rotary(x, *(tables[:, positions] if by_position else tables), interleaved)
        assert_rounded(actual, *torch.autograd.grad(out, x, gradient.double()), 16)
    with pytest.raises(ValueError, match=r"grad_out\[0\] has shape"):
        backend.call(pullback, *incoming[::-1])


@pytest.mark.parametrize(
    "shapes", [((130, 24), (24,)), ((3, 1), (3, 200)), ((4, 3, 5, 8), (3, 1, 8)), ((70,), ())]
)
def test_broadcast_factors_get_sums(backend, shapes):
    def plain(gate, up):
        return torch.nn.functional.silu(gate) * up

    check(backend, ca.swiglu, plain, [normal(backend, shape) for shape in shapes], terms=200)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), max_size=4), st.integers(1, 9))
def test_any_broadcast_on_numpy(axes, dim):
    kind, full = KINDS["numpy"], [n for n, *_ in axes]
    shapes = ([n if kept[i] else 1 for n, *kept in axes] for i in range(2))
    a, b = (states(kind, (*shape, dim), torch.float64) for shape in shapes)
    check(kind, ca.merge_state, plain_pair, (*a, *b), terms=100)
    check(
        kind, ca.rms_norm, plain_norm, (normal(kind, (*full, dim), torch.float64), a[0]), terms=100, eps=0.5
    )


@on_torch
def test_gradcheck(torch_kind):
    out_a, lse_a, out_b, lse_b = (
        x.requires_grad_() for shape in ((3, 4), (1, 4)) for x in states(torch_kind, shape, torch.float64)
    )
    cos, sin = normal(torch_kind, (2, 3, 1), torch.float64)
    assert torch.autograd.gradcheck(ca.merge_state, (out_a, lse_a, out_b, lse_b))
    assert torch.autograd.gradcheck(lambda *x: ca.merge_states(*x, offsets=[0, 2, 3]), (out_a, lse_a))
    assert torch.autograd.gradcheck(ca.rms_norm, (out_a, out_b))
    assert torch.autograd.gradcheck(lambda x: ca.rotary((x, 2 * x), cos, sin), (out_a,))


@on_torch
def test_gradients_of_a_sum_have_zero_strides(torch_kind):
    x, lse = (x.requires_grad_() for x in states(torch_kind, (5, 1, 24)))
    cos, sin = normal(torch_kind, (2, 5, 12))

    def gradients(merge, norm, rotary, x, lse):
        parts = *merge(x, lse), norm(x, x[0, 0]), rotary(x)
        return torch.autograd.grad(sum(part.sum() for part in parts), (x, lse))

    ours = gradients(ca.merge_states, ca.rms_norm, lambda x: ca.rotary(x, cos, sin), x, lse)
    exact = gradients(
        plain_merge, plain_norm, lambda x: plain_rotary(x, cos, sin, False), x.double(), lse.double()
    )
    for actual, expected in zip(ours, exact, strict=True):
        assert_rounded(actual, expected, 16)


def test_rotary_keeps_no_input_and_refuses_what_it_cannot_differentiate():
    leaf, (cos, sin) = torch.randn(3, 4, requires_grad=True), torch.randn(2, 3, 2)
    x = leaf * 1
    out = ca.rotary(x, cos, sin)
    x.zero_()
    out.sum().backward()
    torch.testing.assert_close(leaf.grad, torch.cat([cos + sin, cos - sin], 1))
    with pytest.raises(ValueError, match="out was given"):
        ca.rotary(x, cos, sin, out=x)
    with pytest.raises(NotImplementedError, match="cos requires a gradient"):
        ca.rotary(x, cos.clone().requires_grad_(), sin)
    with pytest.raises(ValueError, match="wrt names 'cos'"):
        ca.vjp(ca.rotary, *(np.ones((3, n)) for n in (4, 2, 2)), wrt=("cos",))


@pytest.mark.parametrize(("arch", "dtype"), [(80, "float64"), (90, "bfloat16"), (120, "float32")])
def test_kernels_compile(arch, dtype):
    x, lse = fake((2, 512, 4096), dtype), fake((2, 512), "f8" if dtype == "float64" else "f4")
    pair = {"out_a": x, "lse_a": lse, "out_b": x, "lse_b": lse}
    for name, arrays, wrt, incoming in (
        ("merge_state", pair, tuple(pair), (x, lse)),
        ("merge_states", {"outs": x, "lses": lse}, ("outs", "lses"), (x[0], lse[0])),
        ("rms_norm", {"x": x, "weight": x[0, 0]}, ("x", "weight"), (x,)),
        ("rotary", {"x": x, "cos": x[0, :2, :64], "sin": x[0, :2, :64]}, ("x",), (x,)),
    ):
        assert_compiles(
            plan(OPS[name].gradient.backward, arrays, OPS[name].options(), wrt, (), *incoming, arch=arch)
        )
