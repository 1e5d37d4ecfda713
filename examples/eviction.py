"""Shrink a paged cache to the keys that get the most attention, and plot which ones were kept.

The data is made up, with a few keys in each head that all queries favour, as they do in real models. It needs
matplotlib. With no GPU, it runs on NumPy.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import cupyattn as ca

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

Array = Any  # of CuPy or NumPy
LENGTHS, HEADS, KV_HEADS, DIM, PAGE = (2048, 1500), 8, 2, 128, 16
BUDGET = 256  # tokens that a sequence keeps
RECENT = 32  # of those, the newest, whose queries judge the older keys


def choose(mass: Array, kv_lens: Array) -> Array:
    """The positions to keep, (batch, kv_heads, BUDGET), in order. Each sequence must have that many."""
    age = kv_lens[:, None, None] - 1 - xp.arange(mass.shape[-1])
    worth = xp.where(age < 0, -np.inf, xp.where(age < RECENT, np.inf, mass))
    return xp.sort(xp.argsort(worth, axis=-1)[..., -BUDGET:], axis=-1)


def evict(k_cache: Array, v_cache: Array, page_table: Array, kept: Array) -> tuple[Array, Array]:
    """Moves the kept tokens to each sequence's first pages, and gives the new table and lengths.

    Keys are cached after their rotation, so they may move. Later tokens still rotate by their true positions.
    """
    positions = kept.swapaxes(1, 2)
    pages = page_table[xp.arange(len(kept))[:, None, None], positions // PAGE]
    k, v = (cache[pages, positions % PAGE, xp.arange(KV_HEADS)] for cache in (k_cache, v_cache))
    page_table, kv_lens = page_table[:, : BUDGET // PAGE], xp.full(len(kept), BUDGET, np.int32)
    ca.append_kv(k_cache, v_cache, k, v, page_table, kv_lens)
    return page_table, kv_lens


def made_up() -> tuple[Array, Array, Array, Array]:
    """The recent queries and one more, the two caches, and their shuffled table."""
    random, pages = np.random.default_rng(0), max(LENGTHS) // PAGE
    table = random.permutation(len(LENGTHS) * pages).astype(np.int32).reshape(-1, pages)
    q = random.standard_normal((len(LENGTHS), RECENT + 1, HEADS, DIM))
    k_cache, v_cache = random.standard_normal((2, table.size, PAGE, KV_HEADS, DIM))
    q[..., 0] = 8
    for b, head in np.ndindex(len(LENGTHS), KV_HEADS):
        passages = random.integers(LENGTHS[b] - 30, size=(5, 1)) + np.arange(30)
        favoured = np.append(passages, range(4))
        k_cache[table[b, favoured // PAGE], favoured % PAGE, head, 0] += 8
    q, k_cache, v_cache = (xp.asarray(x.astype(np.float16)) for x in (q, k_cache, v_cache))
    return q, k_cache, v_cache, xp.asarray(table)


def plot(mass: np.ndarray, kept: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    rows = figure.subplots(len(LENGTHS) * KV_HEADS, sharex=True, sharey=True)
    for axes, (b, head) in zip(rows, np.ndindex(len(LENGTHS), KV_HEADS), strict=True):
        own, chosen = mass[b, head, : LENGTHS[b]], kept[b, head]
        axes.semilogy(own, ".", color="0.7", markersize=2, label="evicted")
        axes.semilogy(chosen, own[chosen], ".", color="tab:red", markersize=3, label="kept")
        axes.set_title(f"Sequence {b}, KV head {head}", loc="left", fontsize="medium")
    rows[-1].set_xlabel("Position")
    rows[-1].legend(loc="center right", markerscale=3)
    figure.supylabel("key_mass", fontsize="medium")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default=Path("eviction.png"), help="%(default)s by default")
    args = parser.parse_args()
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent} for --plot")
    q, k_cache, v_cache, page_table = made_up()
    recent, upcoming, kv_lens = q[:, :-1], q[:, -1:], xp.asarray(LENGTHS, np.int32)
    whole = ca.paged_attention(upcoming, k_cache, v_cache, page_table, kv_lens).astype(np.float32)
    newest = ca.paged_attention(upcoming, k_cache, v_cache, page_table, kv_lens, window=(BUDGET - 1, 0))

    mass = ca.key_mass(recent, k_cache, page_table=page_table, kv_lens=kv_lens, causal=True)
    mass = mass.reshape(len(LENGTHS), KV_HEADS, HEADS // KV_HEADS, -1).sum(axis=2)  # a group shares its keys
    kept = choose(mass, kv_lens)
    page_table, kv_lens = evict(k_cache, v_cache, page_table, kept)
    heaviest = ca.paged_attention(upcoming, k_cache, v_cache, page_table, kv_lens)

    used = sum(-(-length // PAGE) for length in LENGTHS)
    print(f"Freed {used - page_table.size} of {used} pages, on {'NumPy' if xp is np else 'the GPU'}.")
    for name, out in (("heaviest", heaviest), ("newest", newest)):
        error = float(((out - whole) ** 2).sum() / (whole**2).sum()) ** 0.5
        print(f"With the {BUDGET} {name} keys, the next query's output is off by {error:.1%}.")
    mass, kept = (x if xp is np else x.get() for x in (mass, kept))
    plot(mass, kept, args.plot)
    print(f"The plot is in {args.plot}.")


if __name__ == "__main__":
    main()
