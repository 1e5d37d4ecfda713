"""Programs that the release exported still load, and give the same results and gradients."""

import functools
import io
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

import cupyattn.torch_ops  # noqa: F401, defines the ops

from .files import FOLDER

RECIPES = json.loads((FOLDER / "recipes.json").read_text())
each_recipe = pytest.mark.parametrize(
    "number", range(len(RECIPES)), ids=[f"{i}-{op}" for i, (op, _) in enumerate(RECIPES)]
)
reads_the_format = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved these programs")


def read(name):
    with zipfile.ZipFile(FOLDER / "programs.zip") as archive:
        return io.BytesIO(archive.read(name))


@functools.cache
def values():
    return torch.load(read("values.pt"))


@functools.cache
def program(name):
    return torch.export.load(read(f"{name}.pt2")).module()


def assert_same(actual, expected):
    """Assert_close compares no float8, so those go by their bits."""
    bits = functools.partial(tree_map, lambda x: x.view(torch.uint8) if x.itemsize == 1 else x)
    torch.testing.assert_close(bits(actual), bits(expected))


@reads_the_format
@pytest.mark.parametrize("name", ["inference", "training", "joint"])
def test_a_saved_program_gives_the_same_results(name):
    assert_same(program(name)(values()["inputs"]), values()[name])


@reads_the_format
def test_a_saved_program_gives_the_same_gradients():
    inputs, expected = values()["inputs"], values()["joint"]
    weights = {name: inputs[name].clone().requires_grad_() for name in expected}
    results = program("training")(inputs | weights)
    torch.cat([x.flatten() for x in results.values()]).clamp(-9, 9).sin().sum().backward()
    assert_same({name: x.grad for name, x in weights.items()}, expected)


@each_recipe
def test_a_stored_op_call_gives_the_same_results(number):
    """A saved program holds an op's name and its recipe. This needs no particular version of torch."""
    (name, recipe), call = RECIPES[number], values()["calls"][number]
    lists = tree_map(torch.clone, call["before"])
    assert_same(list(getattr(torch.ops.cupyattn, name)(*lists, recipe)), call["results"])
    assert_same(lists[1:], call["after"])


@each_recipe
def test_a_stored_op_call_can_be_traced_again(number):
    (name, recipe), call = RECIPES[number], values()["calls"][number]
    with FakeTensorMode() as mode:
        results = getattr(torch.ops.cupyattn, name)(*tree_map(mode.from_tensor, call["before"]), recipe)
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in call["results"]]


def test_stored_op_calls_need_only_the_documented_import():
    code = """
import io, json, pathlib, sys, zipfile, torch, cupyattn.torch_ops
folder = pathlib.Path(sys.argv[1])
calls = torch.load(io.BytesIO(zipfile.ZipFile(folder / "programs.zip").read("values.pt")))["calls"]
for (name, recipe), call in zip(json.loads((folder / "recipes.json").read_text()), calls, strict=True):
    results = getattr(torch.ops.cupyattn, name)(*call["before"], recipe)
    torch.testing.assert_close(list(results), call["results"])
"""
    subprocess.run([sys.executable, "-c", code, FOLDER], check=True)
