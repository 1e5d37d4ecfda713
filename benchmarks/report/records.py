"""The JSON files of figures: their arithmetic, and joining and comparing them.

A record has `runs`, each with its machine, commit, date and method, and `groups` by title. A group has its
targets, its summary and its `rows`. A row's `results` are each contender's figure or why there is none, and
its `run` is an index into `runs`. Groups and rows are kept in the order of their `place`.
"""

from __future__ import annotations

import json
import statistics
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

OURS = "ours"
LARGE_BYTES = 256 << 20  # from here up, a launch's latency is no excuse for missing the floor

Json = dict[str, Any]
RowPair = tuple[str, Json, Json]  # a group's title, and a row in each of two records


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


def card(record: Json) -> str:
    return record["runs"][0]["machine"]["card"]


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
    if len(cards := {card(record) for record in records}) > 1:
        raise ValueError(f"These files come from different cards: {', '.join(sorted(cards))}.")
    merged: Json = {"runs": [], "groups": {}}
    for record in records:
        for title, group in record["groups"].items():
            rows = [row | {"run": row["run"] + len(merged["runs"])} for row in group["rows"]]
            put_group(merged, title, group | {"rows": rows})
        merged["runs"] += record["runs"]
    return merged


def common_rows(old: Json, new: Json) -> list[RowPair]:
    before, after = (
        {(title, row["name"]): row for title, group in record["groups"].items() for row in group["rows"]}
        for record in (old, new)
    )
    return [(key[0], before[key], row) for key, row in after.items() if key in before]


def slower_rows(pairs: Iterable[RowPair], noise: float, same_card: bool) -> list[str]:
    """A line for each row that now fails or has lost more than `noise`, the worst first."""
    found = []
    for title, old, new in pairs:
        before, after = figure(old), figure(new)
        if before and not after:
            found.append((float("inf"), f"{title} | {new['name']} | {new['results'][OURS]}"))
        elif before and after:
            rated = old["ratio"] and new["ratio"]
            loss = after / before - 1 if same_card else old["ratio"] / new["ratio"] - 1 if rated else 0
            change = f"{loss:+.1%}: {before:.1f} to {after:.1f} {new['unit']}"
            change += f", ratio {old['ratio']:.3f} to {new['ratio']:.3f}" if rated else ""
            found.append((loss, f"{title} | {new['name']} | {change}"))
    return [line for loss, line in sorted(found, reverse=True) if loss > noise]
