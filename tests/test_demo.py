"""`python -m cupyattn` and the examples, run as a user runs them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import cupyattn as ca
from cupyattn import __main__ as demo
from tests.support.processes import ROOT

# A None in sys.modules makes that import fail, as if the package were not installed.
WITHOUT = "import runpy, sys; sys.modules.update(dict.fromkeys({})); runpy.{}, run_name='__main__')"
PLACES = ["no CuPy", "no GPU", pytest.param("GPU", marks=pytest.mark.gpu)]


def run(target, place):
    env = {**os.environ, **({"CUDA_VISIBLE_DEVICES": ""} if place == "no GPU" else {})}
    code = WITHOUT.format(["torch", "cupy"] if place == "no CuPy" else ["torch"], target)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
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
