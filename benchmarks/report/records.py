"""The JSON files of figures: their arithmetic, and joining and comparing them.

A record has `runs`, each with its machine, commit, date and method, and `groups` by title. A group has its
targets, its summary and its `rows`. A row's `results` are each contender's figure or why there is none, and
its `run` is an index into `runs`. Groups and rows are kept in the order of their `place`.

All rows of a group come from one kind of card, so no row or mean mixes cards. Groups may differ in theirs.
"""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

OURS = "ours"
LARGE_BYTES = 256 << 20  # from here up, a launch's latency is no excuse for missing the floor

Json = dict[str, Any]


def load(path: Path) -> Json:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        record = None
    if not isinstance(record, dict) or record.keys() != {"runs", "groups"}:
        raise ValueError(f"{path} is not a file that `python -m benchmarks --json` wrote.")
    return record


def save(record: Json, path: Path) -> None:
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def card(record: Json, title: str) -> str:
    return record["runs"][record["groups"][title]["rows"][0]["run"]]["machine"]["card"]


def short_name(card: str) -> str:
    return re.sub(r"^NVIDIA | \d+GB HBM.*", "", card)


def figure(row: Json, contender: str = OURS) -> float | None:
    result = row["results"].get(contender)
    return None if isinstance(result, str) else result


def ratio(results: Mapping[str, float | str], beside: Collection[str] = ()) -> float | None:
    """The best peer's figure over ours, if there are both."""
    figures = {name: x for name, x in results.items() if not isinstance(x, str) and name not in beside}
    ours = figures.pop(OURS, None)
    return min(figures.values()) / ours if ours and figures else None


def share_of(row: Json, contender: str) -> float | None:
    """One contender's figure over ours."""
    return ratio({name: x for name, x in row["results"].items() if name in (OURS, contender)})


def is_lost(row: Json) -> bool:
    """As the pages round it."""
    return bool(row["ratio"]) and round(row["ratio"], 2) < 1


def put_group(record: Json, title: str, group: Json) -> None:
    """Add a group's rows to those that the record has, replacing any of the same name, and sum them up."""
    earlier = record["groups"].get(title, {"rows": []})
    by_name = {row["name"]: row for row in earlier["rows"] + group["rows"]}
    rows = sorted(by_name.values(), key=lambda row: row["place"])
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    floors = [share_of(row, "floor") for row in rows if row["bytes"] >= LARGE_BYTES]
    summary = {
        "rated": len(ratios),
        "mean": statistics.geometric_mean(ratios) if ratios else None,
        "worst": min(ratios, default=None),
        "floor": min(filter(None, floors), default=None) if group["floor_target"] else None,
    }
    groups = record["groups"] | {title: group | summary | {"rows": rows}}
    record["groups"] = dict(sorted(groups.items(), key=lambda item: item[1]["place"]))


def merge(records: list[Json]) -> Json:
    """A later group replaces an earlier one if it is whole or from another card. Else their rows join."""
    merged: Json = {"runs": [], "groups": {}}
    for record in records:
        for title, group in record["groups"].items():
            whole = len(group["rows"]) >= group["size"]
            if title in merged["groups"] and (whole or card(merged, title) != card(record, title)):
                del merged["groups"][title]
            rows = [row | {"run": row["run"] + len(merged["runs"])} for row in group["rows"]]
            put_group(merged, title, group | {"rows": rows})
        merged["runs"] += record["runs"]
    _drop_unused_runs(merged)
    return merged


def _drop_unused_runs(record: Json) -> None:
    rows = [row for group in record["groups"].values() for row in group["rows"]]
    used = sorted({row["run"] for row in rows})
    record["runs"] = [record["runs"][index] for index in used]
    for row in rows:
        row["run"] = used.index(row["run"])


class RowPair(NamedTuple):
    """One row in each of two records."""

    title: str
    old: Json
    new: Json
    same_card: bool
    beside: Collection[str]

    def ratios(self) -> tuple[float | None, float | None]:
        """Against the peers that both have, so that a new peer does not look like a loss of speed."""
        both = [name for name in self.new["results"] if figure(self.old, name) and figure(self.new, name)]
        old, new = ({name: row["results"][name] for name in both} for row in (self.old, self.new))
        return ratio(old, self.beside), ratio(new, self.beside)


def common_rows(old: Json, new: Json) -> list[RowPair]:
    before = {(title, row["name"]): row for title, group in old["groups"].items() for row in group["rows"]}
    return [
        RowPair(title, before[title, row["name"]], row, card(old, title) == card(new, title), group["beside"])
        for title, group in new["groups"].items()
        for row in group["rows"]
        if (title, row["name"]) in before
    ]


def slower_rows(pairs: list[RowPair], noise: float) -> list[str]:
    """A line for each row that now fails or has lost more than `noise`, the worst first."""
    found = []
    for pair in pairs:
        before, after, label = figure(pair.old), figure(pair.new), f"{pair.title} | {pair.new['name']}"
        if before and not after:
            found.append((float("inf"), f"{label} | {pair.new['results'][OURS]}"))
        elif before and after:
            was, now = pair.ratios()
            loss = after / before - 1 if pair.same_card else was / now - 1 if was and now else 0
            change = f"{loss:+.1%}: {before:.1f} to {after:.1f} {pair.new['unit']}"
            change += f", ratio {was:.3f} to {now:.3f}" if was and now else ""
            found.append((loss, f"{label} | {change}"))
    return [line for loss, line in sorted(found, reverse=True) if loss > noise]
