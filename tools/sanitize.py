"""Runs a small case of every kernel under compute-sanitizer: `python -m tools.sanitize`.

Prints each distinct report once, and fails unless all are among FALSE_REPORTS.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from cupyattn.core.environment import import_cupy
from cupyattn.core.views import FLOAT8
from cupyattn.jit import compiler, loading
from cupyattn.jit.launch import Launch
from cupyattn.jit.target import Target, device_properties
from cupyattn.runtime import dispatch
from cupyattn.runtime.call import Call

from .sanitizer_cases import CASES, Case, Data

TOOLS = {
    "memcheck": ["--padding=1024", "--destroy-on-device-error=kernel"],
    "racecheck": [],
    "synccheck": [],
    "initcheck": [],
}
# For each tool, a pattern for the report, and why it is no fault.
FALSE_REPORTS = {
    "racecheck": {r"ClusterMailbox::": "a message is one atomic word, which the receiver polls"},
    "initcheck": {
        r"counter\.cuh": "a Counter is read before anybody clears it, by design",
        r"bytes merge_splits\.cu:\d+$": "a SplitWork is copied whole, with its padding and unused fields",
    },
}
# Two tools misread Hopper's barriers, and get an equivalent form: sm90/pipeline.cuh explains.
BARRIER_MACROS = {"racecheck": "ARRIVING_LANES 32", "synccheck": "SYNCCHECK"}
FINISHED = "All cases ran."


def run_case(case: Case, card: int, upload: Callable[[np.ndarray], Any]) -> Any:
    """A case for a newer architecture than the card's gets the card's own kernels."""
    target = Target.of(min(case.arch or card, card), case.processors)
    target = target._replace(shared_bytes=min(target.shared_bytes, Target.of(card).shared_bytes))
    dispatch.forget_plans()
    with mock.patch.object(dispatch, "Call", functools.partial(Call, target=target)):
        return case.run(Data(upload))


def launches_of(cases: Iterable[Case], card: int, upload: Callable[[np.ndarray], Any]) -> list[Launch]:
    """Found without compiling or running any."""
    launches: list[Launch] = []
    with (
        mock.patch.object(Launch, "start", lambda launch, bench: launches.append(launch)),
        mock.patch.object(loading, "load_all"),
    ):
        for case in cases:
            run_case(case, card, upload)
    return launches


def kernels_missed(launches: Iterable[Launch], card: int) -> set[str]:
    sources = "".join(path.read_text() for path in compiler.SOURCES.rglob("*.cu"))
    entries = set(re.findall(r"(\w+)\(\s*const __grid_constant__", sources))
    assert len(entries) == sources.count("__global__")
    hoppers = "sm90|map_blocks|quantise|sample_channels|merge_splits|copy_pages"
    runnable = {entry for entry in entries if card == 90 or not re.search(hoppers, entry)}
    return runnable - {launch.kernel.entry for launch in launches}


@contextlib.contextmanager
def compiling_for(tool: str) -> Iterator[None]:
    """Reports then name the files in kernels_cu and their lines, though includes are pasted in."""
    options = (*compiler._options(), "-lineinfo")
    with tempfile.TemporaryDirectory() as folder:
        for path in compiler.SOURCES.rglob("*.cu*"):
            name = path.relative_to(compiler.SOURCES)
            lines = [f'#line 1 "{name}"']
            if name.name == "pipeline.cuh" and tool in BARRIER_MACROS:
                lines.insert(0, f"#define {BARRIER_MACROS[tool]}")
            for following, line in enumerate(path.read_text().splitlines(), 2):
                lines += (
                    [line, f'#line {following} "{name}"']
                    if re.match("#include|#else|#endif", line)
                    else [line]
                )
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("\n".join([*lines, ""]))
        with mock.patch.multiple(compiler, SOURCES=Path(folder), _options=lambda: options, _function=_load):
            compiler.flatten.cache_clear()
            yield
    compiler.flatten.cache_clear()


def _load(source: str, entry: str, arch: int) -> Any:
    module = import_cupy().cuda.Module()
    module.load(compiler._cached_cubin(source, arch))
    return module.get_function(entry)


def compile_all(launches: Iterable[Launch], card: int) -> None:
    """Into the kernel cache. Under a sanitizer it would take much longer."""
    sources = {launch.kernel.source(launch.arch) for launch in launches}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(functools.partial(compiler._cached_cubin, arch=card), sources))


def to_gpu(values: np.ndarray) -> Any:
    return (
        import_cupy().asarray(values.view(np.uint8) if values.dtype == FLOAT8 else values).view(values.dtype)
    )


def run_cases(names: Iterable[str], card: int) -> None:
    def download(result: Any) -> Any:  # which shows initcheck whether all of it was written
        return list(map(download, result)) if isinstance(result, tuple | list) else result.get()

    for name in names:
        print(name, flush=True)
        download(run_case(CASES[name], card, to_gpu))
    print(FINISHED, flush=True)


def sanitize(tool: str, cases: str, log: Path) -> bool:
    """Whether the tool finds no fault."""
    options = [f"--tool={tool}", "--print-limit=20000", "--show-backtrace=device", *TOOLS[tool]]
    program = [sys.executable, "-m", __spec__.name, tool, "--inside", "--cases", cases]
    with log.open("w") as file:
        subprocess.run(["compute-sanitizer", *options, *program], stdout=file, stderr=file, check=False)
    clean, verdict = judge(tool, log.read_text())
    print(f"{tool}: {'clean' if clean else 'FAILED'}; the log is {log}", *verdict, sep="\n  ", flush=True)
    return clean


def judge(tool: str, log: str) -> tuple[bool, list[str]]:
    """Whether a log shows no fault, and a line for each distinct report."""
    text = "\n".join(re.findall(r"^=========(.*)", log, re.MULTILINE))
    entries = re.findall(r"^ \S.*(?:\n  +\S.*)*", text, re.MULTILINE)  # a headline, and indented details
    reports = collections.Counter(
        " ".join([re.sub(r"\+0x\w+| \[\d+ hazards\]", "", entry.splitlines()[0].strip()), *_places(entry)])
        for entry in entries
        if not re.match(r" (COMPUTE-SANITIZER|\w+ SUMMARY: \d+ (errors?$|hazards? displayed))", entry)
    )
    ran = FINISHED in log and "SUMMARY" in log
    clean, lines = ran, [] if ran else ["The cases did not run to their end."]
    for report, count in reports.items():
        excuses = [why for pattern, why in FALSE_REPORTS.get(tool, {}).items() if re.search(pattern, report)]
        lines.append(f"{count} x {report}" + (f" (false: {excuses[0]})" if excuses else ""))
        clean &= bool(excuses)
    return clean, lines


def _places(entry: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+\.cuh?:\d+", entry.partition("\n")[2])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=list(TOOLS), help=f"out of {', '.join(TOOLS)}")
    parser.add_argument("--cases", default="", help="a pattern for the names of those to run")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize"), help="a folder")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    cupy, card = import_cupy(), device_properties(0)[0]
    cupy.cuda.set_allocator(None)  # a pool would hide overruns and uninitialised memory
    names = [name for name in CASES if re.search(arguments.cases, name)]

    if arguments.inside:
        with compiling_for(arguments.tools[0]):
            return run_cases(names, card)

    launches = launches_of([CASES[name] for name in names], card, to_gpu)
    if not arguments.cases and (missed := kernels_missed(launches, card)):
        sys.exit(f"No case in sanitizer_cases.py launches {', '.join(sorted(missed))}.")
    for tool in arguments.tools:
        with compiling_for(tool):
            compile_all(launches, card)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(sanitize, x, arguments.cases, arguments.logs / f"{x}.txt") for x in arguments.tools
        ]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
