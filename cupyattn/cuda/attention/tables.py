"""The memory in which the backward kernels sum the gradient of a learned table, or of the bias."""

from __future__ import annotations

from ...core.views import FLOAT64, INT64, View
from ...jit.compiler import Kernel
from ...jit.program import Program
from ...mods.cuda_text import Captured, byte_axes
from ..summation import clear, sum_last_axis

_COPIED_BYTES = 4 << 20  # of all the copies of a small table together


class TableSum:
    """Atomic additions to one address take turns, so the blocks share out several copies of a small table.

    `target` is the gradient, with stride 0 where it is summed. With `exact` the sums do not depend on the
    order of the additions. With `direct` no two additions meet, and they go straight to the target.
    """

    def __init__(self, program: Program, target: View, exact: bool, direct: bool = False) -> None:
        self.program, self.target = program, target
        self.totals = totals = target.without_broadcast(*range(target.ndim))
        self.exact = exact and not direct
        self.words = 67 if target.dtype == FLOAT64 else 10  # of an ExactSum
        nbytes = max(totals.size, 1) * (8 * self.words if self.exact else target.dtype.itemsize)
        copies = 1 if direct else max(min(_COPIED_BYTES // nbytes, program.target.processors), 1)
        self.copies: View | None = None
        if self.exact:
            self.copies = program.scratch((copies, *totals.shape, self.words), INT64)
        elif copies > 1:
            self.copies = program.scratch((copies, *totals.shape), target.dtype)
        if self.copies:
            clear(program, self.copies)

    def capture(self, captured: Captured) -> tuple[str, str, list[tuple[str, str]]]:
        """A sum's CUDA type, and this block's copy as `Captured.add` gives it."""
        if self.copies is None:
            return "Real", *captured.add(self.target, byte_axes(self.target))
        axes = [(n, stride * (n > 1)) for n, stride in byte_axes(self.copies)[: 1 + self.target.ndim]]
        start, ((count, stride), *rest) = captured.add(self.copies, axes)
        return (
            "ExactSum<Real>" if self.exact else "Real",
            f"{start} + i64(blockIdx.x % {count}) * {stride}",
            rest,
        )

    def varies(self) -> str:
        """For a bias: the `Varies` of attention/backward/tables.cuh."""
        by_query, by_key = self.target.strides[2:]
        return "BY_PAIR" if by_query and by_key else "BY_QUERY" if by_query else "BY_KEY"

    def finish(self) -> None:
        sums = self.copies
        if sums is None or not self.totals.size:
            return
        if self.exact:
            rounded = self.program.scratch((1, *self.totals.shape), self.totals.dtype)
            kernel = Kernel.of(
                "attention/backward/exact_sums.cu", "round_exact_sums", REAL=rounded.dtype, WORDS=self.words
            )
            values = {"sums": sums, "totals": rounded, "count": rounded.size, "copies": sums.shape[0]}
            self.program.launch(kernel, -(-rounded.size // 128), 128, values)
            sums = rounded
        sum_last_axis(self.program, sums.moveaxis(0, -1), self.totals, adds=True)
