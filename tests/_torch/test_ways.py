"""Every way to run a model against every public function. The table in docs/torch.md says what to expect."""

import ast
import builtins
import inspect
import random
import re

import pytest
import torch

import cupyattn as ca
from tests.support.kinds import kind_params
from tests.support.processes import ROOT

from . import calls
from .model import Model
from .ways import WAYS


def read_table():
    """For each way, by column: None for "yes", or the error. A column where it means nothing is left out."""
    page = (ROOT / "docs/torch.md").read_text(encoding="utf-8")
    lines = page[page.index("| Way |") :].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert header[1:] == list(calls.COLUMNS)
    return {
        title: {
            column: None if cell == "yes" else getattr(builtins, cell.strip("`"))
            for column, cell in zip(header[1:], cells, strict=True)
            if cell != "n/a"
        }
        for title, *cells in rows
    }


TABLE = read_table()
NAMES_AN_ARGUMENT = r"^[\w.\[\]]+ (is|has|must) |second derivatives"


def test_the_table_has_every_way():
    assert list(TABLE) == list(WAYS)


@pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
@pytest.mark.parametrize("title", WAYS, ids=[way.__name__ for way, *_ in WAYS.values()])
def test_way(title, torch_kind):
    way, together, needs_gpu, refuses = WAYS[title]
    if needs_gpu and not torch_kind.on_gpu:
        pytest.skip("this way exists only on a GPU")
    torch.compiler.reset()
    errors = {call: error for column, error in TABLE[title].items() for call in calls.COLUMNS[column]}
    errors |= dict.fromkeys(refuses, TypeError)
    right = [call for call, error in errors.items() if not error]
    if torch_kind.on_gpu:  # so that parallel workers compile different kernels, instead of waiting for one
        random.Random(title).shuffle(right)
    for members in [right] if together else [[call] for call in right]:
        try:
            way(Model.of(members, torch_kind.device))
        except Exception as error:
            raise AssertionError(f"in {', '.join(call.__name__ for call in members)}") from error
    for call, error in errors.items():
        if error:
            with pytest.raises(error, match=NAMES_AN_ARGUMENT):
                way(Model.of([call], torch_kind.device))
                pytest.fail(f"{call.__name__} was not refused")


def test_the_calls_have_every_function_and_every_option():
    nodes = list(ast.walk(ast.parse(inspect.getsource(calls))))
    called = set(re.findall(r"\bca\.(\w+)\(", inspect.getsource(calls)))
    given = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    given |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    run_no_op = {"SparseIndex", "capture", "checked", "compat", "from_torch", "precompile", "to_torch", "vjp"}
    assert set(ca.__all__) - run_no_op == called
    for name in called:
        parameters = inspect.signature(getattr(ca, name)).parameters.values()
        assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} <= given, name
