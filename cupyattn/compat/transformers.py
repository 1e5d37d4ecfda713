"""Adds ``attn_implementation="cupyattn"`` to Hugging Face transformers 5."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import logging
from transformers.utils.output_capturing import _active_collector

from ..ops.attention.functions import attention, varlen_attention
from ..ops.attention.weights import attention_weights
from ..ops.merge import merge_state
from .transformers_mask import Options, make_mask, mask_options
from .transformers_packing import Samples, sample_numbers

__all__ = ["register"]

_logger = logging.get_logger("transformers.cupyattn")  # so that transformers' verbosity applies
_choose_as_usual = PreTrainedModel.get_correct_attn_implementation


def register() -> None:
    """Let models be loaded with ``attn_implementation="cupyattn"``. Calling it again does no harm.

    Examples
    --------
    >>> import torch
    >>> from transformers import AutoModel, LlamaConfig
    >>> ca.compat.transformers.register()
    >>> config = LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    >>> model = AutoModel.from_config(config, attn_implementation="cupyattn")
    >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
    torch.Size([1, 3, 64])
    """
    AttentionInterface.register("cupyattn", attention_forward)
    AttentionMaskInterface.register("cupyattn", make_mask)
    PreTrainedModel.get_correct_attn_implementation = _choose


def _choose(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    """Runs before a model builds its layers. Those that cannot call us keep their own attention."""
    if requested_attention == "cupyattn":
        tables = [table for base in type(model).__mro__ for table in _tables_of_classes(base.__module__)]
        for table in tables:
            table["cupyattn"] = table["eager"]
        # MiniMax-M3 gives any attention that it does not know a choice of blocks, and drops the padding.
        layers = set(getattr(model.config, "layer_types", None) or ())
        drops_mask = hasattr(model.config, "index_topk_blocks") and layers > layers & {"full_attention"}
        if tables or drops_mask:
            _logger.warning_once(f"{type(model).__name__} has layers that keep their own attention.")
        if drops_mask:
            requested_attention = None
    return _choose_as_usual(model, requested_attention, *args, **kwargs)


def _tables_of_classes(module: str) -> list[dict[str, type]]:
    values = getattr(sys.modules.get(module), "__dict__", {}).values()
    return [table for table in values if type(table) is dict and isinstance(table.get("eager"), type)]


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    output_attentions: bool | None = None,
    **ignored: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes (batch, heads, seq, dim). Returns (batch, seq, heads, dim), and the weights if wanted."""
    if block_indices is not None:
        raise NotImplementedError('block_indices is not supported. Use attn_implementation="sdpa".')
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    batch, q_len, kv_len = q.shape[0], q.shape[1], k.shape[1]

    samples = Samples()
    if attention_mask is not None:
        options = mask_options(attention_mask, q_len, kv_len)
        if cu_seq_lens_q is None and (pattern := getattr(attention_mask, "pattern", None)) is not None:
            reader = pattern.reader
            samples = reader.samples(module, position_ids, batch, q_len) if reader else pattern.samples
    elif cu_seq_lens_q is not None:  # FlashAttention's convention, in which no mask says what is causal
        options = {"causal": bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)}
    else:
        options = _without_mask(module, is_causal, q, kv_len)
    if indices is not None and "bias" in options:  # which may hold the choice already
        options["bias"] = options["bias"].where(
            _chosen(indices, kv_len), torch.finfo(options["bias"].dtype).min
        )
    elif indices is not None:
        _hide_unless(options, _chosen(indices, kv_len))
    if position_bias is not None:
        options["bias"] = options["bias"] + position_bias if "bias" in options else position_bias

    scores: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    with_weights = output_attentions or _weights_are_collected()
    q_offsets = samples.offsets if cu_seq_lens_q is None else cu_seq_lens_q
    kv_offsets: Any = q_offsets if cu_seq_lens_q is None or cu_seq_lens_k is None else cu_seq_lens_k
    by_rule = all(name in ("causal", "window") for name in options)
    if q_offsets is not None and by_rule and sinks is None and not with_weights:
        tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = varlen_attention(*tokens, q_offsets, kv_offsets, dropout=dropout, **options | scores)
        return out.unflatten(0, (batch, q_len)), None
    if q_offsets is not None:
        _keep_apart(options, sample_numbers(q_offsets, q), sample_numbers(kv_offsets, k))
    elif samples.numbers is not None:
        _keep_apart(options, samples.numbers, samples.numbers)

    weights = None
    if with_weights:  # Granite's eager attention gives the weights from before its sinks take their share
        before_sinks: dict[str, Any] = {"sinks": None} if type(module).__name__.startswith("Granite") else {}
        weights = attention_weights(q, k, **options, **scores | before_sinks)
    if sinks is None:
        return attention(q, k, v, dropout=dropout, **options, **scores), weights
    # A sink for each query is a second state, whose output is 0.
    out, lse = attention(q, k, v, dropout=dropout, return_lse=True, **options, **scores)
    sink_lse = sinks[..., 0].transpose(1, 2).to(lse.dtype).expand_as(lse)
    if weights is not None:
        weights = weights * torch.sigmoid(lse - sink_lse).transpose(1, 2)[..., None].to(weights.dtype)
    return merge_state(out, lse, torch.zeros_like(out), sink_lse)[0], weights


