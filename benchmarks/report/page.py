"""The tables of the performance page. Each stands between two markers, on lines of their own::

    <!-- figures: prefill -->
    <!-- end -->

The first names groups by their titles, with semicolons between them, or else is `summary` or `machine`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from .records import OURS, Json, card, figure, share_of

_START = "<!-- figures:"
_MARKED = re.compile(rf"^({_START} *(.+?) *-->)\n(?:(?!{_START}).*\n)*?(<!-- end -->)$", re.MULTILINE)
_UNITS = {"us": "µs"}
_VERSIONS = {
    "cupy": "CuPy",
    "nvrtc": "NVRTC",
    "torch": "torch",
    "cudnn": "cuDNN",
    "fa3-fwd": "`fa3-fwd`",
    "flashinfer-python": "FlashInfer",
    "liger-kernel": "Liger",
}


def rewrite(text: str, record: Json) -> str:
    def fill(match: re.Match[str]) -> str:
        special = {"summary": summary, "machine": machine}.get(match[2])
        contents = special(record) if special else table(record, [t.strip() for t in match[2].split(";")])
        return f"{match[1]}\n\n{contents}\n\n{match[3]}"

    rewritten, count = _MARKED.subn(fill, text)
    if not count or count != text.count(_START):
        raise ValueError(f"The page needs each table between `{_START} GROUP -->` and `<!-- end -->`.")
    return rewritten


def machine(record: Json) -> str:
    """Of the runs that a row still comes from."""
    used = sorted({row["run"] for group in record["groups"].values() for row in group["rows"]})
    runs = [record["runs"][index] for index in used]
    versions = _unique(
        f"{label} {version}"
        for package, label in _VERSIONS.items()
        for run in runs
        if (version := run["machine"].get(package, "missing")) != "missing"
    )
    commits, dates = (" and ".join(_unique(run[key] for run in runs)) for key in ("commit", "date"))
    return f"Measured on one {card(record)} on {dates}, at commit {commits}, with\n{', '.join(versions)}."


def summary(record: Json) -> str:
    lines = []
    for title, group in record["groups"].items():
        peers = [name for name in _contenders(group["rows"])[1:] if name not in group["beside"]]
        count = f"{group['rated']}" + f" of {group['size']}" * (group["rated"] < group["size"])
        lines.append([title, ", ".join(peers), count, _ratio(group["mean"]), _ratio(group["worst"])])
    return _markdown(["Group", "Against", "Rows", "Geometric mean", "Worst row"], lines, text_columns=2)


def table(record: Json, titles: list[str]) -> str:
    if missing := [title for title in titles if title not in record["groups"]]:
        raise ValueError(f"The page asks for {missing}, but the figures have {list(record['groups'])}.")
    groups = [record["groups"][title] for title in titles]
    rows = [row for group in groups for row in group["rows"]]
    columns = {"Workload": [row["name"] for row in rows]}
    for name in _contenders(rows):
        heading = f"Ours, {_UNITS.get(rows[0]['unit'], rows[0]['unit'])}" if name == OURS else name
        columns[heading] = [_number(figure(row, name), "failed" * (name == OURS)) for row in rows]
    columns["Ratio"] = [_ratio(row["ratio"]) for row in rows]
    if any("floor" in group["beside"] for group in groups):
        columns["Floor / ours"] = [_ratio(share_of(row, "floor")) for row in rows]
    for note in _unique(note for row in rows for note in row["notes"]):
        columns[note] = [_number(row["notes"].get(note)) for row in rows]
    rates = [row["rate"].partition(" ") for row in rows]
    for unit in _unique(unit for _, _, unit in rates if unit):
        columns[unit] = [value * (own == unit) for value, _, own in rates]
    return _markdown(list(columns), zip(*columns.values(), strict=True))


def _contenders(rows: list[Json]) -> list[str]:
    """Ours, then those with a figure in any row."""
    return _unique([OURS, *(name for row in rows for name in row["results"] if figure(row, name))])


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _number(value: float | None, absent: str = "") -> str:
    return absent if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.1f}"


def _ratio(value: float | None) -> str:
    return f"{value:.2f}" if value else ""


def _markdown(headings: list[str], lines: Iterable[Iterable[str]], text_columns: int = 1) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(headings) - text_columns)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *lines))
    return "\n".join([head, rule, *body])
