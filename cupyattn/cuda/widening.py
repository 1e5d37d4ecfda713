"""Launches rowwise/widen.cu."""

from __future__ import annotations

import numpy as np

from ..core.views import View
from ..jit.compiler import Kernel
from ..jit.program import Program
from .rows import launch_thread_groups

_THREADS, _WIDTH = 256, 8


def widened(program: Program, source: View, dtype: np.dtype) -> View:
    """A contiguous 16-bit copy of a float8 array, in scratch memory."""
    target = program.scratch(source.shape, dtype)
    width = _WIDTH if source.vectorizes(_WIDTH) else 1
    kernel = Kernel.of("rowwise/widen.cu", "widen_rows", TARGET=dtype, WIDTH=width)
    operands = {"source": source, "target": target}
    launch_thread_groups(program, kernel, _THREADS, operands, source.ndim - 1, {}, source.shape[-1] // width)
    return target._replace(name=source.name)
