"""Gaussian kernel regression on a million points in float64, as attention with a bias for each key.

Prints its time and memory beside those of the written-out formula. With no GPU, NumPy takes fewer points.
"""

from __future__ import annotations

import argparse
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import cupyattn as ca

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np
ON_GPU = xp is not np

Array = Any  # of CuPy or NumPy
BANDWIDTH = 0.02
PAIRS_AT_ONCE = 2**27 if ON_GPU else 2**23  # for the written-out formula, whose whole matrix would not fit


def regress(queries: Array, points: Array, values: Array, bandwidth: float) -> Array:
    """The mean of `values` around each query, weighted by exp(-|query - point|^2 / (2 bandwidth^2)).

    Expanded, the exponent is a product, a term for each point, and one for the query, which cancels.
    """
    centre = points.mean(axis=0)  # far from the origin, the terms would be large and lose digits
    q, k = (queries - centre) / bandwidth, (points - centre) / bandwidth
    return ca.attention(q, k, values, scale=1.0, bias=-0.5 * (k * k).sum(axis=1))


def written_out(queries: Array, points: Array, values: Array, bandwidth: float) -> Array:
    def part(some: Array) -> Array:
        squares = sum((a[:, None] - b) ** 2 for a, b in zip(some.T, points.T, strict=True))
        weights = xp.exp(squares * (-0.5 / bandwidth**2))
        sums = xp.stack([(weights * column).sum(axis=1) for column in values.T], axis=1)
        return sums / weights.sum(axis=1, keepdims=True)

    step = max(PAIRS_AT_ONCE // len(points), 1)
    return xp.concatenate([part(queries[start : start + step]) for start in range(0, len(queries), step)])


def measure(method: Callable[..., Array], *arguments: Any) -> tuple[Array, float, int]:
    """The result, the seconds that it took, and the most bytes that it held at once."""
    if not ON_GPU:
        tracemalloc.start()
        start, result = time.perf_counter(), method(*arguments)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result, seconds, peak
    pool = xp.cuda.MemoryPool()
    with xp.cuda.using_allocator(pool.malloc):
        method(*arguments)  # compiles the kernels, and fills the pool
        peak = pool.total_bytes()
        xp.cuda.runtime.deviceSynchronize()
        start, result = time.perf_counter(), method(*arguments).get()
        return result, time.perf_counter() - start, peak


def surface(places: np.ndarray) -> np.ndarray:
    return np.sin(6 * places[:, 0]) * np.cos(4 * places[:, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=1_000_000 if ON_GPU else 20_000)
    parser.add_argument("--queries", type=int, default=32_768 if ON_GPU else 1_024)
    args = parser.parse_args()
    if args.points < 100 or args.queries < 1:
        parser.error(f"--points is {args.points} and --queries {args.queries}; the least are 100 and 1.")
    random = np.random.default_rng(0)
    queries, points = random.random((args.queries, 2)), random.random((args.points, 2))
    noisy = surface(points) + 0.5 * random.standard_normal(args.points)
    values = np.stack([noisy, noisy**2], axis=1)  # the second column gives the variance, at no more cost
    arguments = *map(xp.asarray, (queries, points, values)), BANDWIDTH

    print(f"{args.points:,} points, {args.queries:,} queries, on {'the GPU' if ON_GPU else 'NumPy'}.")
    results = []
    for name, method in (("Attention", regress), ("Written out, in parts", written_out)):
        result, seconds, peak = measure(method, *arguments)
        print(f"{name}: {seconds:.3f} s and {peak / 1e6:,.0f} MB.", flush=True)
        results.append(result)
    print(f"In one piece, the weights alone would take {8e-9 * args.points * args.queries:,.1f} GB.")

    difference = abs(results[0] - results[1]).max()
    if not difference < 1e-10:
        raise SystemExit(f"The two results differ by {difference:.1e}.")
    mean, mean_square = results[0].T
    error = np.sqrt(np.mean((mean - surface(queries)) ** 2))
    noise = np.sqrt(np.mean(mean_square - mean**2))
    print(f"The results agree, to {difference:.1e}.")
    print(f"The fit is off by {error:.3f} RMS, and finds noise of {noise:.2f} where 0.50 was added.")


if __name__ == "__main__":
    main()
