"""One whole training step of a torch model, with `patch_sdpa` and without."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.harness.workload import OURS, Contenders, Draw, Inputs, Run, Workload, spread
from cupyattn.compat import patch_sdpa

UNPATCHED = "unpatched"


@dataclass(frozen=True)
class ModelStep(Workload):
    """Forward, backward and AdamW of torch's encoder layers, under autocast. A result is the last output."""

    batch: int
    length: int
    heads: int
    dim: int
    layers: int
    causal: bool = False

    nbytes = 1 << 30  # at least, so one set of inputs is enough

    @property
    def name(self) -> str:
        shape = f"{self.layers} layers, {self.batch} x {self.length}, {self.heads} heads, d {self.dim}"
        return shape + ", causal" * self.causal

    def rate(self, microseconds: float) -> str:
        return f"{self.batch * self.length / microseconds:.2f} M tokens/s"

    def contenders(self) -> Contenders:
        contexts = {OURS: patch_sdpa, UNPATCHED: contextlib.nullcontext}
        return {name: functools.partial(type(self).step, context=c) for name, c in contexts.items()}

    def inputs(self, draw: Draw, first: Inputs | None) -> Inputs:
        tokens = draw.normal(self.batch, self.length, self.heads * self.dim, dtype=torch.float32)
        later = torch.nn.Transformer.generate_square_subsequent_mask(self.length, tokens.device)
        return Inputs(tokens=tokens, masks={"mask": later, "is_causal": True} if self.causal else {})

    def model(self, device: torch.device) -> torch.nn.Module:
        """The same weights each time."""
        width = self.heads * self.dim
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(
            width, self.heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True, device=device
        )
        return torch.nn.TransformerEncoder(layer, self.layers, enable_nested_tensor=False)

    def step(self, first: Inputs, context: Callable[[], contextlib.AbstractContextManager]) -> Run:
        device = first.tokens.device
        model = self.model(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True, capturable=first.tokens.is_cuda)

        def run(x: Inputs) -> torch.Tensor:
            with context(), torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                out = model(x.tokens, **x.masks)
            out.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            return out.detach()

        return run

    @torch.no_grad()
    def reference(self, inputs: Inputs, contender: str) -> torch.Tensor:
        """In float32, since torch would store a float64 model's attention weights."""
        return self.sample(self.model(inputs.tokens.device)(inputs.tokens[:1], **inputs.masks)).double()

    def sample(self, result: torch.Tensor) -> torch.Tensor:
        return result[0, spread(self.length, 32)]
