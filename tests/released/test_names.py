"""The release's import paths and commands still exist, and its calls still bind to the same parameters."""

import inspect
import json
import pickle
import pkgutil

import pytest
import torch

import cupyattn.torch_ops  # noqa: F401, defines the ops
from tools.release import commands

from .files import FOLDER

RECORD = json.loads((FOLDER / "names.json").read_text())


def parse(signature):
    scope = {}
    exec(f"def function{signature}: ...", scope)
    return inspect.signature(scope["function"])


def breaks(old, new):
    """The parameters by which a call that fits `old` could fail on `new`, or mean something else."""
    found, names = [], list(new.parameters)
    for place, was in enumerate(old.parameters.values()):
        now = new.parameters.get(was.name)
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            kept = any(p.kind == was.kind for p in new.parameters.values())
        elif now is None or was.default not in (was.empty, now.default):
            kept = False
        elif was.kind == was.KEYWORD_ONLY:
            kept = now.kind in (was.KEYWORD_ONLY, was.POSITIONAL_OR_KEYWORD)
        else:
            kept = now.kind == was.kind and names.index(was.name) == place
        if not kept:
            found.append(was.name)
    for now in new.parameters.values():
        required = now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if required and now.name not in old.parameters:
            found.append(now.name)
    return found


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ("(a, b=1, e=0, *, d=3, c=2)", []),
        ("(a, e=0, b=1, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, b=1, *, c=3)", ["c"]),
        ("(a, b=1, *, c=2, d)", ["d"]),
        ("(x, b=1, *, c=2)", ["a", "x"]),
    ],
)
def test_a_break_is_noticed(new, expected):
    assert breaks(parse("(a, b=1, *, c=2)"), parse(new)) == expected


@pytest.mark.parametrize("path", RECORD["names"])
def test_a_released_name_takes_the_same_calls(path):
    value, signature = pkgutil.resolve_name(path), RECORD["names"][path]
    assert value is not None
    if signature:
        assert not breaks(parse(signature), inspect.signature(value))


@pytest.mark.parametrize("schema", RECORD["ops"], ids=lambda schema: schema.partition("(")[0])
def test_a_released_op_keeps_its_schema(schema):
    name = schema.partition("(")[0].removeprefix("cupyattn::")
    now = getattr(torch.ops.cupyattn, name).default._schema
    assert now.is_backward_compatible_with(torch._C.parse_schema(schema))


def test_a_function_that_the_release_pickled_loads():
    for path, home in json.loads((FOLDER / "homes.json").read_text()).items():
        pickled = "c{}\n{}\n.".format(*home.split(":")).encode()
        assert pickle.loads(pickled) is pkgutil.resolve_name(path), path


def test_the_released_commands_flags_and_variables_remain():
    released = (FOLDER / "commands.txt").read_text(encoding="utf-8").splitlines()
    lost = sorted(set(released) - commands.describe())
    assert not lost
