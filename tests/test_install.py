"""The package as pip delivers it, and what importing it costs."""

import shutil
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT, python
from tools.requirements import requirements

pytestmark = pytest.mark.xdist_group("wheel")  # so that it is built once


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built through the source distribution, from a copy that has no earlier build's leftovers."""
    source = tmp_path_factory.mktemp("source")
    for folder in ("cupyattn", "kernels_cu"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--no-isolation", "--skip-dependency-check", cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as archive:
        yield archive


def test_the_wheel_has_every_module_and_kernel(wheel):
    expected = {
        (prefix / path.relative_to(ROOT)).as_posix()
        for prefix, folder in ((Path(), "cupyattn"), (Path("cupyattn"), "kernels_cu"))
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".pyi", ".typed", ".cu", ".cuh")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_has_its_licence_and_extras(wheel):
    [metadata] = [wheel.read(name).decode() for name in wheel.namelist() if name.endswith("/METADATA")]
    lines = metadata.splitlines()
    assert {"License: MIT", "License-File: LICENSE", "Provides-Extra: cuda12"} <= set(lines)
    required = [line for line in lines if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert len(required) == 2 and "numpy" in required[0] and "dtypes" in required[1]


def test_the_wheel_runs_and_compiles_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    wheel.extractall(site)
    code = """
import numpy as np, cupyattn as ca
from cupyattn.jit import compiler
assert ca.attention(np.zeros((1, 1)), np.zeros((2, 1)), np.array([[1.0], [3.0]])) == 2
assert compiler.compile_cubin(compiler.Kernel.of("common/upload.cu", "upload").source(80), 80)[0]
print(compiler.SOURCES)
"""
    assert Path(python("-c", code, cwd=tmp_path, PYTHONPATH=str(site)).strip()).is_relative_to(site.resolve())


def test_importing_and_using_numpy_arrays_imports_neither_torch_nor_cupy():
    code = """
import sys, numpy as np, cupyattn as ca
ca.attention(*np.ones((3, 2, 4)))
print(sorted({"torch", "cupy"} & set(sys.modules)))
"""
    assert python("-c", code, cwd=ROOT).strip() == "[]"


@pytest.mark.parametrize(
    ("purpose", "driver", "package"),
    [
        ("demo", None, "."),
        ("demo", 12, ".[cuda12]"),
        ("demo", 14, ".[cuda13]"),
        ("test", None, ".[cuda13,test]"),
        ("test", 12, ".[cuda12,test]"),
    ],
)
def test_make_installs_the_cupy_that_fits_the_driver(purpose, driver, package):
    assert requirements(purpose, driver)[:2] == ["-e", package]


def test_make_refuses_a_driver_that_is_too_old():
    with pytest.raises(SystemExit, match="CUDA 11"):
        requirements("demo", 11)
