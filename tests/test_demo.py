"""`python -m cupyattn` and the examples, run as a user runs them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import cupyattn as ca
from cupyattn import __main__ as demo
from examples import kernel_regression
from tests.support.processes import ROOT

# A None in sys.modules makes that import fail, as if the package were not installed.
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys({})); runpy.{}, run_name='__main__')"
PLACES = ["no CuPy", "no GPU", pytest.param("GPU", marks=pytest.mark.gpu)]


def run(target, place, *arguments):
    env = {**os.environ, **({"CUDA_VISIBLE_DEVICES": ""} if place == "no GPU" else {})}
    code = WITHOUT.format(["torch", "cupy"] if place == "no CuPy" else ["torch"], target)
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("place", PLACES)
def test_the_demo_checks_and_times_every_primitive_without_torch(place):
    printed = run("run_module('cupyattn'", place)
    assert ("No GPU" in printed) == (place != "GPU")
    passed = re.findall(r"^(\w+) .* ok .* ms .*/s$", printed, re.MULTILINE)
    assert passed == [trial.__name__ for trial in demo.TRIALS]


@pytest.mark.parametrize("wrong", [lambda gate, up: gate * up, lambda gate, up: np.full_like(gate, np.nan)])
def test_the_demo_fails_on_a_wrong_result(wrong, monkeypatch, capsys):
    monkeypatch.setattr(ca, "swiglu", wrong)
    monkeypatch.setattr(demo, "TRIALS", [demo.swiglu, demo.rotary])
    monkeypatch.setattr(demo, "find_machine", lambda: demo.Machine(np))
    assert demo.main() == 1
    assert re.search(r"swiglu .* WRONG .*\nrotary .* ok ", capsys.readouterr().out)


@pytest.mark.parametrize("place", PLACES[1:])
def test_a_shared_prefix_gives_what_plain_decode_gives(place):
    printed = run("run_path('examples/shared_prefix.py'", place)
    assert ("no GPU" in printed) == (place != "GPU")
    assert "The results agree" in printed and "speed-up" in printed


@pytest.mark.parametrize("place", PLACES[::2])
def test_eviction_by_mass_keeps_the_output(place, tmp_path):
    printed = run("run_path('examples/eviction.py'", place, f"--plot={tmp_path / 'kept.png'}")
    heaviest, newest = map(float, re.findall(r"off by ([\d.]+)%", printed))
    assert heaviest < 5 and newest > 100 and "Freed 190 of 222 pages" in printed
    assert (tmp_path / "kept.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("place", PLACES[::2])
def test_kernel_regression_gives_the_formulas_result(place):
    printed = run("run_path('examples/kernel_regression.py'", place, "--points=9001", "--queries=300")
    assert ("the GPU" in printed) == (place == "GPU")
    assert "The results agree" in printed and float(re.search(r"off by (\S+)", printed)[1]) < 0.1


def test_kernel_regression_keeps_its_digits_far_from_the_origin():
    queries, points, values = np.random.default_rng(0).integers(1024, size=(3, 200, 2)) / 1024
    near, far = (kernel_regression.regress(queries + x, points + x, values, 0.1) for x in (0, 2**20))
    np.testing.assert_allclose(far, near, rtol=1e-12)
