"""Makes any model class of transformers tiny, with random weights, and guesses inputs for it."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch

BATCH, LENGTH, WINDOW = 2, 12, 5
MAX_PARAMETERS = 40_000_000

Settings = dict[str, Any]

_LAYERS = r"(.*_)?(layers|depth|n_layer|num_blocks|n_blocks)"
_HEADS = r"(.*_)?(attention_heads|num_heads|n_heads?|heads)"
_KV_HEADS = r"(.*_)?(key_value_heads|kv_heads|query_groups)"
_WIDTH = r"hidden_size|d_model|n_embd|embed_dim|dim|emb_dim|hidden_dim"
_WIDTH_LIKE = r".*(_size|_dim|_dims|d_model|n_embd|_channels|_width)|dim|d_embed"
_NOT_A_WIDTH = r".*(vocab|image|patch|window|chunk|block|codebook|head|kernel|state|frame|mel|input).*"
_AT_MOST = {
    r".*(intermediate|ffn|mlp|_ff|feed_?forward|inner).*(size|dim)(_mlp)?|d_ff|d_inner|n_inner|dff": 32,
    r".*(num|n)_(\w+_)?experts": 4,
    r".*(experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|selected_experts)": 2,
    r"num_queries": 8,
    r"linear_num_heads": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*lora_rank": 32,
    r".*vocab_size.*": 512,
    r"(max_position_embeddings|n_positions)": 4096,
    r"sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"index_topk|index_kpool|index_block_size": 4,
}
# For what a default config leaves unset, although its model needs it.
_IF_UNSET = {
    "pad_token_id": 0, "vocab_size": 512, "num_experts_per_tok": 2, "n_routed_experts": 4,
    "n_shared_experts": 1, "prediction_length": 4, "attn_layer_indices": [1], "image_token_index": 3,
    "vocabulary_map": {"<image>": 3, "<|extra_200|>": 2},
}  # fmt: skip
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [32] * 4, "depths": [1] * 4}


def configs(model_class: Any) -> Iterator[Any]:
    """Small configs to try in turn. Later ones keep more of the default, which some models insist on."""
    default = model_class.config_class().to_dict()
    refusal: Exception = LookupError("it has too many parameters")
    found = False
    for narrow, shallow, capped in ((1, 1, 1), (1, 0, 1), (0, 1, 1), (1, 1, 0)):
        settings = copy.deepcopy(default)
        parts = list(_parts(settings))
        widths = _narrow_widths(parts) if narrow else {}
        for part in parts:
            _resize(part, widths)
            if capped:
                _cap(part)
            if shallow:
                _drop_layers(part)
        try:
            config = model_class.config_class.from_dict(settings)
            with torch.device("meta"):
                size = sum(p.numel() for p in _construct(model_class, config, "eager").parameters())
        except Exception as error:  # each model rejects a config in its own way
            refusal = error if narrow and shallow and capped else refusal
            continue
        if size <= MAX_PARAMETERS:
            found = True
            yield config
    if not found:
        raise refusal


def build(model_class: Any, config: Any, implementation: str | None) -> Any:
    """The same weights for each implementation, large enough that a wrong set of keys shows in the output."""
    torch.manual_seed(0)
    model = _construct(model_class, config, implementation).float().eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and weight.ndim > 1 and weight.numel():
                weight.normal_(0, max(weight[0].numel(), 4) ** -0.5)
            elif weight.is_floating_point():
                weight.normal_(0 if "bias" in name else 1, 0.1)
    return model


def _construct(model_class: Any, config: Any, implementation: str | None) -> Any:
    return model_class._from_config(
        copy.deepcopy(config), attn_implementation=implementation, experts_implementation="eager"
    )


def _parts(settings: Settings) -> Iterator[Settings]:
    yield settings
    for name, value in settings.items():
        if isinstance(value, dict) and re.search("config|encoder|decoder", name):
            yield from _parts(value)


def _counts(part: Settings, pattern: str) -> dict[str, int]:
    return {k: n for k, n in part.items() if type(n) is int and n > 0 and re.fullmatch(pattern, k)}


def _narrow_widths(parts: list[Settings]) -> dict[int, int]:
    """Leaves four heads of the same size, on which rotary settings depend. Equal widths stay equal."""
    widths: dict[int, int] = {}
    for part in parts:
        heads = {k: n for k, n in _counts(part, _HEADS).items() if not re.search("mamba|linear|value|kv", k)}
        most = max(heads.values(), default=1)
        if most <= 4:
            continue
        for width in _counts(part, _WIDTH).values():
            widths.setdefault(width, min(width // most // 2 * 8, 512))
        part.update({name: 4 for name, count in heads.items() if count > 4})
        part.update({name: 4 if n == most else min(n, 2) for name, n in _counts(part, _KV_HEADS).items()})
        for name, count in _counts(part, "mamba_n_heads|n_mamba_heads").items():
            part[name] = count * widths[part["hidden_size"]] // part["hidden_size"]
    return widths


def _resize(part: Settings, widths: dict[int, int]) -> None:
    if part.get("model_type") == "timm_backbone":  # which needs timm
        indices = [i or 1 for i in part.get("out_indices") or [4]]
        part.clear()
        part.update(_RESNET, out_indices=indices)
    part.update({name: value for name, value in _IF_UNSET.items() if part.get(name, 0) is None})
    for name, size in _counts(part, _WIDTH_LIKE).items():
        if not re.fullmatch(_NOT_A_WIDTH, name):
            part[name] = widths.get(size, size)
    if part.get("head_dim", 0) is None and (heads := part.get("num_attention_heads")):
        part["head_dim"] = part["hidden_size"] // heads
    if part.get("num_key_value_heads", 0) is None:
        part["num_key_value_heads"] = part.get("num_attention_heads")
    if "speaking_rate" in part:  # VITS, whose random weights would make it speak at great length
        part.update(speaking_rate=1000.0, upsample_initial_channel=32)
    if "depth_coefficient" in part:  # EfficientNet
        part.update(depth_coefficient=0.2, image_size=64)
    if type(part.get("image_size")) is type(part.get("patch_size")) is int and "depths" not in part:
        part["image_size"] = min(part["image_size"], 4 * part["patch_size"])


def _cap(part: Settings) -> None:
    for pattern, most in _AT_MOST.items():
        part.update({name: min(count, most) for name, count in _counts(part, pattern).items()})
    part.update({name: 100 + n % 400 for name, n in _counts(part, r".*(_id|token_index)").items() if n > 500})


def _drop_layers(part: Settings) -> None:
    """Leaves two layers, of different kinds if there are any."""
    for name, count in _counts(part, _LAYERS).items():
        if "shared" in name or "dense" in name:
            part[name] = 0
        elif count > 2:
            part[name] = 2
            lists = {key: x for key, x in part.items() if isinstance(x, list) and len(x) == count}
            lists = {key: x for key, x in lists.items() if count > 5 or "layer" in key}
            kinds = lists.get("layer_types") or next(iter(lists.values()), [None])
            other = next((i for i, kind in enumerate(kinds) if kind != kinds[0]), 1)
            part.update({key: [x[0], x[other]] for key, x in lists.items()})
            if own := part.get("per_layer_config"):
                part["per_layer_config"] = {int(int(i) > 0): own[i] for i in own if int(i) in (0, other)}
    if isinstance(part.get("depths"), list) and all(type(depth) is int for depth in part["depths"]):
        part["depths"] = [min(depth, 2) for depth in part["depths"]]
    elif "stage_names" in part and "num_hidden_layers" in part:
        part.update(out_features=None, out_indices=None)


def inputs(model: Any) -> Iterator[dict[str, Any]]:
    """Arguments to try in turn, from the names that `forward` takes: first all, then the main ones."""
    takes = inspect.signature(model.forward).parameters
    parts = list(_parts(model.config.to_dict()))

    def setting(*names: str, default: Any) -> Any:
        return next((part[name] for name in names for part in parts if part.get(name)), default)

    def pair(size: Any) -> list[int]:
        return (
            list(size.values() if isinstance(size, dict) else size)
            if not isinstance(size, int)
            else [size] * 2
        )

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(BATCH, *shape)

    torch.manual_seed(1)
    tokens = torch.randint(4, 20, (BATCH, LENGTH))
    image = [setting("num_channels", default=3), *pair(setting("image_size", "img_size", default=64))]
    frames = setting("num_frames", default=4)
    width = setting("hidden_size", "d_model", default=8)
    mel = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    patch, temporal = pair(setting("patch_size", default=14))[0], setting("temporal_patch_size", default=1)
    frames_of_audio = setting("max_length", default=1)
    patches = torch.randn(32, 3 * temporal * patch**2)
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, 36, 2)
    guesses = {
        "input_ids": lambda: [tokens, tokens[..., None].expand(-1, -1, setting("num_codebooks", default=1))],
        "decoder_input_ids": lambda: [tokens[:, :9].flip(0)],
        "qformer_input_ids": lambda: [tokens],
        "bbox": lambda: [torch.arange(4).expand(BATCH, LENGTH, 4)],
        "pixel_values": lambda: [
            random(*image), random(frames, *image), random(2, *image), patches, random(36, 3 * patch**2),
            random(3, 256, 256),
        ],
        "pixel_position_ids": lambda: [grid],
        "pixel_values_videos": lambda: [random(frames, *image)],
        "input_values": lambda: [random(4000), random(1, 4000), random(frames_of_audio, mel)],
        "input_features": lambda: [
            random(mel, 2 * setting("max_source_positions", default=32)), random(64, mel),
            random(64, setting("input_dim", default=128)), random(1, 64, mel),
        ],
        "input_features_mask": lambda: [torch.ones(BATCH, n, dtype=torch.int64) for n in (3000, 64)],
        "past_values": lambda: [random(setting("context_length", default=32), 1), random(64)],
        "hidden_states": lambda: [patches, random(LENGTH, width)],
        "inputs_embeds": lambda: [random(LENGTH, width)],
        "query_embeds": lambda: [random(LENGTH, width)],
        "grid_thw": lambda: [torch.tensor([[1, 4, 4], [1, 4, 4]])],
    }  # fmt: skip
    choices = {name: values for name, guess in guesses.items() if name in takes and (values := guess())}
    required = {name for name in choices if takes[name].default is inspect.Parameter.empty}
    main = required | {model.main_input_name, "decoder_input_ids"} & choices.keys()
    every = choices.keys() - ({"inputs_embeds"} if "input_ids" in choices else set())
    text = required | {"input_ids"} & choices.keys()
    for names in dict.fromkeys(
        map(frozenset, (every, main, text, required | {"inputs_embeds"} & choices.keys()))
    ):
        for attempt in range(max((len(choices[name]) for name in names), default=0)):
            yield {name: choices[name][min(attempt, len(choices[name]) - 1)] for name in names}
