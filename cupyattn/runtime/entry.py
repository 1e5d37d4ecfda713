"""Where every call enters: straight to its plan, or by way of torch where torch has a say."""

from __future__ import annotations

from typing import Any

from ..core.arrays import Torch, is_proxy, library_of, torch_library
from ..core.environment import loaded
from .dispatch import execute
from .registry import NO_OPTIONS, Arrays, Op, Options


def run(op: Op, arrays: Arrays, options: Options = NO_OPTIONS) -> Any:
    """Run `op` on the named arrays, of which all but the first may be None.

    Every public function ends here, so this is the one place that answers to torch's tracers, modes,
    transforms and subclasses. The compiler traces this function, and whatever leads to it.
    """
    torch = loaded.torch
    if torch is None or not torch.compiler.is_dynamo_compiling():
        for first in arrays.values():  # noqa: B007, the quickest way to the first
            break
        library = library_of(type(first))
        if not (
            library.count_modes()
            or library.autocasts()
            or library.transforms()
            or library.traces()
            or library.modes._is_in_torch_dispatch_mode  # which covers those of pre-dispatch tracing
            or library.forward_ad._current_level >= 0
            if type(library) is Torch
            else library is None and is_proxy(first)
        ):
            # A tensor that is not plain is refused before any work, so plain calls need not look for one.
            try:
                return execute(op, arrays, options, library)
            except (TypeError, ValueError, RuntimeError):
                if torch is None or torch_library().all_plain(arrays):
                    raise
    from .._torch.routing import divert

    return divert(op, arrays, options)
