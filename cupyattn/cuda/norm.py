"""Launches norm.cu."""

from __future__ import annotations

from ..views import VECTOR_BYTES, View
from .compiler import Kernel
from .program import Program
from .rows import launch_teams, team_size, vector_width

THREADS = 256  # of a block that holds several short rows
VECTORS = 4  # per thread; twice as many if they are narrower than VECTOR_BYTES
_MAX_THREADS = 512  # as in the kernel's launch bounds


def rms_norm(program: Program, x: View, weight: View, eps: float, out: View) -> None:
    width, columns = vector_width([x, weight, out]), x.shape[-1]
    vectors = VECTORS if width * x.dtype.itemsize == VECTOR_BYTES else 2 * VECTORS
    kernel = Kernel.of(
        "norm.cu", "rms_norm", ELEMENT=x.dtype, WEIGHT=weight.dtype, WIDTH=width, VECTORS=vectors
    )
    jobs = -(-columns // (width * vectors))
    size = team_size(jobs) if jobs <= 32 else min(jobs + -jobs % 32, _MAX_THREADS)
    operands = {"x": x, "weight": weight, "out": out}
    values = {"eps": eps, "inverse_columns": 1 / columns, "columns": columns}
    launch_teams(program, kernel, THREADS if size <= 32 else size, operands, x.ndim - 1, values, size)
