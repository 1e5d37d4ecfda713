"""Tests build their data as torch tensors, and hand it to the library as each kind of array."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.core.arrays import torch_library


@functools.cache
def gpu_problem():
    """Why the GPU tests cannot run, or None if they can."""
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return str(error).strip().splitlines()[0]
    return None if torch.cuda.is_available() else "this torch has no CUDA"


@dataclass(frozen=True)
class Kind:
    name: str
    device: str

    @property
    def on_gpu(self):
        return self.device == "cuda"

    def __call__(self, tensor):
        """The tensor as this kind. One that is on `self.device` already keeps its memory and strides."""
        if isinstance(tensor, functools.partial):  # a score or mask function
            return functools.partial(tensor, **{name: self(x) for name, x in tensor.keywords.items()})
        if not isinstance(tensor, torch.Tensor):
            return tensor
        tensor = tensor.to(self.device)
        if self.name == "numpy":
            return torch_library().to_numpy(tensor)
        return ca.from_torch(tensor) if self.name == "cupy" else tensor

    def tensor(self, array):
        """A result, which must be of this kind, as a tensor over the same memory."""
        if self.name == "numpy":
            assert isinstance(array, np.ndarray)
            if array.dtype.name in ("bfloat16", "float8_e4m3fn"):
                bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
                return bits.view(getattr(torch, array.dtype.name))
            return torch.from_numpy(array)
        if self.name == "cupy":
            assert type(array).__module__.startswith("cupy")
            return ca.to_torch(array)
        assert isinstance(array, torch.Tensor) and array.device.type == self.device
        return array

    def call(self, function, *args, **options):
        """Call with every tensor converted to this kind, and convert the results back."""

        def convert(value, one):
            if not isinstance(value, tuple):
                return None if value is None else one(value)
            members = [convert(member, one) for member in value]
            return type(value)(*members) if hasattr(value, "_fields") else tuple(members)

        result = function(*convert(args, self), **{name: convert(v, self) for name, v in options.items()})
        return convert(result, self.tensor)


KINDS = {
    "numpy": Kind("numpy", "cpu"),
    "torch_cpu": Kind("torch_cpu", "cpu"),
    "cupy": Kind("cupy", "cuda"),
    "torch_cuda": Kind("torch_cuda", "cuda"),
}
GPU_KINDS = ("cupy", "torch_cuda")


def kind_params(names):
    return [pytest.param(KINDS[n], id=n, marks=[pytest.mark.gpu] * (n in GPU_KINDS)) for n in names]
