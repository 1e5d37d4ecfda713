"""Runs a planner on shapes alone, which tells torch's tracers what an op returns and what it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..core.arrays import Array, Library, torch_library
from ..core.views import Buffer, Shape, View, contiguous_strides
from ..runtime.call import Call
from ..runtime.registry import Arrays, Op, Options, refuse_gradient


class ShapeCall(Call):
    """Shows a planner the dtypes and the shapes of tensors, which may be symbolic, and computes nothing."""

    computes = False

    def __init__(self, arrays: Arrays, differentiable: bool) -> None:
        self.tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
        self.differentiable = differentiable
        dtype_of = torch_library().numpy_dtype
        super().__init__(arrays | {name: np.zeros((), dtype_of(name, x)) for name, x in self.tensors.items()})

    def empty(self, name: str, shape: Shape, dtype: np.dtype) -> View:
        self.allocated.append(View(name, dtype, shape, contiguous_strides(shape), Buffer(-1)))
        return self.allocated[-1]

    def writes(self, view: View, may_be: Sequence[str] = ()) -> View:
        self.written.append(view)
        return view

    def new(self, result: Any) -> list[View]:
        """The members of the planner's result that are not arguments."""
        return [view for view in members(result) if view.buffer.slot < 0]

    def _view(self, name: str, library: Library, array: Array) -> View:
        if name not in self.tensors:
            return super()._view(name, library, array)
        if not self.differentiable and torch_library().needs_gradient(self.tensors[name]):
            refuse_gradient(name)
        shape = tuple(self.tensors[name].shape)
        return View(name, array.dtype, shape, contiguous_strides(shape), Buffer(self.slots[name]))


def dry_run(op: Op, arrays: Arrays, options: Options) -> tuple[ShapeCall, Any]:
    call = ShapeCall(arrays, op.gradient is not None)
    return call, op.planner(call, options)


def members(result: Any) -> Sequence[Any]:
    return () if result is None else [result] if isinstance(result, View | torch.Tensor) else result
