"""Other libraries' attention. Each is imported when it is raced, so one that is missing harms no other."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.harness import installed
from benchmarks.harness.workload import Contender, Inputs, Run

if TYPE_CHECKING:
    from .attention import Attention

FLEX_BLOCK = 128
SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
FLEX_BACKENDS = {"Flex": "TRITON", "Flex-FA4": "FLASH"}
_WIDE_BACKENDS = {torch.float32: ("efficient", "math"), torch.float64: ("math",)}


def for_attention(work: Attention) -> dict[str, Contender]:
    """The peers that have the workload's options. All but FlashInfer are given contiguous keys."""
    peers: dict[str, Contender] = {}
    decodes, square = max(work.q_lens) == 1, work.q_lens == work.kv_lens
    additive, windowed = work.bias or work.mask, work.window is not None
    if not additive and not windowed and work.dtype == torch.bfloat16:
        peers["FA3"] = functools.partial(flash_attention_3, splits=1)
        peers["FA3-split"] = functools.partial(flash_attention_3, splits=0)  # 0 lets it choose
        if decodes and not work.uniform:  # in case its own choice does not suit a skewed batch
            peers |= {f"FA3-{n}": functools.partial(flash_attention_3, splits=n) for n in (8, 16, 32, 64)}
    if work.uniform and not work.softcap and not windowed and (square or not work.causal):
        names = _WIDE_BACKENDS.get(work.dtype, SDPA_BACKENDS)
        peers |= {name: functools.partial(sdpa, backend=SDPA_BACKENDS[name]) for name in names}
    if not additive and not work.page_size and not work.dropout and work.dtype.itemsize == 2:
        peers["FA4"] = flash_attention_4
    if work.uniform and square and windowed:
        peers |= {name: functools.partial(flex, backend=b) for name, b in FLEX_BACKENDS.items()}
    if work.page_size and not windowed and decodes:
        peers["FlashInfer-cores"] = functools.partial(flashinfer_decode, tensor_cores=False)
        peers["FlashInfer-tensor"] = functools.partial(flashinfer_decode, tensor_cores=True)
    if work.page_size and not windowed and not decodes:
        peers |= {f"FlashInfer-{b}": functools.partial(flashinfer_prefill, backend=b) for b in ("fa2", "fa3")}
    return peers


def sdpa(work: Attention, first: Inputs, backend: SDPBackend) -> Run:
    return lambda x: sdpa_heads_first(work, x, backend).transpose(1, 2)


def sdpa_heads_first(work: Attention, x: Inputs, backend: SDPBackend) -> torch.Tensor:
    options = {"is_causal": work.causal, "enable_gqa": work.heads != work.kv_heads, "dropout_p": work.dropout}
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            *_heads_first(work, x), attn_mask=x.bias if work.bias else x.mask, **options
        )


def flash_attention_3(work: Attention, first: Inputs, splits: int) -> Run:
    fa3 = installed.load("FlashAttention-3")
    options = {"causal": work.causal, "softcap": work.softcap or 0.0, "num_splits": splits}
    if work.uniform:
        return lambda x: fa3.flash_attn_func(*work.batched(x.q, x.k, x.v), **options)
    longest = max(work.q_lens), max(work.kv_lens)
    return lambda x: fa3.flash_attn_varlen_func(x.q, x.k, x.v, x.q_offsets, x.kv_offsets, *longest, **options)


def flash_attention_4(work: Attention, first: Inputs) -> Run:
    cute = installed.load("FlashAttention-4")
    window = (None, None) if work.window is None else (work.window, 0)
    options = {"causal": work.causal, "softcap": work.softcap or 0.0, "window_size": window}
    if work.uniform:
        return lambda x: cute.flash_attn_func(*work.batched(x.q, x.k, x.v), **options)[0]
    options |= {"cu_seqlens_q": first.q_offsets, "cu_seqlens_k": first.kv_offsets}
    options |= {"max_seqlen_q": max(work.q_lens), "max_seqlen_k": max(work.kv_lens)}
    return lambda x: cute.flash_attn_varlen_func(x.q, x.k, x.v, **options)[0]


