"""The peers that do not come with torch, as cuDNN, FlashAttention-2 and FlexAttention do."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
from types import ModuleType

# Each peer's builds, as a module and the distribution that has it. The first that is installed is raced.
BUILDS = {
    "FlashAttention-3": {"fa3_fwd_interface": "fa3-fwd", "flash_attn_interface": "flash-attn-3"},
    "FlashAttention-4": {"flash_attn.cute": "flash-attn-4"},
    "FlashMLA": {"sgl_kernel.flash_mla": "sglang-kernel", "flash_mla": "flash-mla"},
    "FlashInfer": {"flashinfer": "flashinfer-python"},
    "Liger": {"liger_kernel": "liger-kernel"},
}
_ALSO = {"FlashAttention-3": ", with its fp8", "FlashAttention-4": ", with FlexAttention on it"}


def load(peer: str) -> ModuleType:
    return importlib.import_module(_module(peer) or next(iter(BUILDS[peer])))


def versions() -> dict[str, str]:
    """By distribution. A module that was only copied onto the path has no metadata."""
    found = {}
    for peer, builds in BUILDS.items():
        module = _module(peer)
        distribution = builds[module or next(iter(builds))]
        try:
            found[distribution] = importlib.metadata.version(distribution) if module else "missing"
        except importlib.metadata.PackageNotFoundError:
            found[distribution] = "(version unknown)"
    return found


def absences() -> list[str]:
    return [
        f"Not installed, so not raced: {peer}{_ALSO.get(peer, '')} (pip install {next(iter(own.values()))})"
        for peer, own in BUILDS.items()
        if not _module(peer)
    ]


def _module(peer: str) -> str | None:
    return next(filter(_exists, BUILDS[peer]), None)


def _exists(module: str) -> bool:
    """Imports nothing, since a peer takes seconds to load, or may fail to."""
    package, _, inner = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec and inner:
        folders = list(spec.submodule_search_locations or ())
        return any(importlib.machinery.PathFinder.find_spec(inner, [folder]) for folder in folders)
    return bool(spec)
