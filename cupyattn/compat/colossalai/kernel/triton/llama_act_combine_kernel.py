"""The path at which ColossalAI has `LlamaActCombine`."""

from cupyattn.compat.llama_act_combine import LlamaActCombine

__all__ = ["LlamaActCombine"]
