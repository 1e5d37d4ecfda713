"""The error of eight-bit attention on the q, k and v of a pretrained model's layers."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch

from benchmarks.harness.workload import Inputs
from benchmarks.workloads.eight_bits import EightBitAccuracy, add_float8
from cupyattn.cuda.attention import quantise

Layers = dict[int, list[torch.Tensor]]  # q, k and v, each (tokens, heads, dim)


def record(name: str, tokens: int, wanted: list[int]) -> Layers:
    """Runs the model on the CPU, on a chapter of Python's manual, and keeps one KV head of each layer."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers: Layers = {}

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **_: Any) -> tuple[torch.Tensor, None]:
        if module.layer_idx in wanted:
            last_group = q[0, -(q.shape[1] // k.shape[1]) :], k[0, -1:], v[0, -1:]
            layers[module.layer_idx] = [x.transpose(0, 1).bfloat16().contiguous() for x in last_group]
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2), None

    AttentionInterface.register("recording", attend)
    model = AutoModel.from_pretrained(name, attn_implementation="recording", dtype=torch.float32)
    text = " ".join(topics["specialnames"].split())
    with torch.no_grad():
        model(
            AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens],
            use_cache=False,
        )
    return layers


def errors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> dict[str, float | str]:
    """In parts per million. So few heads would not repay quantising, so it is forced."""
    work = EightBitAccuracy(((len(q), len(k)),), q.shape[1], k.shape[1], q.shape[2], causal=True)
    x = Inputs(q=q, k=k, v=v, bias=None, mask=None)
    add_float8(work, x)
    with mock.patch.object(quantise, "_pays", lambda *sizes: True):
        return work.errors(work.contenders(), x)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_error", description=__doc__)
    add = parser.add_argument
    add(
        "file", type=Path, help="holds the recorded arrays; if it does not exist, the model is run to make it"
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal model's name or folder")
    add("--tokens", type=int, default=4096)
    add("--layers", type=int, nargs="+", default=[1, 10, 20, 29])
    args = parser.parse_args(argv)
    if not args.file.exists():
        torch.save(record(args.model, args.tokens, args.layers), args.file)
    if not torch.cuda.is_available():
        parser.exit(1, f"The arrays are in {args.file}, but measuring the errors needs a GPU.\n")
    for layer, arrays in torch.load(args.file, "cuda").items():
        print(f"layer {layer}:", errors(*arrays))


if __name__ == "__main__":
    main()
