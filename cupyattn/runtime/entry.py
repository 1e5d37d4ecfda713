"""Where every call enters: straight to its plan, or by way of torch where torch has a say."""

from __future__ import annotations

import sys
from typing import Any

from ..core.arrays import Torch, library_of
from .dispatch import execute
from .registry import NO_OPTIONS, Arrays, Op, Options


def run(op: Op, arrays: Arrays, options: Options = NO_OPTIONS) -> Any:
    """Run `op` on the named arrays, of which all but the first may be None.

    Every public function ends here, so this is the one place that answers to torch's compiler, its dispatch
    modes, autocast and autograd. The compiler traces this function, and whatever leads to it.
    """
    compiler = sys.modules.get("torch.compiler")  # quicker than any attribute of torch itself
    if compiler is None or not compiler.is_dynamo_compiling():
        for first in arrays.values():  # noqa: B007, the quickest way to the first
            break
        library = library_of(type(first))
        if type(library) is not Torch or not (
            library.count_modes() or library.autocasts() or library.forward_ad._current_level >= 0
        ):
            return execute(op, arrays, options, library)
    from .._torch.custom_ops import divert

    return divert(op, arrays, options)
