"""The attention functions' stub agrees with them. What mypy makes of it is in typed_calls.py."""

import ast
import inspect
from pathlib import Path
from typing import get_type_hints

import pytest

import cupyattn as ca
from cupyattn.ops.attention import functions as attend

STUB = Path(attend.__file__).with_suffix(".pyi")
FUNCTIONS = [name for name in ca.__all__ if name.endswith("attention")]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_overload_has_the_functions_parameters(name):
    namespace = {"__name__": "stub", "__package__": attend.__package__}
    exec(STUB.read_text(), namespace)
    function = getattr(attend, name)
    parameters, hints = inspect.signature(function).parameters, get_type_hints(function)
    positional = [key for key, p in parameters.items() if p.kind is not p.KEYWORD_ONLY]
    options = {key: hints[key] for key in parameters if key not in (*positional, "return_lse")}

    overloads = [node.args for node in ast.parse(STUB.read_text()).body if getattr(node, "name", "") == name]
    assert len(overloads) == 3
    for overload in overloads:
        assert [parameter.arg for parameter in overload.args] == positional
        assert get_type_hints(namespace[overload.kwarg.annotation.slice.id]) == options
