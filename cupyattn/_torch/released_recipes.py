"""Reads the recipes of version 0.1, which name a planner by its module path and give options by position."""

from __future__ import annotations

from typing import Any

_SCORES = "scale softcap causal window"
_FORM = ["keys", "packed", "layout", "lse_heads_first", "appended", "table_end", "kv_len"]
_EXTRAS = ["dropout", "k_scale", "v_scale", "invariant", "deterministic", "with_remainder"]

# For each path under "cupyattn.": the op's name, and then its options in order.
_PLANNERS = {
    "activations:plan_gated": "gated activation factors",
    "activations:plan_gated_backward": "gated_backward activation factors wrt",
    "attention_plan:plan_attention": f"attention form {_SCORES} return_lse extras",
    "attention_gradients:plan_attention_backward": f"attention_backward form {_SCORES} extras wrt",
    "cache:plan_append": "append k_scale v_scale",
    "merge:plan_merge_state": "merge_state",
    "merge:plan_merge_state_backward": "merge_state_backward wrt",
    "merge:plan_merge_states": "merge_states axis",
    "merge:plan_merge_states_backward": "merge_states_backward axis wrt",
    "norm:plan_rms_norm": "rms_norm eps",
    "norm:plan_rms_norm_backward": "rms_norm_backward eps wrt",
    "rope:plan_rotary": "rotary several in_place interleaved",
    "rope:plan_rotary_backward": "rotary_backward wrt interleaved",
    "rope:plan_rotary_table": "rotary_table length dim base scaling",
    "sparse_plan:plan_estimate": "estimate form verticals slashes scale",
    "sparse_plan:plan_lines": "lines q_len kv_len causal",
    "sparse_plan:plan_block_mask": "block_mask",
    "sparse_plan:plan_mask": "mask q_len kv_len",
    "summation:plan_assign": "assign adds",
    "compat.colossalai.kernel.triton.no_pad_rotary_embedding:_plan": "colossalai_rotary",
    "compat.flashinfer.cascade:_plan_pair": "flashinfer_merge_state",
    "compat.flashinfer.cascade:_plan_in_place": "flashinfer_merge_state_in_place",
    "compat.flashinfer.cascade:_plan_stack": "flashinfer_merge_states",
    "compat.flashinfer.cascade:_plan_segments": "flashinfer_merge_segments",
    "compat.kvcache:_plan": f"flash_attn_kvcache appended kv_len interleaved {_SCORES} return_lse",
    "compat.llama_act_combine:_plan": "llama_act_combine activation",
    "compat.llama_act_combine:_plan_backward": "llama_act_combine_backward wrt",
    "compat.vertical_slash:_plan": "convert_vertical_slash context_size block_size_M block_size_N causal",
}


def upgrade(recipe: list[Any]) -> dict[str, Any]:
    """The same recipe in today's form."""
    path, names, constants, positional, tensors = recipe
    if path.removeprefix("cupyattn.") not in _PLANNERS:
        raise ValueError(f"recipe names {path}, which is not part of cupyattn.")
    op, *fields = _PLANNERS[path.removeprefix("cupyattn.")].split()
    options = dict(zip(fields, positional["tuple"], strict=False))  # the last ones could be left out
    if "form" in options:
        options["form"] = {
            "record": dict(zip(_FORM, options["form"]["cupyattn.sequences:Form"], strict=True))
        }
    if "extras" in options:
        options |= zip(_EXTRAS, options.pop("extras")["cupyattn.options:Extras"], strict=True)
    return {
        "op": op,
        "arrays": dict(zip(names, constants, strict=True)),
        "tensors": tensors,
        "options": options,
    }
