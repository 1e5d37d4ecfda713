"""torch.compile, opcheck, checkpointing and autocast."""

import functools
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import cupyattn as ca
from cupyattn.compat import flash_attn
from cupyattn.compat.llama_act_combine import LlamaActCombine
from tests.support.kinds import kind_params

on_torch = pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def tokens(n=9, device="cpu", dtype=torch.float32, dim=8):
    """q, k and v of shape (2, n, 4, dim)."""
    return [torch.randn(2, n, 4, dim, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]


def outcome(function, *inputs):
    """The results, and the gradients of a random loss."""
    torch.manual_seed(1)
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    if not (leaves := [x for x in inputs if x.requires_grad]):
        return results
    torch.manual_seed(2)
    incoming = [torch.randn(x.shape, dtype=x.dtype, device=x.device) for x in results]
    return *results, *torch.autograd.grad(results, leaves, incoming, allow_unused=True)


def block(q, k, v):
    """Every differentiable function but the ragged and sparse ones."""
    angles = torch.arange(q.shape[1], device=q.device)[:, None] * torch.linspace(0, 1, 2, device=q.device)
    q, k = ca.rotary((ca.rms_norm(q, k[0, 0]), k), angles.cos(), angles.sin())
    first = ca.attention(q, k[:, :3], v[:, :3], scale=q.shape[-1] ** -0.25, invariant=True, return_lse=True)
    rest = ca.attention(q, k, v, causal=True, invariant=True, return_lse=True)
    out, lse = ca.merge_state(*first, *rest)
    return ca.geglu(ca.swiglu(out, v), ca.merge_states(out, lse)[0]), lse


def ragged(q, k, v):
    offsets = torch.arange(3, device=q.device) * q.shape[1]
    return ca.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), offsets, window=(3, 0), dropout=0.25)


def options(q, k, v):
    bias, slopes = k[0, :, 0, 0], [0.1, 0.2, 0.3, 0.4]
    return ca.attention(
        q, k, v, kv_lens=[5, 3], bias=bias, sinks=v[0, 0, :, 0], alibi_slopes=slopes, dropout=0.5, seed=7
    )


def stand_ins(q, k, v):
    out = flash_attn.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), 0.25, causal=True)
    return LlamaActCombine.apply(out, v[..., :4])


def serve(q, k, v):
    """Writes to arguments in every way that there is. The caches are views of one tensor."""
    caches, table = q.new_zeros(2, 6, 8, *q.shape[2:]), torch.tensor([[4, 1, 2], [0, 3, 5]], device=q.device)
    lengths, q = torch.full((2,), q.shape[1], device=q.device), q.clone()
    cos, sin = ca.rotary_table(24, 8, scaling={"rope_type": "linear", "factor": 2.0}, like=q)
    q, k = ca.rotary((q, k), cos, sin, positions=lengths[:, None], out=(q, None))
    ca.append_kv(*caches, k, v, table, lengths)
    out = torch.empty_like(q)
    _, lse = ca.paged_attention(q, *caches, table, lengths, causal=True, return_lse=True, out=out)
    ca.merge_state(out, lse, v, lse - 1, out=(out, lse))
    ca.swiglu(q, v, out=q)
    return out, lse, q, caches, ca.token_attention(q[:, 0], k[0], v[0], table, lengths.clamp(max=3))


@pytest.mark.parametrize("function", [ragged, options, stand_ins, serve])
def test_one_graph_serves_all_lengths_and_matches_eager(function):
    graph = compiled(function, dynamic=True)
    for n in (11, 13, 20):
        inputs = [x.requires_grad_(function is not serve) for x in tokens(n)]
        with torch.compiler.set_stance("default" if n == 11 else "fail_on_recompile"):
            actual = outcome(graph, *inputs)
        torch.testing.assert_close(actual, outcome(function, *inputs))


@on_torch
def test_compiled_calls_write_to_their_arguments(torch_kind):
    k, v = (x.detach() for x in tokens(3, torch_kind.device)[:2])
    ours, eager = (k.new_zeros(2, 2, 4, 4, 8) for _ in range(2))
    for append, caches in ((compiled(ca.append_kv), ours), (ca.append_kv, eager)):
        assert append(*caches, k, v, torch_kind(torch.tensor([[1], [0]])), [3, 4]) is None
    assert torch.equal(ours, eager) and ours.any()


@pytest.mark.gpu
def test_inductor():
    inputs = tokens(96, "cuda", torch.bfloat16, 64)
    actual = outcome(torch.compile(block, fullgraph=True), *inputs)
    for ours, eager in zip(actual, outcome(block, *inputs), strict=True):
        assert (ours - eager).float().norm() < 0.02 * eager.float().norm()  # it fuses away some roundings


@pytest.mark.gpu
def test_inductor_writes_to_a_slice_at_a_symbolic_offset():
    x, both = tokens(device="cuda")[0].detach(), torch.zeros(2, 2, 9, 4, 8, device="cuda")
    torch.compile(lambda x, both: ca.swiglu(x, x, out=both[1]), dynamic=True, fullgraph=True)(x, both)
    assert torch.equal(both[1], ca.swiglu(x, x)) and not both[0].any()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cupyattn":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@functools.cache
def recorded_calls():
    with Recorder() as recorder:
        outcome(block, *tokens(5))
        outcome(serve, *(x.detach() for x in tokens(6)))
    return {op.name().removeprefix("cupyattn::"): (op, args) for op, args in recorder.calls.items()}


