"""`torch.vmap`, `torch.func` and one rank's part of a DTensor, beyond the table of test_ways.py."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import cupyattn as ca
from tests.support.kinds import kind_params

from . import calls
from .model import Model, assert_agree
from .ways import Dispatches, assert_maps, with_gradients

on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
MAPPABLE = calls.TRAINABLE + calls.COLUMNS["Inference"]


@settings(max_examples=60)
@given(st.sampled_from(MAPPABLE), st.integers(1, 3), st.integers(1, 2), st.data())
def test_any_arguments_may_be_mapped(call, count, batch, data):
    model = Model.of([call], "cpu")
    names = [name for name in model.names if name not in calls.CACHES]
    mapped = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    samples = [model.inputs(seed, False, batch=batch, length=5) for seed in range(count)]
    assert_maps(with_gradients(model), samples, mapped)


@pytest.mark.parametrize("call", MAPPABLE, ids=lambda call: call.__name__)
def test_all_samples_share_each_call(call):
    model = Model.of([call], "cpu")
    function, one = with_gradients(model), model.inputs(train=False)
    stacked = {name: torch.stack([x] * 3) for name, x in one.items() if name not in calls.CACHES}
    with Dispatches() as alone:
        function(one)
    with Dispatches() as together:
        torch.vmap(lambda own: function(one | own))(stacked)
    assert together.ours == alone.ours


def test_maps_nest_and_autograd_runs_through_them():
    def function(q, k, learned):
        options = calls.functions(learned, document)
        return ca.attention(q, k, k, **options, sinks=learned[:, 0], dropout=0.25, seed=3)

    shapes, document = ((3, 2, 5, 4, 8), (2, 2, 5, 2, 8), (2, 4, 7)), torch.randint(2, (2, 5))
    leaves = q, k, learned = [torch.randn(shape, requires_grad=True) for shape in shapes]
    mapped = torch.vmap(torch.vmap(function, (None, 0, 0)), (0, None, None))(*leaves)
    looped = torch.stack(
        [torch.stack([function(x, *own) for own in zip(k, learned, strict=True)]) for x in q]
    )
    assert_agree(*([x, *torch.autograd.grad(x.sin().sum(), leaves)] for x in (mapped, looped)))


@on_torch
def test_dropout_follows_the_randomness_of_the_map(torch_kind):
    def weights(v):
        return ca.attention(0 * v.detach(), v.detach(), v, dropout=0.5)

    def with_gradient(v):
        out, pullback = torch.func.vjp(weights, v)
        return out, *pullback(torch.ones_like(out))

    v = torch.eye(64, dtype=torch.bfloat16, device=torch_kind.device)[:, None].expand(3, 2, 64, 1, 64)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(weights)(v)
    for randomness in ("same", "different"):
        out, gradient = torch.vmap(with_gradient, randomness=randomness)(v)
        assert torch.equal(out[0], out[2]) == (randomness == "same")
        assert not torch.equal(out[0, 0], out[0, 1])
        torch.testing.assert_close(gradient[..., 0, 0], out.sum((2, 3)))


@on_torch
def test_a_rank_drops_the_weights_that_its_part_of_the_whole_call_does(torch_kind):
    """The last of four ranks, which has the later sequences and heads, and needs no transfer."""
    x = calls.pool(torch_kind.device)["q"].requires_grad_()
    whole, own = ca.attention(x, x, x, dropout=0.5, seed=7), (slice(1, 2), slice(None), slice(2, 4))
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    try:
        mesh = DeviceMesh(torch_kind.device, [[0, 1], [2, 3]])
        part = DTensor.from_local(x[own], mesh, [Shard(0), Shard(2)], run_check=False)
        actual = ca.attention(part, part, part, dropout=0.5, seed=7).to_local()
        assert_agree(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (actual, whole[own])))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ca.attention(x, x, ca.swiglu(x, x)),
        lambda x: ca.attention(x[None], x, x, kv_lens=[3], alibi_slopes=[0.5] * 4),
        lambda x: ca.varlen_attention(x, x, x, torch.tensor([0, 2, 4])),
        lambda x: ca.rotary(x, torch.ones(9, 4), torch.ones(9, 4), positions=[1, 5, 2, 0, 8]),
    ],
    ids=["dense", "lists", "packed", "rotary"],
)
def test_there_may_be_no_samples(function):
    x = torch.zeros(0, 5, 4, 8)
    assert torch.vmap(torch.func.grad(lambda x: function(x).sum()))(x).shape == x.shape


def test_a_jacobian_is_that_of_the_formula():
    def formula(q, k, v, bias):
        return (q @ k.T / 2 + bias).softmax(-1) @ v

    def ours(q, k, v, bias):
        return ca.attention(q, k, v, bias=bias)

    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((3, 4), (5, 4), (5, 2), (5,))]
    torch.testing.assert_close(*(torch.func.jacrev(f, (0, 1, 2, 3))(*inputs) for f in (ours, formula)))


def test_a_pullback_keeps_the_offsets_that_the_call_had():
    q, offsets = torch.zeros(8, 1, 4), [0, 2, 8]
    out, pullback = torch.func.vjp(lambda v: ca.varlen_attention(q, q, v, offsets), q + 1)
    offsets[1] = 5
    (gradient,) = pullback(torch.eye(8)[0].view(8, 1, 1).expand_as(out))
    assert gradient[:, 0, 0].tolist() == [0.5, 0.5, 0, 0, 0, 0, 0, 0]


def test_per_sample_gradients_compile():
    def loss(weight, x):
        return ca.attention(ca.rms_norm(x, weight), x, x, causal=True).sin().sum()

    function, inputs = torch.vmap(torch.func.grad(loss), (None, 0)), (torch.randn(8), torch.randn(3, 5, 2, 8))
    torch.compiler.reset()
    actual = torch.compile(function, backend="aot_eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(actual, torch.stack([torch.func.grad(loss)(inputs[0], x) for x in inputs[1]]))


def test_what_cannot_be_mapped_is_named():
    x = torch.randn(3, 1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match=r"k_cache is mapped.*map the table"):
        torch.vmap(lambda x: ca.paged_attention(x, x, x, [[0]], [4]))(x)
    with pytest.raises(ValueError, match=r"k has shape \(1, 4, 2, 4\)"):  # that of one sample
        torch.vmap(lambda x: ca.attention(x, x[..., :4], x))(x)
