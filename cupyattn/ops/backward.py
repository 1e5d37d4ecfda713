"""What the planners of backward passes share: the gradients that come in, and those that go out."""

from __future__ import annotations

from ..core.views import Shape, View
from ..runtime.call import Call
from .summation import sum_into, temporary


def incoming_gradient(call: Call, name: str, like: View, shape: Shape) -> View:
    gradient = call.array(name, (like.dtype,))
    if gradient.shape != shape:
        raise ValueError(f"{name} has shape {gradient.shape}, but must have the result's shape, {shape}.")
    return gradient


class Outgoing:
    """The gradients of the arguments `wrt`. For a broadcast one, its terms are written and summed."""

    def __init__(self, call: Call, wrt: tuple[str, ...]) -> None:
        self.call, self.wrt = call, wrt
        self.gradients: dict[str, View] = {}
        self.sums: list[tuple[View, View]] = []

    def of(self, argument: View, shape: Shape) -> View | None:
        """Where to write the gradient of `argument` as broadcast to `shape`, or None if it is not wanted."""
        if argument.name not in self.wrt:
            return None
        gradient = self.call.empty(argument.name, argument.shape, argument.dtype)
        self.gradients[argument.name] = gradient
        if shape == (1,) * (len(shape) - argument.ndim) + argument.shape:
            return gradient.broadcast_to(shape)
        terms = temporary(self.call, shape, argument.dtype)
        self.sums.append((terms, gradient))
        return terms

    def finish(self) -> tuple[View, ...]:
        for terms, gradient in self.sums:
            sum_into(self.call, terms, gradient)
        return tuple(self.gradients[name] for name in self.wrt)
