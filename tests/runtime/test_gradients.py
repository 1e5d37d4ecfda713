import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cupyattn as ca
from cupyattn.ops.activations import GATED, GatedOptions
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import kind_params
from tests.support.rowwise import LAYOUTS, assert_gated, assert_gated_gradients, every_dtype, laid_out, normal

on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))


def pull_back(kind, activation, inputs, incoming, **options):
    function = ca.swiglu if activation == "silu" else ca.geglu
    options |= {} if activation == "silu" else {"approximate": activation}
    out, pullback = ca.vjp(function, *map(kind, inputs), **options)
    assert_gated(kind.tensor(out), activation, *inputs)
    return kind.call(pullback, incoming)


@every_dtype
@pytest.mark.parametrize(("activation", "factors"), [("silu", 1), ("silu", 2), ("none", 1), ("tanh", 2)])
def test_vjp_matches_float64_autograd(backend, dtype, activation, factors):
    incoming, *inputs = (normal(backend, (5, 7, 264), dtype, 3) for _ in range(2 + factors))
    before = [x.clone() for x in (incoming, *inputs)]
    assert_gated_gradients(pull_back(backend, activation, inputs, incoming), activation, inputs, incoming)
    assert all(map(torch.equal, before, (incoming, *inputs)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_incoming_gradient_may_have_any_strides(kind, layout):
    incoming, *inputs = normal(kind, (3, 9, 40))
    gradients = pull_back(kind, "silu", inputs, laid_out(incoming, layout))
    assert_gated_gradients(gradients, "silu", inputs, incoming)


def test_wrt_picks_and_orders(backend):
    incoming, *inputs = normal(backend, (4, 9, 40))
    last, gate = pull_back(backend, "silu", inputs, incoming, wrt=("factors[1]", "gate"))
    assert_gated_gradients((gate, None, last), "silu", inputs, incoming)
    factors = pull_back(backend, "silu", inputs, incoming, wrt=("factors",))
    assert_gated_gradients((None, *factors), "silu", inputs, incoming)


@on_torch
def test_known_gradients_from_a_sum_and_from_a_transposed_view(torch_kind):
    def tensor(values, **options):
        return torch.tensor(values, dtype=torch.float32, device=torch_kind.device, **options)

    inputs = tensor([[0, 32], [32, 0]], requires_grad=True), tensor([[3, 2], [5, 4]], requires_grad=True)
    gradients = torch.autograd.grad(ca.swiglu(*inputs).sum(), inputs)
    torch.testing.assert_close(gradients, (tensor([[1.5, 2], [5, 2]]), tensor([[0, 32], [32, 0]])))
    gradients = torch.autograd.grad(ca.swiglu(*inputs), inputs, tensor([[1, 2], [3, 4]]).T)
    torch.testing.assert_close(gradients, (tensor([[1.5, 6], [10, 8]]), tensor([[0, 96], [64, 0]])))


@on_torch
@pytest.mark.parametrize("function", [ca.swiglu, ca.geglu])
def test_gradcheck(torch_kind, function):
    inputs = [normal(torch_kind, (2, 4), torch.float64).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(function, inputs)


@on_torch
def test_autograd_under_checkpointing_with_a_frozen_factor(torch_kind):
    incoming, gate, frozen, last = (normal(torch_kind, (9, 40)) for _ in range(4))
    inputs = gate.requires_grad_(), frozen, last.requires_grad_()
    checkpoint(ca.swiglu, *inputs, use_reentrant=False).backward(incoming)
    assert_gated_gradients((gate.grad, None, last.grad), "silu", inputs, incoming)


def test_autograd_sums_the_gradient_of_an_expanded_factor():
    gate, weight = torch.randn(3, 8), torch.randn(3, 1, requires_grad=True)
    ca.swiglu(gate, weight.expand(3, 8)).sum().backward()
    torch.testing.assert_close(weight.grad, torch.nn.functional.silu(gate).sum(1, keepdim=True))


def test_no_grad_records_nothing():
    gate = torch.randn(8, requires_grad=True)
    with torch.no_grad():
        assert not ca.swiglu(gate, gate).requires_grad


def test_autograd_refuses_what_it_would_get_wrong():
    gate, up = torch.randn(8, requires_grad=True), torch.randn(8)
    with pytest.raises(ValueError, match="out was given"):
        ca.swiglu(gate, up, out=up)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(ca.swiglu(gate, up).sum(), gate, create_graph=True)
    with pytest.raises(NotImplementedError, match="k requires a gradient"):
        ca.append_kv(*torch.zeros(2, 1, 1, 1, 8), *[gate.view(1, 1, 1, 8)] * 2, [[0]], [1])
    out = ca.swiglu(gate, up)
    ca.swiglu(up, up, out=up)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_vjp_bad_arguments():
    x = np.ones((2, 4))
    with pytest.raises(NotImplementedError, match="append_kv has no gradient"):
        ca.vjp(ca.append_kv, x, x)
    with pytest.raises(TypeError, match="function must be"):
        ca.vjp(x, x)
    with pytest.raises(ValueError, match="wrt names 'up'"):
        ca.vjp(ca.swiglu, x, x, wrt=("up",))
    with pytest.raises(ValueError, match="none twice"):
        ca.vjp(ca.swiglu, x, x, wrt=("gate", "gate"))
    with pytest.raises(ValueError, match="out was given"):
        ca.vjp(ca.swiglu, x, x, out=x)
    _, pullback = ca.vjp(ca.swiglu, x, x)
    with pytest.raises(TypeError, match="takes 1 gradient"):
        pullback(x, x)
    with pytest.raises(ValueError, match="grad_out has shape"):
        pullback(x[0])
    with pytest.raises(TypeError, match="grad_out has dtype"):
        pullback(x.astype(np.float32))


def test_vjp_needs_no_torch():
    code = """
import sys, numpy as np, cupyattn as ca
from cupyattn.compat.llama_act_combine import LlamaActCombine
ca.vjp(ca.swiglu, np.ones(2), np.ones(2))[1](np.ones(2))
LlamaActCombine.apply(np.ones(4), np.ones(2))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("arch", "dtype"), [(80, "float64"), (90, "bfloat16"), (120, "float32")])
def test_backward_compiles_to_one_launch(arch, dtype):
    x = fake((64, 512), dtype)
    arguments = {"gate": x, "factors[0]": x, "factors[1]": x}
    program = plan(
        GATED.gradient.backward, arguments, GatedOptions("silu", 2), tuple(arguments), (), x, arch=arch
    )
    assert len(program.launches) == 1
    assert_compiles(program)
