"""A backward pass sees the forward call's arguments as they were."""

import numpy as np
import pytest
import torch

import cupyattn as ca

# Query 0 gives half of its weight to each of the first sequence's two keys.
D_V = [0.5, 0.5, 0, 0, 0, 0, 0, 0]


def inputs(device):
    q, k, v, grad = (torch.zeros(8, 1, 64, dtype=torch.float16, device=device) for _ in range(4))
    grad[0] = 1
    return q, k, v, grad


@pytest.mark.parametrize("make", [list, np.array])
def test_vjp_keeps_offsets_on_the_host(kind, make):
    *qkv, grad = map(kind, inputs(kind.device))
    _, pullback = ca.vjp(ca.varlen_attention, *qkv, offsets := make([0, 2, 8]))
    offsets[1] = 5
    assert kind.tensor(pullback(grad)[2])[:, 0, 0].tolist() == D_V


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("make", [list, np.array])
def test_autograd_keeps_offsets_on_the_host(device, make):
    q, k, v, grad = inputs(device)
    out = ca.varlen_attention(q, k, v.requires_grad_(), offsets := make([0, 2, 8]))
    offsets[1] = 5
    out.backward(grad)
    assert v.grad[:, 0, 0].tolist() == D_V


def test_offsets_of_the_arrays_own_kind_are_kept_or_the_change_is_refused(kind):
    *qkv, grad = map(kind, inputs(kind.device))
    _, pullback = ca.vjp(ca.varlen_attention, *qkv, offsets := kind(torch.tensor([0, 2, 8])))
    offsets[1] = 5
    if isinstance(offsets, torch.Tensor):
        with pytest.raises(RuntimeError, match="q_offsets was changed in place"):
            pullback(grad)
    else:
        assert kind.tensor(pullback(grad)[2])[:, 0, 0].tolist() == D_V


def test_lists_of_floats_are_kept():
    x = np.ones((3, 1, 4))
    _, pullback = ca.vjp(ca.attention, x, x, x, sinks=(sinks := [2.0]), wrt=("v",))
    sinks[0] = 50.0
    np.testing.assert_allclose(pullback(x)[0], 0.75)
