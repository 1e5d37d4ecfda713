"""Ratios, the lines that are printed, and the JSON file."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import torch

import cupyattn as ca

from .timing import Method, Results
from .workload import OURS, Workload
from .workloads import Group

_PEER_PACKAGES = ("fa3-fwd", "flashinfer-python", "liger-kernel", "triton")
_VERDICTS = {"mean": "mean", "worst": "worst", "floor": "worst against the floor from 256 MiB"}


class Report:
    """Prints each row as it comes, and rewrites the file, so that a run cut short loses nothing."""

    def __init__(self, path: Path | None, machine: dict[str, Any], method: Method) -> None:
        self.path, self.started = path, time.perf_counter()
        self.groups: dict[str, dict[str, Any]] = {}
        self.contents = {"machine": machine, "method": method._asdict(), "groups": self.groups}
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    def add(self, group: Group, work: Workload, results: Results, notes: dict[str, float]) -> None:
        row = {"name": work.name, "unit": work.unit, "results": results, "notes": notes}
        row |= {"flops": work.flops, "bytes": work.nbytes}
        row["ratio"] = ratio(results, group.beside)
        rows = [*self.groups.get(group.title, {}).get("rows", []), row]
        targets = {"mean_target": group.mean_target, "worst_target": group.worst_target}
        if group.floor_target:
            targets |= {"floor": worst_against_floor(rows), "floor_target": group.floor_target}
        self.groups[group.title] = {**summarise([r["ratio"] for r in rows]), **targets, "rows": rows}
        print(_row_line(group, work, row), flush=True)
        if self.path:
            self.path.write_text(json.dumps(self.contents, indent=1) + "\n", encoding="utf-8")

    def close(self, group: Group) -> None:
        summary = self.groups[group.title]
        parts = [f"{summary['rated']} of {len(group.rows)} rows rated"]
        for key in filter(summary.get, _VERDICTS):
            target = summary[f"{key}_target"]
            verdict = f" ({'meets' if summary[key] >= target else 'MISSES'} {target:.2f})" if target else ""
            parts.append(f"{_VERDICTS[key]} {summary[key]:.3f}{verdict}")
        print(f"== {group.title}: {', '.join(parts)}, at {self.seconds:.0f} s", flush=True)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def ours_failed(self) -> bool:
        return any(isinstance(r["results"][OURS], str) for g in self.groups.values() for r in g["rows"])


def ratio(results: Results, beside: tuple[str, ...] = ()) -> float | None:
    """The best peer's figure over ours, if there are both."""
    figures = {name: x for name, x in results.items() if not isinstance(x, str) and name not in beside}
    ours = figures.pop(OURS, None)
    return min(figures.values()) / ours if ours and figures else None


def worst_against_floor(rows: list[dict[str, Any]]) -> float | None:
    large = [row["results"] for row in rows if row["bytes"] >= 256 << 20]
    return summarise([ratio({name: r[name] for name in (OURS, "floor") if name in r}) for r in large])[
        "worst"
    ]


def summarise(ratios: list[float | None]) -> dict[str, Any]:
    rated = [r for r in ratios if r is not None]
    mean = statistics.geometric_mean(rated) if rated else None
    return {"rated": len(rated), "mean": mean, "worst": min(rated, default=None)}


def describe_machine() -> dict[str, Any]:
    import cupy

    return {
        "card": torch.cuda.get_device_name(),
        "cupyattn": ca.__version__,
        "python": platform.python_version(),
        "cupy": cupy.__version__,
        "driver": cupy.cuda.runtime.driverGetVersion(),
        "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        **{package: _version(package) for package in _PEER_PACKAGES},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _row_line(group: Group, work: Workload, row: dict[str, Any]) -> str:
    ours, cells = row["results"][OURS], []
    for name, figure in row["results"].items():
        if isinstance(figure, str):
            cells.append(f"{name} [{figure}]")
        elif name == OURS:
            cells.append(f"{name} {figure:.1f} {work.unit} {work.rate(figure)}".rstrip())
        else:
            share = f" ({figure / ours:.2f})" if name in group.beside and not isinstance(ours, str) else ""
            cells.append(f"{name} {figure:.1f}{share}")
    cells += [f"{name} {value:.1f}" for name, value in row["notes"].items()]
    shown = "  -  " if row["ratio"] is None else f"{row['ratio']:.3f}"
    return f"{shown} {work.name} | {', '.join(cells)}"
