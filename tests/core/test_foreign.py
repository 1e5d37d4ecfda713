"""CUDA arrays of libraries other than CuPy and torch, and arrays on a device that is not the current one."""

import collections
import gc
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cupyattn as ca
from cupyattn.core import devices, foreign
from cupyattn.runtime import dispatch
from tests.support.fake_gpu import FakeGpu, fake

cupy = pytest.importorskip("cupy")


class Interface:
    """As Numba's arrays, it has no DLPack."""

    def __init__(self, array, **changes):
        self.array = array
        layout = {"shape": array.shape, "typestr": array.dtype.str, "strides": array.strides}
        self.__cuda_array_interface__ = layout | {"version": 3, "data": (array.data.ptr, False)} | changes


class Capsule:
    def __init__(self, array):
        self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def gpu():
    """With a `queue` of what is done to streams, and events that are `done` once `finished` is set."""
    gpu, runtime = FakeGpu(), cupy.cuda.runtime
    gpu.finished, gpu.queue = False, []
    event = type("Event", (), {"ptr": 0, "done": property(lambda _: gpu.finished)})
    with (
        gpu,
        mock.patch.object(devices, "libcuda", mock.Mock()),
        mock.patch.multiple(
            cupy.cuda, Event=lambda **_: event(), get_current_stream=lambda device: SimpleNamespace(ptr=70)
        ),
        mock.patch.multiple(
            runtime,
            getDevice=lambda: 0,
            streamIsCapturing=lambda stream: False,
            pointerGetAttributes=lambda address: SimpleNamespace(device=0),
            eventRecord=lambda _, stream: gpu.queue.append(("record", stream)),
            streamWaitEvent=lambda stream, _: gpu.queue.append(("wait", stream)),
        ),
    ):
        yield gpu
        gc.collect()
        foreign.loans.clear()


def array():
    return fake((2, 9, 4, 64), "float16")


def test_the_cuda_array_interface_counts_as_cupy(gpu):
    given = array(), array(), array()[:, ::-1]
    expected = gpu.record(lambda: ca.attention(*given))
    before = dispatch.count_misses()
    assert gpu.record(lambda: ca.attention(*map(Interface, given))) == expected
    assert gpu.record(lambda: ca.attention(given[0], Interface(given[1]), given[2])) == expected
    assert dispatch.count_misses() == before
    assert ca.attention(*given, out=(out := Interface(array()))) is out


def test_an_import_is_held_until_its_kernel_has_run(gpu):
    x = array()
    ca.swiglu(x, x)
    ca.swiglu(x, lent := Interface(array()))
    alive = weakref.ref(lent)
    del lent
    ca.swiglu(x, x)
    assert alive() is not None
    gpu.finished = True
    ca.swiglu(x, x)
    assert alive() is None and foreign.loans == collections.deque()


def test_the_producers_stream_is_ordered_both_ways(gpu):
    ca.swiglu(array(), Interface(array(), stream=50))
    assert gpu.queue[:4] == [("record", 50), ("wait", 70), ("record", 70), ("wait", 50)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (1 << 45, True)}, "out is read-only"),
        ({"mask": 1}, "has a mask"),
        ({"stream": 0}, "stream 0"),
    ],
)
def test_an_interface_that_cannot_be_honoured(gpu, changes, message):
    given = array(), array()
    ca.swiglu(*given, out=Interface(array()))
    with pytest.raises((TypeError, ValueError), match=message):
        ca.swiglu(*given, out=Interface(array(), **changes))


def test_switching_devices_never_touches_the_old_one(gpu):
    with mock.patch.object(devices, "_primary_context", lambda device: f"context {device}"):
        cuda = devices.libcuda()
        cuda.cuCtxPushCurrent_v2.return_value = 0
        with devices.on_device(0):
            assert not cuda.method_calls
        with pytest.raises(KeyError), devices.on_device(1):
            raise KeyError
    assert [call[0] for call in cuda.method_calls] == ["cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"]
    cuda.cuCtxPushCurrent_v2.assert_called_with("context 1")


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [Interface, Capsule])
def test_the_owner_cannot_reuse_memory_that_a_kernel_has_yet_to_read(wrap):
    import torch

    gate, stream = cupy.full((64, 64), 32, "float16"), cupy.cuda.Stream(non_blocking=True)
    ca.swiglu(gate, gate)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        lent = wrap(cupy.full((64, 64), 3, "float16"))
        cupy.cuda.Device().synchronize()
        with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(100_000_000)
            out = ca.swiglu(gate, lent)
        del lent
        cupy.full((64, 64), np.nan, "float16")
        cupy.cuda.Device().synchronize()
    assert isinstance(out, cupy.ndarray) and (out.get() == 96).all()
    ca.swiglu(gate, gate)
    assert not foreign.loans
