"""Continue a batch of prompts with a Llama-family model, greedily, and with no torch.

    python examples/llama.py "The capital of France is" "Once upon a time"

It needs the extra `llama-gpu`. With no GPU, the same code runs on NumPy and needs only the extra `llama`.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cupyattn as ca

try:
    import cupy

    cupy.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    cupy = None

Array = Any  # of CuPy or NumPy
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 16  # tokens
THREADS = 256  # in a block of llama_matvec.cu
LOADS = 8  # of 16 bytes, that each of them aims to have in flight


def linear(x: Array, weight: Array) -> Array:
    """`x @ weight.T`."""
    if isinstance(x, np.ndarray):
        return (x @ weight.T).astype(x.dtype, copy=False)
    if len(x) == 1 and x.nbytes % 16 == 0 and x.flags.c_contiguous and weight.flags.c_contiguous:
        return matvec(x, weight)
    from nvmath.linalg.advanced import matmul  # CuPy's own product cannot be captured in a graph

    # Given a workspace, cuBLAS splits some products into two launches, which slows a decode step.
    return matmul(x, weight.T, options={"memory_limit": 0})


def matvec_source(dtype: np.dtype, columns: int) -> tuple[str, int]:
    """The kernel for rows of this length, and the number of them that a block takes."""
    vectors = columns * dtype.itemsize // 16
    rows = max(LOADS // -(-vectors // THREADS), 1)
    macros = {"ELEMENT": dtype.name, "VECTORS": vectors, "THREADS": THREADS, "ROWS": rows}
    source = Path(__file__).with_name("llama_matvec.cu").read_text(encoding="utf-8")
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + source, rows


@functools.cache
def matvec_kernel(dtype: np.dtype, columns: int) -> tuple[Any, int]:
    source, rows = matvec_source(dtype, columns)
    return cupy.RawKernel(source, "matvec").kernel, rows


def matvec(x: Array, weight: Array) -> Array:
    """The product for one token. CuPy's own launches cannot overlap the kernel before them."""
    from cuda.bindings import driver

    (kernel, rows), out = matvec_kernel(x.dtype, x.size), cupy.empty((1, len(weight)), x.dtype)
    overlap, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [overlap], int(int(x.device.compute_capability) >= 90)
    config.gridDimX, config.gridDimY, config.gridDimZ = -(-len(weight) // rows), 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = THREADS, 1, 1
    config.hStream = cupy.cuda.get_current_stream().ptr
    values = weight.data.ptr, x.data.ptr, out.data.ptr, len(weight)
    types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    [status] = driver.cuLaunchKernelEx(config, kernel.ptr, (values, types), 0)
    if status:
        raise RuntimeError(f"CUDA could not launch matvec: {status.name}.")
    return out


class Cache:
    """What a batch of sequences has seen. Each gets just enough pages for its own capacity."""

    def __init__(self, model: Llama, capacities: Sequence[int]) -> None:
        counts = -(-np.array(capacities) // PAGE)
        shape = (len(model.layers), 2, int(counts.sum()), PAGE, model.kv_heads, model.dim)
        self.pages = model.xp.empty(shape, model.embedding.dtype)
        starts = counts.cumsum() - counts
        self.table = model.xp.asarray(starts[:, None] + np.arange(counts.max()), np.int32)
        self.lens = model.xp.zeros(len(counts), np.int32)
        self.rope = ca.rotary_table(max(capacities), model.dim, scaling=model.config, like=self.pages)


class Llama:
    def __init__(self, config: dict[str, Any], weights: dict[str, Array]) -> None:
        """From a checkpoint's config.json and its named weights, which are taken out of `weights`."""
        if config["model_type"] not in ("llama", "mistral") or config["hidden_act"] != "silu":
            raise ValueError(
                f"The model is a {config['model_type']} with {config['hidden_act']}, "
                "but must be a llama or a mistral with silu."
            )
        self.heads, self.eps = config["num_attention_heads"], config["rms_norm_eps"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.window = (config["sliding_window"] - 1, 0) if config.get("sliding_window") else None
        self.config = config
        self.embedding, self.norm = weights.pop("model.embed_tokens.weight"), weights.pop("model.norm.weight")
        self.xp = np if isinstance(self.embedding, np.ndarray) else cupy
        if config.get("tie_word_embeddings"):
            weights.pop("lm_head.weight", None)
            self.head = self.embedding
        else:
            self.head = weights.pop("lm_head.weight")

        def stack(layer: int, *names: str) -> Array:
            parts = [weights.pop(f"model.layers.{layer}.{name}.weight") for name in names]
            return self.xp.concatenate(parts)

        self.layers = [  # projections of the same input become one product
            {
                "attention_norm": stack(i, "input_layernorm"),
                "qkv": stack(i, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                "out": stack(i, "self_attn.o_proj"),
                "mlp_norm": stack(i, "post_attention_layernorm"),
                "gate_up": stack(i, "mlp.gate_proj", "mlp.up_proj"),
                "down": stack(i, "mlp.down_proj"),
            }
            for i in range(config["num_hidden_layers"])
        ]
        if unused := [name for name in weights if not name.endswith("inv_freq")]:
            raise ValueError(f"The checkpoint has weights that this model does not use, such as {unused[0]}.")

    def forward(self, cache: Cache, tokens: Array, positions: Array, offsets: Array | None = None) -> Array:
        """Each sequence's next logits. `tokens` is (batch, 1), or packed; `cache.lens` counts them."""
        x = self.embedding.take(tokens.ravel(), axis=0)
        residual, where = self.xp.zeros_like(x), (cache.table, cache.lens)

        def add_and_norm(x: Array, weight: Array) -> Array:
            return ca.rms_norm(x, weight, eps=self.eps, residual=residual, out=(x, residual))[0]

        for layer, (k_cache, v_cache) in zip(self.layers, cache.pages, strict=True):
            qkv = linear(add_and_norm(x, layer["attention_norm"]), layer["qkv"])
            qkv = qkv.reshape(*tokens.shape, -1, self.dim)
            q, k, v = self.xp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=-2)
            ca.rotary((q, k), *cache.rope, positions=positions, out=(q, k))
            ca.append_kv(k_cache, v_cache, k, v, *where, q_offsets=offsets)
            attended = ca.paged_attention(
                q, k_cache, v_cache, *where, q_offsets=offsets, causal=True, window=self.window
            )
            x = linear(attended.reshape(len(x), -1), layer["out"])
            gate_up = linear(add_and_norm(x, layer["mlp_norm"]), layer["gate_up"])
            x = linear(ca.swiglu(*self.xp.split(gate_up, 2, axis=-1)), layer["down"])
        x = add_and_norm(x, self.norm)
        return linear(x if offsets is None else x.take(offsets[1:] - 1, axis=0), self.head)

    def prefill(self, cache: Cache, prompts: Sequence[Sequence[int]]) -> Array:
        """The logits after each prompt. The prompts are packed end to end, with no padding."""
        lens = [len(prompt) for prompt in prompts]
        if not all(lens):
            raise ValueError(f"Prompt {lens.index(0)} has no tokens, so there is nothing to continue.")
        packed = np.concatenate(prompts), np.concatenate([np.arange(n) for n in lens]), np.cumsum([0, *lens])
        cache.lens[:] = self.xp.asarray(lens)
        return self.forward(cache, *(self.xp.asarray(array, np.int32) for array in packed))

    def step(self, cache: Cache, tokens: Array) -> Array:
        """The logits after one more token for each sequence."""
        cache.lens += 1
        return self.forward(cache, tokens[:, None], cache.lens[:, None] - 1)

    def likeliest(self, logits: Array, out: Array | None = None) -> Array:
        """Each row's argmax, in two rounds, because CuPy gives a whole row to one block of threads."""
        size = math.gcd(logits.shape[1], 256)
        groups = logits.reshape(-1, size)
        best = groups.max(axis=1).reshape(len(logits), -1).argmax(axis=1)
        winners = groups.take(best + self.xp.arange(0, len(groups), logits.shape[1] // size), axis=0)
        return self.xp.add(best * size, winners.argmax(axis=1), out=out)

    def decode(self, cache: Cache, tokens: Array) -> Iterator[list[int]]:
        """Yields `tokens`, then each step's. Tokens and lengths stay on the device, so a step can replay."""
        return repeat(lambda: self.likeliest(self.step(cache, tokens), out=tokens), tokens)

    def generate(self, prompts: Sequence[Sequence[int]], steps: int) -> Iterator[list[int]]:
        """Yields one token for each prompt, `steps` times."""
        cache = Cache(self, [len(prompt) + steps for prompt in prompts])
        stream = self.decode(cache, self.likeliest(self.prefill(cache, prompts)))
        return (next(stream) for _ in range(steps))


def repeat(update: Callable[[], Any], state: Array) -> Iterator[list[int]]:
    """Yields `state` before each `update`, which on a GPU replays as a graph and runs one step ahead."""
    while isinstance(state, np.ndarray):
        yield state.tolist()
        update()
    yield state.tolist()
    update()  # compiles the kernels
    replay, to_host = ca.capture(update), cupy.cuda.Stream(non_blocking=True)
    while True:
        snapshot = cupy.positive(state)  # a kernel, which follows a graph sooner than a memory copy does
        to_host.wait_event(cupy.cuda.get_current_stream().record())
        replay()  # before the download, so that the GPU never waits for Python
        yield snapshot.get(to_host).tolist()


def load(name: str, xp: Any, dtype: str) -> tuple[Llama, Any, set[int]]:
    """The model, its tokenizer and the tokens that end a text, from a folder or the Hugging Face hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    files = ["config.json", "tokenizer.json", "model*.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    if missing := [file for file in files if not any(folder.glob(file))]:
        raise FileNotFoundError(f"{name} has no {' and no '.join(missing)}.")
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    weights: dict[str, Array] = {}
    for file in folder.glob("model*.safetensors"):
        weights |= {key: xp.asarray(w.astype(dtype, copy=False)) for key, w in load_file(file).items()}
    ends = set(np.ravel(config.get("eos_token_id", [])).tolist())
    return Llama(config, weights), Tokenizer.from_file(str(folder / "tokenizer.json")), ends


def main() -> None:
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["Once upon a time", "The three largest planets are"])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=64, help="the most tokens to add to each prompt")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be at least 1.")
    model, tokenizer, ends = load(args.model, cupy or np, args.dtype or ("bfloat16" if cupy else "float32"))
    prompts = [encoding.ids for encoding in tokenizer.encode_batch(args.prompts)]

    texts, running, stamps = list(args.prompts), set(range(len(prompts))), []
    decoders = [DecodeStream(prompt, skip_special_tokens=True) for prompt in prompts]
    print(texts[0], end="", flush=True)  # the first text streams, and the others follow it
    for tokens in model.generate(prompts, args.steps):
        stamps.append(time.perf_counter())
        running -= {i for i in running if tokens[i] in ends}
        pieces = {i: decoders[i].step(tokenizer, tokens[i]) or "" for i in running}
        texts = [text + pieces.get(i, "") for i, text in enumerate(texts)]
        print(pieces.get(0, ""), end="", flush=True)
        if not running:
            break
    print("", *texts[1:], sep="\n\n")
    if len(stamps) > 2:  # the first two tokens wait for the prefill, the compiler and the capture
        rate, place = (len(stamps) - 2) / (stamps[-1] - stamps[1]), "the GPU" if cupy else "NumPy"
        print(f"\n{rate:.1f} tokens/s for each of {len(prompts)} sequences, on {place}.")


if __name__ == "__main__":
    main()
