"""`from_torch` and `to_torch`."""

import gc
import weakref

import numpy as np
import pytest
import torch

import cupyattn as ca

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn)
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 1:4],
    "broadcast": lambda x: x[:, 1:2].expand(3, 7, 5),
    "scalar": lambda x: x[1, 2, 3],
}


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64, torch.bool], ids=str)
def test_a_round_trip_keeps_memory_strides_and_dtype(backend, dtype):
    whole = torch.arange(60.0).reshape(3, 4, 5).to(dtype).to(backend.device)
    for name, view in VIEWS.items():
        tensor = view(whole)
        array = ca.from_torch(tensor)
        assert isinstance(array, np.ndarray) != backend.on_gpu
        assert f"torch.{array.dtype.name}" == str(dtype)
        assert (address(array), array.shape) == (tensor.data_ptr(), tensor.shape), name
        assert array.strides == tuple(stride * dtype.itemsize for stride in tensor.stride()), name
        back = ca.to_torch(array)
        assert (back.dtype, back.device, back.shape) == (dtype, tensor.device, tensor.shape), name
        assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride()), name


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_mean_the_same(dtype):
    values = [-1.5, 0.0, 0.25, 448.0]
    assert ca.from_torch(torch.tensor(values).to(dtype)).astype(np.float64).tolist() == values


def test_zero_sized_arrays(backend):
    array = ca.from_torch(torch.empty(2, 0, 3, dtype=torch.bfloat16, device=backend.device))
    back = ca.to_torch(array)
    assert array.shape == back.shape == (2, 0, 3)
    assert (back.dtype, back.device.type) == (torch.bfloat16, backend.device)


def test_an_array_keeps_its_tensor_alive(backend):
    tensor = torch.full((1 << 16,), 3.0, device=backend.device)
    array = ca.from_torch(tensor)[5:]
    tensor.set_()
    del tensor
    gc.collect()
    others = [torch.zeros(1 << 16, device=backend.device) for _ in range(8)]
    assert (ca.to_torch(array) == 3).all() and not torch.stack(others).any()


def test_a_tensor_keeps_its_array_alive_and_no_longer():
    owner = np.ones(8, "bfloat16")
    tensor, alive = ca.to_torch(owner)[2:], weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is not None and (tensor == 1).all()
    del tensor
    gc.collect()
    assert alive() is None


@pytest.mark.gpu
def test_a_tensor_keeps_cupy_memory_allocated_and_no_longer():
    import cupy

    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        tensor = ca.to_torch(cupy.empty(1024, "bfloat16"))[2:]
    gc.collect()
    assert pool.used_bytes() == 2048
    del tensor
    gc.collect()
    assert pool.used_bytes() == 0


def test_reversed_axes_never_reach_torch(backend):
    array = backend(torch.arange(6.0).reshape(2, 3))
    with pytest.raises(ValueError, match=r"array has strides \(12, -4\).*copy"):
        ca.to_torch(array[:, ::-1])
    assert ca.to_torch(array[1:][::-1]).tolist() == [[3, 4, 5]]
    assert ca.to_torch(array[::-1, :0]).shape == (2, 0)


def test_a_gradient_is_not_dropped_silently(backend):
    tensor = torch.ones(3, device=backend.device, requires_grad=True)
    with pytest.raises(ValueError, match=r"requires a gradient.*detach"):
        ca.from_torch(tensor)
    with torch.no_grad():
        assert address(ca.from_torch(tensor)) == tensor.data_ptr()


@pytest.mark.parametrize(
    ("convert", "value", "error", "message"),
    [
        (ca.from_torch, np.ones(2), TypeError, "must be a torch tensor, but is ndarray"),
        (ca.from_torch, torch.ones(2).to_sparse(), TypeError, "plain strided tensor"),
        (ca.from_torch, torch.ones(2, device="meta"), TypeError, "on meta"),
        (ca.from_torch, torch.ones(2, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
        (ca.to_torch, torch.ones(2), TypeError, "must be a CuPy or NumPy array, but is Tensor"),
        (ca.to_torch, [1.0], TypeError, "but is list"),
        (ca.to_torch, np.array(["a"]), TypeError, "which torch does not have"),
        (ca.to_torch, np.ones(2, np.dtype("f4").newbyteorder()), TypeError, "which torch does not have"),
        (ca.to_torch, np.zeros(2, "f4,i1")["f0"], ValueError, "byte strides"),
    ],
    ids=range(9),
)
def test_mistakes(convert, value, error, message):
    with pytest.raises(error, match=message):
        convert(value)


@pytest.mark.gpu
@pytest.mark.parametrize("writer", ["torch", "cupy"])
def test_the_receiving_stream_waits(writer):
    import cupy

    tensor, ones, copy = (torch.full((1024,), x, device="cuda") for x in (0.0, 1.0, 0.0))
    array = ca.from_torch(tensor)
    torch_stream, cupy_stream = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    streams = [torch_stream, torch.cuda.ExternalStream(cupy_stream.ptr)]
    writing, reading = streams if writer == "torch" else streams[::-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(writing):
        torch.cuda._sleep(50_000_000)
        tensor.copy_(ones)
    with torch.cuda.stream(torch_stream), cupy_stream:
        ca.from_torch(tensor) if writer == "torch" else ca.to_torch(array)
    with torch.cuda.stream(reading):
        copy.copy_(tensor)
    torch.cuda.synchronize()
    assert (copy == 1).all()
