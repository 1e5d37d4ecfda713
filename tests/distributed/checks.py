"""What each rank runs. A check finishes its transfers before it asserts, so a failure holds up no rank."""

import datetime
import functools
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import cupyattn as ca
from cupyattn.distributed import ring_attention, shard, sharded_paged_attention, unshard
from tests.support import functions, reference
from tests.support.gradient_cases import differentiate
from tests.support.kinds import KINDS

from . import dtensors


def random(kind, *shapes, dtype=None):
    """The same on every rank."""
    dtype = dtype or (torch.bfloat16 if kind.on_gpu else torch.float32)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def own(x, group, axis=1):
    return x.movedim(axis, 0)[dist.get_rank(group) :: dist.get_world_size(group)].movedim(0, axis)


def ring(kind, group, dtype=None, q_len=None, sinks=False, layout="shd", with_lse=True, **options):
    """The result and the gradients: by autograd for tensors, and by `vjp` for other arrays."""
    kv_len, dim = (600, 64) if kind.on_gpu else (36, 8)
    rows, keys = (2, q_len or kv_len, 4), (2, kv_len, 2, dim)
    q, k, v, grad_out, grad_lse, sink = random(
        kind, (*rows, dim), keys, keys, (*rows, dim), rows, 4, dtype=dtype
    )
    inputs = {"q": 3 * q, "k": k, "v": v} | ({"sinks": sink} if sinks else {})
    incoming = [grad_out, grad_lse.to(torch.promote_types(q.dtype, torch.float32))][: 1 + with_lse]

    def arrange(x):
        return x.transpose(1, 2) if layout == "hsd" else x

    local = {
        name: kind(x.clone() if name == "sinks" else arrange(own(x, group))) for name, x in inputs.items()
    }
    local_incoming = [kind(arrange(own(x, group))) for x in incoming]
    keywords = dict(options, group=group, layout=layout, return_lse=with_lse)
    if kind.name.startswith("torch"):
        result = ring_attention(**{name: x.requires_grad_() for name, x in local.items()}, **keywords)
        gradients = torch.autograd.grad(result, list(local.values()), local_incoming)
    else:
        result, pullback = ca.vjp(ring_attention, **local, wrt=tuple(local), **keywords)
        gradients = pullback(*local_incoming)
    parts = [kind.tensor(x).detach() for x in (*(result if with_lse else [result]), *gradients)]
    actual = [unshard(arrange(x), group=group, axis=1).cpu() for x in parts[: len(parts) - sinks]]
    if sinks:
        actual.append(unshard(parts[-1][None], group=group).sum(0).cpu())

    def expected(dtype):
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
        state = reference.attention(**leaves, **options, dtype=dtype)[: 1 + with_lse]
        gradients = torch.autograd.grad(state, list(leaves.values()), [x.to(dtype) for x in incoming])
        return [x.detach() for x in (*state, *gradients)]

    names = ["out", "lse"][: 1 + with_lse] + [f"d{name}" for name in inputs]
    for name, x, exact, plain in zip(names, actual, expected(torch.float64), expected(q.dtype), strict=True):
        assert name == "lse" or x.dtype == q.dtype
        reference.assert_accurate(x, exact, plain, name)


def ring_with_functions(kind, group, q_len=None, alibi=True, score_mod=None, mask_mod=None, **options):
    """They see positions in the whole sequence, and the ranks' gradients for a table add up to the whole."""
    kv_len, dim, dtype = (600, 64, torch.float16) if kind.on_gpu else (36, 8, torch.float64)
    rows, keys = (2, q_len or kv_len, 4, dim), (2, kv_len, 2, dim)
    q, k, v, grad_out = random(kind, rows, keys, keys, rows, dtype=dtype)
    real = torch.promote_types(dtype, torch.float32)
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        options[name] = function and functions.bind(function, 2, 4, kv_len, "cpu", real)
    options["alibi_slopes"] = torch.rand(2, 4, dtype=real) / 8 if alibi else None
    wrt = ["q", "k", "v", *["alibi_slopes"] * alibi, *functions.float_arrays(options["score_mod"])]

    def results(kind, function, arguments, incoming):
        out, pullback = differentiate(kind, function, arguments | options, wrt)
        return [out, *pullback(incoming.to(out))]

    def expected(dtype):
        def attend(**arguments):
            return reference.attention(**arguments, dtype=dtype)[0]

        return results(
            KINDS["torch_cpu"], attend, {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}, grad_out
        )

    local = {"q": own(q, group), "k": own(k, group), "v": own(v, group), "group": group}
    parts = [x.to(kind.device) for x in results(kind, ring_attention, local, own(grad_out, group))]
    actual = [unshard(x, group=group).cpu() for x in parts[:4]]
    actual += [unshard(x[None], group=group, axis=0).sum(0).cpu() for x in parts[4:]]
    for name, x, exact, plain in zip(
        ["out", *wrt], actual, expected(torch.float64), expected(dtype), strict=True
    ):
        reference.assert_accurate(x.to(dtype), exact.double(), plain, name)


