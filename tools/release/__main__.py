"""Write the files that a release leaves with its users, and the record of its public names.

Run it in a checkout of the release. The tests in tests/released then hold every later version to them.
"""

from __future__ import annotations

import argparse
import json
import pickle
from pathlib import Path

import numpy as np

import cupyattn as ca

from . import commands, names, programs


def write_index(folder: Path) -> None:
    index = ca.lines_to_index(np.array([[[5, 70]]]), np.array([[[0]]]), 128, 128)
    (folder / "sparse_index.pickle").write_bytes(pickle.dumps(index))


def write_figures(folder: Path) -> None:
    """The published figures, cut to the first rows of each group, and the markers of the pages' tables."""
    record = json.loads(Path("docs/results.json").read_text(encoding="utf-8"))
    for group in record["groups"].values():
        del group["rows"][2:]
    (folder / "benchmarks.json").write_text(json.dumps(record) + "\n", encoding="utf-8")
    pages = (Path("docs", name).read_text(encoding="utf-8") for name in ("performance.md", "measurements.md"))
    lines = "".join(pages).splitlines(keepends=True)
    (folder / "performance.md").write_text(
        "".join(x for x in lines if x.startswith("<!--")), encoding="utf-8"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.release", description=__doc__)
    parser.add_argument("folder", type=Path, help="such as tests/released/0.1.0")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for write in (programs.write, names.write, names.write_homes, commands.write, write_index, write_figures):
        write(folder)


if __name__ == "__main__":
    main()
