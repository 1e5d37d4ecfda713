"""Finds one layer's RoPE settings in a transformers config or its dictionary, and checks their keys."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from ..core.checks import positive

LENGTH, TRAINED_LENGTH = "max_position_embeddings", "original_max_position_embeddings"
_TYPE_KEYS = ("rope_type", "type")
_HOLDERS = ("rope_parameters", "rope_scaling")  # of a config; the second is the older name
_KNOWN = {
    *_TYPE_KEYS, LENGTH, TRAINED_LENGTH, "rope_theta", "partial_rotary_factor", "factor", "attention_factor",
    "alpha", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "low_freq_factor",
    "high_freq_factor", "short_factor", "long_factor", "short_mscale", "long_mscale",
    # These say how a model uses the tables, and change nothing in them.
    "mrope_section", "mrope_interleaved", "interleaved", "xdrope_section", "llama_4_scaling_beta",
    "rope_interleaved", "rope_interleave", "qk_rope_head_dim", "no_rope_layers", "no_rope_layer_interval",
}  # fmt: skip
_SHARED = ("rope_theta", "partial_rotary_factor")  # which a config may also keep beside the dictionary


def as_dictionary(scaling: Any) -> dict[str, Any] | None:
    """A config as a dictionary of plain values, which torch can trace. Any mapping stays as it is."""
    if scaling is None or isinstance(scaling, Mapping):
        return None if scaling is None else dict(scaling)
    config = scaling
    if not _has_settings(config) and hasattr(config, "get_text_config"):  # a multimodal model's
        config = config.get_text_config()
    if not _has_settings(config):
        raise TypeError(
            "scaling must be a transformers config with rope_parameters, or that dictionary, "
            f"but is {type(scaling).__name__}."
        )
    found = {key: getattr(config, key, None) for key in (*_HOLDERS, *_SHARED, LENGTH, TRAINED_LENGTH)}
    return found | {"model_type": getattr(config, "model_type", None)}


def _has_settings(config: Any) -> bool:
    return any(getattr(config, key, None) is not None for key in (*_HOLDERS, "rope_theta"))


class Settings:
    """The entries that hold for one layer. `rotates` is false where a nested dictionary has None for it."""

    def __init__(self, scaling: Mapping[str, Any] | None, layer_type: str | None) -> None:
        scaling = scaling or {}
        if not any(scaling.get(key) for key in _HOLDERS):
            scaling = scaling.get("text_config") or scaling
        whole = any(key in scaling for key in (*_HOLDERS, "model_type"))  # as in a config.json
        config = _given(scaling) if whole else {}
        given = next((config[key] for key in _HOLDERS if config.get(key)), {}) if whole else scaling
        if not isinstance(given, Mapping):
            raise TypeError(f"scaling has rope_parameters of type {type(given).__name__}, not a dictionary.")
        layer = _layer(given, layer_type)
        self.rotates, self.model_type = layer is not None, config.get("model_type")
        # Whatever else a config says about RoPE is kept too, so that it is reported if it is not known.
        beside = {key: x for key, x in config.items() if key not in _HOLDERS and _names_rope(key)}
        lengths = {key: config[key] for key in (LENGTH, TRAINED_LENGTH) if key in config}
        self.entries = beside | _given(layer or {}) | lengths

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def get(self, key: str, default: Any = None) -> Any:
        return self.entries.get(key, default)

    def required(self, key: str) -> Any:
        if key not in self.entries:
            hint = " Pass the whole config, or add it to the dictionary." * (key in (LENGTH, TRAINED_LENGTH))
            raise ValueError(
                f"scaling needs {key!r}, but has only {', '.join(map(repr, self.entries))}.{hint}"
            )
        return self.entries[key]

    def number(self, key: str, default: float | None = None) -> float:
        if default is not None and key not in self.entries:
            return default
        return positive(f"scaling[{key!r}]", self.required(key))

    def warn_of_unknown_keys(self) -> None:
        if unknown := [repr(key) for key in self.entries if key not in _KNOWN]:
            message = f"scaling has {', '.join(unknown)}, which rotary_table does not know, and ignores."
            warnings.warn(message, stacklevel=_callers_level())


def _given(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def _names_rope(key: Any) -> bool:
    return not {"rope", "rotary"}.isdisjoint(str(key).split("_"))


def _layer(given: Mapping[str, Any], layer_type: str | None) -> Mapping[str, Any] | None:
    """A flat dictionary holds for every layer type."""
    choices = [k for k, x in given.items() if isinstance(x, Mapping) or (x is None and k not in _KNOWN)]
    if layer_type not in choices:
        if not any(isinstance(given[key], Mapping) for key in choices):
            return given
        raise ValueError(
            f"layer_type is {layer_type!r}, but scaling has settings for each type of layer, so it must be "
            f"one of {', '.join(map(repr, choices))}."
        )
    if given[layer_type] is None:
        return None
    common = {key: x for key, x in given.items() if key not in (*choices, *_TYPE_KEYS)}
    return common | _given(given[layer_type])


def _callers_level() -> int:
    """The stack level of the first frame outside the package."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("cupyattn."):
        level, frame = level + 1, frame.f_back
    return level
