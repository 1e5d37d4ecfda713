"""Times calls at a size like the benchmark's and at ten times that: `python -m tools.scaling`.

Fails if a time grows faster than the work. It wants the GPU to itself, and 40 GB.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cupyattn as ca
from cupyattn.core.environment import import_cupy

FACTOR = 10
TOLERANCE = 1.3  # for the lower clock of a long run, and for data that no longer fits L2


class Arrays(NamedTuple):
    zeros: Callable[[tuple[int, ...], str], Any]
    upload: Callable[[np.ndarray], Any]

    def half(self, *shape: int) -> Any:
        return self.zeros(shape, "float16")

    def qkv(self, *leading: int) -> list[Any]:
        return [self.half(*leading, heads, 128) for heads in (32, 8, 8)]

    def pages(self, count: int, keys: int) -> tuple[Any, ...]:
        """Two caches, a shuffled table and the lengths."""
        table = np.random.default_rng(0).permutation(count * keys // 16).reshape(count, -1)
        caches = [self.half(table.size, 16, 8, 128) for _ in range(2)]
        return *caches, self.upload(table), self.upload(np.full(count, keys))

    def offsets(self, count: int, length: int) -> Any:
        return self.upload(np.arange(count + 1) * length)


def bound(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    return lambda: function(*args, **options)


def backward(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
    result, pullback = ca.vjp(function, *args, **options)
    return bound(pullback, result)


def decode(a: Arrays, count: int, keys: int) -> Callable[[], Any]:
    return bound(ca.paged_attention, a.half(count, 1, 32, 128), *a.pages(count, keys))


def mixed(a: Arrays, count: int) -> Callable[[], Any]:
    offsets = np.cumsum([0] + ([1] * 15 + [256]) * (count // 16))
    q = a.half(offsets[-1], 32, 128)
    return bound(ca.paged_attention, q, *a.pages(count, 2048), q_offsets=a.upload(offsets), causal=True)


def append(a: Arrays, count: int) -> Callable[[], Any]:
    k_cache, v_cache, *where = a.pages(count, 16)
    new = a.half(count * 4, 8, 128)
    return bound(ca.append_kv, k_cache, v_cache, new, new, *where, q_offsets=a.offsets(count, 4))


def sparse(a: Arrays, length: int) -> Callable[[], Any]:
    q, k, v = a.qkv(1, length)
    index = ca.vertical_slash_index(q, k, verticals=1000, slashes=1000)
    return bound(ca.sparse_attention, q, k, v, index, causal=True)


def repeatable_sparse_backward(a: Arrays, count: int) -> Callable[[], Any]:
    """Of sequences of 128 tokens, whose queries all list the first 64 keys."""
    ones, zeros = a.upload(np.ones((count, 32, 2), np.int32)), a.zeros((count, 32, 2, 1), "int32")
    index = ca.SparseIndex(ones, zeros, zeros[..., 0], zeros)
    return backward(
        ca.sparse_attention, *a.qkv(count * 128), index, q_offsets=a.offsets(count, 128), invariant=True
    )


def rotary(a: Arrays, length: int) -> Callable[[], Any]:
    table = a.zeros((length, 64), "float32")
    return bound(ca.rotary, tuple(a.qkv(length)[:2]), table, table)


class Workload(NamedTuple):
    prepare: Callable[[Arrays, int], Callable[[], Any]]
    size: int
    power: int = 1  # of the size, in the work; memory is linear in all


WORKLOADS = {
    "prefill, tokens": Workload(lambda a, n: bound(ca.attention, *a.qkv(1, n), causal=True), 8192, 2),
    "window, tokens": Workload(lambda a, n: bound(ca.attention, *a.qkv(1, n), window=(1024, 0)), 32768),
    "ragged, sequences": Workload(
        lambda a, n: bound(ca.varlen_attention, *a.qkv(n * 64), a.offsets(n, 64), causal=True), 512
    ),
    "backward, tokens": Workload(lambda a, n: backward(ca.attention, *a.qkv(1, n), causal=True), 8192, 2),
    "ragged backward, sequences": Workload(
        lambda a, n: backward(ca.varlen_attention, *a.qkv(n * 64), a.offsets(n, 64), causal=True), 512
    ),
    "decode, keys": Workload(lambda a, n: decode(a, 1, n), 131072),
    "decode, sequences": Workload(lambda a, n: decode(a, n, 1024), 256),
    "mixed, sequences": Workload(mixed, 64),
    "append, sequences": Workload(append, 8192),
    "sparse, tokens": Workload(sparse, 32768),
    "sparse backward, sequences": Workload(repeatable_sparse_backward, 256),
    "estimate, tokens": Workload(
        lambda a, n: bound(ca.vertical_slash_index, *a.qkv(1, n)[:2], verticals=1000, slashes=1000), 131072
    ),
    "merge, states": Workload(
        lambda a, n: bound(ca.merge_states, a.half(n, 2048, 32, 128), a.zeros((n, 2048, 32), "float32")), 16
    ),
    "rotary, tokens": Workload(rotary, 32768),
    "swiglu, tokens": Workload(lambda a, n: bound(ca.swiglu, a.half(n, 14336), a.half(n, 14336)), 8192),
    "rms_norm backward, tokens": Workload(
        lambda a, n: backward(ca.rms_norm, a.half(n, 4096), a.half(4096)), 32768
    ),
}


def milliseconds(call: Callable[[], Any]) -> float:
    cuda, least = import_cupy().cuda, math.inf
    start, end = cuda.Event(), cuda.Event()
    for _ in range(4):
        start.record(), call(), end.record(), end.synchronize()
        least = min(least, cuda.get_elapsed_time(start, end))
    return least


def main() -> None:
    cupy, worst = import_cupy(), 0.0
    arrays = Arrays(cupy.zeros, cupy.asarray)
    for name, (prepare, size, power) in WORKLOADS.items():
        small, large = (milliseconds(prepare(arrays, n)) for n in (size, FACTOR * size))
        cupy.get_default_memory_pool().free_all_blocks()
        ratio = large / small / FACTOR**power
        worst = max(worst, ratio)
        print(f"{name:28} {size:7} {small:8.3f} ms, x{FACTOR}: {large:8.3f} ms, {ratio:.2f} per unit of work")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
