"""What a tracer, a fake tensor or a counter learns about a call."""

import functools
import importlib

import numpy as np
import pytest
import torch
from torch._functorch import config as functorch_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import cupyattn as ca
from cupyattn import _torch
from cupyattn.compat import flash_attn, scaled_dot_product_attention
from tests.support.kinds import kind_params
from tests.support.processes import ROOT

compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_recomputed_call_drops_the_same_weights(torch_kind, budget):
    """With these values the output is the matrix of weights."""
    dtype = torch.bfloat16 if torch_kind.on_gpu else torch.float32
    q = torch.zeros(1, 64, 1, 64, dtype=dtype, device=torch_kind.device)
    v = torch.eye(64).view_as(q).to(q).requires_grad_()
    with functorch_config.patch(activation_memory_budget=budget):
        out = compiled(lambda q, v: ca.attention(q, q, v, dropout=0.5))(q, v)
        out.sum().backward()
    assert 0.4 < (out == 0).float().mean() < 0.6
    torch.testing.assert_close(v.grad[0, :, 0, 0], out[0, :, 0].sum(0))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_call_draws_a_new_seed_each_time():
    def dropped(x):
        return ca.attention(x, x, x, dropout=0.5)

    x = torch.randn(9, 2, 8)
    graphs = (
        torch.fx.symbolic_trace(dropped),
        make_fx(dropped)(x),
        torch.jit.trace(dropped, x, check_trace=False),
    )
    for graph in graphs:
        assert not torch.equal(graph(x), graph(x))


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    assert f"torch>={_torch.OLDEST}\n" in (ROOT / "setup.cfg").read_text(encoding="utf-8")
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    with pytest.warns(RuntimeWarning, match=rf"needs torch {_torch.OLDEST} or later, but this is 2\.4\.1"):
        importlib.reload(_torch)


def test_options_may_be_numpy_scalars_that_change():
    def model(x, scale, left, share):
        out = ca.attention(x, x, x, scale=scale, window=(left, 0), softcap=1 / np.sqrt(0.25))
        out = out + ca.attention(x, x, x, dropout=share, seed=left)
        out = out + flash_attn.flash_attn_func(*[x[None]] * 3, softmax_scale=scale)[0]
        return ca.rms_norm(out, x[0, 0], eps=share)

    x, graph = torch.randn(9, 2, 8, requires_grad=True), compiled(model)
    for numbers in ((1 / 16, 3, 0.5), (0.5, 1, 0.0)):
        actual = graph(x, np.float64(numbers[0]), np.int64(numbers[1]), np.float32(numbers[2]))
        results = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in (actual, model(x, *numbers))]
        torch.testing.assert_close(*results)


def test_meta_tensors_give_shapes_and_keep_errors():
    q = torch.empty(2, 9, 4, 64, device="meta")
    out, (cos, _) = ca.attention(q, q, q), ca.rotary_table(9, 64, like=q)
    assert (out.shape, cos.shape, out.is_meta, cos.is_meta) == (q.shape, (9, 32), True, True)
    with pytest.raises(ValueError, match="same head dim"):
        ca.attention(q, q[..., :4], q)
    with pytest.raises(TypeError, match="k is on cpu, but q is on meta"):
        ca.attention(q, torch.empty(q.shape), q)


def flops(function, *args, **options):
    with FlopCounterMode(display=False) as counter:
        function(*args, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_torch_counts_its_own(device):
    q, k = (torch.zeros(1, n, 2, 64, device=device, requires_grad=True) for n in (16, 32))
    assert flops(ca.attention, q, k, k) == flops(ca.attention, q, k, k, causal=True) == 262_144
    assert flops(ca.attention, q, k[:, :, :1], k[:, :, :1, :32]) == 196_608
    assert flops(lambda: ca.attention(q, k, k).sum().backward()) == 3.5 * 262_144
    assert flops(ca.attention_weights, q, k) == flops(ca.key_mass, q, k) == 131_072
    assert flops(scaled_dot_product_attention, *(x.transpose(1, 2) for x in (q, k, k))) == 262_144
    assert flops(ca.swiglu, q, q) == 0


def test_flops_follow_lengths_offsets_and_lists():
    rows, cache, pair = torch.zeros(128, 2, 8), torch.zeros(4, 16, 2, 8), 4 * 2 * 8
    q, lengths = rows[:2, None], torch.tensor([5, 20])
    assert flops(ca.varlen_attention, rows, rows, rows, [0, 3, 10]) == pair * (3 * 3 + 7 * 7)
    assert flops(ca.paged_attention, q, cache, cache, [[0, 1], [2, 3]], lengths) == pair * 25
    assert flops(flash_attn.flash_attn_with_kvcache, q, cache, cache, cache_seqlens=lengths // 2) == pair * 12
    index = ca.block_mask_to_index(torch.eye(2, dtype=torch.bool).expand(1, 2, 2, 2))
    assert flops(ca.sparse_attention, *[rows[None]] * 3, index) == pair * 2 * 64 * 64