def flex(work: Attention, first: Inputs, backend: str, blocks: torch.Tensor | None = None) -> Run:
    return _flex(work, backend, block_mask=flex_mask(work, blocks, first.q.device))


def with_functions() -> dict[str, Contender]:
    """FlexAttention's back ends, on the inputs' `score_mod` and `mask_mod`."""
    return {name: functools.partial(flex_functions, backend=b) for name, b in FLEX_BACKENDS.items()}


def flex_functions(work: Attention, first: Inputs, backend: str) -> Run:
    from torch.nn.attention.flex_attention import create_block_mask

    sizes = len(work.lengths), None, *work.lengths[0], first.q.device
    block_mask = first.mask_mod and create_block_mask(first.mask_mod, *sizes)
    return _flex(work, backend, score_mod=first.score_mod, block_mask=block_mask)


def flex_blocks(work: Attention, first: Inputs, blocks: torch.Tensor, backend: str) -> Run:
    """Whole blocks, which are all listed as full. With no function, Flex-FA4 would ignore the lists."""
    from torch.nn.attention.flex_attention import BlockMask

    def shown(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return key >= 0

    lists = *_block_lists(torch.zeros_like(blocks), first.q.device), *_block_lists(blocks, first.q.device)
    return _flex(
        work, backend, block_mask=BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=shown)
    )


def _flex(work: Attention, backend: str, **options: Any) -> Run:
    from torch.nn.attention.flex_attention import flex_attention

    if backend == "FLASH":
        installed.load("FlashAttention-4")  # or torch would report it as a failure to compile
    torch._dynamo.config.recompile_limit = 256  # past it, a row would run uncompiled
    compiled = torch.compile(flex_attention, dynamic=False)
    options |= {"enable_gqa": True, "kernel_options": {"BACKEND": backend}}
    return lambda x: compiled(*_heads_first(work, x), **options).transpose(1, 2)


def _block_lists(blocks: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    listed = blocks[None].to(device, torch.int32)
    return listed.sum(-1).int(), listed.argsort(dim=-1, descending=True, stable=True).int()


def flex_mask(work: Attention, blocks: torch.Tensor | None, device: torch.device) -> Any:
    """A causal band, cut down to `blocks` if given. Blocks wholly inside it are listed as full."""
    from torch.nn.attention.flex_attention import BlockMask

    reach = work.window

    def in_band(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return key <= query if reach is None else (key <= query) & (query - key <= reach)

    first = torch.arange(0, work.q_lens[0], FLEX_BLOCK)
    last = first + FLEX_BLOCK - 1
    full = in_band(0, 0, first[:, None], last) & in_band(0, 0, last[:, None], first)
    touched = in_band(0, 0, first[:, None], last) | in_band(0, 0, first[:, None], first)
    lists: list[torch.Tensor] = []
    for kind in (touched & ~full, full):
        lists += _block_lists(kind[None] if blocks is None else kind & blocks, device)
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=FLEX_BLOCK, mask_mod=in_band)


def flashinfer_decode(work: Attention, first: Inputs, tensor_cores: bool) -> Run:
    import flashinfer

    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(), use_tensor_cores=tensor_cores)
    wrapper.plan(*_flashinfer_plan(work, first), q_data_type=work.dtype)
    return lambda x: wrapper.run(x.q, (x.k_cache, x.v_cache))


def flashinfer_prefill(work: Attention, first: Inputs, backend: str) -> Run:
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), backend=backend)
    wrapper.plan(first.q_offsets, *_flashinfer_plan(work, first), causal=work.causal, q_data_type=work.dtype)
    return lambda x: wrapper.run(x.q, (x.k_cache, x.v_cache))


def _flashinfer_plan(work: Attention, x: Inputs) -> tuple[Any, ...]:
    page_offsets, last_page_lens = x.kv_offsets // work.page_size, (x.kv_lens - 1) % work.page_size + 1
    return page_offsets, x.pages, last_page_lens, work.heads, work.kv_heads, work.dim, work.page_size


@functools.cache
def _workspace() -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def _heads_first(work: Attention, x: Inputs) -> list[torch.Tensor]:
    return [tensor.transpose(1, 2) for tensor in work.batched(x.q, x.k, x.v)]
