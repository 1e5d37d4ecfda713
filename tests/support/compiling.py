"""Compiles the kernels of a planned call with NVRTC, which needs no GPU."""

import functools
import hashlib
import inspect
import os
import re
from pathlib import Path

import filelock
import pytest

from cupyattn.jit import compiler, structs

ARCHS = (75, 80, 86, 89, 90, 100, 120)
REPORTS = Path(os.environ.get("CUPYATTN_TEST_CACHE") or Path.home() / ".cache" / "cupyattn-tests")


def exhaustive(*case):
    """Parameters that run only with `--exhaustive`."""
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def sampled(cases, kept):
    """Parameters, of which only those `kept` run without `--exhaustive`."""
    cases = list(cases)
    assert set(kept) <= set(cases)
    return [pytest.param(*case) if case in kept else exhaustive(*case) for case in cases]


def assert_compiles(program, spills_allowed=False):
    assert program.launches
    for launch in program.launches:
        assert_launch_compiles(launch, program.target, None if spills_allowed else 0)


def assert_launch_compiles(launch, target, spill_limit):
    """The kernel compiles cleanly, fits its architecture, and agrees with the host about its parameters."""
    log = compile_log(launch.kernel, launch.arch)
    report = log.partition(f"entry function '{launch.kernel.entry}'")[2].partition("entry function")[0]
    assert report, log
    assert "C75" not in log and "warning" not in log, log
    spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    assert spill_limit is None or spilled <= spill_limit, log
    static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
    assert static + launch.shared_bytes <= target.shared_bytes


@functools.cache
def compile_log(kernel, arch):
    name = structs.parameter_name(kernel.file, kernel.entry)
    layout = structs.read_type(kernel.file, name)
    checks = [f"sizeof({name}) == {layout.size}"]
    checks += [f"sizeof({name}::{field}) == {kind.size}" for field, (_, kind) in layout.fields.items()]
    source = kernel.source(arch) + "".join(f"static_assert({check});\n" for check in checks)
    return _stored_log(source, arch)


def _stored_log(source, arch):
    """The assembler's report, kept on disk so that only a kernel that has changed is compiled again."""
    how = compiler._nvrtc_version(), compiler._options(), inspect.getsource(compiler.compile_cubin)
    path = REPORTS / hashlib.sha256(repr((how, arch, source)).encode()).hexdigest()
    REPORTS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.write_text(compiler.compile_cubin(source, arch)[1], encoding="utf-8")
            draft.replace(path)
    return path.read_text(encoding="utf-8")
