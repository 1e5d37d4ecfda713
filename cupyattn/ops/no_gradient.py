"""The gradient rule of an op that has none, but accepts tensors that require one."""

from __future__ import annotations

from typing import NamedTuple

from ..core.arrays import Array
from ..core.views import View
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.registry import Arrays, Gradient, Op, Options
from .summation import clear


class RefusalOptions(NamedTuple):
    function: str = ""
    wrt: tuple[str, ...] = ()

    def checked(self) -> RefusalOptions:
        return self


def refused_when_asked(function: str, parameters: tuple[str, ...]) -> Gradient:
    """The refusal is an op, so that it comes when a backward pass runs, and not when torch traces one.

    A compiled backward pass hands zeros to each result that the loss does not use, so zeros ask for nothing.
    """

    def backward(arrays: Arrays, _: Options, wrt: tuple[str, ...], saved: tuple, incoming: Array) -> tuple:
        inputs = {name: arrays[name] for name in wrt}
        return run(REFUSAL, {"asked": (incoming != 0).any()} | inputs, RefusalOptions(function, wrt))

    return Gradient(parameters, backward)


def plan_refusal(call: Call, options: RefusalOptions) -> tuple[View, ...]:
    call.mask("asked")
    call.download = True  # a stored plan would skip this check
    if call.computes and call.library.to_numpy(call.objects[call.slots["asked"]]):
        raise RuntimeError(
            f"{options.function} has no gradient, but one was asked of its result, for "
            f"{', '.join(options.wrt)}. Detach the result before it enters a loss."
        )
    return tuple(clear(call, call.empty(x.name, x.shape, x.dtype)) for x in map(call.array, options.wrt))


REFUSAL = Op("refuse_gradient", plan_refusal, RefusalOptions)
