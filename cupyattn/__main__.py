"""`python -m cupyattn`: what is installed, and a checked, timed run of each primitive."""

from __future__ import annotations

import itertools
import math
import platform
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import cupyattn as ca

from .core.arrays import Array
from .core.environment import explained, import_cupy
from .jit.target import find_target

TOLERANCE = 0.02  # of a row's norm; rounding to bfloat16 costs about 0.002


class Machine:
    """Makes data of a size that suits the GPU, or NumPy if there is none. It needs no cuRAND or cuBLAS."""

    def __init__(self, xp: Any) -> None:
        self.xp, self.on_gpu = xp, xp is not np
        self.tokens, self.batch = (8192, 32) if self.on_gpu else (256, 4)
        self.heads, self.kv_heads, self.dim = (32, 8, 128) if self.on_gpu else (4, 2, 64)
        self.random = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = ml_dtypes.bfloat16) -> Array:
        """Repeats a million numbers: a prime count, so that rows do not repeat."""
        pool = self.random.standard_normal(min(1_000_003, math.prod(shape)), np.float32).astype(dtype)
        bits = self.xp.asarray(pool.view(f"i{pool.itemsize}"))
        return self.xp.resize(bits, shape).view(dtype)

    def qkv(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[Array, Array, Array]:
        kv_shape = (*keys, self.kv_heads, self.dim)
        return self.normal(*queries, self.heads, self.dim), self.normal(*kv_shape), self.normal(*kv_shape)

    def indices(self, values: Any) -> Array:
        return self.xp.asarray(values, dtype=np.int32)

    def shuffled_table(self, rows: int, columns: int) -> Array:
        return self.indices(self.random.permutation(rows * columns).reshape(rows, columns))

    def seconds(self, call: Callable[[], Any]) -> float:
        """For one warm call."""
        repeats = 30 if self.on_gpu else 1
        wait = self.xp.cuda.runtime.deviceSynchronize if self.on_gpu else lambda: None
        for _ in range(2):  # the first round brings the clock up
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
        return (time.perf_counter() - start) / repeats


class Trial(NamedTuple):
    shapes: str
    call: Callable[[], Any]
    sample: Callable[[Any], Array]  # some rows of the call's result
    expected: np.ndarray  # those rows, by the plain formula in float64
    work: float
    unit: str  # of the work: "FLOP" or "B"


def exact(array: Array) -> np.ndarray:
    return (array if isinstance(array, np.ndarray) else array.get()).astype(np.float64)


def plain_attention(q: Array, k: Array, v: Array, visible: Any = True) -> np.ndarray:
    """For one head: each array is ``(rows, dim)``."""
    scores = np.where(visible, exact(q) @ exact(k).T / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights @ exact(v) / weights.sum(-1, keepdims=True)


def causal_rows(q: Array, k: Array, v: Array, rows: slice, listed: Any = True) -> np.ndarray:
    positions = np.arange(len(q))
    return plain_attention(q[rows, -1], k[:, -1], v[:, -1], (positions <= positions[rows, None]) & listed)


def attention(m: Machine) -> Trial:
    q, k, v = m.qkv((m.tokens,), (m.tokens,))
    rows = slice(None, None, m.tokens // 16 + 1)
    return Trial(
        f"{m.tokens} tokens, causal",
        lambda: ca.attention(q, k, v, causal=True),
        lambda out: out[rows, -1],
        causal_rows(q, k, v, rows),
        2 * q.size * (m.tokens + 1),
        "FLOP",
    )


def varlen_attention(m: Machine) -> Trial:
    lengths = [m.tokens, 37, m.tokens // 4 + 1, m.tokens // 2 - 3]
    starts = [0, *itertools.accumulate(lengths)]
    (q, k, v), offsets = m.qkv((starts[-1],), (starts[-1],)), m.indices(starts)
    last, rows = slice(starts[-2], None), slice(None, None, m.tokens // 32 + 1)
    return Trial(
        f"{' + '.join(map(str, lengths))} tokens, causal",
        lambda: ca.varlen_attention(q, k, v, offsets, causal=True),
        lambda out: out[last][rows, -1],
        causal_rows(q[last], k[last], v[last], rows),
        2 * m.heads * m.dim * sum(n * (n + 1) for n in lengths),
        "FLOP",
    )


def sparse_attention(m: Machine) -> Trial:
    q, k, v = m.qkv((1, m.tokens), (1, m.tokens))
    groups = m.tokens // 64
    blocks = np.tril(m.random.random((1, m.heads, groups, groups)) < 0.2) | np.eye(groups, dtype=bool)
    index = ca.block_mask_to_index(m.xp.asarray(blocks))
    rows = slice(None, None, m.tokens // 16 + 1)
    return Trial(
        f"{m.tokens} tokens, causal, a fifth of the blocks",
        lambda: ca.sparse_attention(q, k, v, index, causal=True),
        lambda out: out[0, rows, -1],
        causal_rows(q[0], k[0], v[0], rows, blocks[0, -1].repeat(64, 0)[rows].repeat(64, 1)),
        m.dim * (4 * 64 * 64 * blocks.sum() - 2 * 63 * m.heads * m.tokens),
        "FLOP",
    )


def paged_attention(m: Machine) -> Trial:
    keys = m.tokens // 2
    table, lens = m.shuffled_table(m.batch, keys // 16), m.indices([keys] * m.batch)
    q, k, v = m.qkv((m.batch, 1), (table.size, 16))
    return Trial(
        f"decode, {m.batch} x {keys} keys, pages of 16",
        lambda: ca.paged_attention(q, k, v, table, lens),
        lambda out: out[-1, :, -1],
        plain_attention(q[-1, :, -1], *(cache[:, :, -1][table[-1]].reshape(keys, -1) for cache in (k, v))),
        2 * k.nbytes,
        "B",
    )


def token_attention(m: Machine) -> Trial:
    keys = m.tokens // 2
    table, lens = m.shuffled_table(m.batch, keys), m.indices([keys] * m.batch)
    q, k, v = m.qkv((m.batch,), (table.size,))
    return Trial(
        f"decode, {m.batch} x {keys} scattered keys",
        lambda: ca.token_attention(q, k, v, table, lens),
        lambda out: out[-1:, -1],
        plain_attention(q[-1:, -1], k[:, -1][table[-1]], v[:, -1][table[-1]]),
        2 * k.nbytes,
        "B",
    )


def append_kv(m: Machine) -> Trial:
    table, lens = m.shuffled_table(4, m.tokens // 16), m.indices([m.tokens] * 4)
    new = m.normal(2, 4, m.tokens, m.kv_heads, m.dim)
    caches = m.xp.zeros((2, table.size, 16, m.kv_heads, m.dim), new.dtype)
    return Trial(
        f"4 x {m.tokens} tokens, pages of 16",
        lambda: ca.append_kv(caches[0], caches[1], new[0], new[1], table, lens),
        lambda _: caches[:, int(table[-1, -1])],
        exact(new[:, -1, -16:]),
        2 * new.nbytes,
        "B",
    )


def merge_trial(m: Machine, parts: int, merge: Callable[[Array, Array], Any]) -> Trial:
    outs = m.normal(parts, m.tokens, m.heads, m.dim)
    lses = m.normal(parts, m.tokens, m.heads, dtype=np.float32)
    weights = np.exp(exact(lses[:, -4:]))[..., None]
    return Trial(
        f"{parts} states of {m.tokens} tokens",
        lambda: merge(outs, lses),
        lambda state: state[0][-4:],
        (weights * exact(outs[:, -4:])).sum(0) / weights.sum(0),
        (outs.nbytes + lses.nbytes) * (parts + 1) / parts,
        "B",
    )


def merge_state(m: Machine) -> Trial:
    return merge_trial(m, 2, lambda outs, lses: ca.merge_state(outs[0], lses[0], outs[1], lses[1]))


def merge_states(m: Machine) -> Trial:
    return merge_trial(m, 8, ca.merge_states)


def rotary(m: Machine) -> Trial:
    q, k, _ = m.qkv((2 * m.tokens,), (2 * m.tokens,))
    cos, sin = ca.rotary_table(len(q), m.dim, like=q)
    low, high = np.split(exact(k[-1]), 2, axis=-1)
    turned = (low + 1j * high) * np.exp(1j * (len(q) - 1) * 10000.0 ** (-np.arange(0, m.dim, 2) / m.dim))
    return Trial(
        f"q and k of {len(q)} tokens",
        lambda: ca.rotary((q, k), cos, sin),
        lambda pair: pair[1][-1],
        np.concatenate([turned.real, turned.imag], axis=-1),
        2 * (q.nbytes + k.nbytes + cos.nbytes),
        "B",
    )


def swiglu(m: Machine) -> Trial:
    gate, up = m.normal(2, m.tokens, 7 * m.heads * m.dim // 2)
    return Trial(
        f"{gate.shape}",
        lambda: ca.swiglu(gate, up),
        lambda out: out[-4:],
        exact(gate[-4:]) * exact(up[-4:]) / (1 + np.exp(-exact(gate[-4:]))),
        3 * gate.nbytes,
        "B",
    )


TRIALS = (
    attention, varlen_attention, sparse_attention, paged_attention, token_attention,
    append_kv, merge_state, merge_states, rotary, swiglu,
)  # fmt: skip


def find_machine() -> Machine:
    print(f"cupyattn {ca.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    try:
        cupy = import_cupy()
        with explained():
            card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
            driver, nvrtc = cupy.cuda.runtime.driverGetVersion(), cupy.cuda.nvrtc.getVersion()
            find_target(cupy.cuda.Device().id)  # refuses a card that is too old
    except (ImportError, RuntimeError) as error:
        print(f"No GPU is usable, so small shapes run on NumPy. The reason:\n  {error}")
        return Machine(np)
    print(
        f"{card['name'].decode()} (compute capability {card['major']}.{card['minor']}), "
        f"CuPy {cupy.__version__}, driver for CUDA {driver // 1000}.{driver % 1000 // 10}, "
        f"NVRTC {nvrtc[0]}.{nvrtc[1]}\nEach kernel is compiled at first use, then kept on disk."
    )
    return Machine(cupy)


def run_trial(machine: Machine, make: Callable[[Machine], Trial]) -> bool:
    """Print one line, and return whether the result is right."""
    trial = make(machine)
    difference = exact(trial.sample(trial.call())) - trial.expected
    error = (np.linalg.norm(difference, axis=-1) / np.linalg.norm(trial.expected, axis=-1)).max()
    right, seconds = bool(error <= TOLERANCE), machine.seconds(trial.call)
    prefix, scale = ("T", 1e12) if machine.on_gpu else ("G", 1e9)
    print(
        f"{make.__name__:17}{trial.shapes:44}{'ok' if right else 'WRONG':>5}  error {error:.4f}"
        f"{seconds * 1e3:9.3f} ms{trial.work / seconds / scale:8.2f} {prefix}{trial.unit}/s",
        flush=True,
    )
    return right


def main() -> int:
    machine = find_machine()
    print(f"\nbfloat16, {machine.heads} query heads and {machine.kv_heads} KV heads of {machine.dim}.")
    print("The error is that of the worst sampled row, relative to the plain formula in float64.\n")
    verdicts = [run_trial(machine, make) for make in TRIALS]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
