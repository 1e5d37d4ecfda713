import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.rowwise import (
    LAYOUTS,
    assert_gated,
    backwards,
    captured,
    every_dtype,
    laid_out,
    large,
    normal,
)

FUNCTIONS = {"silu": ca.swiglu, **{a: functools.partial(ca.geglu, approximate=a) for a in ("none", "tanh")}}


@every_dtype
@pytest.mark.parametrize(("activation", "factors"), [("silu", 1), ("silu", 2), ("none", 1), ("tanh", 2)])
def test_matches_float64(backend, dtype, activation, factors):
    inputs = [normal(backend, (5, 7, 264), dtype, 3) for _ in range(1 + factors)]
    assert_gated(backend.call(FUNCTIONS[activation], *inputs), activation, *inputs)


def test_result_is_of_the_inputs_kind(kind):
    gate, up = normal(kind, (2, 9, 64), torch.bfloat16)
    assert_gated(kind.call(ca.geglu, gate, up), "none", gate, up)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_extreme_gates_saturate(backend, activation):
    gate = torch.tensor([-6e4, -200, 0, 200, 6e4, math.inf, math.nan, 0], dtype=torch.float16)
    out = backend.call(FUNCTIONS[activation], gate, torch.ones_like(gate)).cpu()
    torch.testing.assert_close(out, gate.clamp(min=0), rtol=0, atol=0, equal_nan=True)


def test_halves_of_a_row_that_is_only_8_byte_aligned(kind):
    fused = torch.full((3, 6840), 32, dtype=torch.float16, device=kind.device)
    fused[:, 3420:] = torch.arange(3420) % 7
    assert torch.equal(kind.call(ca.swiglu, *fused.chunk(2, -1)), 32 * fused[:, 3420:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5, 520), (2, 3, 2, 3, 2, 3, 8), (70001,)])
def test_strides(backend, layout, shape):
    gate, up = (laid_out(normal(backend, shape, torch.float16), layout) for _ in range(2))
    out = laid_out(torch.full_like(gate, math.nan), layout)
    assert_gated(backend.call(ca.swiglu, gate, up), "silu", gate, up)
    backend.call(ca.swiglu, gate, up, out=out)
    assert_gated(out, "silu", gate, up)
    if out._base is not None:
        assert out._base.isfinite().sum() == out.numel()


def test_reversed_axes(backend):
    gate, up = normal(backend, (2, 5, 48), torch.float16)
    assert_gated(backend.tensor(ca.swiglu(backwards(backend, gate), backend(up))), "silu", gate, up)


@pytest.mark.parametrize("shapes", [[(6, 64), (6, 64), (6, 1)], [(64,), (3, 1, 64), (5, 64)], [(), (), ()]])
def test_broadcasting(backend, shapes):
    inputs = [normal(backend, shape, torch.bfloat16) for shape in shapes]
    assert_gated(backend.call(ca.swiglu, *inputs), "silu", *inputs)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_no_elements(kind, shape):
    assert kind.call(ca.swiglu, normal(kind, shape), normal(kind, shape)).shape == shape


@pytest.mark.parametrize("target", [0, 1, 2])
def test_in_place_on_slices_of_one_array(kind, target):
    fused = normal(kind, (37, 3, 264), torch.bfloat16)
    before, arrays = fused.clone(), [kind(part) for part in fused.unbind(1)]
    assert ca.swiglu(*arrays, out=arrays[target]) is arrays[target]
    assert_gated(fused[:, target], "silu", *before.unbind(1))
    before[:, target] = fused[:, target]
    assert torch.equal(fused, before)


def test_shifted_out_is_refused_before_any_write(backend):
    memory, up = normal(backend, (65,)), normal(backend, (64,))
    before = memory.clone()
    with pytest.raises(ValueError, match="out shares memory with gate"):
        backend.call(ca.swiglu, memory[:-1], up, out=memory[1:])
    assert torch.equal(memory, before)


X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X,), {}, TypeError, "factors must be one or two"),
        ((X, X, X, X), {}, TypeError, "there are 3"),
        ((X, X, None), {}, TypeError, r"factors\[1\] must be"),
        ((X, 2.0), {}, TypeError, r"factors\[0\] must be"),
        ((X.astype(int), X), {}, TypeError, "gate has dtype int64"),
        ((X, X.astype(float)), {}, TypeError, r"factors\[0\] has dtype float64"),
        ((X, torch.ones(2, 4)), {}, TypeError, "torch tensor"),
        ((X, X[:, :3]), {}, ValueError, r"factors\[0\] has shape \(2, 3\)"),
        ((X, X), {"out": np.ones(4, np.float32)}, ValueError, "out has shape"),
        ((X, X), {"out": np.ones((2, 4))}, TypeError, "out has dtype"),
        ((X, X), {"approximate": True}, ValueError, "approximate is True"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        ca.geglu(*args, **options)


@settings(max_examples=25)
@given(st.data(), st.lists(st.integers(1, 5), max_size=3), st.sampled_from([1, 3, 8, 40, 1032]))
def test_any_shape_and_layout(backend, data, leading, columns):
    gate, up = (
        laid_out(normal(backend, (*leading, columns), torch.float16), data.draw(st.sampled_from(LAYOUTS)))
        for _ in range(2)
    )
    assert_gated(backend.call(ca.swiglu, gate, up), "silu", gate, up)


@pytest.mark.gpu
def test_graph_replays_on_new_values():
    gate, up = normal(KINDS["torch_cuda"], (2, 33, 512), torch.bfloat16)
    graph, out = captured(lambda: ca.swiglu(gate, up))
    gate.normal_()
    graph.replay()
    assert_gated(out, "silu", gate, up)


@large
@pytest.mark.parametrize("padding", [0, 8])
def test_past_2_to_the_31_elements(padding):
    gate = torch.full((131073, 16384 + padding), 32, dtype=torch.float16, device="cuda")[:, :16384]
    up = torch.ones(gate.shape, dtype=torch.float16, device="cuda")
    up[-1] = 2
    ca.swiglu(gate, up, out=up)
    assert (up[:-1].amin().item(), up[:-1].amax().item()) == (32, 32)
    assert (up[-1] == 64).all()


@pytest.mark.parametrize(
    ("arch", "dtype", "activation"),
    list(zip(ARCHS, ["float16", "float32", "float64", "bfloat16"] * 2, [*FUNCTIONS] * 2, strict=False)),
)
def test_compiles(arch, dtype, activation):
    x = fake((64, 512), dtype)
    assert_compiles(plan(FUNCTIONS[activation], x, x, fake((64, 1), dtype), arch=arch))


@pytest.mark.parametrize(
    ("shape", "columns", "widths"),
    [((8, 512), 512, [8]), ((8, 516), 512, [4]), ((8, 513), 512, [1]), ((1001, 1001), 1001, [8, 1])],
)
def test_vectors_are_as_wide_as_alignment_allows(shape, columns, widths):
    x = fake(shape)[:, :columns]
    assert [dict(launch.kernel.macros)["WIDTH"] for launch in plan(ca.swiglu, x, x).launches] == widths
