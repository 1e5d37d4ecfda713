"""The rule of every op on DTensors: each rank runs the op on its part, and the results are DTensors.

As for torch's own ops, an argument whose placement does not fit is redistributed.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from ..core.views import Shape, View, broadcast_shapes, contiguous_strides
from ..runtime.entry import run
from ..runtime.registry import Arrays, Op, Options
from . import renumbering
from .axes import Axes, axes_of, core, count_leading, is_packed
from .shape_call import assemble, describe, members

Split = (
    Hashable  # what a dim of the mesh divides: a letter of a label, a leading axis from the right, or None
)


def has_dtensor(arrays: Arrays) -> bool:
    dt = sys.modules.get("torch.distributed.tensor")
    return dt is not None and any(isinstance(x, dt.DTensor) for x in arrays.values())


def run_sharded(op: Op, arrays: Arrays, options: Options) -> Any:
    call, result, _ = describe(op, arrays, options)
    ranks = _Ranks(op, arrays, options, call.read, members(result))
    written = [view.name for view in call.written]
    local = {name: x if x is None else ranks.part(name, x, name in written) for name, x in arrays.items()}
    if renumbering.reads_numbers(options):
        options = ranks.renumber(local, options)
    pairs = zip(members(run(op, local, options)), members(result), strict=True)
    return assemble(
        result, [ranks.whole(x, view) if view.buffer.slot < 0 else arrays[view.name] for x, view in pairs]
    )


class _Ranks:
    """How one call is divided."""

    def __init__(
        self, op: Op, arrays: Arrays, options: Options, read: set[str], results: Sequence[View]
    ) -> None:
        self.dt = dt = sys.modules["torch.distributed.tensor"]
        spread = {name: x for name, x in arrays.items() if isinstance(x, dt.DTensor)}
        first = next(iter(spread))
        self.mesh, self.device, self.read = spread[first].device_mesh, spread[first].device, read
        for name, x in spread.items():
            if x.device_mesh != self.mesh:
                raise TypeError(f"{name} is a DTensor on {x.device_mesh}, but {first} is on {self.mesh}.")
        self.axes, self.packed = axes_of(op, arrays, options) or Axes({}), is_packed(arrays)
        self.shapes = {name: tuple(getattr(x, "shape", None) or _shape(x)) for name, x in arrays.items()}
        self.is_backward = bool(getattr(options, "wrt", ()))
        self.wanted = [self._asked(spread, dim) for dim in range(self.mesh.ndim)]
        self.splits = [split if self._possible(split, results) else None for split in self.wanted]

    def _meanings(self, name: str, shape: Shape) -> list[Split]:
        """For each axis of an array, the split that divides it. One of length 1 is broadcast instead."""
        label = self.axes.label(name, len(shape))
        letters = [x.replace("g", "h") if x.islower() else None for x in core(label).replace("1", "")]
        leading = [None if self.packed else -i for i in range(count_leading(label, len(shape)), 0, -1)]
        known: list[Split] = [*[None] * len(shape), *leading, *letters]
        return [None if n == 1 else x for n, x in zip(shape, known[len(known) - len(shape) :], strict=True)]

    def _asked(self, spread: Arrays, dim: int) -> Split:
        """The first argument that is divided in a way that suits the op decides."""
        for name, x in spread.items():
            is_divided = name in self.read and type(x.placements[dim]) is self.dt.Shard
            if is_divided and (split := self._meanings(name, x.shape)[x.placements[dim].dim]) is not None:
                return split
        return None

    def _possible(self, split: Split, results: Sequence[View]) -> bool:
        if self.shapes.keys() & {"verticals", "slashes"} and "q" in self.shapes:
            return False  # the counts size the index, which must be alike on all ranks
        if not self.is_backward and any(split not in self._meanings(x.name, x.shape) for x in results):
            return False
        if split != "h" or not self.axes.by_sequence:
            return True
        heads = {
            n
            for name, shape in self.shapes.items()
            for n, x in zip(shape, self._meanings(name, shape), strict=True)
            if x == "h"
        }
        ranks = math.prod(self.mesh.size(dim) for dim, x in enumerate(self.wanted) if x == "h")
        return len(heads) == 1 or min(heads) % ranks == 0  # else a group of heads would straddle two ranks

    def _placements(self, meanings: list[Split], splits: list[Split], summed: bool = False) -> list[Any]:
        """With `summed`, those of a gradient, to which each rank adds a share if it used the whole array."""
        dt = self.dt
        return [
            dt.Replicate() if split is None
            else dt.Shard(meanings.index(split)) if split in meanings
            else dt.Partial() if summed else dt.Replicate()
            for split in splits
        ]  # fmt: skip

    def _own(self, meanings: list[Split], shape: Shape) -> tuple[slice, ...]:
        """This rank's part, as `torch.chunk` deals it out."""
        spans = [(0, n) for n in shape]
        for dim, split in enumerate(self.splits):
            if split is not None and split in meanings:
                start, end = spans[meanings.index(split)]
                step = -((start - end) // self.mesh.size(dim))
                start = min(start + step * self.mesh.get_local_rank(dim), end)
                spans[meanings.index(split)] = start, min(start + step, end)
        return tuple(slice(*span) for span in spans)

    def part(self, name: str, x: Any, written: bool) -> Any:
        dt, meanings = self.dt, self._meanings(name, self.shapes[name])
        placements, own = self._placements(meanings, self.splits), self._own(meanings, self.shapes[name])
        if written and list(getattr(x, "placements", ())) != placements:
            raise TypeError(
                f"{name} is written to, so it must be a DTensor with the placements {placements}."
            )
        if not isinstance(x, torch.Tensor):
            return np.asarray(x)[own].tolist() if own else x
        if not isinstance(x, dt.DTensor) and not x.requires_grad:
            return x[own]
        if not isinstance(x, dt.DTensor):
            x = dt.DTensor.from_local(x, self.mesh, run_check=False)
        if name not in self.read:
            return x.to_local()
        if all(placement.is_replicate() for placement in x.placements):  # a view, since it may be a cache
            return x.to_local(grad_placements=self._placements([], self.splits, summed=True))[own]
        x = x if list(x.placements) == placements else x.redistribute(placements=placements)
        return x.to_local(grad_placements=self._placements(meanings, self.splits, summed=True))

    def whole(self, x: torch.Tensor, result: View) -> Any:
        meanings = self._meanings(result.name, result.shape)
        shape = tuple(
            total if split is not None and split in self.splits else n
            for n, total, split in zip(x.shape, result.shape, meanings, strict=True)
        )
        placements = self._placements(meanings, self.splits, self.is_backward)
        x = self.dt.DTensor.from_local(
            x,
            self.mesh,
            placements,
            run_check=False,
            shape=torch.Size(shape),
            stride=contiguous_strides(shape),
        )
        return (
            x
            if self.splits == self.wanted
            else x.redistribute(placements=self._placements(meanings, self.wanted))
        )

    def renumber(self, local: Arrays, options: Options) -> Options:
        lookups, leader = {}, next(iter(self.shapes))
        if self.packed:
            leading: Shape = (self.shapes["q_offsets"][0] - 1,)
        else:
            leading = broadcast_shapes(
                *(s[: count_leading(self.axes.label(n, len(s)), len(s))] for n, s in self.shapes.items())
            )
        numbers = torch.arange(math.prod(leading), device=self.device).view(leading)
        b = numbers[
            self._own([None if n == 1 else i - len(leading) for i, n in enumerate(leading)], leading)
        ].flatten()
        if any(isinstance(split, int) for split in self.splits):
            lookups["b"] = b
        if "h" in self.splits:
            heads = self.shapes[leader][self._meanings(leader, self.shapes[leader]).index("h")]
            (own,) = self._own(["h"], (heads,))
            lookups["h"] = torch.arange(own.start, own.stop, device=self.device)
            options = options._replace(
                form=options.form._replace(first_head=options.form.first_head + own.start)
            )
        if "seed" in local:
            seed = renumbering.seed_as_tensor(local["seed"], self.device)
            if isinstance(local["seed"], torch.Tensor):  # each rank may have drawn its own
                highest = [self.dt.Partial("max")] * self.mesh.ndim
                seed = self.dt.DTensor.from_local(seed, self.mesh, highest, run_check=False).full_tensor()
            options = renumbering.with_seeds(local, options, seed.expand(numbers.numel())[b], b)
        return renumbering.with_lookups(local, options, lookups)


def _shape(x: Any) -> Shape:
    return () if isinstance(x, torch.Tensor) else np.shape(x)
