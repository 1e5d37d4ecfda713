"""A sparse index that the release pickled, and figures that its benchmarks saved, still open."""

import json
import pickle

import numpy as np
import pytest

import cupyattn as ca
from benchmarks.__main__ import main

from .files import FOLDER

FIGURES = FOLDER / "benchmarks.json"


def test_a_pickled_index_lists_the_same_keys():
    index = pickle.loads((FOLDER / "sparse_index.pickle").read_bytes())
    assert type(index) is ca.SparseIndex
    mask = np.kron(np.eye(2), np.ones((64, 64))).astype(bool)
    mask[:, [5, 70]] = True
    np.testing.assert_array_equal(index.to_mask(128, 128)[0, 0], mask)
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 128, 1, 4))
    np.testing.assert_allclose(ca.sparse_attention(q, k, v, index), ca.attention(q, k, v, mask=mask))


def rows(path):
    groups = json.loads(path.read_text())["groups"]
    return {(title, row["name"]): row["results"] for title, group in groups.items() for row in group["rows"]}


def test_saved_figures_merge(tmp_path):
    main(["merge", str(FIGURES), str(FIGURES), "--json", str(tmp_path / "merged.json")])
    assert rows(tmp_path / "merged.json") == rows(FIGURES)


def test_saved_figures_compare(tmp_path, capsys):
    record = json.loads(FIGURES.read_text())
    record["groups"]["prefill"]["rows"][0]["results"]["ours"] *= 2
    (tmp_path / "slower.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit, match="1"):
        main(["compare", str(FIGURES), str(tmp_path / "slower.json")])
    assert f"1 of {len(rows(FIGURES))} common rows lost" in capsys.readouterr().out


def test_saved_figures_are_drawn(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text((FOLDER / "performance.md").read_text())
    main(["draw", str(FIGURES), "--page", str(page)])
    assert "16 x 1024, 32/32, d 64" in page.read_text()
    assert (tmp_path / "plots" / "prefill.png").stat().st_size
