"""What memory allows: one launch that only reads the bytes, and a plain copy."""

from __future__ import annotations

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .workload import Inputs, Run, Workload

SOURCE = Path(__file__).with_suffix(".cu")
_THREADS = 256


def read(a: torch.Tensor, b: torch.Tensor) -> None:
    """Read two contiguous tensors of one size."""
    count = a.nbytes // 16
    _launch("read_pair", -(-count // 2), a, b, np.int64(count), read_flag())


@functools.cache
def read_flag() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.int32, device="cuda")


def copy(work: Workload, first: Inputs) -> Run:
    """A copy that moves as many bytes as the workload, counting reads and writes."""
    count = work.nbytes // 32
    source, target = torch.empty(2, count, 4, dtype=torch.int32, device="cuda")
    source.random_(generator=torch.Generator("cuda"))
    return lambda x: _launch("copy_vectors", count, source, target, np.int64(count))


def _launch(entry: str, threads: int, *arguments: Any) -> None:
    values = tuple(np.uint64(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments)
    stream = SimpleNamespace(ptr=torch.cuda.current_stream().cuda_stream)
    _kernel(entry)((-(-threads // _THREADS),), (_THREADS,), values, stream=stream)


@functools.cache
def _kernel(entry: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE.read_text(encoding="utf-8"), entry)
