"""Imports CuPy, and says what is wrong with a set-up and which command mends it.

The diagnosis runs only once something has failed, so it costs a sound set-up nothing and never refuses one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_lock = threading.RLock()


class _Loaded:
    """Modules that something else has imported, or None. Code that torch may compile asks this.

    On `sys.modules` the compiler visits every member, which wakes CuPy's lazy modules, and crashes it.
    """

    torch: Any = None
    cupy: Any = None


loaded = _Loaded()
loaded.__dict__ = sys.modules


def import_cupy() -> Any:
    if not sys.modules.get("cupy"):
        with _lock:
            _first_import()
    import cupy  # which waits, if another thread is still importing it

    return cupy


def cache_folder() -> Path:
    """Where CuPy keeps compiled kernels."""
    return Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))


def kernels_stay_in_memory() -> bool:
    return os.environ.get("CUPY_CACHE_IN_MEMORY") == "1"


def give_up_cache_folder(error: OSError) -> None:
    """CuPy reads this switch at each compilation. Its own kernels would fail on the folder as ours did."""
    with _lock:
        if kernels_stay_in_memory():
            return
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    warnings.warn(
        f"The kernel cache cannot be used ({error}), so each process compiles its kernels anew. "
        "To keep them, name a folder that you can write: export CUPY_CACHE_DIR=/path/to/folder",
        RuntimeWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Replace an error from CUDA with its cause, if that lies in the set-up."""
    try:
        yield
    except RuntimeError as error:
        cupy = import_cupy()
        if fault := _rival_builds() or _driver_fault(cupy) or _compiler_fault(cupy):
            raise RuntimeError(fault) from error
        raise


def _first_import() -> None:
    warnings.filterwarnings("ignore", r"(?s).*multiple CuPy packages")  # ours gives the exact commands
    try:
        with _existing_cache_folder():
            import cupy  # noqa: F401
    except (ImportError, AttributeError) as error:  # the second from the files of two builds, mixed
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if missing else "fails to load"
        advice = f"cupyattn needs CuPy to run on a GPU, but it {state}. {_install_for_any_driver()}"
        raise ImportError(_rival_builds() or advice) from error
    if fault := _rival_builds():
        warnings.warn(fault, RuntimeWarning, stacklevel=2)


@contextlib.contextmanager
def _existing_cache_folder() -> Iterator[None]:
    """Importing CuPy creates the folder, and raises if it cannot, even when kernels stay in memory."""
    named = os.environ.get("CUPY_CACHE_DIR")
    try:
        os.makedirs(cache_folder() if named is None else named, exist_ok=True)
    except OSError as error:
        give_up_cache_folder(error)
        os.environ["CUPY_CACHE_DIR"] = os.sep  # never read or written
    try:
        yield
    finally:
        os.environ.pop("CUPY_CACHE_DIR", None)
        os.environ.update({} if named is None else {"CUPY_CACHE_DIR": named})


def _installed_builds() -> list[str]:
    from importlib import metadata  # slow to import

    return [name for name in _BUILDS if next(iter(metadata.distributions(name=name)), None)]


def _install(major: int) -> str:
    builds = _installed_builds()
    removal = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
    return f'{removal}pip install cupy-cuda{major}x "cuda-toolkit[nvrtc,cudart]=={major}.*"'


def _install_for_any_driver() -> str:
    return f"Run this, with 12 in place of 13 if nvidia-smi shows CUDA 12: {_install(13)}"


def _rival_builds() -> str | None:
    if len(builds := _installed_builds()) < 2:
        return None
    return f"{' and '.join(builds)} overwrite each other's files. {_install_for_any_driver()}"


def _driver_fault(cupy: Any) -> str | None:
    runtime = cupy.cuda.runtime
    driver, needed = runtime.driverGetVersion(), cupy.cuda.driver.get_build_version() // 1000
    update = "On Ubuntu: sudo ubuntu-drivers install. In a container: docker run --gpus all"
    if not driver:
        return f"No NVIDIA driver was found. NumPy arrays and CPU tensors work without one. {update}"
    supports = f"The NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}"
    if driver < 12000:
        return f"{supports}, but cupyattn needs 12 or later. Update the driver. {update}"
    if driver // 1000 < needed:
        replace = _install(driver // 1000)
        return f"{supports}, but this CuPy is built for CUDA {needed}. Update the driver, or: {replace}"
    try:
        runtime.getDeviceCount()
    except RuntimeError as error:
        return (
            f"The driver offers no GPU ({error}). See if it has one: unset CUDA_VISIBLE_DEVICES; nvidia-smi"
        )
    return None


def _compiler_fault(cupy: Any) -> str | None:
    from cuda.pathfinder import find_nvidia_header_directory  # comes with CuPy

    major = cupy.cuda.driver.get_build_version() // 1000
    install = f'pip install --upgrade "cuda-toolkit[nvrtc,cudart]=={major}.*"'
    try:
        version, archs = cupy.cuda.nvrtc.getVersion(), cupy.cuda.nvrtc.getSupportedArchs()
    except (RuntimeError, OSError):
        return f"NVRTC, which compiles the kernels, was not found. Install it: {install}"
    name, arch = f"NVRTC {version[0]}.{version[1]}", int(cupy.cuda.Device().compute_capability)
    if version[0] > cupy.cuda.runtime.driverGetVersion() // 1000:
        return (
            f"CuPy found {name}, whose kernels this driver is too old to load. Update the driver, or: "
            f"pip uninstall -y nvidia-cuda-nvrtc && {install}"
        )
    if arch > min(archs) and arch not in archs:
        return f"{name} cannot compile for this GPU's compute capability, {arch / 10}. Update it: {install}"
    if find_nvidia_header_directory("cudart") is None:
        return (
            f"CuPy compiles nothing without the CUDA headers, which were not found. Install them: {install}"
        )
    return None
