"""The time and memory of a first call, in a new process: with an empty disk cache, then with a full one."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import timing
from .attention import Attention
from .elementwise import MergePair, Rotary, SwiGLU
from .workload import OURS, Contenders, Workload

SUBJECTS = {
    "prefill": Attention(((16384, 16384),), causal=True),
    "decode": Attention(((1, 4096),) * 64, page_size=16),
    "merge_state": MergePair(2048),
    "rotary": Rotary(16384),
    "swiglu": SwiGLU(1024),
}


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

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        found = _cold_then_cached()[self.cached][self.subject]
        milliseconds, notes = (found, {}) if isinstance(found, str) else (found[0], {"extra MiB": found[1]})
        return {OURS: milliseconds, "limit": 100.0 if self.cached else 3000.0}, notes


@functools.cache
def _cold_then_cached() -> list[dict[str, Any]]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "CUPY_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache too
        for _ in range(2):
            command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
            child = subprocess.run(command, env=env, cwd=root, stdout=subprocess.PIPE, text=True, check=False)
            failure = dict.fromkeys(SUBJECTS, f"failed: exit status {child.returncode}")
            results.append(failure if child.returncode else json.loads(child.stdout.splitlines()[-1]))
    return results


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
    print(
        json.dumps(timing.attempt({name: functools.partial(_first_call, w) for name, w in SUBJECTS.items()}))
    )
