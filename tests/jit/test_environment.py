"""Broken set-ups: a kernel cache that cannot be used, and missing or mismatched parts of CUDA."""

import builtins
import functools
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import cupyattn as ca
from cupyattn.core import environment
from cupyattn.jit import compiler, target
from cupyattn.runtime import dispatch
from tests.support import reference
from tests.support.fake_gpu import fake
from tests.support.processes import ROOT, python

cupy = pytest.importorskip("cupy")
KERNELS = [compiler.Kernel.of("common/upload.cu", "upload", UNUSED=i) for i in range(2)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A process that has compiled nothing, and its cache folder."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    monkeypatch.setattr(dispatch, "_plans", {})
    for name in ("load", "_cached_cubin"):
        monkeypatch.setattr(compiler, name, functools.cache(getattr(compiler, name).__wrapped__))
    return tmp_path / "kernels"


@pytest.fixture
def machine(folder, monkeypatch):
    """What CuPy answers on a sound Hopper machine. NVRTC is real, and the driver only keeps its cubins."""
    state = SimpleNamespace(driver=13000, build=13000, nvrtc=(13, 0), archs=(75, 90, 120), card=90, cubins=[])
    function = SimpleNamespace(ptr=1)
    module = SimpleNamespace(load=state.cubins.append, get_function=lambda name: function)
    for name, value in {
        "cupy.cuda.runtime.driverGetVersion": lambda: state.driver,
        "cupy.cuda.runtime.getDeviceCount": lambda: 1,
        "cupy.cuda.driver.get_build_version": lambda: state.build,
        "cupy.cuda.driver.funcGetAttribute": lambda attribute, function: 0,
        "cupy.cuda.nvrtc.getVersion": lambda: state.nvrtc,
        "cupy.cuda.nvrtc.getSupportedArchs": lambda: state.archs,
        "cupy.cuda.Device": lambda *device: SimpleNamespace(compute_capability=str(state.card)),
        "cupy.cuda.Module": lambda: module,
        "cupyattn.jit.compiler.device_properties": lambda device: (state.card, 132),
        "cupyattn.core.environment._installed_builds": lambda: [f"cupy-cuda{state.build // 1000}x"],
    }.items():
        monkeypatch.setattr(name, value)
    return state


def load_all():
    """The warnings from loading two kernels, as a new process would."""
    compiler.load.cache_clear()
    compiler._cached_cubin.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kernel in KERNELS:
            compiler.load(kernel, 90, 0, 0)
    return [str(warning.message) for warning in caught]


def test_cupy_compiles_in_memory_once_its_folder_has_failed(machine, monkeypatch):
    def raw_kernel(code, name, options):
        if os.environ["CUPY_CACHE_IN_MEMORY"] != "1":
            raise PermissionError(13, "Permission denied")
        return mock.Mock()

    monkeypatch.setattr(cupy, "RawKernel", raw_kernel)
    [message] = load_all()
    assert "CUPY_CACHE_DIR" in message and "Permission denied" in message


@pytest.mark.parametrize("fault", ["create", "write", "read"])
def test_an_older_nvrtc_works_without_its_folder(machine, folder, monkeypatch, fault):
    machine.nvrtc = (12, 8)
    if fault == "create":
        folder.touch()
    else:
        name = "tempfile.NamedTemporaryFile" if fault == "write" else "pathlib.Path.read_bytes"
        monkeypatch.setattr(name, mock.Mock(side_effect=PermissionError(13, "Permission denied")))
    [message] = load_all()
    assert "CUPY_CACHE_DIR" in message
    assert [cubin[:4] for cubin in machine.cubins] == [b"\x7fELF"] * 2


def test_an_older_nvrtc_reuses_sound_files_and_replaces_damaged_ones(machine, folder):
    machine.nvrtc = (12, 8)
    assert not load_all()
    files = {path: path.read_bytes() for path in folder.iterdir()}
    damaged = min(files)
    damaged.write_bytes(files[damaged][:-100])
    with mock.patch.object(compiler, "compile_cubin", wraps=compiler.compile_cubin) as compile_cubin:
        assert not load_all()
    assert compile_cubin.call_count == 1 and machine.cubins[2:] == machine.cubins[:2]
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def warnings_without_a_folder(tmp_path, code):
    """Those that name CUPY_CACHE_DIR, from a new process whose folder would lie under a file."""
    (tmp_path / "file").touch()
    named = str(tmp_path / "file" / "kernels")
    script = f"""
import os, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    {code}
assert os.environ["CUPY_CACHE_DIR"] == {named!r} and os.environ["CUPY_CACHE_IN_MEMORY"] == "1"
print(sum("CUPY_CACHE_DIR" in str(warning.message) for warning in caught))
"""
    return int(python("-c", script, cwd=ROOT, CUPY_CACHE_DIR=named, CUPY_CACHE_IN_MEMORY="0"))


def test_cupy_is_imported_though_its_folder_cannot_be_created(tmp_path):
    code = "from cupyattn.core.environment import import_cupy; import_cupy().cuda"
    assert warnings_without_a_folder(tmp_path, code) == 1


@pytest.mark.gpu
def test_a_call_works_though_the_folder_cannot_be_created(tmp_path):
    code = (
        "import torch, cupyattn as ca; x = torch.full((4, 8), 3.0).cuda(); "
        "assert (ca.rms_norm(x, x[0]).cpu() - 3).abs().max() < 1e-3"
    )
    assert warnings_without_a_folder(tmp_path, code) == 1


@pytest.mark.gpu
def test_hopper_attention_by_the_route_for_older_nvrtc(folder, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper takes this route")
    monkeypatch.setattr(compiler, "_REPEATS_OPTIONS", (99, 0))
    q, k, v = torch.randn(3, 1, 1024, 8, 128).bfloat16()
    for source in ("the compiler", "the folder"):
        out = ca.attention(q.cuda(), k.cuda(), v.cuda(), causal=True)
        reference.assert_attention(out.cpu(), q, k, v, causal=True, what=source)
        assert list(folder.glob("cupyattn-*"))
        dispatch.forget_plans()
        compiler.load.cache_clear()
        compiler._cached_cubin.cache_clear()
        monkeypatch.setattr(compiler, "compile_cubin", mock.Mock(side_effect=AssertionError))


FAILURE = mock.Mock(side_effect=RuntimeError("CUDA's own words"))
TWO_BUILDS = ["cupy-cuda12x", "cupy-cuda13x"]
MENDS_TWO_BUILDS = "pip uninstall -y cupy-cuda12x cupy-cuda13x && pip install cupy-cuda13x"


@pytest.mark.parametrize(
    ("state", "patches", "message"),
    [
        ({"driver": 0}, {}, "No NVIDIA driver .* ubuntu-drivers install"),
        ({"driver": 11080}, {}, "supports CUDA 11.8, .* ubuntu-drivers install"),
        ({"driver": 12040}, {}, "CUDA 12.4, .* pip uninstall -y cupy-cuda13x && pip install cupy-cuda12x"),
        ({}, {"cupy.cuda.runtime.getDeviceCount": FAILURE}, "no GPU .* CUDA_VISIBLE_DEVICES"),
        ({}, {"cupyattn.core.environment._installed_builds": lambda: TWO_BUILDS}, MENDS_TWO_BUILDS),
    ],
)
def test_a_call_names_a_faulty_driver_or_build(machine, monkeypatch, state, patches, message):
    vars(machine).update(state)
    for name, value in patches.items():
        monkeypatch.setattr(name, value)
    monkeypatch.setattr(target, "device_properties", FAILURE)
    with pytest.raises(RuntimeError, match=message):
        ca.swiglu(fake((4, 8)), fake((4, 8)))


def test_a_call_names_a_card_that_is_too_old(machine, monkeypatch):
    machine.card = 70
    monkeypatch.setattr(target, "device_properties", lambda device: (70, 80))
    with pytest.raises(RuntimeError, match=r"capability 7\.0, .* CUDA_VISIBLE_DEVICES"):
        ca.swiglu(fake((4, 8)), fake((4, 8)))


@pytest.mark.parametrize(
    ("state", "patches", "message"),
    [
        ({}, {"cupy.cuda.nvrtc.getVersion": FAILURE}, r"NVRTC, .* not found.* pip install .*==13"),
        ({}, {"cuda.pathfinder.find_nvidia_header_directory": lambda name: None}, "headers.* pip install"),
        (
            {"build": 12090, "nvrtc": (12, 6), "archs": (70, 90), "card": 120},
            {},
            r"NVRTC 12\.6 .* 12\.0\. .* pip install --upgrade .*==12",
        ),
        ({"driver": 12080, "build": 12090}, {}, r"NVRTC 13\.0, .* pip uninstall -y nvidia-cuda-nvrtc"),
        ({}, {}, "^CUDA's own words$"),
    ],
)
def test_loading_names_a_faulty_compiler(machine, monkeypatch, state, patches, message):
    vars(machine).update(state)
    for name, value in {**patches, "cupy.RawKernel": FAILURE}.items():
        monkeypatch.setattr(name, value)
    with pytest.raises(RuntimeError, match=message):
        load_all()


@pytest.mark.parametrize(
    ("builds", "error", "message"),
    [
        ([], ModuleNotFoundError(name="cupy"), "not installed.*: pip install cupy-cuda13x"),
        (["cupy-cuda12x"], ImportError(), "fails to load.*: pip uninstall -y cupy-cuda12x && pip install"),
        (TWO_BUILDS, ImportError(), MENDS_TWO_BUILDS),
        (TWO_BUILDS, None, MENDS_TWO_BUILDS),
    ],
)
def test_importing_names_a_faulty_cupy(folder, monkeypatch, builds, error, message):
    def importing(name, *arguments, real=builtins.__import__):
        if name == "cupy" and error:
            raise error
        return cupy if name == "cupy" else real(name, *arguments)

    monkeypatch.setattr(environment, "_installed_builds", lambda: builds)
    monkeypatch.delitem(sys.modules, "cupy")
    expected = pytest.raises(ImportError, match=message) if error else pytest.warns(match=message)
    with expected, mock.patch.object(builtins, "__import__", importing):
        environment.import_cupy()


def test_the_installed_build_is_found():
    assert len(environment._installed_builds()) == 1


def test_threads_that_compile_at_once_open_nvrtc_in_turn():
    """Otherwise one of them may not find NVRTC's built-in library."""
    inside, overlaps = [], []

    def slow_version():
        inside.append(None)
        time.sleep(0.02)
        overlaps.append(len(inside))
        inside.pop()
        return 13, 0

    pytest.importorskip("cupy")
    with mock.patch("cupy.cuda.nvrtc.getVersion", slow_version), ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: compiler.compile_cubin("", 80), range(4)))
    assert overlaps == [1] * 4
