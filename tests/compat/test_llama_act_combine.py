import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.compat.llama_act_combine import LlamaActCombine
from tests.support.kinds import kind_params
from tests.support.rowwise import assert_gated, assert_gated_gradients, normal

on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))


def inputs(kind, dtype):
    return normal(kind, (4, 16, 64), dtype, 2), normal(kind, (4, 16, 32), dtype)


def gate_and_factors(x_gate, x_up):
    return x_gate[..., 32:], x_gate[..., :32], x_up


def test_the_second_half_is_activated(kind):
    x = inputs(kind, torch.float16)
    assert_gated(kind.call(LlamaActCombine.apply, *x, "swiglu"), "silu", *gate_and_factors(*x))


@on_torch
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("loss", ["random", "mean"])
def test_autograd(torch_kind, dtype, loss):
    x = [tensor.requires_grad_() for tensor in inputs(torch_kind, dtype)]
    out = LlamaActCombine.apply(*x)
    if loss == "mean":
        incoming, gradients = torch.full_like(out, 1 / out.numel()), torch.autograd.grad(out.mean(), x)
    else:
        incoming = normal(torch_kind, out.shape, dtype)
        gradients = torch.autograd.grad(out, x, incoming)
    assert_gated_gradients(gate_and_factors(*gradients), "silu", gate_and_factors(*x), incoming)


def test_vjp_of_one_input(backend):
    x, incoming = inputs(backend, torch.float32), normal(backend, (4, 16, 32))
    _, pullback = ca.vjp(LlamaActCombine.apply, *map(backend, x), wrt=("x_up",))
    gradients = (None, None, *backend.call(pullback, incoming))
    assert_gated_gradients(gradients, "silu", gate_and_factors(*x), incoming)


def test_bad_arguments():
    with pytest.raises(ValueError, match="activation is 'geglu'"):
        LlamaActCombine.apply(np.ones(4), np.ones(2), "geglu")
    with pytest.raises(ValueError, match=r"x_gate has shape \(5,\)"):
        LlamaActCombine.apply(np.ones(5), np.ones(2))
    with pytest.raises(TypeError, match="x_up has dtype"):
        LlamaActCombine.apply(np.ones(4), np.ones(2, np.float32))
