"""Draws the pictures of functions.md, by running that page's own functions through attention."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import cupyattn as ca

PAGE = Path(__file__).with_name("functions.md")


def examples() -> dict[str, np.ndarray]:
    """For each block that a picture follows, the first head's scores: -inf for a hidden key."""
    text, found = PAGE.read_text(encoding="utf-8").replace("import cupy as cp", "import numpy as cp"), {}
    names: dict[str, Any] = {}
    np.random.seed(0)
    for code, picture in re.findall(r"```python\n(.*?)```\n\n(?:!\[[^]]*\]\((\S+)\))?", text, re.DOTALL):
        if "torch" not in code:
            exec(code, names)
        if picture:
            # With scores of zero and the identity for values, a query's output is its weights.
            q = np.zeros(names["q"].shape)
            v = np.eye(q.shape[1])[None, :, None].repeat(q.shape[2], axis=2)
            out, lse = ca.attention(q, q, v, **names["options"], return_lse=True)
            with np.errstate(divide="ignore"):
                found[picture] = np.log(out[0, :, 0]) + lse[0, :, :1]
    return found


def main() -> None:
    for path, scores in examples().items():
        picture = Figure((3.4, 2.8))
        axes, visible = picture.subplots(), np.isfinite(scores)
        if np.ptp(scores[visible]) < 1e-3:
            axes.imshow(visible, cmap=ListedColormap(["#eeeeee", "#0072b2"]), interpolation="nearest")
        else:
            axes.set_facecolor("#eeeeee")
            picture.colorbar(axes.imshow(scores, interpolation="nearest"), label="added to the score")
        ticks = range(0, len(scores), 64)
        axes.set(xticks=ticks, yticks=ticks, xlabel="kv_idx", ylabel="q_idx")
        (PAGE.parent / path).parent.mkdir(exist_ok=True)
        picture.savefig(PAGE.parent / path, dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main()
