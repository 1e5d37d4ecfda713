"""Finds the samples that were packed into the rows of a batch, so that they do not see each other."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

Options = dict[str, Any]


def can_be_read(x: torch.Tensor) -> bool:
    """False on the meta device, and while a graph is being traced or captured."""
    return not (is_tracing(x) or x.is_meta)


@dataclass
class Samples:
    numbers: torch.Tensor | None = None  # (batch, seq): the sample of each token
    offsets: torch.Tensor | None = None  # the same for `varlen_attention`, if the numbers can be read

    @classmethod
    def starting_at(cls, starts: torch.Tensor) -> Samples:
        """`starts` is (batch, seq - 1), and true where the next token begins a sample."""
        starts = torch.nn.functional.pad(starts, (1, 0), value=True)
        if not can_be_read(starts):
            return cls(starts.cumsum(1))
        offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
        return cls(starts.cumsum(1), offsets) if len(offsets) > len(starts) + 1 else cls()

    def mask_function(self, options: Options) -> Callable[..., torch.Tensor]:
        """In transformers' form. Theirs reads the user's `position_ids`, which may change."""
        numbers: Any = self.numbers
        left, right = options.get("window", (numbers.shape[1], 0 if options["causal"] else numbers.shape[1]))
        return lambda b, h, q, k: (numbers[b, q] == numbers[b, k]) & (q - left <= k) & (k <= q + right)


class PositionReader:
    """Finds samples in `position_ids`, which transformers ignores beside a cache, even an empty one.

    The layers of one forward pass share the result, so that only the first waits for the device.
    """

    def __init__(self) -> None:
        self.positions: torch.Tensor | None = None
        self.version: int | None = None
        self.layers: set[int] = set()
        self.found = Samples()

    def samples(self, layer: Any, positions: torch.Tensor | None, batch: int, length: int) -> Samples:
        """A sample begins wherever `positions` return to their least value."""
        if positions is None or length == 1 or positions.ndim != 2:
            return Samples()
        if positions.shape[0] not in (1, batch) or positions.shape[1] != length:
            return Samples()
        if not can_be_read(positions):
            return _restarts(positions, batch)
        # Inference mode counts no edits. There, a layer that comes again shows that a new pass has begun.
        version = None if positions.is_inference() else positions._version
        again = version is None and id(layer) in self.layers
        if again or positions is not self.positions or version != self.version:
            self.positions, self.version, self.layers = positions, version, set()
            self.found = _restarts(positions, batch)
        self.layers.add(id(layer))
        return self.found


def _restarts(positions: torch.Tensor, batch: int) -> Samples:
    return Samples.starting_at((positions[:, 1:] == positions.amin(1, keepdim=True)).expand(batch, -1))


def samples_of_mask_function(
    mask_function: Any = None, attention_mask: Any = None, use_vmap: bool = False, **ignored: Any
) -> tuple[Options, Samples] | None:
    """None unless it is transformers' function for packed samples, with at most causality and a window."""
    if use_vmap or attention_mask is not None or torch.compiler.is_compiling():
        return None
    options: Options = {"causal": False}
    numbers, left, right, pending = None, None, None, [mask_function]
    while pending:
        function = pending.pop()
        if getattr(function, "__module__", None) != "transformers.masking_utils":
            return None
        held = inspect.getclosurevars(function).nonlocals
        match function.__qualname__.partition(".")[0]:
            case "and_masks":
                pending += held["mask_functions"]
            case "remap_positions_for_packed_sequence":  # distances within a sample stay as they are
                pending.append(held["mask_function"])
            case "packed_sequence_mask_function":
                numbers = held["packed_sequence_mask"]
            case "causal_mask_function":
                options["causal"] = True
            case "sliding_window_overlay":
                left, right = held["sliding_window"] - 1, 0
            case "sliding_window_bidirectional_overlay":
                left = right = held["sliding_window"]
            case "bidirectional_mask_function":
                pass
            case _:
                return None
    if numbers is None:
        return None
    samples = Samples.starting_at(numbers.diff() != 0)
    if left is not None:
        options["window"] = (left, right)
    return None if samples.numbers is None else (options, samples)


def sample_numbers(offsets: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The sample of each token of `x`, which is (batch, seq, ...), for offsets that run through all rows."""
    tokens = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    return torch.searchsorted(offsets.to(x.device).contiguous(), tokens, right=True).view(x.shape[:2])
