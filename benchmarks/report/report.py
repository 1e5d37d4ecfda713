"""What a run prints, and the record that it keeps."""

from __future__ import annotations

import datetime
import importlib.metadata
import platform
import subprocess
import time
from pathlib import Path
from typing import Any

import torch

import cupyattn as ca
from benchmarks.harness import installed
from benchmarks.harness.timing import Method, Results
from benchmarks.harness.workload import OURS, Workload
from benchmarks.workloads.groups import GROUPS, Group

from . import records

_MANY_ROWS, _WORST_ROWS = 20, 8  # a group with more rows repeats so many of its worst
_VERDICTS = {"mean": "mean", "worst": "worst", "floor": "worst against the floor from 256 MiB"}


class Report:
    """Prints each row as it comes, and rewrites the file, so that a run cut short loses nothing."""

    def __init__(self, path: Path | None, machine: dict[str, Any], commit: str, method: Method) -> None:
        self.path, self.started = path, time.perf_counter()
        run = {
            "machine": machine,
            "commit": commit,
            "date": str(datetime.date.today()),
            "method": method._asdict(),
        }
        self.record: records.Json = {"runs": [run], "groups": {}}
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)

    def add(self, group: Group, work: Workload, results: Results, notes: dict[str, float]) -> None:
        ours = results[OURS]
        row = {
            "name": work.name,
            "place": group.rows.index(work),
            "run": 0,
            "flops": work.flops,
            "bytes": work.nbytes,
            "unit": work.unit,
            "results": results,
            "notes": notes,
            "ratio": records.ratio(results, group.beside),
            "rate": "" if isinstance(ours, str) else work.rate(ours),
        }
        entry = {
            key: getattr(group, key) for key in ("mean_target", "worst_target", "floor_target", "beside")
        }
        entry |= {"place": GROUPS.index(group), "size": len(group.rows), "rows": [row]}
        records.put_group(self.record, group.title, entry)
        print(_row_line(group, row), flush=True)
        if self.path:
            records.save(self.record, self.path)

    def close(self, group: Group) -> None:
        summary = self.record["groups"][group.title]
        parts = [f"{summary['rated']} of {len(group.rows)} rows rated"]
        for key in filter(summary.get, _VERDICTS):
            target = summary[f"{key}_target"]
            verdict = f" ({'meets' if summary[key] >= target else 'MISSES'} {target:.2f})" if target else ""
            parts.append(f"{_VERDICTS[key]} {summary[key]:.3f}{verdict}")
        print(f"== {group.title}: {', '.join(parts)}, at {self.seconds:.0f} s", flush=True)
        if len(summary["rows"]) > _MANY_ROWS:
            rated = sorted((row for row in summary["rows"] if row["ratio"]), key=lambda row: row["ratio"])
            print(
                "== its worst rows:",
                *(_row_line(group, row) for row in rated[:_WORST_ROWS]),
                sep="\n",
                flush=True,
            )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def ours_failed(self) -> bool:
        return not all(records.figure(row) for g in self.record["groups"].values() for row in g["rows"])


def find_commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe_machine() -> dict[str, Any]:
    import cupy

    cudnn = torch.backends.cudnn.version()
    return {
        "card": torch.cuda.get_device_name(),
        "cupyattn": ca.__version__,
        "python": platform.python_version(),
        "cupy": cupy.__version__,
        "driver": cupy.cuda.runtime.driverGetVersion(),
        "nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
        "torch": str(torch.__version__),
        "cudnn": f"{cudnn // 10000}.{cudnn // 100 % 100}" if cudnn else "missing",
        "triton": _version("triton"),
        **installed.versions(),
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _row_line(group: Group, row: records.Json) -> str:
    ours, cells = row["results"][OURS], []
    for name, figure in row["results"].items():
        if isinstance(figure, str):
            cells.append(f"{name} [{figure}]")
        elif name == OURS:
            cells.append(f"{name} {figure:.1f} {row['unit']} {row['rate']}".rstrip())
        else:
            share = f" ({figure / ours:.2f})" if name in group.beside and not isinstance(ours, str) else ""
            cells.append(f"{name} {figure:.1f}{share}")
    cells += [f"{name} {value:.1f}" for name, value in row["notes"].items()]
    shown = "  -  " if row["ratio"] is None else f"{row['ratio']:.3f}"
    return f"{shown} {row['name']} | {', '.join(cells)}"
