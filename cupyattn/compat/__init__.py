"""Stand-ins for other libraries, with their names, signatures and conventions."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from typing import TYPE_CHECKING

from . import colossalai, flash_attn, flashinfer, vllm_flash_attn

__all__ = ["colossalai", "flash_attn", "flashinfer", "install", "vllm_flash_attn"]

_STAND_INS = ("vllm_flash_attn", "flash_attn", "flashinfer", "colossalai")

if TYPE_CHECKING:
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name == "transformers":  # on first use, because it imports torch
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def install(*names: str, force: bool = False) -> None:
    """Make ``import flash_attn`` and the like give the stand-ins, for the rest of this process.

    Call it before the code that imports them. Calling it again does no harm.

    Parameters
    ----------
    *names : {"vllm_flash_attn", "flash_attn", "flashinfer", "colossalai"}
        All four by default.
    force : bool
        Also hide a real package of that name. Otherwise it stays, with a warning.
    """
    for name in names:
        if name not in _STAND_INS:
            raise ValueError(f"There is no stand-in for {name!r}. The names are {', '.join(_STAND_INS)}.")
    for name in names or _STAND_INS:
        ours = f"{__name__}.{name}"
        if not force and sys.modules.get(name) is not sys.modules[ours] and _is_installed(name):
            warnings.warn(
                f"{name} is installed, so it stays. Pass force=True to stand in for it.", stacklevel=2
            )
            continue
        for path in _imported_under(name):
            del sys.modules[path]
        for path in _imported_under(ours):
            sys.modules[name + path.removeprefix(ours)] = sys.modules[path]


def _is_installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def _imported_under(package: str) -> list[str]:
    return [path for path in list(sys.modules) if path == package or path.startswith(f"{package}.")]