def every_small_window(kind, group):
    """Windows narrower than the number of ranks leave some pairs of ranks with nothing to do."""
    count = dist.get_world_size(group)
    whole = random(kind, *[(1, 3 * count, 1, 4)] * 3, dtype=torch.float64)
    sides = [None, *range(count + 2)]
    windows = [(a, b) for a in sides for b in sides if b == 0 or a is None or a >= count - 1]
    outs = [
        kind.call(ring_attention, *[own(x, group) for x in whole], window=w, group=group) for w in windows
    ]
    for window, out in zip(windows, outs, strict=True):
        torch.testing.assert_close(out, own(reference.attention(*whole, window=window)[0], group))


def one_head_into_out(kind, group):
    whole = random(kind, (8, 4), (8, 4), (8, 4))
    q, k, v = (shard(kind(x), group=group) for x in whole)
    out = kind(torch.empty(q.shape))
    assert ring_attention(q, k, v, causal=True, out=out, check=False, group=group) is out
    joined = kind.tensor(unshard(out, group=group))
    reference.assert_attention(joined[:, None], *[x[:, None] for x in whole], causal=True)


def reversed_out(kind, group):
    whole = random(kind, *[(8, 1, 4)] * 3, dtype=torch.float16)
    out = kind(torch.empty_like(own(whole[0], group, 0)))[::-1]
    ring_attention(*(shard(kind(x), group=group) for x in whole), out=out, group=group)
    reference.assert_attention(kind.tensor(unshard(out, group=group)), *whole)


def no_tokens(kind, group):
    empty = torch.zeros(2, 0, 2, 8)
    assert kind.call(ring_attention, empty, empty, empty, causal=True, group=group).shape == empty.shape


def shard_and_unshard(kind, group):
    for x, axis in (
        (*random(kind, (2, 12, 3, 4), dtype=torch.bfloat16), None),
        (torch.arange(24).view(2, 12), 1),
    ):
        part = kind.call(shard, x, group=group, axis=axis)
        joined = kind.call(unshard, part, group=group, axis=axis)
        assert torch.equal(part.cpu(), own(x, group)) and torch.equal(joined.cpu(), x)


def unshard_under_autograd(kind, group):
    x, gradient = random(kind, (2, 8, 1, 3), (2, 8, 1, 3))
    part = shard(x, group=group).requires_grad_()
    unshard(part, group=group).backward(gradient)
    assert torch.equal(part.grad, own(gradient, group))


