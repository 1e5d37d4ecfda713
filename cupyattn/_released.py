"""Keeps importable the modules in which version 0.1 defined its public names, since pickles store those."""

import sys

_MOVED = {
    "activations": "ops.activations",
    "attend": "ops.attention.functions",
    "cache": "ops.cache",
    "dispatch": "runtime.dispatch",
    "gradients": "runtime.gradients",
    "graphs": "runtime.graphs",
    "interop": "runtime.interop",
    "merge": "ops.merge",
    "norm": "ops.norm",
    "rope": "ops.rotary",
    "sparse": "ops.sparse.functions",
}


def alias_moved_modules() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[f"cupyattn.{old}"] = sys.modules[f"cupyattn.{new}"]
        setattr(sys.modules["cupyattn"], old, module)
