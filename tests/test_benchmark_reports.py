"""The benchmark's files of figures: saving, merging and comparing them, and drawing the page."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks.__main__ as commands
from benchmarks.__main__ import main
from benchmarks.harness import installed, timing
from benchmarks.harness.workload import OURS
from benchmarks.report import page, plots, records, report, subjects
from benchmarks.workloads import groups


def test_the_report_rates_against_the_best_peer_and_saves_every_row(tmp_path, capsys):
    [group] = [group for group in groups.GROUPS if group.title == "decode"]
    path = tmp_path / "results.json"
    results = report.Report(path, {"card": "X"}, "abc", timing.QUICK)
    results.add(group, group.rows[0], {OURS: 10.0, "a": 30.0, "b": 20.0, "c": "missing: c", "floor": 5.0}, {})
    assert json.loads(path.read_text())["groups"]["decode"]["rows"][0]["ratio"] == 2.0
    results.add(group, group.rows[1], {OURS: 10.0, "a": 9.0}, {})
    assert not results.ours_failed
    results.add(group, group.rows[2], {OURS: "failed: why", "a": 9.0}, {})
    results.close(group)
    saved = json.loads(path.read_text())
    assert results.ours_failed and saved["runs"][0]["machine"] == {"card": "X"}
    assert saved["groups"]["decode"]["mean"] == pytest.approx(math.sqrt(2 * 0.9))
    printed = capsys.readouterr().out
    assert "c [missing: c], floor 5.0 (0.50)" in printed
    assert "2 of 10 rows rated, mean 1.342 (meets 1.00), worst 0.900 (MISSES 0.95)" in printed
    assert "256 MiB" not in printed
    results.add(group, groups.find("decode", "16 x 4096"), {OURS: 10.0, "a": 9.0, "floor": 8.0}, {})
    results.close(group)
    assert "against the floor from 256 MiB 0.800 (MISSES 0.90)" in capsys.readouterr().out


def saved_run(path, titles, time=10.0, card="X", rows=slice(None)):
    """A file in which ours takes `time` on each row, and the first peer 20."""
    results = report.Report(None, {"card": card, "torch": "2.0"}, path.stem, timing.QUICK)
    for group in groups.GROUPS:
        for work in group.rows[rows] if group.title in titles else ():
            figures = {OURS: time, group.peers[0]: 20.0, "absent": "missing: absent"}
            results.add(group, work, figures | dict.fromkeys(group.beside, 5.0), {})
    records.save(results.record, path)
    return str(path)


def test_partial_runs_merge_in_order_and_the_last_figure_counts(tmp_path):
    merged = tmp_path / "all.json"
    first = saved_run(tmp_path / "a.json", ["caches", "replay"], rows=slice(1, None))
    second = saved_run(tmp_path / "b.json", ["replay", "paged"], time=40.0, rows=slice(2))
    main(["merge", first, second, "--json", str(merged)])
    record = records.load(merged)
    assert list(record["groups"]) == ["paged", "replay", "caches"]
    replay = record["groups"]["replay"]
    assert [row["name"] for row in replay["rows"]] == [work.name for work in groups.REPLAY]
    assert [record["runs"][row["run"]]["commit"] for row in replay["rows"]] == ["b", "b", "a"]
    assert (replay["mean"], replay["worst"]) == (pytest.approx(0.5 ** (1 / 3)), 0.5)


def test_a_group_keeps_the_rows_of_one_card(tmp_path):
    first = saved_run(tmp_path / "a.json", ["paged", "decode"], card="NVIDIA H200")
    second = saved_run(tmp_path / "b.json", ["decode"], 40.0, "NVIDIA H100 80GB HBM3", rows=slice(1))
    record = records.merge([records.load(Path(path)) for path in (first, second)])
    paged, decode = page.headline(record).splitlines()[2:]
    assert paged.endswith("| FlashAttention-3 | 2.00 | 0 of 2 | H200, a |")
    assert f"| 0.50 | 1 of 1; worst 0.50, at {groups.DECODE[0].name} | H100, b; 1 of 10 rows rated" in decode
    assert "| NVIDIA H200 | a |" in page.machine(record) and "HBM3 | b |" in page.machine(record)
    with pytest.raises(ValueError, match="different cards"):
        page.table(record, ["paged", "decode"])
    pairs = records.common_rows(records.load(Path(first)), record)
    assert [pair.same_card for pair in pairs] == [True, True, False]


def test_a_whole_group_replaces_rows_that_it_no_longer_has(tmp_path):
    old, new = (records.load(Path(saved_run(tmp_path / f"{name}.json", ["paged"]))) for name in "ab")
    old["groups"]["paged"]["rows"][0]["name"] = "since renamed"
    assert records.merge([old, new])["groups"]["paged"]["rated"] == 2


def test_a_run_goes_with_its_last_row(tmp_path):
    titles = {"a": ["paged"], "b": ["decode"], "c": ["paged"]}
    record = records.merge([records.load(Path(saved_run(tmp_path / f"{x}.json", titles[x]))) for x in titles])
    assert [run["commit"] for run in record["runs"]] == ["b", "c"]
    assert [record["groups"][title]["rows"][0]["run"] for title in ("decode", "paged")] == [0, 1]


def test_a_new_peer_on_another_card_is_no_loss_of_speed(tmp_path):
    old, new = (records.load(Path(saved_run(tmp_path / f"{x}.json", ["paged"], card=x))) for x in "XY")
    for row in new["groups"]["paged"]["rows"]:
        row["results"]["FA4"], row["ratio"] = 5.0, 0.5
    assert not records.slower_rows(records.common_rows(old, new), 0.03)


@pytest.mark.parametrize(
    ("time", "card", "line"),
    [
        (9.0, "X", None),
        (10.2, "X", None),
        (11.0, "X", "+10.0%: 10.0 to 11.0 us, ratio 2.000 to 1.818"),
        (11.0, "Y", "judged by their ratios"),
        ("failed: why", "X", "pages of 16 | failed: why"),
    ],
)
def test_compare_lists_the_rows_that_got_slower(tmp_path, capsys, time, card, line):
    old = saved_run(tmp_path / "old.json", ["paged"])
    new = saved_run(tmp_path / "new.json", ["paged", "mixed"], time, card, rows=slice(1))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1") if line else contextlib.nullcontext():
        main(["compare", old, new])
    printed = capsys.readouterr().out
    assert f"{int(bool(line))} of 1 common rows lost over 3%" in printed and (line or "") in printed


def test_the_page_changes_only_between_its_markers(tmp_path):
    saved_run(tmp_path / "a.json", ["decode"], rows=slice(5, 6))
    record = records.load(tmp_path / "a.json")
    text = "".join(
        f"{x}?\n<!-- figures: {x} -->\nstale\n<!-- end -->\n" for x in ("machine", "summary", "decode")
    )
    rewritten = page.rewrite(text, record)
    assert "stale" not in rewritten and rewritten.count("?") == 3
    assert page.rewrite(rewritten, record) == rewritten
    assert "| torch 2.0 |" in rewritten
    assert "(measurements.md#decode) | cuDNN | 2.00 | 0 of 1 | X, a; 1 of 10 rows rated |" in rewritten
    assert "| Workload | Ours, µs | cuDNN | floor | Ratio | Floor / ours | TB/s |" in rewritten
    assert "| 64 x 4096, 32/8, d 128, pages of 16 | 10.0 | 20.0 | 5.0 | 2.00 | 0.50 | 107.48 |" in rewritten
    with pytest.raises(ValueError, match=r"asks for .*prefill"):
        page.rewrite(text.replace("decode", "decode; prefill"), record)
    with pytest.raises(ValueError, match="needs each table between"):
        page.rewrite(text.replace("<!-- end -->", "", 1), record)


def test_every_group_has_a_subject_and_a_section_with_or_without_figures(tmp_path):
    assert sorted(subjects.SUBJECTS) == sorted(group.title for group in groups.GROUPS)
    titles = set(subjects.SUBJECTS) - {"latent"}
    record = records.load(Path(saved_run(tmp_path / "a.json", titles, rows=slice(1))))
    text = page.every_row(record)
    assert set(re.findall("^## (.*)", text, re.MULTILINE)) == {*titles, "Not measured"}
    assert "Not installed: absent." in text and "| `latent` |" in text
    assert page.unmeasured(record).startswith("[1 of the")
    assert (page.summary(record) + page.yardsticks(record)).count("](") == len(titles)


def test_a_row_that_fails_is_lost(tmp_path):
    record = records.load(Path(saved_run(tmp_path / "a.json", ["paged"], time="failed: why")))
    assert "| 2 of 2; 2 failed | X, a; 0 of 2 rows rated |" in page.summary(record)


@pytest.mark.parametrize("path", commands.PAGES, ids=lambda path: path.name)
def test_the_pages_show_the_published_figures(path):
    text = path.read_text(encoding="utf-8")
    assert page.rewrite(text, records.load(commands.PUBLISHED)) == text, "run python -m benchmarks publish"


def test_publishing_refreshes_every_page_and_needs_no_torch(tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copytree(commands.ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "docs").mkdir()
    pages = [Path(shutil.copy(path, tmp_path / path.relative_to(commands.ROOT))) for path in commands.PAGES]
    published = Path(saved_run(tmp_path / "docs/results.json", ["paged"]))
    script = "import sys; sys.modules['torch'] = None; from benchmarks.__main__ import main; main()"
    arguments = ["publish", saved_run(tmp_path / "new.json", ["latent"], card="Y")]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    assert list(records.load(published)["groups"]) == ["paged", "latent"]
    assert [plot.name for plot in tmp_path.glob("docs/plots/*")] == ["summary.png"]
    for path in pages:
        text = path.read_text(encoding="utf-8")
        assert "X, results" in text and "Y, new" in text


def test_peers_are_found_by_their_modules_and_the_others_are_named(tmp_path, monkeypatch):
    builds = {
        "Copied": {"absent_peer": "absent-peer", "copied_peer.inner": "copied-peer"},
        "Lacking": {"copied_peer.other": "lacking-peer"},
        "Installed": {"numpy": "numpy"},
    }
    (tmp_path / "copied_peer/inner").mkdir(parents=True)
    (tmp_path / "copied_peer/inner/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "BUILDS", builds)
    assert installed.versions() == {
        "copied-peer": "(version unknown)",
        "lacking-peer": "missing",
        "numpy": sys.modules["numpy"].__version__,
    }
    assert installed.absences() == ["Not installed, so not raced: Lacking (pip install lacking-peer)"]
    loaded = timing.attempt({peer: lambda peer=peer: installed.load(peer).__name__ for peer in builds})
    assert list(loaded.values()) == ["copied_peer.inner", "missing: copied_peer.other", "numpy"]


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "a.json").write_text("[]")
    with pytest.raises(SystemExit, match=r"a\.json is not a file that"):
        main(["compare", *[str(tmp_path / "a.json")] * 2])


def test_the_heat_map_has_a_cell_for_each_chunk(tmp_path):
    rows = records.load(Path(saved_run(tmp_path / "a.json", ["serving: chunks"])))["groups"][
        "serving: chunks"
    ]["rows"]
    [axes] = plots.chunks(rows, "X").axes
    assert len({text.get_position() for text in axes.texts}) == len(groups.CHUNKS)
    assert [label.get_text() for label in axes.get_xticklabels()][::8] == ["1", "512"]
