"""The rule of every op under `torch.vmap`: one call, with the samples as one more leading axis.

Attention has one axis of sequences, so there the samples' sequences follow one another. Packed rows do too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.problem import MAX_LENGTH
from ..core.views import Shape, View, broadcast_shapes
from ..mods.trace import PARAMETERS
from ..runtime.entry import run
from ..runtime.registry import Arrays, Op, Options, parameter_of
from . import renumbering
from .axes import LEADING, OFFSETS, axes_of, core, count_leading, is_packed
from .shape_call import members

_SHARED = ("bias", "weight", "sinks")  # if these were repeated, so would autograd's sum of their gradient be


def run_mapped(
    op: Op, arrays: Arrays, options: Options, mapped: set[str], results: Sequence[View]
) -> list[torch.Tensor]:
    """The arrays `mapped` have the samples on their first axis, and so have the results.

    `results` are the planner's, for one sample.
    """
    samples = _Samples(op, arrays, options, mapped)
    folded = members(run(op, *samples.fold()))
    return [samples.unfold(x, view) for x, view in zip(folded, results, strict=True)]


class _Samples:
    def __init__(self, op: Op, arrays: Arrays, options: Options, mapped: set[str]) -> None:
        self.arrays, self.options, self.mapped = dict(arrays), options, mapped
        self.count, self.device = arrays[min(mapped)].shape[0], next(iter(arrays.values())).device
        self.wrt = getattr(options, "wrt", ())
        one = {
            name: x.new_empty(()).expand(x.shape[1:]) if name in mapped else x for name, x in arrays.items()
        }
        axes = axes_of(op, one, options)
        if axes is None:
            raise NotImplementedError(f"{min(mapped)} is mapped, but torch.vmap cannot map {op.name}.")
        self.axes, self.packed = axes, is_packed(arrays)
        self.shapes = {name: _shape(x) for name, x in one.items() if x is not None}
        self.labels = {name: axes.label(name, len(shape)) for name, shape in self.shapes.items()}
        self.flat = axes.by_sequence or self.packed
        self.leading = self._leading()
        self.orders: dict[str, torch.Tensor | None] = {}  # of the packed rows

    def _leading(self) -> Shape:
        if self.packed:
            return (next(self.shapes[name][0] for name in OFFSETS if name in self.shapes) - 1,)
        shapes = [
            shape[: count_leading(self.labels[name], len(shape))] for name, shape in self.shapes.items()
        ]
        return broadcast_shapes(*shapes)

    def fold(self) -> tuple[Arrays, Options]:
        arrays, options = self.arrays, self.options
        folded = self._fold_offsets()
        for name, label in self.labels.items():
            if label.startswith(LEADING):
                folded[name] = self._fold_leading(name, label)
            elif rows := _rows(label):
                x = self._each(name).movedim(1 + label.index(rows), 1).flatten(0, 1)
                order = self.orders[rows]
                folded[name] = (x if order is None else x.index_select(0, order)).movedim(
                    0, label.index(rows)
                )
        if "positions" in folded and self.mapped & {"cos", "sin"}:
            length, positions = (
                self.shapes["cos"][0],
                torch.as_tensor(folded["positions"], device=self.device),
            )
            first = (length * self._arange(self.count)).reshape(-1, *[1] * len(self.leading))
            folded["positions"] = torch.where((positions >= 0) & (positions < length), positions + first, -1)
            folded |= {name: self._each(name).flatten(0, 1) for name in ("cos", "sin")}
        if "asked" in folded:
            folded["asked"] = folded["asked"].any()
        if "lses" in folded and not self.packed:
            options = options._replace(axis=-len(core(self.labels["lses"])))
        if "sinks" in folded:
            options = options._replace(form=options.form._replace(per_sequence=True))
        if renumbering.reads_numbers(options):
            options = self._renumber(folded, options)
        if unfolded := self.mapped - folded.keys():
            raise NotImplementedError(
                f"{min(unfolded)} is mapped, but torch.vmap cannot map a cache. Keep the pages of all "
                "samples in one cache, and map the table."
            )
        return arrays | folded, options

    def unfold(self, x: torch.Tensor, result: View) -> torch.Tensor:
        label = self.axes.label(result.name, result.ndim)
        if rows := _rows(label):
            x, order = x.movedim(label.index(rows), 0), self.orders[rows]
            x = x if order is None else x.index_select(0, order.argsort())
            return x.unflatten(0, (self.count, result.shape[label.index(rows)])).movedim(
                1, 1 + label.index(rows)
            )
        if not label:  # the gradient of a function's array
            return x
        own = result.shape[: count_leading(label, result.ndim)]
        if not self.wrt:  # the lists of a sparse index may have got longer
            tail = x.shape[x.ndim - len(core(label)) :]
            return x.reshape(
                self.count, *own, *(n for n, axis in zip(tail, core(label), strict=True) if axis != "1")
            )
        if self.flat:
            x = x.unflatten(0, (self.count, *self.leading))
            x = x.sum_to_size(self.count, *_padded(own, len(self.leading)), *x.shape[1 + len(self.leading) :])
        return x.reshape(self.count, *result.shape)

    def _each(self, name: str) -> torch.Tensor:
        x = self.arrays[name]
        return x if name in self.mapped else x.expand(self.count, *x.shape)

    def _arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.device)

    def _fold_leading(self, name: str, label: str) -> Any:
        x, shape = self.arrays[name], self.shapes[name]
        split = count_leading(label, len(shape))
        own, tail = _padded(shape[:split], len(self.leading)), shape[split:]
        if "1" in label:
            tail = (*tail[: core(label).index("1")], 1, *tail[core(label).index("1") :])
        tail = _padded(tail, len(core(label)))
        if name in _SHARED and name not in self.mapped and name not in self.wrt:
            if not self.flat:
                return x
            if math.prod(own) == 1:
                return x.reshape(tail)
        leading = self.leading if self.flat else own
        final = (self.count * math.prod(leading),) if self.flat else (self.count, *leading)
        if not self.count:  # an empty list would lose its shape
            self.arrays[name] = x = torch.as_tensor(x, device=self.device)
        if isinstance(x, torch.Tensor):
            x = self._each(name).reshape(self.count, *own, *tail)
            return x.expand(self.count, *leading, *tail).reshape(*final, *tail)
        return (
            np.broadcast_to(np.reshape(x, own + tail), (self.count, *leading, *tail))
            .reshape(*final, *tail)
            .tolist()
        )

    def _fold_offsets(self) -> Arrays:
        rows = {
            letter: self.shapes[name][label.index(letter)]
            for name, label in self.labels.items()
            if (letter := _rows(label))
        }
        folded: Arrays = {}
        for name, letter in OFFSETS.items():
            source = "q_offsets" if name == "kv_offsets" and name not in self.shapes and "U" in rows else name
            if source not in self.shapes:
                continue
            offsets = self.arrays[source]
            if not self.count:
                folded[name], self.orders[letter] = [0], None
                continue
            if not isinstance(offsets, torch.Tensor) and (offsets[0], offsets[-1]) == (0, rows.get(letter)):
                ends = [
                    int(sample * offsets[-1] + end) for sample in range(self.count) for end in offsets[1:]
                ]
                folded[name], self.orders[letter] = [0, *ends], None
                continue
            offsets = (
                torch.as_tensor(offsets, device=self.device).long().expand(self.count, self.shapes[source][0])
            )
            folded[name], self.orders[letter] = _end_to_end(offsets, rows.get(letter))
        return folded

    def _renumber(self, folded: Arrays, options: Options) -> Options:
        sequences = math.prod(self.leading)
        numbers = self._arange(self.count * sequences)
        b, sample = numbers % sequences, numbers // sequences
        if "seed" in self.arrays:
            seed = self.arrays["seed"]
            seeds = renumbering.seed_as_tensor(seed, self.device).reshape(
                self.count if "seed" in self.mapped else 1, -1
            )
            options = renumbering.with_seeds(
                folded, options, seeds.expand(self.count, sequences).flatten(), b
            )
        read = [name for name in self.arrays if parameter_of(name) in PARAMETERS]
        stacked = [name for name in read if name in self.mapped or name in self.wrt]
        folded |= {name: self._each(name) if name in stacked else self.arrays[name] for name in read}
        return renumbering.with_lookups(folded, options, {"b": b, "sample": sample}, stacked)


def _end_to_end(offsets: torch.Tensor, rows: int | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The offsets of all samples' sequences, and the order of rows that puts those of no sequence last.

    An offset that is out of its sample's range becomes -1, so that it stays a bad index.
    """
    limit = MAX_LENGTH if rows is None else rows
    start = offsets[:, :1].clamp(0, limit)
    end = offsets[:, -1:].clamp(0, limit).maximum(start)
    moved = torch.where((offsets >= start) & (offsets <= end), offsets - end + (end - start).cumsum(0), -1)
    # One sample's last offset is the next one's first.
    firsts = torch.cat([moved[:1, :1], moved[1:, :1].minimum(moved[:-1, -1:])])
    joined = torch.cat([torch.cat([firsts, moved[:, 1:]], 1)[:, :-1].flatten(), moved[-1, -1:]])
    if rows is None:
        return joined, None
    row = torch.arange(rows, device=offsets.device)
    return joined, ((row < start) | (row >= end)).flatten().to(torch.uint8).argsort(stable=True)


def _rows(label: str) -> str:
    return "T" if "T" in label else "U" if "U" in label else ""


def _shape(x: Any) -> Shape:
    return tuple(x.shape) if isinstance(x, torch.Tensor) else np.shape(x)


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + tuple(shape)
