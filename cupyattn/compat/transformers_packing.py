"""Finds the samples that were packed into the rows of a batch, so that they do not see each other."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

Options = dict[str, Any]


@dataclass
class Samples:
    """What a mask knows of them. All layers share it, so only the first one waits for the device."""

    numbers: torch.Tensor | None = None  # (batch, seq): the sample of each token
    offsets: torch.Tensor | None = None  # the same for `varlen_attention`, unless a graph is being traced
    look_at_positions: bool = False  # transformers does not when there is a cache, even an empty one
    positions: torch.Tensor | None = None  # the last ones looked at

    @classmethod
    def starting_at(cls, starts: torch.Tensor) -> Samples:
        """`starts` is (batch, seq - 1), and true where the next token begins a sample."""
        starts = torch.nn.functional.pad(starts, (1, 0), value=True)
        if is_tracing(starts):
            return cls(starts.cumsum(1))
        offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
        return cls(starts.cumsum(1), offsets) if len(offsets) > len(starts) + 1 else cls()

    def with_positions(self, positions: torch.Tensor | None, batch: int, length: int) -> Samples:
        """A sample begins wherever `positions` return to their least value."""
        if not self.look_at_positions or positions is None or positions is self.positions or length == 1:
            return self
        if positions.ndim != 2 or positions.shape[0] not in (1, batch) or positions.shape[1] != length:
            return self
        found = Samples.starting_at((positions[:, 1:] == positions.amin(1, keepdim=True)).expand(batch, -1))
        if is_tracing(positions):
            return found
        self.numbers, self.offsets, self.positions = found.numbers, found.offsets, positions
        return self

    def mask_function(self, options: Options) -> Callable[..., torch.Tensor]:
        """In transformers' form. Theirs reads the user's `position_ids`, which may change."""
        numbers: Any = self.numbers
        left, right = options.get("window", (numbers.shape[1], 0 if options["causal"] else numbers.shape[1]))
        return lambda b, h, q, k: (numbers[b, q] == numbers[b, k]) & (q - left <= k) & (k <= q + right)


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
