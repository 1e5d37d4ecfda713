"""Lists the public import paths, with the parameters of each function and the schemas of torch's ops."""

from __future__ import annotations

import importlib
import inspect
import json
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from cupyattn import compat

_STAND_INS = (compat.colossalai, compat.flash_attn, compat.flashinfer, compat.vllm_flash_attn)


def _modules() -> Iterator[str]:
    yield from ("cupyattn", "cupyattn.distributed", "cupyattn.compat", "cupyattn.compat.transformers")
    yield "cupyattn.compat.llama_act_combine"
    for package in _STAND_INS:
        yield package.__name__
        yield from (module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."))


def _public_names(module: Any) -> list[str]:
    """`__all__`, or else what the module defines or takes from a module that has no public path."""
    homes = module.__name__, "cupyattn.compat.vertical_slash"
    own = [name for name, x in vars(module).items() if getattr(x, "__module__", None) in homes]
    return [name for name in getattr(module, "__all__", own) if not name.startswith("_")]


def _describe(path: str, value: Any) -> Iterator[tuple[str, str | None]]:
    """A function's signature, without annotations. Anything else only has to exist."""
    if not callable(value):
        yield path, None
        return
    parameters = inspect.signature(value).parameters.values()
    yield path, str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
    if inspect.isclass(value):
        for name in vars(value):
            if not name.startswith("_"):
                yield from _describe(f"{path}.{name}", getattr(value, name))


def write(folder: Path) -> None:
    names: dict[str, str | None] = {}
    for module in map(importlib.import_module, _modules()):
        for name in _public_names(module):
            names.update(_describe(f"{module.__name__}:{name}", getattr(module, name)))
    importlib.import_module("cupyattn.torch_ops")
    ops = sorted(str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("cupyattn::"))
    (folder / "names.json").write_text(json.dumps({"names": names, "ops": ops}, indent=1) + "\n")


def write_homes(folder: Path) -> None:
    """A pickle stores a function or a class by the module that defined it. A `Module` may hold either."""
    values = {
        f"{module.__name__}:{name}": getattr(module, name)
        for module in map(importlib.import_module, _modules())
        for name in _public_names(module)
    }
    homes = {path: f"{x.__module__}:{x.__qualname__}" for path, x in values.items() if callable(x)}
    (folder / "homes.json").write_text(json.dumps(homes, indent=1) + "\n")
