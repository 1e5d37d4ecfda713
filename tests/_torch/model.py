"""Some of the calls as one model, with its inputs and the outcome of a plain run."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import calls


class Model(NamedTuple):
    function: Callable  # from a dict of tensors to a list of them
    names: list
    trained: list
    device: str

    @classmethod
    def of(cls, members, device):
        function, names = calls.together(members)
        learning = {name for call in members if call in calls.TRAINABLE for name in calls.parameters(call)}
        return cls(function, names, [name for name in calls.TRAINED if name in learning], device)

    def inputs(self, seed=0, train=True, **sizes):
        tensors = calls.pool(self.device, seed, **sizes)
        return {name: tensors[name].requires_grad_(train and name in self.trained) for name in self.names}

    def outcome(self, function=None, train=True, **choices):
        """The results and the gradients, by default of the plain call."""
        inputs = self.inputs(train=train, **choices)
        results = (function or self.function)(inputs)
        if train and self.trained:
            loss(results).backward()
        return [*results, *(inputs[name].grad for name in self.trained if train)]

    def check(self, function, **choices):
        assert_agree(self.outcome(function, **choices), self.outcome(**choices))


def loss(results):
    """Its gradient differs from element to element."""
    return sum((2 * x.float().clamp(-9, 9)).sin().sum() for x in results if x.is_floating_point())


def assert_agree(actual, expected):
    assert len(actual) == len(expected)
    for place, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), place
        a, b = (x.detach().double().nan_to_num(torch.nan, 99, -99) for x in (a, b))
        assert (a - b).norm() <= (0.03 if b.is_cuda else 1e-5) * b.norm(), place  # bfloat16 on the GPU
