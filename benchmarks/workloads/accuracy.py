"""Error against float64, on normal inputs and on inputs with outliers."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from benchmarks.harness import timing
from benchmarks.harness.workload import Contender, Contenders, Draw, Inputs

from .attention import Attention


@dataclass(frozen=True)
class Accuracy(Attention):
    outliers: bool = False

    unit = "ppm"  # the error's root mean square, over the result's
    sampled_rows = 512

    @property
    def name(self) -> str:
        return super().name + ", outliers" * self.outliers

    def rate(self, microseconds: float) -> str:
        return ""

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        x = super().inputs(draw, first)
        if self.outliers:  # as in the FlashAttention-3 paper: one entry in 1000 gains noise of deviation 10
            for tensor in (x.q, x.k, x.v):
                tensor += 10 * draw.normal(*tensor.shape) * draw.chance(0.001, *tensor.shape)
        return x

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        return self.errors(contenders, *self.input_sets(count=1)), {}

    def errors(self, contenders: Contenders, x: Inputs) -> timing.Results:
        expected = self.reference(x, "")

        def error(contender: Contender) -> float:
            difference = self.sample(contender(self, x)(x)) - expected
            if not difference.isfinite().all():
                raise ArithmeticError("the result is not finite")
            return 1e6 * (difference.norm() / expected.norm()).item()

        return timing.attempt({name: functools.partial(error, c) for name, c in contenders.items()})
