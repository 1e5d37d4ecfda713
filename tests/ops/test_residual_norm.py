"""rms_norm of a sum with the residual, and its gradients."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import FakeGpu, fake
from tests.support.kinds import KINDS, kind_params
from tests.support.rowwise import LAYOUTS, assert_rounded, captured, every_dtype, laid_out, normal

ALL = ("x", "weight", "residual")
on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))


def formula(x, weight, *, residual, offset=0.0):
    total = (x + residual).to(x.dtype)
    return (total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (weight + offset)).to(
        x.dtype
    ), total


def assert_forward(result, x, weight, residual, offset=0.0):
    total = (x + residual).to(x.dtype)
    assert result[0].dtype == x.dtype and torch.equal(result[1], total)
    exact = formula(total.double(), weight.double(), residual=0, offset=offset)[0]
    assert_rounded(result[0], exact, total.abs() * (weight.abs() + abs(offset)))


def check(kind, x, weight, residual, wrt=ALL, unused=None, layout="contiguous", offset=1.0):
    result, pullback = ca.vjp(
        ca.rms_norm, kind(x), kind(weight), residual=kind(residual), offset=offset, wrt=wrt
    )
    result = [kind.tensor(array) for array in result]
    assert_forward(result, x, weight, residual, offset)
    incoming = [normal(kind, x.shape, x.dtype) * (i != unused) for i in range(2)]
    given = [None if i == unused else laid_out(gradient, layout) for i, gradient in enumerate(incoming)]
    gradients = kind.call(pullback, *given)

    leaves = result[1].double(), weight.double(), torch.zeros_like(residual, dtype=torch.float64)
    exact = torch.func.vjp(lambda x, w, r: formula(x, w, residual=r, offset=offset), *leaves)[1]
    exact = dict(zip(ALL, exact(tuple(gradient.double() for gradient in incoming)), strict=True))
    inputs, rows = dict(zip(ALL, (x, weight, residual), strict=True)), math.prod(x.shape[:-1])
    for name, gradient in zip(wrt, gradients, strict=True):
        assert (gradient.dtype, gradient.shape) == (inputs[name].dtype, inputs[name].shape)
        assert_rounded(gradient, exact[name], 8 * math.sqrt(rows), name)
    assert len({gradient.data_ptr() for gradient in gradients}) == len(wrt) or not x.numel()


def inputs(kind, shape, dtype=torch.bfloat16):
    return normal(kind, shape, dtype), normal(kind, shape[-1:], dtype), normal(kind, shape, dtype, 2)


@every_dtype
@pytest.mark.parametrize("shape", [(70, 3, 64), (600, 1032), (3, 20000), (0, 8)])
def test_matches_float64(backend, dtype, shape):
    check(backend, *inputs(backend, shape, dtype))


@pytest.mark.parametrize("wrt", [("residual",), ("weight",), ("residual", "x", "weight")], ids=str)
@pytest.mark.parametrize("unused", [None, 0, 1])
def test_any_gradients_in_and_out(backend, wrt, unused):
    check(backend, *inputs(backend, (9, 64)), wrt, unused)


def test_three_dtypes_and_a_broadcast_residual(backend):
    x, weight = normal(backend, (6, 5, 136), torch.bfloat16), normal(backend, (5, 136), torch.float16)
    check(backend, x, weight, normal(backend, (5, 136)), offset=-0.5)


def test_it_gives_the_bits_of_a_sum_and_then_a_norm(backend):
    x, weight, residual = inputs(backend, (33, 4096))
    out, total = backend.call(ca.rms_norm, x, weight, residual=residual)
    assert torch.equal(out, backend.call(ca.rms_norm, x + residual, weight))
    assert torch.equal(total, x + residual)


@pytest.mark.parametrize("columns", [64, 20000])
@pytest.mark.parametrize("order", [1, -1])
def test_in_place_either_way_round(kind, columns, order):
    x, weight, residual = inputs(kind, (9, columns))
    before, arrays = (x.clone(), weight, residual.clone()), (kind(x), kind(residual))
    result = ca.rms_norm(arrays[0], kind(weight), residual=arrays[1], out=arrays[::order])
    assert all(a is b for a, b in zip(result, arrays[::order], strict=True))
    assert_forward((x, residual)[::order], *before)


def test_a_shifted_second_output_is_refused_before_any_write(backend):
    x, weight, _ = inputs(backend, (64,))
    memory = normal(backend, (65,), torch.bfloat16)
    before = x.clone(), memory.clone()
    with pytest.raises(ValueError, match=r"out\[1\] shares memory with residual"):
        backend.call(ca.rms_norm, x, weight, residual=memory[:-1], out=(x, memory[1:]))
    assert all(map(torch.equal, (x, memory), before))


@settings(max_examples=12)
@given(st.lists(st.sampled_from(LAYOUTS), min_size=4, max_size=4), st.sampled_from([24, 1032]))
def test_any_layout(backend, layouts, columns):
    check(backend, *map(laid_out, inputs(backend, (3, 5, columns)), layouts), layout=layouts[3])


@on_torch
def test_autograd_keeps_only_the_total_and_the_weight(torch_kind):
    x, weight, residual = (a.requires_grad_() for a in inputs(torch_kind, (3, 8), torch.float64))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda a: kept.append(a.data_ptr()) or a, lambda a: a):
        _, total = ca.rms_norm(x, weight, residual=residual)
    assert set(kept) == {total.data_ptr(), weight.data_ptr()}
    for added in (residual, residual[0]):
        assert torch.autograd.gradcheck(
            lambda x, w, r: ca.rms_norm(x, w, residual=r, offset=1), (x, weight, added)
        )
    with pytest.raises(ValueError, match="out was given"):
        ca.rms_norm(x, weight, residual=residual, out=(x, residual))


@on_torch
@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torchs_compiler(torch_kind, dynamic):
    def model(norm, x, weight, residual):
        x, residual = norm(x, weight, residual=residual, offset=1.0)
        return norm(x.sin(), weight, residual=residual)[0]

    def in_place(x, weight, residual):
        return 2 * ca.rms_norm(x, weight, residual=residual, out=(x, residual))[0]

    x, weight, residual = inputs(torch_kind, (5, 24), torch.float32)
    leaves = [a.clone().requires_grad_() for a in (x, weight, residual[0].double())]
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": dynamic}
    outs = torch.compile(model, **options)(ca.rms_norm, *leaves), model(formula, *leaves)
    results = ([out, *torch.autograd.grad(out.sum(), leaves)] for out in outs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    before = x.clone(), weight, residual.clone()
    assert torch.equal(torch.compile(in_place, **options)(x, weight, residual), 2 * x)
    assert_forward((x, residual), *before)


@pytest.mark.gpu
def test_a_graph_adds_to_the_residual_at_each_replay():
    x, weight, residual = inputs(KINDS["torch_cuda"], (1, 4096))
    graph, _ = captured(lambda: ca.rms_norm(x, weight, residual=residual, out=(x, residual)))
    before = x.normal_().clone(), weight, residual.clone()
    graph.replay()
    assert_forward((x, residual), *before)


@pytest.mark.parametrize(
    ("arch", "dtypes"),
    [
        (75, ("float16", "float64", "float32")),
        (80, ("float64", "float16", "float16")),
        (90, ("bfloat16",) * 3),
    ],
)
def test_compiles(arch, dtypes):
    x, weight, residual = (fake((64, 4096), dtype) for dtype in dtypes)
    with FakeGpu(arch) as gpu:
        result, pullback = ca.vjp(ca.rms_norm, x, weight[0], residual=residual, offset=1, wrt=ALL)
        pullback(*result)
    assert len(gpu.programs) == 2
    for program in gpu.programs:
        assert_compiles(program)
