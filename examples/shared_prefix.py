"""Decode for many sequences that share a long prompt: attend to the prompt once, then merge states.

Plain paged decode reads the prompt's keys once for each sequence. Treating the batch's queries as one
sequence reads them once in all. With no GPU, this runs small shapes on NumPy.
"""

from __future__ import annotations

import time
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

BATCH, PREFIX, SUFFIX = (64, 16384, 256) if ON_GPU else (16, 1024, 32)  # SUFFIX is the longest
HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16


def shared_prefix_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    prefix_table: Any,
    prefix_len: Any,
    suffix_table: Any,
    suffix_lens: Any,
) -> Any:
    """`q` is (batch, 1, heads, dim). The prefix has a table of one row; each suffix has its own."""
    queries = q.swapaxes(0, 1)  # one sequence of `batch` queries, none of which is masked
    out, lse = ca.paged_attention(queries, k_cache, v_cache, prefix_table, prefix_len, return_lse=True)
    own = ca.paged_attention(q, k_cache, v_cache, suffix_table, suffix_lens, return_lse=True)
    return ca.merge_state(out.swapaxes(0, 1), lse.swapaxes(0, 1), *own, out=own)[0]


def microseconds(call: Callable[[], Any]) -> float:
    repeats = 50 if ON_GPU else 1
    wait = xp.cuda.runtime.deviceSynchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats * 1e6


def main() -> None:
    random = np.random.default_rng(0)
    pages = xp.asarray(random.permutation((PREFIX + BATCH * SUFFIX) // PAGE), dtype=np.int32)
    cache_shape = (len(pages), PAGE, KV_HEADS, DIM)
    q, k_cache, v_cache = (
        xp.asarray(random.standard_normal(shape, np.float32)).astype(np.float16)
        for shape in ((BATCH, 1, HEADS, DIM), cache_shape, cache_shape)
    )
    prefix_table, suffix_table = pages[None, : PREFIX // PAGE], pages[PREFIX // PAGE :].reshape(BATCH, -1)
    prefix_len = xp.asarray([PREFIX], dtype=np.int32)
    suffix_lens = xp.asarray(random.integers(1, SUFFIX, BATCH, endpoint=True), dtype=np.int32)
    whole_table, whole_lens = xp.hstack([prefix_table.repeat(BATCH, 0), suffix_table]), PREFIX + suffix_lens

    def plain() -> Any:
        return ca.paged_attention(q, k_cache, v_cache, whole_table, whole_lens)

    def shared() -> Any:
        return shared_prefix_attention(
            q, k_cache, v_cache, prefix_table, prefix_len, suffix_table, suffix_lens
        )

    expected = plain()
    difference = float(abs(shared() - expected).max()) / float(abs(expected).max())
    if not difference < 5e-3:
        raise SystemExit(f"The two results differ by {difference:.1e} of the largest value.")
    plain_us, shared_us = microseconds(plain), microseconds(shared)
    print(
        f"{BATCH} sequences share {PREFIX} tokens, on {'the GPU' if ON_GPU else 'NumPy, as there is no GPU'}."
    )
    print(f"The results agree, to {difference:.1e} of the largest value.")
    print(f"Plain decode takes {plain_us:.0f} us, and sharing the prefix {shared_us:.0f} us.")
    print(f"The speed-up is {plain_us / shared_us:.1f}.")


if __name__ == "__main__":
    main()
