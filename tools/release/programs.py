"""Saves exported programs, and the calls that torch's ops receive, each with its inputs and results."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from . import calls
from .calls import Results, Tensors


def flatten(results: Results) -> Tensors:
    return {
        f"{name} {i}": x
        for name, result in results
        for i, x in enumerate(result if isinstance(result, tuple) else [result])
    }


def inference(inputs: Tensors) -> Tensors:
    return flatten(calls.inference(inputs))


def training(inputs: Tensors) -> Tensors:
    return flatten(calls.training(inputs))


def joint(inputs: Tensors) -> Tensors:
    """The gradients of the sum of the sines of the finite results of `training`."""
    weights = {name: inputs[name].detach().requires_grad_() for name in calls.WEIGHTS}
    loss = torch.cat([x.flatten() for x in training(inputs | weights).values()]).clamp(-9, 9).sin().sum()
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


class Program(torch.nn.Module):
    def __init__(self, function: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensors) -> Tensors:
        return self.function(inputs)


class OpRecorder(TorchDispatchMode):
    """Keeps each distinct call of one of cupyattn's ops."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple[str, str], dict[str, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "cupyattn":
            return op(*args, **(kwargs or {}))
        *lists, recipe = args
        before = [_copies(tensors) for tensors in lists]
        results = op(*args)
        values = {"before": before, "after": [_copies(x) for x in lists[1:]], "results": _copies(results)}
        self.calls.setdefault((op.overloadpacket.__name__, recipe), values)
        return results


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.detach().clone() for x in tensors]


def _export(function: Callable[[Tensors], Tensors], inputs: Tensors) -> bytes:
    program = torch.export.export(Program(function), (inputs,))
    program.example_inputs = None
    for node in program.graph.nodes:  # the rest holds the paths of the machine that ran this
        node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        if node.op == "call_function":
            node.meta["nn_module_stack"] = {}
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def write(folder: Path) -> None:
    inputs = calls.make_inputs()
    values: dict[str, Any] = {f.__name__: f(inputs) for f in (inference, training, joint)}
    with OpRecorder() as recorder:
        inference(inputs)
        joint(inputs)
    torch.save(values | {"inputs": inputs, "calls": list(recorder.calls.values())}, file := io.BytesIO())
    with zipfile.ZipFile(folder / "programs.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("values.pt", file.getvalue())
        archive.writestr("inference.pt2", _export(inference, inputs))
        archive.writestr("training.pt2", _export(training, inputs))
        archive.writestr("joint.pt2", _export(make_fx(joint)(inputs), inputs))
    (folder / "recipes.json").write_text("[\n" + ",\n".join(map(json.dumps, recorder.calls)) + "\n]\n")
