"""Every function, in each direction: on streams, in threads, processes and graphs, and for a long time."""

import functools
import gc
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import cupyattn as ca
from cupyattn.jit import compiler
from tests.support.samples import BUILDERS, assert_same_bits, each_sample, make, normal
from tests.support.streams import capture, new_stream


def converted(kind, sample):
    """Copies of a sample's tensors, and arrays of `kind` over them."""
    tensors = {name: x.clone() for name, x in sample.arrays.items()}
    return tensors, {name: kind(x) for name, x in tensors.items()}


def refill(tensors, sample):
    for name, x in tensors.items():
        x.copy_(sample.arrays[name])


@each_sample
def test_a_graph_replays_on_new_values_after_other_work(gpu_kind, name):
    """That it can be captured at all shows that a call does not synchronise."""
    sample = make(name)
    tensors, arrays = converted(gpu_kind, sample)
    result, replay = capture(gpu_kind, lambda: sample.function(**arrays))
    for seed in (1, 2):
        fresh = sample._replace(arrays=make(name, seed=seed).arrays)
        expected = fresh.run(gpu_kind)
        refill(tensors, fresh)
        replay()
        assert_same_bits(result, expected, f"seed {seed}")


def test_a_graph_does_not_write_to_memory_that_was_handed_out_after_its_capture(gpu_kind):
    """Pools keep memory for each stream, so the bystanders come from that of the capture."""
    import cupy

    sample, streams = make("ragged_training"), []
    arrays = converted(gpu_kind, sample)[1]

    def call():
        streams.append(
            cupy.cuda.get_current_stream() if gpu_kind.name == "cupy" else torch.cuda.current_stream()
        )
        return sample.function(**arrays)

    result, replay = capture(gpu_kind, call)
    sizes = [1 << bits for bits in range(20, 5, -1) for _ in range(4)]
    with streams[-1] if gpu_kind.name == "cupy" else torch.cuda.stream(streams[-1]):
        zeros = cupy.zeros if gpu_kind.name == "cupy" else functools.partial(torch.zeros, device="cuda")
        bystanders = [zeros(size) for size in sizes]
    replay()
    assert not any(gpu_kind.tensor(x).any() for x in bystanders)
    assert_same_bits(result, sample.run(gpu_kind))


@each_sample
def test_every_launch_waits_for_the_current_stream(gpu_kind, name):
    sample = make(name)
    fresh = sample._replace(arrays=make(name, seed=1).arrays)
    expected = fresh.run(gpu_kind)
    tensors, arrays = converted(gpu_kind, sample)
    torch.cuda.synchronize()
    with new_stream(gpu_kind) as stream:
        sample.function(**arrays)  # allocating would outlast the delay below
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr) if stream else None):
            torch.cuda._sleep(10_000_000)
            refill(tensors, fresh)
        result = sample.function(**arrays)
        torch.cuda.synchronize()
    assert_same_bits(map(gpu_kind.tensor, result), expected)


def test_threads_and_streams_share_plans_but_no_scratch(gpu_kind):
    """Those calls that change their own inputs are left out, since each is made many times."""
    names = [name for name in BUILDERS if name not in ("flashinfer_merge_in_place", "colossalai_step")]
    together = threading.Barrier(4, timeout=200)

    def work(sample, arrays):
        with new_stream(gpu_kind):
            together.wait()
            results = [sample.function(**arrays) for _ in range(10)]
            torch.cuda.synchronize()
        return results

    with ThreadPoolExecutor(together.parties) as pool:
        for name in names:
            samples = [make(name, seed=seed) for seed in range(together.parties)]
            arrays = [converted(gpu_kind, sample)[1] for sample in samples]
            torch.cuda.synchronize()
            for sample, results in zip(samples, list(pool.map(work, samples, arrays)), strict=True):
                expected = sample.run(gpu_kind)
                for result in results:
                    assert_same_bits(map(gpu_kind.tensor, result), expected, name)


FIRST_CALLS = """
from concurrent.futures import ThreadPoolExecutor
import cupy, numpy, cupyattn
v = cupy.asarray(numpy.arange(4, dtype="float16").repeat(64).reshape(4, 64))
q = cupy.zeros((1, 64), "float16")
print(*ThreadPoolExecutor().map(lambda _: cupyattn.attention(q, v, v).get()[0, 0], range(2)))
"""


@pytest.mark.gpu
def test_processes_and_threads_fill_one_cold_cache(tmp_path):
    options = {"env": {**os.environ, "CUPY_CACHE_DIR": str(tmp_path)}, "cwd": Path(ca.__file__).parent.parent}

    def run(_):
        done = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True, **options)
        assert done.stdout.split() == ["1.5", "1.5"], done.stderr

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, range(2)))
    files = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    run("from the cache")
    assert files and files == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


def test_100000_calls_with_changing_lengths_leak_and_compile_nothing(gpu_kind):
    x = gpu_kind(normal(1, 3000, 2, 128))
    lse, table = gpu_kind(torch.zeros(1, 3000, 2)), gpu_kind(torch.arange(3000)[None])
    lengths, angles = gpu_kind(torch.arange(3000)), gpu_kind(torch.ones(3000, 64))
    draw = random.Random(0).randrange

    def make_calls(count):
        for _ in range(count // 5):
            n = draw(2, 3000)
            keys, sums = x[:, :n], lse[:, :n]
            ca.attention(x[:, : draw(1, 200)], keys, keys, causal=True)
            ca.token_attention(x[:, 0], x[0], x[0], table[:, :n], lengths[n : n + 1])
            ca.merge_state(keys, sums, keys, sums)
            ca.rotary(keys, angles[:n], angles[:n])
            ca.swiglu(keys, keys)
        torch.cuda.synchronize()
        gc.collect()
        pool = sys.modules["cupy"].get_default_memory_pool()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        exact = compiler.load.cache_info().misses, pool.used_bytes(), torch.cuda.memory_allocated()
        return exact, sys.getallocatedblocks(), resident, pool.total_bytes() + torch.cuda.memory_reserved()

    before, after = make_calls(20_000), make_calls(100_000)
    assert after[0] == before[0], "kernels loaded, and device bytes in use by CuPy and by torch"
    assert after[1] - before[1] < 10_000, "Python objects"
    assert after[2] - before[2] < 8 << 20, "host bytes"
    assert after[3] - before[3] < 32 << 20, "device bytes in the pools"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["mixed", "training", "rotary"])
def test_arrays_on_another_gpu(gpu_kind, name):
    expected = make(name).run(gpu_kind)
    arrays = make(name, "cuda:1").arrays
    arrays = {key: ca.from_torch(x) if gpu_kind.name == "cupy" else x for key, x in arrays.items()}
    result = [gpu_kind.tensor(x) for x in make(name).function(**arrays)]
    assert {x.device.index for x in result} == {1} and torch.cuda.current_device() == 0
    assert_same_bits([x.to(0) for x in result], expected)
