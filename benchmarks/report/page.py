"""The generated parts of the README and the pages. Each stands between two markers, on lines of their own::

    <!-- figures: summary -->
    <!-- end -->

The first names one of `PARTS`, or else groups by their titles, with semicolons between them.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterable

from benchmarks.harness.installed import BUILDS

from .records import OURS, Json, card, figure, is_lost, share_of, short_name
from .subjects import RACES, SUBJECTS, YARDSTICKS, contender

ROWS_PAGE = "measurements.md"
PLOTS = {  # by group: the file's stem, and what it shows
    "prefill": ("prefill", "Prefill TFLOP/s by length and head dim, beside the peers"),
    "decode": ("decode", "Decode bandwidth, beside the peers and the floor"),
    "serving: chunks": ("chunks", "The ratio for each number of queries and of keys"),
    "accuracy": ("accuracy", "Error against float64, beside FlashAttention-3"),
    "first-call": ("first-call", "Time to the first result"),
}
_START = "<!-- figures:"
_MARKED = re.compile(rf"^({_START} *(.+?) *-->)\n(?:(?!{_START}).*\n)*?(<!-- end -->)$", re.MULTILINE)
_FULL_ROUNDS = 3  # as in harness/timing.py, which needs torch
_UNITS = {"us": "µs"}
_VERSIONS = {"cupyattn": "cupyattn", "cupy": "CuPy", "nvrtc": "NVRTC", "torch": "torch", "cudnn": "cuDNN"}
_VERSIONS |= {package: f"`{package}`" for builds in BUILDS.values() for package in builds.values()}


def rewrite(text: str, record: Json) -> str:
    def fill(match: re.Match[str]) -> str:
        part = PARTS.get(match[2])
        contents = part(record) if part else table(record, [t.strip() for t in match[2].split(";")])
        return f"{match[1]}\n\n{contents}\n\n{match[3]}"

    rewritten, count = _MARKED.subn(fill, text)
    if not count or count != text.count(_START):
        raise ValueError(f"The page needs each table between `{_START} GROUP -->` and `<!-- end -->`.")
    return rewritten


def headline(record: Json) -> str:
    chosen = [title for title, subject in RACES.items() if subject.headline]
    lines = [
        [RACES[title].work, _against(group), _ratio(group["mean"]), _losses(group), _source(record, title)]
        for title in chosen
        if (group := record["groups"].get(title)) and group["rated"]
    ]
    return _markdown(["Work", "Against", "Ratio:", "Rows we lose", "Card, commit"], lines)


def summary(record: Json) -> str:
    lines = [
        [_link(title), _against(group), _ratio(group["mean"]), _losses(group), _source(record, title)]
        for title, group in _measured(record, RACES)
    ]
    return _markdown(["Work", "Against", "Ratio:", "Rows we lose", "Card, commit"], lines)


def yardsticks(record: Json) -> str:
    lines = [
        [_link(title), _against(group), _ratio(group["mean"]), _ratio(group["worst"]), _source(record, title)]
        for title, group in _measured(record, YARDSTICKS)
    ]
    return _markdown(["Work", "Against", "Ratio:", "Worst row:", "Card, commit"], lines)


def unmeasured(record: Json) -> str:
    titles = SUBJECTS.keys() - record["groups"].keys()
    if not titles:
        return "Every group has figures."
    return f"[{len(titles)} of the {len(SUBJECTS)} groups]({ROWS_PAGE}#not-measured) have no figures yet."


def pictures(record: Json) -> str:
    shown = [plot for title, plot in PLOTS.items() if title in record["groups"]]
    return "\n\n".join(f"![{caption}](plots/{stem}.png)" for stem, caption in shown)


def machine(record: Json) -> str:
    """Of the runs that a row still comes from."""
    sources: dict[tuple[str, str], list[Json]] = {}
    for index in sorted({row["run"] for group in record["groups"].values() for row in group["rows"]}):
        run = record["runs"][index]
        sources.setdefault((run["machine"]["card"], run["commit"]), []).append(run)
    lines = []
    for (name, commit), runs in sources.items():
        versions = _unique(
            f"{label} {version}"
            for package, label in _VERSIONS.items()
            for run in runs
            if (version := run["machine"].get(package, "missing")) != "missing"
        )
        lines.append([name, commit, ", ".join(_unique(run["date"] for run in runs)), ", ".join(versions)])
    return _markdown(["Card", "Commit", "Date", "With"], lines)


def every_row(record: Json) -> str:
    parts = []
    for title, group in _measured(record, SUBJECTS):
        subject = SUBJECTS[title]
        words = [f"{subject.work} ({_source(record, title)}).", subject.note, *_absent(group)]
        words += ["Timed with `--quick`."] * _was_quick(record, group)
        text = textwrap.fill(" ".join(filter(None, words)), 120, break_on_hyphens=False)
        parts += [f"## {title}", text, table(record, [title])]
    if lines := [[f"`{title}`", s.work] for title, s in SUBJECTS.items() if title not in record["groups"]]:
        parts += ["## Not measured", _markdown(["Group", "Work"], lines)]
    return "\n\n".join(parts)


PARTS: dict[str, Callable[[Json], str]] = {
    "headline": headline,
    "summary": summary,
    "yardsticks": yardsticks,
    "unmeasured": unmeasured,
    "plots": pictures,
    "machine": machine,
    "rows": every_row,
}


def table(record: Json, titles: list[str]) -> str:
    if missing := [title for title in titles if title not in record["groups"]]:
        raise ValueError(f"The page asks for {missing}, but the figures have {list(record['groups'])}.")
    if len({card(record, title) for title in titles}) > 1:
        raise ValueError(f"The page asks for one table of {titles}, but they come from different cards.")
    groups = [record["groups"][title] for title in titles]
    rows = [row for group in groups for row in group["rows"]]
    columns = {"Workload": [row["name"] for row in rows]}
    for name in _contenders(rows):
        heading = f"Ours, {_UNITS.get(rows[0]['unit'], rows[0]['unit'])}" if name == OURS else name
        columns[f"{heading}:"] = [_number(figure(row, name), "failed" * (name == OURS)) for row in rows]
    bold = "**" * (titles[0] in RACES)
    columns["Ratio:"] = [f"{bold * is_lost(row)}{_ratio(row['ratio'])}{bold * is_lost(row)}" for row in rows]
    if any("floor" in group["beside"] for group in groups):
        columns["Floor / ours:"] = [_ratio(share_of(row, "floor")) for row in rows]
    for note in _unique(note for row in rows for note in row["notes"]):
        columns[f"{note}:"] = [_number(row["notes"].get(note)) for row in rows]
    rates = [row["rate"].partition(" ") for row in rows]
    for unit in _unique(unit for _, _, unit in rates if unit):
        columns[f"{unit}:"] = [value * (own == unit) for value, _, own in rates]
    return _markdown(list(columns), zip(*columns.values(), strict=True))


def _measured(record: Json, titles: Iterable[str]) -> list[tuple[str, Json]]:
    return [(title, record["groups"][title]) for title in titles if title in record["groups"]]


def _link(title: str) -> str:
    return f"[{SUBJECTS[title].work}]({ROWS_PAGE}#{title.replace(':', '').replace(' ', '-')})"


def _source(record: Json, title: str) -> str:
    group = record["groups"][title]
    commits = _unique(record["runs"][row["run"]]["commit"] for row in group["rows"])
    part = f"; {group['rated']} of {group['size']} rows rated" * (group["rated"] < group["size"])
    return f"{short_name(card(record, title))}, {' and '.join(commits)}{part}"


def _was_quick(record: Json, group: Json) -> bool:
    methods = [record["runs"][row["run"]]["method"] for row in group["rows"] if row["unit"] == "us"]
    return any(method["rounds"] < _FULL_ROUNDS for method in methods)


def _against(group: Json) -> str:
    peers = (name for name in _contenders(group["rows"])[1:] if name not in group["beside"])
    return ", ".join(_unique(map(contender, peers))) or "no peer ran"


def _losses(group: Json) -> str:
    """A row on which we fail has no ratio, but is lost."""
    rows = group["rows"]
    lost = [row for row in rows if is_lost(row)]
    failed = sum(not figure(row) for row in rows)
    text = f"{len(lost) + failed} of {group['rated'] + failed}" + f"; {failed} failed" * bool(failed)
    if lost:
        worst = min(lost, key=lambda row: row["ratio"])
        text += f"; worst {_ratio(worst['ratio'])}, at {worst['name']}"
    return text


def _absent(group: Json) -> list[str]:
    """Sentences that name the peers which were to be raced, but gave no figure."""
    gaps = [
        (name, result)
        for row in group["rows"]
        for name, result in row["results"].items()
        if name != OURS and isinstance(result, str)
    ]
    return [
        f"{words}: {', '.join(names)}."
        for start, words in (
            ("missing", "Not installed"),
            ("failed", "Failed or refused, where a cell is empty"),
        )
        if (names := _unique(name for name, result in gaps if result.startswith(start)))
    ]


def _contenders(rows: list[Json]) -> list[str]:
    """Ours, then those with a figure in any row."""
    return _unique([OURS, *(name for row in rows for name in row["results"] if figure(row, name))])


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _number(value: float | None, absent: str = "") -> str:
    return absent if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"


def _ratio(value: float | None) -> str:
    return f"{value:.2f}" if value else ""


def _markdown(headings: list[str], lines: Iterable[Iterable[str]]) -> str:
    """A heading that ends in a colon is that of numbers, which are set to the right."""
    rule = "|" + "".join("--:|" if heading.endswith(":") else "---|" for heading in headings)
    head, *body = (f"| {' | '.join(cells)} |" for cells in ([h.removesuffix(":") for h in headings], *lines))
    return "\n".join([head, rule, *body])
