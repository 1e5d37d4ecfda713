"""Runs GPU calls with no GPU: arrays with no memory, and a driver that records what it is asked to do."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from cupyattn.core import arrays
from cupyattn.jit import compiler, driver, loading, structs
from cupyattn.jit.target import Target
from cupyattn.runtime import dispatch
from cupyattn.runtime.call import Call

STREAM, SCRATCH, RESULTS = 0x5EED_0000_0000, 7 << 44, 6 << 44
_P, _I = ctypes.c_void_p, ctypes.c_int
_addresses = itertools.count(1 << 52, 1 << 40)


def fake(shape, dtype="bfloat16", *, address=None, device=0):
    """A CuPy array with no memory, by default far from all others. It can be sliced, but not read."""
    cupy = pytest.importorskip("cupy")
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(next(_addresses) if address is None else address, nbytes, None, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def plan(function, *args, arch=90, **options):
    """The first `Program` that a call on fake arrays records."""
    with FakeGpu(arch) as gpu:
        function(*args, **options)
    return gpu.programs[0]


def _exported(function, *types):
    """As a library's function, whose caller does not know its types and would cut a bare int to 32 bits."""
    return ctypes.cast(ctypes.CFUNCTYPE(_I, *types)(function), ctypes.CFUNCTYPE(_I))


class FakeGpu(contextlib.ExitStack):
    """Inside its `with` block, calls on fake arrays are planned and run as on a card of this architecture.

    `programs` has what each run of a planner recorded, and `events` every allocation and launch. The driver
    is called through ctypes, as the real one is. A tensor map holds its address and a digest of the rest.
    """

    def __init__(self, arch=90):
        super().__init__()
        self.target = Target.of(arch)
        self.programs, self.events, self.kernels, self.driver_calls = [], [], [], []
        self.cuLaunchKernelEx = _exported(self._launch, _P, _P, _P, _P)
        self.cuTensorMapReplaceAddress = _exported(self._replace, _P, _P)
        self.cuTensorMapEncodeTiled = _exported(self._encode, _P, _I, _I, *[_P] * 5, *[_I] * 4)

    def __enter__(self):
        pytest.importorskip("cupy")
        library = {"is_current": lambda device: True, "stream": lambda device: STREAM, "copy": lambda x: x}
        for patch in (
            mock.patch.multiple(dispatch, Call=self._call, _plans={}),
            mock.patch.multiple(driver, library=lambda: self, ensure_context=lambda device: None),
            mock.patch.object(compiler, "load", functools.cache(self._load)),
            mock.patch.object(loading, "_loaded", set()),
            mock.patch.multiple(arrays.cupy_library(), **library, empty=self._empty, borrow=self._borrow),
        ):
            self.enter_context(patch)
        return self

    def record(self, call):
        """What `call` allocates and launches, and then what it returns or why it refuses."""
        self.events = []
        try:
            result = call()
        except (ValueError, NotImplementedError) as error:
            return [*self.events, ("refused", str(error))]
        results = result if isinstance(result, tuple) else [] if result is None else [result]
        return [*self.events, ("returned", [(x.data.ptr, x.shape, x.strides) for x in results])]

    def record_fresh(self, call):
        with mock.patch.object(dispatch, "_plans", {}):
            return self.record(call)

    def _call(self, *args, **options):
        call = Call(*args, **options, target=self.target)
        self.programs.append(call.program)
        return call

    def _load(self, kernel, arch, device, shared_bytes):
        self.kernels.append(kernel)
        return SimpleNamespace(ptr=self.kernels.index(kernel) + 1)

    def _empty(self, shape, strides, dtype):
        self.events.append(("empty", shape, strides, dtype))
        return fake(shape, dtype, address=RESULTS + (len(self.events) << 40))

    def _borrow(self, nbytes, stream):
        self.events.append(("scratch", nbytes, stream))
        return SCRATCH, None

    def _launch(self, config, function, parameters, extra):
        kernel = self.kernels[function - 1]
        size = structs.read_type(kernel.file, structs.parameter_name(kernel.file, kernel.entry)).size
        data = ctypes.string_at(_P.from_address(parameters).value, size)
        self.events.append(("launch", kernel, ctypes.string_at(config, 52), data))
        return 0

    def _replace(self, destination, address):
        self.driver_calls.append("replace")
        _P.from_address(destination).value = address
        return 0

    def _encode(self, destination, dtype, rank, address, lengths, strides, box, steps, *modes):
        self.driver_calls.append("encode")
        parts = (lengths, 8 * rank), (strides, 8 * rank - 8), (box, 4 * rank), (steps, 4 * rank)
        described = repr((dtype, modes, [ctypes.string_at(*part) for part in parts])).encode()
        ctypes.memmove(destination + 8, hashlib.sha256(described).digest(), 32)
        _P.from_address(destination).value = address
        return destination % 64
