"""A recipe is the string in which a traced graph keeps all that an op takes besides its tensors.

It is a JSON object: "op" is the op's name, "arrays" has the call's arrays in order with the value of each
that is not a tensor, "tensors" names the op's tensors in order, and "options" has those that are not at their
default. Exported programs store recipes, so every earlier form must stay readable.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..runtime.registry import OPS, Arrays, Op, Options
from .released_recipes import upgrade

_NUMBERS: Any = (torch.SymBool, bool), (torch.SymInt, int), (torch.SymFloat, float)


class Recipe(NamedTuple):
    op: Op
    constants: Arrays  # with None in the tensors' places
    options: Options  # checked
    tensors: Sequence[str]

    def arrays(self, tensors: Sequence[torch.Tensor]) -> Arrays:
        return self.constants | dict(zip(self.tensors, tensors, strict=True))


def write(op: Op, arrays: Arrays, options: Options, tensors: Sequence[str]) -> str:
    constants = {name: None if name in tensors else _encode(name, x) for name, x in arrays.items()}
    described = {"op": op.name, "arrays": constants, "tensors": tensors, "options": _encode_record(options)}
    return json.dumps(described)


@functools.lru_cache(1024)
def read(text: str) -> Recipe:
    described = json.loads(text)
    described = upgrade(described) if isinstance(described, list) else described
    op = OPS.get(described["op"])
    if op is None:
        raise ValueError(f"recipe names the op {described['op']!r}, which is not part of cupyattn.")
    constants = {name: _decode(value) for name, value in described["arrays"].items()}
    return Recipe(
        op, constants, _decode_record(op.options, described["options"]).checked(), described["tensors"]
    )


def _encode_record(record: Any) -> dict[str, Any]:
    fields = {name: _encode(name, value) for name, value in record._asdict().items()}
    defaults = {name: json.dumps(_encode(name, value)) for name, value in record._field_defaults.items()}
    return {name: value for name, value in fields.items() if json.dumps(value) != defaults.get(name)}


def _decode_record(kind: Any, fields: dict[str, Any]) -> Any:
    """A field that is itself a record has one of its type as its default."""
    if unknown := set(fields) - set(kind._fields):
        raise ValueError(f"recipe has the option {min(unknown)!r}, which this version of cupyattn lacks.")
    return kind(**{name: _decode(value, kind._field_defaults.get(name)) for name, value in fields.items()})


def _encode(name: str, value: Any) -> Any:
    """As JSON. A symbolic number is fixed at its present value, for which torch adds a guard."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list):
        return [_encode(name, member) for member in value]
    if isinstance(value, dict):
        return {"dict": [[key, _encode(name, member)] for key, member in value.items()]}
    if isinstance(value, tuple):
        is_record = hasattr(value, "checked")
        return {"record": _encode_record(value)} if is_record else {"tuple": _encode(name, list(value))}
    for symbolic, plain in _NUMBERS:
        if isinstance(value, symbolic | plain):
            return plain(value)
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"{name} is {type(value).__name__}, which torch cannot trace. Pass a plain Python value.")


def _decode(value: Any, default: Any = None) -> Any:
    if isinstance(value, list):
        return [_decode(member) for member in value]
    if not isinstance(value, dict):
        return value
    ((kind, members),) = value.items()
    if kind == "record":
        return _decode_record(type(default), members)
    return {"tuple": tuple, "dict": dict}[kind](_decode(members))
