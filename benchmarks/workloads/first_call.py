"""The time and memory of a first call, in a new process: with an empty disk cache, then with a full one."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import timing
from benchmarks.harness.workload import OURS, Contenders, Workload

from .attention import Attention
from .elementwise import MergePair, Rotary, SwiGLU
from .functions import Masked, Scored
from .sparse import BlockSparse
from .training import Backward

SUBJECTS = {
    "prefill": Attention(((16384, 16384),), causal=True),
    "score function": Scored(((16384, 16384),), table=True),
    "mask function": Masked(((16384, 16384),), measures=(4096,) * 4),
    "decode": Attention(((1, 4096),) * 64, page_size=16),
    "backward": Backward(((4096, 4096),), causal=True),
    "float32": Attention(((4096, 4096),), causal=True, dtype=torch.float32),
    "sparse": BlockSparse(((16384, 16384),)),
    "merge_state": MergePair(2048),
    "rotary": Rotary(16384),
    "swiglu": SwiGLU(1024),
}

_FUNCTION_FACTOR = 1.3  # what a function may cost, over a plain prefill's time to compile


@dataclass(frozen=True)
class FirstCall(Workload):
    subject: str
    cached: bool

    unit = "ms"

    @property
    def name(self) -> str:
        return f"{self.subject}, {'from the disk cache' if self.cached else 'cold'}"

    def rate(self, microseconds: float) -> str:
        return ""

    def contenders(self) -> Contenders:
        return {}

    def rehearse(self, contenders: Contenders) -> None:
        """It is the first call that is measured."""

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        found = _cold_then_cached()[self.cached][self.subject]
        milliseconds, notes = (found, {}) if isinstance(found, str) else (found[0], {"extra MiB": found[1]})
        return {OURS: milliseconds, "limit": self._limit()}, notes

    def _limit(self) -> float | str:
        if self.cached or not self.subject.endswith("function"):
            return 100.0 if self.cached else 3000.0
        plain = _cold_then_cached()[False]["prefill"]
        return plain if isinstance(plain, str) else _FUNCTION_FACTOR * plain[0]


@functools.cache
def _cold_then_cached() -> tuple[dict[str, Any], dict[str, Any]]:
    """Each cold call has a process and a cache of its own, and runs alone. One more reads the caches."""
    with tempfile.TemporaryDirectory() as folder:
        full_cache, cold = Path(folder, "full"), {}
        reader = _start(full_cache, *SUBJECTS)
        children = {subject: _start(Path(folder, subject), subject) for subject in SUBJECTS}
        for child in (reader, *children.values()):
            assert child.stdout is not None
            child.stdout.readline()  # its imports are done
        for subject, child in children.items():
            cold |= _finish(child, subject)
            shutil.copytree(Path(folder, subject), full_cache, dirs_exist_ok=True)
        return cold, _finish(reader, *SUBJECTS)


def _start(cache: Path, *subjects: str) -> subprocess.Popen[str]:
    cache.mkdir()
    env = {**os.environ, "CUPY_CACHE_DIR": str(cache), "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache too
    command, root = [sys.executable, "-m", __name__, *subjects], Path(__file__).parents[2]
    return subprocess.Popen(
        command, env=env, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _finish(child: subprocess.Popen[str], *subjects: str) -> dict[str, Any]:
    printed, _ = child.communicate()
    if child.returncode:
        return dict.fromkeys(subjects, f"failed: exit status {child.returncode}")
    return json.loads(printed.splitlines()[-1])


def _first_call(work: Workload) -> tuple[float, float]:
    """Milliseconds, and the peak in MiB beyond inputs and outputs."""
    [inputs] = work.input_sets(count=1)
    run = work.contenders()[OURS](work, inputs)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    _outputs = run(inputs)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    extra_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    work.check(OURS, run, inputs)
    return 1e3 * seconds, extra_bytes / 2**20


if __name__ == "__main__":
    import cupy

    cupy.cuda.nvrtc.getVersion()  # importing CuPy and opening NVRTC are not part of a call
    torch.zeros(1, device="cuda")
    print("ready", flush=True)
    sys.stdin.read()  # ends when the parent turns to this process
    calls = {name: functools.partial(_first_call, SUBJECTS[name]) for name in sys.argv[1:]}
    print(json.dumps(timing.attempt(calls)))