DIFFERENTIABLE = ["attention", "gated", "merge_state", "merge_states", "rms_norm", "rotary"]
OTHERS = ["attention_backward", "rms_norm_backward", "append_", "attention_", "rotary_"]


@pytest.mark.parametrize("name", DIFFERENTIABLE + OTHERS)
def test_opcheck(name):
    op, (*lists, recipe) = recorded_calls()[name]
    lists = [[x.detach().clone() for x in tensors] for tensors in lists]
    if name == "attention":  # the last one recorded was over a cache
        with Recorder() as recorder:
            ca.attention(*tokens(5), causal=True)
        *lists, recipe = recorder.calls[op]
    elif name in DIFFERENTIABLE:
        for x in lists[0][: 2 if name == "rotary" else None]:
            x.requires_grad_()
    assert set(torch.library.opcheck(op, (*lists, recipe)).values()) == {"SUCCESS"}


def test_the_first_call_may_be_compiled_and_torch_imported_last():
    code = """
import cupyattn as ca, torch
x = torch.ones(3, 4, requires_grad=True)
torch.compile(lambda x: ca.attention(x, x, x), backend="aot_eager", fullgraph=True)(x).sum().backward()
assert torch.allclose(x.grad, x)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_vjp_runs_outside_the_graph():
    x = torch.randn(8)

    def gradients(x):
        return ca.vjp(ca.swiglu, x, x)[1](x)

    torch.testing.assert_close(torch.compile(gradients, backend="eager")(x), gradients(x))


def test_compiling_detaches_nothing_and_keeps_errors():
    q, k, v = tokens()
    for function, message in (
        (lambda: ca.swiglu(q, k, out=v.detach()), "out was given"),
        (lambda: ca.paged_attention(q, k, v, [[0], [1]], [9, 9]), "q requires a gradient"),
        (lambda: ca.append_kv(q.detach(), k.detach(), v, v, [[0], [1]], [9, 9]), "k requires a gradient"),
        (lambda: ca.attention(q, k[..., :4], v), "same head dim"),
    ):
        with pytest.raises(Exception, match=message):
            compiled(function)()


def test_a_tangent_is_never_dropped():
    x = torch.randn(3, 8)
    with forward_ad.dual_level():
        assert torch.equal(ca.swiglu(x, x), ca.swiglu(x, x.clone()))
        with pytest.raises(NotImplementedError, match="v has a tangent"):
            ca.attention(x, x, forward_ad.make_dual(x, x))


def test_one_graph_serves_all_seeds():
    def seeded(x, seed):
        return ca.attention(x, x, x, dropout=0.5, seed=seed)

    x, graph = torch.randn(9, 8), compiled(seeded, dynamic=True)
    for seed in (5, 6, 2**31 - 1):
        with torch.compiler.set_stance("default" if seed == 5 else "fail_on_recompile"):
            assert torch.equal(graph(x, seed), seeded(x, seed))


def dropped(q, k, v):
    return ca.swiglu(ca.attention(q, k, v, causal=True, dropout=0.5, invariant=True), v)


@on_torch
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(torch_kind, reentrant):
    inputs, gradients = tokens(40, torch_kind.device, torch.bfloat16, 64), []
    for function in (dropped, functools.partial(checkpoint, dropped, use_reentrant=reentrant)):
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x in inputs]
        function(*leaves).square().sum().backward()
        gradients.append([x.grad for x in leaves])
    assert all(map(torch.equal, *gradients))


def test_checkpointing_when_compiled_or_selective():
    inputs, plain = tokens(), functools.partial(checkpoint, dropped, use_reentrant=False)
    expected = outcome(dropped, *inputs)
    torch.testing.assert_close(outcome(compiled(lambda *x: plain(*x)), *inputs), expected)
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.cupyattn.attention.default])
    torch.testing.assert_close(outcome(functools.partial(plain, context_fn=keep), *inputs), expected)


@on_torch
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_autocast_lowers_attention_and_promotes_the_rest(torch_kind, wrap):
    def automatic(q, k, v):
        with torch.autocast(q.device.type, torch.bfloat16):
            out = ca.attention(q, k, v.bfloat16(), causal=True, invariant=True)
            return out, ca.rms_norm(ca.swiglu(out, q), out[0, 0, 0])

    def by_hand(q, k, v):
        out = ca.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True, invariant=True)
        return out, ca.rms_norm(ca.swiglu(out.float(), q), out[0, 0, 0].float())

    inputs = tokens(40, torch_kind.device, dim=64)
    torch.testing.assert_close(outcome(wrap(automatic), *inputs), outcome(by_hand, *inputs))


def test_autocast_follows_a_cache_and_leaves_float64_and_out():
    q, k, v = (x.detach() for x in tokens())
    caches, where = torch.zeros(2, 2, 9, 4, 8, dtype=torch.float16), ([[1], [0]], [9, 9])
    with torch.autocast("cpu", torch.bfloat16):
        ca.append_kv(*caches, k, v, *where)
        out = ca.paged_attention(q, *caches, *where)
        assert ca.attention(q.double(), k.double(), v.double()).dtype == torch.float64
        assert ca.attention(q, k, v, out=torch.empty_like(q)).dtype == torch.float32
    torch.testing.assert_close(out, ca.attention(q.half(), k.half(), v.half()))
