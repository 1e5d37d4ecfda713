"""Draws the guide's picture of which keys each query sees, from attention's own results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import cupyattn as ca


def visible(function: Callable[..., Any], queries: int, keys: int, **options: Any) -> np.ndarray:
    """With the identity for values, a query's output is its weights."""
    q, k, v = np.zeros((1, queries, 1, 1)), np.zeros((1, keys, 1, 1)), np.eye(keys)[None, :, None]
    return function(q, k, v, **options)[0, :, 0] > 0


def patterns() -> dict[str, np.ndarray]:
    lines = ca.lines_to_index([[[40, 150, 300]]], [[[0, 352]]], 512, 512, causal=True)
    block = np.arange(8)
    blocks = ca.block_mask_to_index(((block == 0) | (block // 2 == block[:, None] // 2))[None, None])
    return {
        "causal=True\n8 queries, 12 keys": visible(ca.attention, 8, 12, causal=True),
        "window=(3, 1)\n8 queries, 12 keys": visible(ca.attention, 8, 12, window=(3, 1)),
        "lines_to_index, causal\n3 verticals, slashes 0 and 352": visible(
            ca.sparse_attention, 512, 512, index=lines, causal=True
        ),
        "block_mask_to_index\n8 by 8 blocks": visible(ca.sparse_attention, 512, 512, index=blocks),
    }


def main() -> None:
    picture = Figure((11, 3.3), layout="constrained")
    for axes, (title, seen) in zip(picture.subplots(1, 4), patterns().items(), strict=True):
        queries, keys = seen.shape
        colours = ListedColormap(["#eeeeee", "#0072b2"])
        axes.imshow(
            seen, cmap=colours, aspect="auto", interpolation="antialiased", interpolation_stage="rgba"
        )
        own = np.arange(queries), keys - queries + np.arange(queries)
        if small := keys < 64:
            axes.plot(*own[::-1], "o", color="white", markersize=4)
            axes.hlines(np.arange(queries) - 0.5, -0.5, keys - 0.5, "white")
            axes.vlines(np.arange(keys) - 0.5, -0.5, queries - 0.5, "white")
        step = 2 if small else 128
        axes.set(xticks=range(0, keys, step), yticks=range(0, queries, step), xlabel="key", frame_on=False)
        axes.set_title(title, fontsize=10)
    picture.axes[0].set_ylabel("query")
    picture.supxlabel("Blue keys are visible. A dot marks the query's own position.", fontsize=10)
    picture.savefig(Path(__file__).with_name("patterns.png"), dpi=130)


if __name__ == "__main__":
    main()
