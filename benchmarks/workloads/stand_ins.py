"""The stand-ins for other libraries, each rated against the function under it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmarks.harness.workload import OURS, Contenders, Inputs, Run
from cupyattn.compat import flashinfer, vllm_flash_attn
from cupyattn.compat.colossalai.kernel.triton import token_attention_kernel

from .attention import Attention
from .elementwise import MergeMany

NATIVE = "native"


@dataclass(frozen=True)
class AttentionStandIn(Attention):
    function: str = "flash_attn_varlen_func"

    @property
    def name(self) -> str:
        return f"{self.function}, {super().name}"

    def contenders(self) -> Contenders:
        return {OURS: getattr(type(self), self.function), NATIVE: Attention.ours}

    def flash_attn_varlen_func(self, first: Inputs) -> Run:
        longest_q, longest_kv = max(self.q_lens), max(self.kv_lens)
        return lambda x: vllm_flash_attn.flash_attn_varlen_func(
            *(x.q, x.k_cache, x.v_cache, longest_q, x.q_offsets, longest_kv),
            seqused_k=x.kv_lens,
            block_table=x.page_table,
            causal=self.causal,
        )

    def flash_attn_with_kvcache(self, first: Inputs) -> Run:
        return lambda x: vllm_flash_attn.flash_attn_with_kvcache(
            *self.batched(x.q), x.k_cache, x.v_cache, cache_seqlens=x.kv_lens, block_table=x.page_table
        )

    def token_attn(self, first: Inputs) -> Run:
        out, longest = first.q.clone(), max(self.kv_lens)

        def run(x: Inputs) -> Any:
            token_attention_kernel.Llama2TokenAttentionForwards.token_attn(
                x.q, x.k_cache[:, 0], x.v_cache[:, 0], out, x.page_table, x.kv_offsets, x.kv_lens, longest, 0
            )
            return out

        return run


class MergeStandIn(MergeMany):
    def contenders(self) -> Contenders:
        return {
            OURS: lambda work, first: lambda x: flashinfer.merge_states(x.outs, x.lses_base_2),
            NATIVE: lambda work, first: self.run,
        }