def _weights_are_collected() -> bool:
    """Many models do not pass `output_attentions` on, and take the weights from their layers by hooks."""
    compiling = torch.compiler.is_dynamo_compiling()  # which cannot read a context variable
    wanted = _active_collector.global_var if compiling else _active_collector.get()
    return any("attentions" in name for name in wanted or ())


def _without_mask(module: torch.nn.Module, is_causal: bool | None, q: torch.Tensor, kv_len: int) -> Options:
    """As in eager attention, `module.is_causal` does not count: several encoders lack it or have it wrong."""
    q_len = q.shape[1]
    if q_len == 1 or not is_causal:
        if q_len > 1 and is_causal is None and getattr(module, "is_causal", False):
            _warn_of_no_mask(type(module).__name__)
        return {}
    if q_len == kv_len:
        return {"causal": True}
    if q_len < kv_len:  # from the top left: later keys are the unfilled part of a static cache
        return {"causal": True, "kv_lens": q.new_full(q.shape[:1], q_len, dtype=torch.int64)}
    return {"mask": q.new_ones((q_len, kv_len), dtype=torch.bool).tril()}


@torch.compiler.assume_constant_result  # so the compiler calls it, and does not trace it
def _warn_of_no_mask(layer: str) -> None:
    _logger.warning_once(
        f"{layer} got no attention_mask, so each query sees every key, as in eager attention. If it "
        "should be causal, pass the result of create_causal_mask, or is_causal=True."
    )


def _chosen(indices: torch.Tensor, kv_len: int) -> torch.Tensor:
    """The keys that a top-k model picked. Entries out of range are unused, and go to a spare column."""
    columns = torch.where((indices >= 0) & (indices < kv_len), indices, kv_len).long()
    chosen = indices.new_zeros((*indices.shape[:-1], kv_len + 1), dtype=torch.bool).scatter(-1, columns, True)
    return chosen[:, None, :, :kv_len] if indices.ndim == 3 else chosen[..., :kv_len]


def _keep_apart(options: Options, of_q: torch.Tensor, of_k: torch.Tensor) -> None:
    """From the sample of each query and of each key, as (batch, seq)."""
    if "kv_lens" in options or of_q.shape != of_k.shape:  # a function's q_idx would not count from 0
        _hide_unless(options, of_q[:, None, :, None] == of_k[:, None, None])
    elif (earlier := options.get("mask_mod")) is not None:
        options["mask_mod"] = lambda b, h, q, k: (of_q[b, q] == of_k[b, k]) & earlier(b, h, q, k)
    else:
        options["mask_mod"] = lambda b, h, q, k: of_q[b, q] == of_k[b, k]


def _hide_unless(options: Options, visible: torch.Tensor) -> None:
    options["mask"] = visible & options["mask"] if "mask" in options else visible
