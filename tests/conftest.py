"""Array kinds as fixtures. GPU kinds skip without a GPU, or fail if CUPYATTN_REQUIRE_GPU=1."""

import hashlib
import os
from unittest import mock

import filelock
import hypothesis
import pytest
import torch

from cupyattn.cuda.attention import quantise
from cupyattn.jit import compiler
from cupyattn.runtime import call, dispatch
from tests.support.kinds import GPU_KINDS, KINDS, gpu_problem, kind_params

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def require_gpu():
    if problem := gpu_problem():
        (pytest.fail if os.environ.get("CUPYATTN_REQUIRE_GPU") == "1" else pytest.skip)(f"no GPU: {problem}")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def pytest_collection_modifyitems(items):
    """Neighbouring GPU tests want the same kernels, so parallel workers take them in a fixed shuffle."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: digest(item.nodeid) if item.get_closest_marker("gpu") else "")


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """One worker compiles a kernel while the others wait, and then find it in the cache on disk."""
    folder, unlocked = tmp_path_factory.getbasetemp(), compiler._function
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def locked(source, *rest):
        with filelock.FileLock(folder / f"{digest(source)}.lock"):
            return unlocked(source, *rest)

    with mock.patch.object(compiler, "_function", locked):
        yield


@pytest.fixture(scope="session", autouse=True)
def quantising_pays():
    """With precision="8bit", calls of any size quantise. Gives the rule that decides outside the tests."""
    rule = quantise._pays
    with mock.patch.object(quantise, "_pays", lambda *sizes: True):
        yield rule


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")
    if item.get_closest_marker("gpu"):
        require_gpu()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=kind_params(KINDS))
def kind(request):
    """NumPy, torch on the CPU, CuPy, and torch on the GPU."""
    return request.param


@pytest.fixture(params=kind_params(GPU_KINDS))
def gpu_kind(request):
    return request.param


@pytest.fixture(params=kind_params(["numpy", "cupy"]))
def backend(request):
    """One kind for each back end, for tests of arithmetic rather than of conversion."""
    return request.param


@pytest.fixture
def force_arch(monkeypatch):
    """Call it with 80, say, to get that architecture's kernels for the rest of the test."""

    def force(arch):
        monkeypatch.setenv("CUPYATTN_ARCH", str(arch or ""))
        dispatch.forget_plans()

    yield force
    dispatch.forget_plans()


@pytest.fixture
def small_card(monkeypatch):
    """Plans as for two multiprocessors, so that a small call takes the paths of a large one."""
    find_target = call.find_target
    monkeypatch.setattr(call, "find_target", lambda device: find_target(device)._replace(processors=2))
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()
