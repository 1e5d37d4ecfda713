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
from . import recipes, scalars


class ShapeCall(Call):
    """Shows a planner the dtypes and the shapes of tensors, which may be symbolic, and computes nothing."""

    computes = False

    def __init__(self, arrays: Arrays, differentiable: bool) -> None:
        self.tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)}
        self.differentiable = differentiable
        self.read: set[str] = set()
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
        tensor, leader = self.tensors[name], self.tensors.get(self.leader)
        if not self.differentiable and torch_library().needs_gradient(tensor):
            refuse_gradient(name)
        is_host_index = tensor.is_cpu and tensor.dtype in (torch.int32, torch.int64)
        if leader is not None and tensor.device != leader.device and not is_host_index:
            error = ValueError if tensor.is_cuda and leader.is_cuda else TypeError
            raise error(f"{name} is on {tensor.device}, but {self.leader} is on {leader.device}.")
        self.read.add(name)
        shape = tuple(tensor.shape)
        return View(name, array.dtype, shape, contiguous_strides(shape), Buffer(self.slots[name]))


def dry_run(op: Op, arrays: Arrays, options: Options) -> tuple[ShapeCall, Any]:
    call = ShapeCall(arrays, op.gradient is not None)
    return call, op.planner(call, options)


def describe(op: Op, arrays: Arrays, options: Options) -> tuple[ShapeCall, Any, recipes.Recipe]:
    """`dry_run` of arguments as a tracer has them, and the recipe in which their numbers are plain."""
    options, numbers = scalars.set_aside(options)
    tensors = {name: x for name, x in arrays.items() if isinstance(x, torch.Tensor)} | numbers
    recipe = recipes.read(recipes.write(op, arrays | numbers, options, list(tensors)))
    return *dry_run(op, recipe.constants | tensors, recipe.options), recipe


def assemble(result: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """The tensors in the form of a planner's result: one, a tuple or None."""
    return tensors[0] if isinstance(result, View | torch.Tensor) else result and tuple(tensors)


def members(result: Any) -> Sequence[Any]:
    return () if result is None else [result] if isinstance(result, View | torch.Tensor) else result