def paged(kind, group, ragged=False, sinks=False, **options):
    """Keys are dealt at random, but the second sequence is all on the last rank, and the third has none."""
    count, rank, lengths, page_size = dist.get_world_size(group), dist.get_rank(group), [70, 9, 0], 4
    q, k, v, sink = random(kind, (3, 2, 4, 64), (3, 70, 2, 64), (3, 70, 2, 64), 4)
    q, options = 3 * q, options | ({"sinks": sink} if sinks else {})
    owners = torch.randint(count, (3, 70)).index_fill(0, torch.tensor(1), count - 1)
    mine = (owners == rank) & (torch.arange(70) < torch.tensor(lengths)[:, None])
    table = torch.randperm(3 * 18).view(3, 18)
    k_cache, v_cache = torch.full((2, 3 * 18, page_size, 2, 64), torch.nan, dtype=q.dtype)
    for b in range(3):
        slots = torch.arange(int(mine[b].sum()))
        where = table[b, slots // page_size], slots % page_size
        k_cache[where], v_cache[where] = k[b, mine[b]], v[b, mine[b]]

    out, lse = kind.call(
        sharded_paged_attention, q.flatten(0, 1) if ragged else q, k_cache, v_cache, table, mine.sum(1),
        q_offsets=torch.tensor([0, 2, 4, 6]) if ragged else None, return_lse=True, group=group, **options,
    )  # fmt: skip
    out, lse = out.cpu().view(q.shape), lse.cpu().view(q.shape[:-1])
    for b, length in enumerate(lengths):
        reference.assert_attention((out[b], lse[b]), q[b], k[b, :length], v[b, :length], **options)


def ranks_that_disagree(kind, group):
    odd = dist.get_rank(group) == 1
    x, y = (kind(tensor) for tensor in random(kind, (2, 8, 2, 64), (2, 8 + odd, 2, 64)))
    table = [[0], [5 * odd]]
    with pytest.raises(ValueError, match=r"rank 1 has \[q \w+\(2, 8, 2, 64\), k \w+\(2, 9, 2, 64\)"):
        ring_attention(x, y, y, group=group)
    with pytest.raises(ValueError, match=r"rank 1 has \[[^]]*causal True"):
        ring_attention(x, x, x, causal=odd, group=group)
    with pytest.raises(TypeError if odd else ValueError, match="mask_mod must give a bool"):
        ring_attention(x, x, x, mask_mod=lambda b, h, i, j: i - j if odd else i > j, group=group)
    with pytest.raises(ValueError, match=r"rank 1 has \[x \w+\(2, 9"):
        unshard(y, group=group)
    with pytest.raises(ValueError, match=r"rank 1 has \[q \w+\(2, 9"):
        sharded_paged_attention(y, x, x, [[0], [1]], [3, 3], group=group)
    with pytest.raises(IndexError if odd else ValueError, match="page_table"):
        sharded_paged_attention(x, x, x, table, [3, 3], group=group)


def mistakes(kind, group):
    x = kind(torch.zeros(1, 4, 2, 8))
    decode = functools.partial(sharded_paged_attention, x, x, x, [[0]], [4], group=group)
    attend = functools.partial(ring_attention, x, x, x, group=group)
    for function, name, value in [
        *[(decode, *pair) for pair in (("causal", True), ("window", (3, 0)), ("alibi_slopes", [1, 2]))],
        (decode, "mask_mod", functions.needles),
        *[(attend, *pair) for pair in (("bias", x), ("kv_lens", [2]), ("dropout", 0.1), ("window", (0, 5)))],
    ]:
        with pytest.raises(ValueError, match=name):
            function(**{name: value})
    with pytest.raises(NotImplementedError, match="a float8 q has none"):
        ca.vjp(ring_attention, *[kind(torch.zeros(x.shape).to(torch.float8_e4m3fn))] * 3, group=group)
    with pytest.raises(TypeError, match="casual"):
        attend(casual=True)
    with pytest.raises(ValueError, match="multiple of the"):
        shard(x[:, :3], group=group)
    with pytest.raises(ValueError, match="head dim"):  # found while the first transfer is under way
        ring_attention(x, x[..., :4], x, group=group)
    assert decode(causal=False, window=None).shape == attend(dropout=0.0, mask=None).shape == x.shape


def subgroups(kind, group):
    """Their ranks are not those of the whole job. With two ranks, each is a ring of one."""
    groups = [dist.new_group(range(first, dist.get_world_size(), 2)) for first in (0, 1)]
    ring(kind, groups[dist.get_rank() % 2], causal=True)


def transfers_are_under_way_during_attention(kind, group):
    events = []

    def logged(name, function):
        return lambda *args, **options: events.append(name) or function(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", logged("start", dist.batch_isend_irecv))
        patch.setattr(ca.distributed.ring, "run", logged("attend", ca.distributed.ring.run))
        patch.setattr(
            ca.distributed.ranks.Transfer, "wait", logged("wait", ca.distributed.ranks.Transfer.wait)
        )
        kind.call(ring_attention, *random(kind, *[(4, 1, 8)] * 3), group=group)
    assert events == ["start", "attend", "wait"] * (dist.get_world_size(group) - 1) + ["attend"]


def blocks_are_dropped_once_used(kind, group):
    """So a rank's memory depends on its own length alone. Autograd keeps no block either."""
    received, held, wait = [], [], ca.distributed.ranks.Transfer.wait

    def watched(transfer):
        tensors = wait(transfer)
        received.append(weakref.ref(tensors[0]))
        held.append(sum(ref() is not None for ref in received))
        return tensors

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ca.distributed.ranks.Transfer, "wait", watched)
        out = ring_attention(*[x.requires_grad_() for x in random(kind, *[(4, 1, 8)] * 3)], group=group)
    assert out.requires_grad and max(held) <= 2 and not any(ref() is not None for ref in received)


def under_autocast(kind, group):
    q, k, v = random(kind, *[(8, 2, 8)] * 3)
    parts = [shard(x, group=group).requires_grad_() for x in (q, k, v.bfloat16())]
    with torch.autocast("cpu", torch.bfloat16):
        out = ring_attention(*parts, causal=True, group=group)
    out.sum().backward()
    reference.assert_attention(
        unshard(out.detach(), group=group), *[x.bfloat16() for x in (q, k, v)], causal=True
    )
    assert [x.grad.dtype for x in parts] == [x.dtype for x in parts]


def a_rank_that_hangs_or_dies(kind, group):
    """The last check, since it ends a rank."""
    impatient = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.5), impatient)
    x = kind(torch.zeros(4, 1, 8))
    if dist.get_rank() == 1:
        dist.barrier()
        return
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        ring_attention(x, x, x, group=impatient)
    waited = time.monotonic() - start
    with pytest.raises(RuntimeError):
        dist.barrier()  # which the death may cut short
        ring_attention(x, x, x, check=False)
    assert waited < 10


