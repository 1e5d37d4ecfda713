"""`install`, which makes upstream's import paths and package metadata lead to the stand-ins."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from .flash_attn import __version__ as flash_attn_version

# Each stand-in's upstream import paths. vLLM keeps its fork inside its own package.
_PATHS = {
    "vllm_flash_attn": ("vllm_flash_attn", "vllm.vllm_flash_attn"),
    "flash_attn": ("flash_attn",),
    "flash_attn_interface": ("flash_attn_interface",),
    "flashinfer": ("flashinfer",),
    "colossalai": ("colossalai",),
}
# The distributions whose name and version clients look up before they import anything.
_DISTRIBUTIONS = {
    "flash_attn": ("flash_attn", flash_attn_version),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
}
_installed: dict[str, str] = {}  # an upstream path, and our module for it


def install(*names: str, force: bool = False) -> None:
    """Make ``import flash_attn`` and the like give the stand-ins, for the rest of this process.

    Call it before the code that imports them. Calling it again does no harm.

    Parameters
    ----------
    *names : {"vllm_flash_attn", "flash_attn", "flash_attn_interface", "flashinfer", "colossalai"}
        All of them by default. The first also answers to ``vllm.vllm_flash_attn``.
    force : bool
        Also hide a real package of that name. Otherwise it stays, with a warning.
    """
    for name in names:
        if name not in _PATHS:
            raise ValueError(f"There is no stand-in for {name!r}. The names are {', '.join(_PATHS)}.")
    if _Importer not in sys.meta_path:
        sys.meta_path.insert(0, _Importer)
    for name in names or _PATHS:
        for path in _PATHS[name]:
            if force or _is_ours(path) or not _exists(path):
                _stand_in(path, f"{__package__}.{name}")
            else:
                warnings.warn(
                    f"{path} is installed, so it stays. Pass force=True to stand in for it.", stacklevel=2
                )
    _tell_transformers()


def _is_ours(path: str) -> bool:
    module = sys.modules.get(path)
    return path in _installed and (getattr(module, "__name__", None) == _installed[path] or "." in path)


def _exists(path: str) -> bool:
    """Imports nothing: vLLM would import its fork before we could stand in for it."""
    package, _, inner = path.partition(".")
    if sys.modules.get(path) is not None:
        return True
    if not inner:
        return importlib.util.find_spec(path) is not None
    if sys.modules.get(package) is not None:
        folders = getattr(sys.modules[package], "__path__", None)
    else:
        folders = getattr(importlib.util.find_spec(package), "submodule_search_locations", None)
    return getattr(PathFinder.find_spec(inner, folders or []), "origin", None) is not None


def _stand_in(path: str, ours: str) -> None:
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{path}.")]:
        del sys.modules[name]
    _installed[path] = ours
    package, _, inner = path.partition(".")
    if inner and sys.modules.get(package) is not None:
        setattr(sys.modules[package], inner, importlib.import_module(ours))
    elif inner and _exists(package):
        return  # the import system will make it an attribute of its package
    elif inner:  # a made-up vllm would pass for the real one, and imports need only a module's parent
        sys.modules[f"{path}.layers"] = importlib.import_module(f"{ours}.layers")
    sys.modules[path] = importlib.import_module(ours)


def _tell_transformers() -> None:
    """If it has been imported, it may remember that there was no FlashAttention."""
    known = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    for name, value in known.items():
        if name == "PACKAGE_DISTRIBUTION_MAPPING":
            value.update({path: [name] for path, (name, _) in _DISTRIBUTIONS.items() if _is_ours(path)})
        elif hasattr(value, "cache_clear") and ("flash_attn" in name or "distribution" in name):
            value.cache_clear()


class _Importer:
    """The finder and loader of the stand-ins' modules. Each has one instance, under both of its names."""

    @classmethod
    def find_spec(cls, name: str, folders: Any = None, target: Any = None) -> ModuleSpec | None:
        for path, ours in _installed.items():
            inside = name.startswith(f"{path}.") or (name == path and "." in path)
            if inside and _is_ours(path) and importlib.util.find_spec(ours + name[len(path) :]):
                return ModuleSpec(name, cls, loader_state=ours + name[len(path) :])  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(placeholder: ModuleType) -> None:
        assert placeholder.__spec__ is not None
        sys.modules[placeholder.__name__] = importlib.import_module(placeholder.__spec__.loader_state)

    @staticmethod
    def find_distributions(context: Any) -> list[Any]:
        from .distribution import StandIn  # here, because importlib.metadata takes long to import

        wanted = context.name and context.name.lower().replace("-", "_")
        return [
            StandIn(name, version, path)
            for path, (name, version) in _DISTRIBUTIONS.items()
            if _is_ours(path) and wanted in (None, name) and context.path is sys.path
        ]
