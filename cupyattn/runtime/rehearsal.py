"""Plans calls on arrays that do not exist, to learn which kernels they would launch."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.arrays import Array, Library
from ..core.views import FLOAT64, FLOATS, INT64, Buffer, Shape, View, contiguous_strides
from ..jit.compiler import Kernel
from ..jit.launch import Launch
from ..jit.program import Program
from ..jit.target import Target
from .call import Call
from .dispatch import rehearsing
from .gradients import run_backward, run_forward
from .registry import Arrays, Op, Options

_ALIGNMENT = 256  # elements; no kernel asks more of a stride
_MOST_LAUNCHES = 40


@dataclass(frozen=True)
class Phantom:
    """All that a planner can know of a GPU array."""

    dtype: np.dtype
    shape: Shape
    strides: Shape  # in elements
    misalignment: int = 0

    def resized(self, lengths: Mapping[int, int]) -> Phantom:
        """With new lengths on some axes, and the same order of axes in memory, gaps and repeats."""
        shape, strides = [lengths.get(axis, n) for axis, n in enumerate(self.shape)], list(self.strides)
        order = [axis for axis, n in enumerate(self.shape) if n > 1 and self.strides[axis]]
        order.sort(key=lambda axis: abs(self.strides[axis]))
        for axis in sorted(lengths, reverse=True):
            if self.shape[axis] <= 1:  # its stride may mean nothing, so it goes outside the later axes
                order.insert(max((i + 1 for i, inner in enumerate(order) if inner > axis), default=0), axis)
        old_extent = extent = 1
        for axis in order:
            old = abs(self.strides[axis])
            old = max(old, old_extent) if self.shape[axis] <= 1 else old
            stride = old if extent == old_extent else extent
            if old != old_extent and extent != old_extent:  # a slice of a larger array
                stride += (old - extent - 1) % _ALIGNMENT + 1
            strides[axis] = -stride if self.strides[axis] < 0 else stride
            old_extent, extent = old * max(self.shape[axis], 1), stride * shape[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides))


class Rehearsal:
    """Collects one launch of each kernel that its calls need."""

    def __init__(self, target: Target | None) -> None:
        self.target = target  # None on the host, where calls are only checked
        self.launches: dict[Hashable, Launch] = {}
        self.latest: set[Hashable] = set()  # the kernels of the last plan

    def plan(self, op: Op, arrays: Arrays, options: Options, wrt: tuple[str, ...]) -> None:
        """With `wrt`, also the backward pass, for each form that the results' gradients commonly have."""
        self.latest = set()
        token = rehearsing.set(self._plan_one)
        try:
            if not wrt:
                self._plan_one(op, arrays, options)
                return
            result, saved = run_forward(op, arrays, options, wrt)
            results = result if isinstance(result, tuple) else (result,)
            for incoming in itertools.product(*[(x, _repeated(x), None) for x in results]):
                if any(incoming):
                    run_backward(op, arrays, options, wrt, saved, *incoming)
        except _TooManyLaunches:
            pass
        finally:
            rehearsing.reset(token)

    def _plan_one(self, op: Op, arrays: Arrays, options: Options) -> Any:
        call = _PhantomCall(arrays, self.target and _KernelList(self.target, self.launches, self.latest))
        result = op.planner(call, options)
        return phantom_of(result) if isinstance(result, View) else result and tuple(map(phantom_of, result))


def phantom_of(view: View) -> Phantom:
    return Phantom(view.dtype, view.shape, view.strides, view.buffer.misalignment)


def _repeated(result: Phantom) -> Phantom:
    """The gradient that a sum hands back."""
    return replace(result, strides=(0,) * len(result.shape))


class _TooManyLaunches(Exception):
    """A planner is cutting a huge call into pieces, which only repeats kernels."""


class _KernelList(Program):
    def __init__(self, target: Target, known: dict[Hashable, Launch], used: set[Hashable]) -> None:
        super().__init__(target)
        self.known, self.used, self.count = known, used, 0

    def launch(
        self, kernel: Kernel, blocks: int, threads: int, values: Mapping[str, Any], shared_bytes: int = 0
    ) -> None:
        self.count += 1
        if self.count > _MOST_LAUNCHES:
            raise _TooManyLaunches
        if not blocks:
            return
        self.used.add((kernel, shared_bytes))
        if (kernel, shared_bytes) not in self.known:
            super().launch(kernel, blocks, threads, values, shared_bytes)
            self.known[kernel, shared_bytes] = self.launches[-1]


class _PhantomCall(Call):
    """Its arrays are phantoms and ints. Without a program it computes nothing."""

    def __init__(self, arrays: Arrays, program: Program | None) -> None:
        self.phantoms = {name: x for name, x in arrays.items() if isinstance(x, Phantom)}
        super().__init__(arrays | {name: np.empty((), x.dtype) for name, x in self.phantoms.items()})
        self.program, self.computes = program, program is not None

    def indices(self, name: str) -> View:
        return self._phantom(name)

    def constants(self, name: str) -> View:
        view = self._phantom(name)
        return view if view.dtype in FLOATS else view._replace(dtype=FLOAT64)  # it was a list of ints

    def empty(self, name: str, shape: Shape, dtype: np.dtype) -> View:
        return View(name, dtype, shape, contiguous_strides(shape), Buffer(len(self.objects)))

    def writes(self, view: View, may_be: Sequence[str] = ()) -> View:
        return view

    def _view(self, name: str, library: Library, array: Array) -> View:
        return self._phantom(name)

    def _phantom(self, name: str) -> View:
        x = self.phantoms.get(name) or Phantom(INT64, (), ())  # or else it is an int
        return View(name, x.dtype, x.shape, x.strides, Buffer(self.slots[name], x.misalignment))
