"""What each rank runs to check DTensors that are really sharded, and torch's other ways to run a ring."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import cupyattn as ca
from cupyattn.compat import scaled_dot_product_attention
from cupyattn.distributed import ring_attention
from tests._torch import calls, ways
from tests._torch.model import Model, assert_agree, loss

# The axis of the batch, the tokens and the heads, in those tensors of the pool that lead a call.
BATCH = dict.fromkeys(("q", "k", "v", "x", "y", "lse", "lse_b", "lens", "table", "lines", "blocks"), 0)
TOKENS = dict.fromkeys(("q", "k", "v", "x", "y"), 1) | {"rows": 0}
HEADS = dict.fromkeys(("q", "k", "v", "x", "y", "k_cache", "v_cache"), 2) | {"rows": 1, "bias": 0, "lines": 1}


def mesh_of(*splits):
    """Two ranks divide the first alone."""
    return init_device_mesh(
        "cpu", (2, 2) if dist.get_world_size() == 4 and splits[1:] else (dist.get_world_size(),)
    )


def spread(x, mesh, axes):
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes[: mesh.ndim]]
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_(x.requires_grad)


def every_function(kind, group):
    """A batch of 3 divides unevenly, and 4 ranks cannot share out 2 KV heads."""
    outcomes = {}
    for number, splits in enumerate(((BATCH, HEADS), (HEADS,), (TOKENS,))):
        mesh = mesh_of(*splits)
        for call in (*calls.TRAINABLE, *calls.COLUMNS["Inference"]):
            model = Model.of([call], "cpu")
            inputs = {
                name: spread(x, mesh, [split.get(name) for split in splits])
                for name, x in model.inputs(batch=3).items()
            }
            results = [x.full_tensor() for x in model.function(inputs)]
            gradients = (
                torch.autograd.grad(loss(results), [inputs[n] for n in model.trained])
                if model.trained
                else ()
            )
            actual = [*results, *(x.full_tensor() for x in gradients)]
            outcomes[call.__name__, number] = actual, model.outcome(batch=3)
    for case, (actual, expected) in outcomes.items():
        try:
            assert_agree(actual, expected)
        except AssertionError as error:
            raise AssertionError(case) from error


def shards_stay_where_they_are(kind, group):
    mesh, whole = mesh_of(BATCH, HEADS), torch.randn(4, 5, 4, 8)
    for axes in ([0, 2], [2, 0]):
        x, cache = (
            spread(whole.requires_grad_(), mesh, axes),
            spread(torch.zeros(4, 5, 4, 8), mesh, [2, None]),
        )
        with CommDebugMode() as transfers:
            out = ca.attention(x, x, x, causal=True, dropout=0.5, seed=1)
            (gradient,) = torch.autograd.grad(out, x, out.detach())
        new = spread(whole.detach(), mesh, [2, None])
        ca.append_kv(cache, cache.clone(), new, new, [[0], [1], [2], [3]], [5] * 4)
        written = cache.full_tensor()
        assert isinstance(out, DTensor) and out.placements == gradient.placements == x.placements
        assert not transfers.get_total_counts()
        assert torch.equal(written, whole)
    x = spread(whole, mesh, [2, 1]).permute(1, 2, 0, 3)  # as in nn.MultiheadAttention
    assert scaled_dot_product_attention(x, x, x).placements == x.placements


def ways_to_run_a_ring(kind, group):
    def ring(*names):
        def function(tensors):
            options = calls.functions(tensors.pop("learned"), document) if "learned" in names else {}
            return list(ring_attention(**tensors, **options, causal=True, return_lse=True))

        return Model(lambda tensors: function(dict(tensors)), list(names), list(names), "cpu")

    document = torch.randint(2, (2, 9 * dist.get_world_size()))
    plain, learning = ring(*"qkv"), ring(*"qkv", "sinks", "learned")
    for way in (ways.hooked, ways.dispatch_modes, ways.subclasses, ways.collective, ways.negated):
        way(plain)
    ways.func_grad(plain)
    ways.mapped(plain)
    gradients = ways.with_gradients(learning)
    assert_agree(gradients(learning.inputs(train=False)), learning.outcome())
    for way in (ways.exported, ways.jit_traced, ways.made_fx, ways.without_memory, ways.functionalized):
        with pytest.raises(NotImplementedError, match="q is being traced"):
            way(plain)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        ways.second_order(plain)
    with pytest.raises(NotImplementedError, match="score_mod is beyond"):
        ways.mapped(learning)
    with pytest.raises(TypeError, match=r"q must be a plain.*Wrapper"):
        ways.wrappers(plain)
