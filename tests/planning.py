"""Plans GPU calls and compiles their kernels where there is no GPU."""

import functools
import math
import re
from unittest import mock

import numpy as np
import pytest

from cupyattn.jit import compiler, structs
from cupyattn.jit.target import Target
from cupyattn.runtime import dispatch
from cupyattn.runtime.call import Call

ARCHS = (75, 80, 86, 89, 90, 100, 120)


def fake(shape, dtype="bfloat16"):
    """A CuPy array with no memory behind it. It can be sliced and transposed, but not read."""
    cupy = pytest.importorskip("cupy")
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(1 << 40, nbytes, None, 0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def plan(function, *args, arch=90, **options):
    """The `Program` that a public function records for fake arrays."""
    programs = []

    class Recorded(Exception):
        pass

    def stop(call, result):
        programs.append(call.program)
        raise Recorded

    with (
        mock.patch.object(dispatch, "Call", functools.partial(Call, target=Target.of(arch))),
        mock.patch.object(dispatch, "build_replay", stop),
        mock.patch.object(dispatch, "_plans", {}),
        pytest.raises(Recorded),
    ):
        function(*args, **options)
    return programs[0]


def assert_compiles(program, spills_allowed=False):
    """Each kernel compiles cleanly, fits its architecture, and agrees with the host about its parameters."""
    assert program.launches
    for launch in program.launches:
        log = compile_log(launch.kernel, launch.arch)
        report = log.partition(f"entry function '{launch.kernel.entry}'")[2].partition("entry function")[0]
        assert report, log
        assert "C75" not in log and "warning" not in log, log
        assert spills_allowed or " 0 bytes spill stores" in report, log
        static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        assert static + launch.shared_bytes <= program.target.shared_bytes


@functools.cache
def compile_log(kernel, arch):
    name = structs.parameter_name(kernel.file, kernel.entry)
    layout = structs.read_type(kernel.file, name)
    checks = [f"sizeof({name}) == {layout.size}"]
    checks += [f"sizeof({name}::{field}) == {kind.size}" for field, (_, kind) in layout.fields.items()]
    source = kernel.source(arch) + "".join(f"static_assert({check});\n" for check in checks)
    return compiler.compile_cubin(source, arch)[1]
