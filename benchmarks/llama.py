"""Decode speed of examples/llama.py beside transformers' `generate`: `python -m benchmarks.llama`.

The weights are random, in Llama-3-8B's shape, and the same for all. Each contender starts from a cache
filled with random keys and values, so no prefill is paid for or timed.
"""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import cupyattn as ca
from examples import llama

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": None,
}
UNTIMED = 4  # steps at the start of a run, while graphs are captured
Run = Callable[[], list[float]]  # decodes, and gives the time in seconds at which each token was ready


def random_model(config: dict[str, Any], device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**config), dtype=dtype, attn_implementation="sdpa"
        ).eval()


def port(peer: Any) -> llama.Llama:
    """The example's model with the weights of a transformers model."""
    weights = {name: ca.from_torch(tensor) for name, tensor in peer.state_dict().items()}
    return llama.Llama(peer.config.to_dict(), weights)


def ours(peer: Any, batch: int, context: int, steps: int) -> Run:
    model = port(peer)

    def run() -> list[float]:
        cache = llama.Cache(model, [context + steps] * batch)
        ca.to_torch(cache.pages).normal_()
        cache.lens += context - 1
        tokens = ca.from_torch(torch.randint(peer.config.vocab_size, (batch,), device=peer.device))
        return [time.perf_counter() for _ in itertools.islice(model.decode(cache, tokens), 1, steps + 1)]

    return run


def eager(peer: Any, batch: int, context: int, steps: int) -> Run:
    return lambda: _generate(peer, transformers.DynamicCache(config=peer.config), batch, context, steps)


def compiled(peer: Any, batch: int, context: int, steps: int) -> Run:
    """With a static cache, `generate` compiles the step and replays it as a CUDA graph."""
    length = context + steps
    cache = transformers.StaticCache(config=peer.config, max_cache_len=length + -length % 64)
    config = transformers.CompileConfig(fullgraph=True, dynamic=False)

    def run() -> list[float]:
        cache.reset()
        return _generate(peer, cache, batch, context, steps, compile_config=config)

    return run


CONTENDERS = {"ours": ours, "eager": eager, "compiled": compiled}


def _generate(peer: Any, cache: Any, batch: int, context: int, steps: int, **options: Any) -> list[float]:
    config, stamps = peer.config, []
    shape = (2, batch, config.num_key_value_heads, context - 1, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(shape, dtype=peer.dtype, device=peer.device), layer)

    def stamp(tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        go_on.tolist()  # `generate` waits here anyway, to see whether it should stop
        stamps.append(time.perf_counter())
        return go_on

    go_on = torch.zeros(batch, dtype=torch.bool, device=peer.device)
    tokens = torch.randint(config.vocab_size, (batch, context), device=peer.device)
    options |= {"max_new_tokens": steps, "do_sample": False, "stopping_criteria": [stamp]}
    peer.generate(tokens, attention_mask=torch.ones_like(tokens), past_key_values=cache, **options)
    return stamps


def step_ms(run: Run) -> float:
    """The median time from one token to the next."""
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(run()[UNTIMED:]))


def weight_bytes(peer: Any) -> int:
    """What a step must read: everything but the embedding, of which it needs one row a sequence."""
    return sum(weight.nbytes for weight in peer.parameters()) - peer.get_input_embeddings().weight.nbytes


def read_rate() -> float:
    """Bytes a second, of a launch that only reads."""
    from benchmarks.harness import timing, yardsticks

    data = torch.randn(2, 1 << 29, device="cuda")
    times = timing.race({"read": lambda: [functools.partial(yardsticks.read, *data)]})
    return data.nbytes / float(times["read"]) * 1e6


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    llama.cupy.get_default_memory_pool().free_all_blocks()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=32, help="that are timed")
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B["num_hidden_layers"])
    args = parser.parse_args()
    if llama.cupy is None or not torch.cuda.is_available():
        parser.error("This benchmark needs a GPU, with CuPy and a CUDA build of torch.")
    peer = random_model(LLAMA_3_8B | {"num_hidden_layers": args.layers}, "cuda")
    nbytes, rate = weight_bytes(peer), read_rate()
    floor_ms = 1e3 * nbytes / rate
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers", transformers.__version__
    )
    print(f"Reading {nbytes / 1e9:.2f} GB of weights at {rate / 1e12:.2f} TB/s takes {floor_ms:.2f} ms.\n")
    print("| Batch | Contender | ms a step | Tokens/s | Reading the weights / step |\n|--:|---|--:|--:|--:|")
    for batch, name in itertools.product(args.batch, args.only):
        release_memory()
        run = CONTENDERS[name](peer, batch, args.context, UNTIMED + 1 + args.steps)
        run()  # compiles
        ms = step_ms(run)
        print(f"| {batch} | {name} | {ms:.2f} | {1e3 * batch / ms:,.0f} | {floor_ms / ms:.2f} |", flush=True)
        del run


if __name__ == "__main__":
    main()