def case(function, kinds, **options):
    name = "-".join(
        [function.__name__, *(f"{key}={getattr(value, '__name__', value)}" for key, value in options.items())]
    )
    return {f"{name}-{kind}": (functools.partial(function, **options), kind) for kind in kinds}


HOST, GPU = ("numpy", "torch_cpu"), ("cupy", "torch_cuda")
BOTH = {"score_mod": functions.relative, "mask_mod": functions.same_document}
ON_HOST = {
    **case(ring, HOST),
    **case(ring, HOST, causal=True, with_lse=False),
    **case(ring, HOST, causal=True, dtype=torch.bfloat16),
    **case(ring, HOST, causal=True, window=(9, 0), softcap=3.0, scale=0.4, sinks=True, dtype=torch.float64),
    **case(ring, HOST, window=(5, 7), q_len=12, layout="hsd", dtype=torch.float64),
    **case(ring_with_functions, HOST, causal=True),
    **case(ring_with_functions, HOST, causal=True, **BOTH),
    **case(ring_with_functions, HOST, window=(5, 7), q_len=12, score_mod=functions.every_table),
    **case(ring_with_functions, HOST[:1], alibi=False, mask_mod=functions.prefix_or_band),
    **case(every_small_window, HOST[:1]),
    **case(one_head_into_out, HOST),
    **case(reversed_out, HOST[:1]),
    **case(no_tokens, HOST),
    **case(shard_and_unshard, HOST),
    **case(unshard_under_autograd, HOST[1:]),
    **case(paged, HOST),
    **case(paged, HOST, ragged=True, sinks=True, softcap=3.0, scale=0.2),
    **case(ranks_that_disagree, HOST[:1]),
    **case(mistakes, HOST[:1]),
    **case(subgroups, HOST[:1]),
    **case(transfers_are_under_way_during_attention, HOST[:1]),
    **case(blocks_are_dropped_once_used, HOST[1:]),
    **case(under_autocast, HOST[1:]),
    **case(dtensors.every_function, HOST[1:]),
    **case(dtensors.shards_stay_where_they_are, HOST[1:]),
    **case(dtensors.ways_to_run_a_ring, HOST[1:]),
    **case(a_rank_that_hangs_or_dies, HOST[:1]),
}
ON_GPU = {
    **case(ring, GPU, causal=True),
    **case(ring, GPU[:1], causal=True, window=(99, 0), with_lse=False),
    **case(ring_with_functions, GPU, causal=True, **BOTH),
    **case(shard_and_unshard, GPU),
    **case(paged, GPU),
    **case(ranks_that_disagree, GPU[:1]),
}
