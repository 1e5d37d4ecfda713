"""What the pages say of each group in workloads/groups.py, which cannot be imported without torch."""

from __future__ import annotations

from typing import NamedTuple


class Subject(NamedTuple):
    work: str  # its line in a summary
    note: str = ""  # stands above its rows
    headline: bool = False  # is in the README


_UNPAGED = "We and FlashInfer read shuffled pages. The other peers are given contiguous keys."
_FLEX = "FlexAttention's block mask is built beforehand. Our time includes everything."
_MMA = "With `CUPYATTN_ARCH=80`, on Hopper. These kernels have not been timed on the cards that they are for."

# The groups that race other libraries at the same work, by title.
RACES = {
    "prefill": Subject("Prefill", headline=True),
    "shapes": Subject(
        "Prefill: grouped, short and ragged",
        "The ragged batch has the lengths 4096, 37, 1500, 512, 8000, 129, 2048 and 62.",
    ),
    "general": Subject("Prefill: other head dims, a bias, a mask"),
    "general: head dim 32": Subject("Prefill at head dim 32"),
    "wide": Subject("Prefill in float32 and float64", "TF32 is off.", headline=True),
    "float8": Subject("Prefill in float8", "FlashAttention-3 runs its fp8 kernels.", headline=True),
    "training": Subject("Training", "A forward and a backward pass.", headline=True),
    "fa4": Subject("Prefill and training: long, ragged, windowed", headline=True),
    "everyday": Subject("Everyday calls, forward and training", "In training, a bias is learned.", True),
    "drawn": Subject("Calls drawn at random", "`--seed` draws other calls."),
    "patch": Subject("A model's training step under `patch_sdpa`", "Forward, backward and AdamW."),
    "masks": Subject("Mask functions, forward and training", _FLEX, headline=True),
    "masks: as arrays": Subject("The same masks as arrays", _FLEX),
    "scores": Subject("Score functions, forward and training", headline=True),
    "sparse": Subject(
        "Block-sparse and windowed prefill",
        "The blocks are 128 x 128: the first, the four latest and a random 6%.",
        headline=True,
    ),
    "sparse-training": Subject(
        "Block-sparse training", "The blocks are 128 x 128: the first, five on the diagonal and a random 10%."
    ),
    "paged": Subject("Prefill on shuffled pages", _UNPAGED, headline=True),
    "mixed": Subject("Mixed and speculative batches", _UNPAGED),
    "serving": Subject("Chunks on long, float8 or one-token pages", _UNPAGED, headline=True),
    "serving: chunks": Subject("Chunks of 1 to 512 queries", _UNPAGED),
    "decode": Subject("Decode on shuffled pages", _UNPAGED, headline=True),
    "decode: many short": Subject("Decode of many short sequences", _UNPAGED),
    "latent": Subject("Latent attention (MLA), paged and top-k", headline=True),
    "elementwise": Subject(
        "Merges, rotary, SwiGLU",
        "The merges are in float16, with 32 heads of 128. SwiGLU has 14,336 columns.",
        headline=True,
    ),
    "host": Subject(
        "Python time of a call",
        "For 128 keys and 8 heads of 128. Torch's `scaled_dot_product_attention` always gets the same "
        "tensors. Times vary twofold with the host and its state, so compare within a row.",
    ),
    "mma": Subject("Other cards' kernels: prefill", _MMA),
    "training: mma": Subject("Other cards' kernels: backward", _MMA),
    "drawn: mma": Subject("Other cards' kernels: calls drawn at random", _MMA),
    "accuracy": Subject(
        "Error in bfloat16",
        "The root mean square error against float64, in parts per million of the result's.",
    ),
    "accuracy: eight bits": Subject(
        'Error of `precision="8bit"`',
        "Against float64 on the 16-bit inputs. FlashAttention-3 and `float8`, which is ours, are given them "
        "rounded to float8, with a scale for each KV head.",
    ),
}

# The groups that are rated against other work: another call of ours, dense attention, a copy or a limit.
YARDSTICKS = {
    "sweep": Subject("Decode at other heads, dims and batches"),
    "caches": Subject("Decode on latent and float8 caches"),
    "latent: float8": Subject("Latent attention on a float8 cache"),
    "replay": Subject("A graph replayed with new lengths"),
    "short": Subject("Sequences of 16 to 64 tokens"),
    "uneven": Subject(
        "Uneven lengths, and float16", "Float16 takes as many cycles as bfloat16, but draws more power."
    ),
    "odd-rows": Subject("Head dim 100"),
    "quantising": Subject('`precision="8bit"`, with the quantising'),
    "sparse: long context": Subject(
        "Vertical-slash prefill, against dense",
        "Our time is that of `vertical_slash_index` and `sparse_attention` together, and `index` is the "
        "first's part. Coverage is the pattern's share of the causal triangle.",
    ),
    "general: hidden tiles": Subject("A mask that hides whole tiles"),
    "masks: a million tokens": Subject("A mask function on a million tokens"),
    "scores: learned": Subject("Training a score function's table"),
    "spelled-out": Subject("`causal`, `window` or `softcap` as a function"),
    "invariant": Subject("`invariant=True`: prefill"),
    "invariant: decode": Subject("`invariant=True`: decode of a full batch"),
    "invariant: long decode": Subject("`invariant=True`: decode of one long sequence"),
    "invariant: batch 1": Subject("`invariant=True`: a batch of one"),
    "training: deterministic": Subject("`invariant=True`: training"),
    "training: sparse": Subject(
        "`invariant=True`: sparse backward",
        "The blocks are 128 x 128: the first, the four latest and a random share. The rate counts the listed "
        "keys alone.",
    ),
    "key-mass": Subject("`key_mass`"),
    "elementwise: against a copy": Subject("Other calls that make one pass over memory"),
    "stand-ins": Subject("Stand-ins"),
    "host: functions": Subject("Python time with score and mask functions", "`plain` has no function."),
    "first-call": Subject(
        "First call",
        "The time to the first result in a new process, with an empty kernel cache and with a full one. The "
        "cached calls share one process, so the first also pays for setting up. Memory is the peak beyond "
        "inputs and outputs.",
    ),
}

SUBJECTS = RACES | YARDSTICKS

# Contenders by the start of their names, where a summary calls them something else.
_CONTENDERS = {
    "FA2": "FlashAttention-2",
    "FA3": "FlashAttention-3",
    "FA4": "FlashAttention-4",
    "Flex-FA4": "FlexAttention on FA4",
    "Flex": "FlexAttention",
    "FlashInfer": "FlashInfer",
    "efficient": "torch's efficient",
    "math": "torch's math",
    "SDPA": "torch",
    "unpatched": "torch",
    "floor": "only reading the bytes",
    "copy": "copying the bytes",
    "bfloat16": "a bfloat16 cache",
    "recaptured": "a new graph",
    "whole-tiles": "bfloat16 in whole tiles",
    "aligned": "the next aligned head dim",
    "16-bit": "16 bits",
    "all-true": "an all-true mask",
    "varlen": "`varlen_attention`",
    "ALiBi": "a function that learns nothing",
    "built-in": "the option",
    "default": "the default",
    "forward": "the forward pass",
    "native": "the native call",
    "limit": "our own limit",
}


def contender(name: str) -> str:
    return next((label for start, label in _CONTENDERS.items() if name.startswith(start)), name)
