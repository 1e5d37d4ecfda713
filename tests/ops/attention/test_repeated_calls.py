"""Calls share plans but no state: repeats, threads, streams and captured graphs."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import cupyattn as ca
from cupyattn.runtime import dispatch
from tests.support.cases import LATENT, MEDIUM, Case, Inputs
from tests.support.kinds import KINDS
from tests.support.probes import assert_rows, ints, ramp, zeros
from tests.support.sparse_lists import Lists
from tests.support.streams import capture, new_stream

MIXED = [(1, 2001), (300, 400), (0, 5), (3, 0), (20, 900)]
CASES = {
    "prefill": Case("padded", [(300, n) for n in (700, 0, 129)], causal=True),
    "decode": Case("paged", [(1, n) for n in (9000, 1, 0, 300)], (8, 1), **MEDIUM),
    "tokens": Case("tokens", [(1, n) for n in (3000, 17, 500)]),
    "ragged": Case("ragged", MIXED, (16, 4), causal=True, sinks=True, **MEDIUM),
    "mixed": Case("paged_ragged", MIXED, (16, 4), causal=True),
    "latent": Case("paged", [(1, n) for n in (9000, 1, 0, 300)], (128, 1), **LATENT),
    "invariant": Case("paged", [(1, n) for n in (9000, 1, 0, 300)], (8, 1), invariant=True, **MEDIUM),
    "sparse": Case("ragged", MIXED, lists=Lists()),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def variation(case, seed):
    """Arrays of the same shapes, with other lengths, tables and values in them."""
    turn = seed % len(case.lengths)
    return replace(case, lengths=case.lengths[turn:] + case.lengths[:turn], seed=seed)


@each_case
def test_the_same_call_gives_the_same_bits(kernels, case):
    inputs = Inputs(case, kernels.device)
    inputs.arguments["out"] = None
    first, *others = [inputs.run(kernels) for _ in range(20 if kernels.on_gpu else 2)]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@each_case
def test_a_plan_serves_other_arrays_with_the_same_layouts(gpu_kind, case):
    calls = [Inputs(variation(case, seed), "cuda") for seed in range(3)]
    results = [calls[0].run(gpu_kind)]
    with mock.patch.object(dispatch, "Call", side_effect=AssertionError("planned again")):
        results += [inputs.run(gpu_kind) for inputs in calls[1:]]
    for inputs, result in zip(calls, results, strict=True):
        inputs.judge(result)


def test_a_plan_is_not_reused_for_other_options_or_alignment(backend):
    case = Case("dense", [(100, 130)])
    for change in ({}, {"causal": True}, {"scale": 0.3}, {"window": (9, 9)}, {"layouts": ("shifted",) * 4}):
        inputs = Inputs(replace(case, **change), backend.device)
        inputs.judge(inputs.run(backend))


def test_threads(kind):
    """They replay one plan at once, each with its own arrays and stream."""
    calls = [Inputs(variation(CASES["mixed"], seed), kind.device) for seed in range(4)]
    arguments = [{**inputs.converted(kind), "out": None} for inputs in calls]

    def work(arrays):
        if not kind.on_gpu:
            return [ca.paged_attention(**arrays) for _ in range(2)]
        torch.cuda.synchronize()
        with new_stream(kind):
            results = [ca.paged_attention(**arrays) for _ in range(50)]
            torch.cuda.synchronize()
        return results

    with ThreadPoolExecutor(len(calls)) as pool:
        outcomes = list(pool.map(work, arguments))
    for inputs, results in zip(calls, outcomes, strict=True):
        outs, lses = (torch.stack([kind.tensor(x) for x in part]) for part in zip(*results, strict=True))
        inputs.judge((outs[0], lses[0]))
        assert (outs == outs[0]).all() and (lses == lses[0]).all()


def test_work_runs_on_the_current_stream(gpu_kind):
    values, v = ramp(4).cuda(), torch.full((1, 4, 1, 64), math.nan, dtype=torch.float16, device="cuda")
    arrays = [gpu_kind(x) for x in (zeros(1, 1, 1), values, v)]
    with new_stream(gpu_kind) as stream:
        same_stream = torch.cuda.ExternalStream(stream.ptr) if stream else torch.cuda.current_stream()
        torch.cuda.synchronize()
        ca.attention(*arrays, return_lse=True)  # compiling and allocating would outlast the delay below
        with torch.cuda.stream(same_stream):
            torch.cuda._sleep(50_000_000)
            v.copy_(values)
        result = ca.attention(*arrays, return_lse=True)
        with torch.cuda.stream(same_stream):
            copies = [gpu_kind.tensor(x).clone() for x in result]
        torch.cuda.synchronize()
    assert_rows(copies, [1.5], [4])


def test_a_call_reads_what_the_previous_call_wrote(gpu_kind):
    """A kernel may start before the previous one ends, but must not read yet."""

    def chain(pause):
        q, k, v = arrays
        for _ in range(8):
            q = ca.attention(q, k, v, causal=True, scale=1.0)
            pause()
        return gpu_kind.tensor(q)

    for queries in (1, 500):
        arrays = [gpu_kind(torch.randn(2, n, 8, 64).half()) for n in (queries, 3000, 3000)]
        assert torch.equal(chain(torch.cuda.synchronize), chain(lambda: None))


def test_streams_do_not_share_scratch(gpu_kind):
    q, k, *values = (gpu_kind(x) for x in (zeros(1, 1, 1), ramp(2001), ramp(2001), -ramp(2001)))
    streams, results = [new_stream(gpu_kind) for _ in values], ([], [])
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, v, states in zip(streams, values, results, strict=True):
            with stream:
                states.append(ca.attention(q, k, v, return_lse=True))
    torch.cuda.synchronize()
    for mean, states in zip((1000, -1000), results, strict=True):
        stacked = [torch.cat([gpu_kind.tensor(x) for x in part]) for part in zip(*states, strict=True)]
        assert_rows(stacked, [mean] * 200, [2001] * 200)


def test_a_graph_captured_at_one_length_replays_at_any(gpu_kind):
    full, length = ramp(2048).cuda(), ints([5]).cuda()
    cache = full.clone()
    pages = cache.view(128, 16, 1, 64)
    arrays = [gpu_kind(x) for x in (zeros(1, 1, 1), pages, pages, torch.arange(128).int()[None], length)]
    result, replay = capture(gpu_kind, lambda: ca.paged_attention(*arrays, return_lse=True))
    for n, mean in ((2001, 1000), (1, 0), (0, 0), (2001, 1000)):
        length.fill_(n)
        cache.copy_(full)[:, n:] = math.nan
        replay()
        assert_rows(result, [mean], [n])


@each_case
def test_graphs_read_lengths_and_tables_afresh(gpu_kind, case):
    captured = Inputs(case, "cuda")
    arrays = captured.converted(gpu_kind)
    result, replay = capture(gpu_kind, lambda: captured.function(**arrays))
    for seed in (1, 2):
        fresh = Inputs(variation(case, seed), "cuda")
        for name, value in fresh.arguments.items():
            pairs = zip(captured.arguments[name], value, strict=True) if name == "index" else None
            for old, new in pairs or [(captured.arguments[name], value)]:
                if isinstance(new, torch.Tensor):
                    old.copy_(new)
        fresh.run(gpu_kind)  # other work, which must not have been lent the graph's scratch
        replay()
        fresh.judge(result)


@pytest.mark.gpu
def test_lists_can_be_captured():
    kind, inputs = KINDS["cupy"], Inputs(CASES["mixed"], "cuda")
    inputs.convert_indices(torch.Tensor.tolist)
    arrays = inputs.converted(kind)
    result, replay = capture(kind, lambda: ca.paged_attention(**arrays))
    result[0].fill_(math.nan)
    replay()
    inputs.judge(result)
