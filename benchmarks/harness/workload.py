"""What every row of the benchmark has: inputs, contenders, a check and a measurement.

To race a variant from a script::

    row = workloads.find("prefill", "4 x 4096, 16/16, d 128, causal")
    sets = row.input_sets()
    variants = {"ours": row.contenders()["ours"], "mine": lambda row, first: lambda x: my_attention(x.q)}
    print(timing.race(row.builders(sets, variants), timing.QUICK))
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace as Inputs
from typing import Any

import torch

from benchmarks.report.records import OURS

from . import timing

Run = Callable[[Inputs], Any]
# From a workload and its first inputs to the function that is timed on each set. Planning is not timed.
Contender = Callable[[Any, Inputs], Run]
Contenders = Mapping[str, Contender]


class Draw:
    """Seeded random tensors."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.source = {"device": device, "generator": torch.Generator(device).manual_seed(0)}

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, **self.source)

    def chance(self, probability: float, *shape: int) -> torch.Tensor:
        return torch.rand(shape, **self.source) < probability

    def shuffled(self, count: int) -> torch.Tensor:
        return torch.randperm(count, **self.source)

    def integers(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class Workload:
    unit = "us"  # of the figures, of which the lowest is always the best
    tolerance = 0.02  # of a row's norm; rounding to bfloat16 costs about 0.002
    name: str
    nbytes = 0  # that one call must read and write
    flops = 0

    def contenders(self) -> Contenders:
        """Ours, and every peer that can do this work."""
        raise NotImplementedError

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        """One set of inputs, which may share its index arrays with the first."""
        raise NotImplementedError

    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        """Some rows of the right result, in float64."""
        raise NotImplementedError

    def sample(self, result: Any) -> torch.Tensor:
        """The same rows of a contender's result."""
        raise NotImplementedError

    def rate(self, microseconds: float) -> str:
        return f"{self.nbytes / microseconds / 1e6:.2f} TB/s"

    def notes(self, inputs: Inputs) -> dict[str, float]:
        return {}

    def input_sets(self, device: str = "cuda", count: int | None = None) -> list[Inputs]:
        draw = Draw(device)
        first = self.inputs(draw, None)
        count = count or timing.copies_for(self.nbytes)
        return [first, *(self.inputs(draw, first) for _ in range(count - 1))]

    def builders(self, sets: list[Inputs], contenders: Contenders) -> timing.Builders:
        """What `timing.race` takes. A builder raises if its contender's result is wrong."""

        def build(name: str) -> list[timing.Call]:
            run = contenders[name](self, sets[0])
            self.check(name, run, sets[0])
            return [functools.partial(run, inputs) for inputs in sets]

        return {name: functools.partial(build, name) for name in contenders}

    def check(self, name: str, run: Run, inputs: Inputs) -> None:
        expected = self.reference(inputs, name)  # first, since some calls work in place
        result = run(inputs)
        if result is None and name != OURS:  # a yardstick, which only moves bytes
            return
        norms = expected.norm(dim=-1).clamp(min=1e-300)  # the gradients of hidden keys are 0
        error = ((self.sample(result).double() - expected).norm(dim=-1) / norms).max().item()
        if not error <= self.tolerance:
            raise ArithmeticError(f"wrong result, a row is off by {error:.3g} of its norm")

    def rehearse(self, contenders: Contenders) -> None:
        """Call each contender once, unchecked, so that it compiles what it needs."""
        [x] = self.input_sets(count=1)
        timing.attempt({name: lambda c=c: c(self, x)(x) for name, c in contenders.items()})

    def measure(
        self, contenders: Contenders, method: timing.Method
    ) -> tuple[timing.Results, dict[str, float]]:
        """Each contender's figure, and the notes."""
        sets = self.input_sets()
        return timing.race(self.builders(sets, contenders), method), self.notes(sets[0])


def spread(length: int, count: int) -> list[int]:
    """At most `count` indices below `length`, evenly spaced, with the first and the last."""
    return sorted({i * (length - 1) // (count - 1) for i in range(count)})
