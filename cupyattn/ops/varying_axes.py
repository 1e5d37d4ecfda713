"""Which axes of an op's arrays are batch sizes and lengths, for `precompile`.

A pattern has a word for each axis: "_" never changes, and "..." is the leading axes. An array that has fewer
axes than its pattern has the last ones, as in broadcasting.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ..core.problem import SPARSE_BLOCK
from ..runtime.registry import Arrays, Op, Options, parameter_of
from ..runtime.rehearsal import Phantom
from ..runtime.sweep import BATCH, KEYS, QUERIES, Axes, Axis

Patterns = Mapping[str, str]  # by parameter, with "*" for all the others

_WORDS = {
    "b": Axis(BATCH),
    "q": Axis(QUERIES),
    "k": Axis(KEYS),
    "b+1": Axis(BATCH, lambda count: count + 1),
    "k+1": Axis(KEYS, lambda count: count + 1),
    "q/64": Axis(QUERIES, lambda rows: -(-rows // SPARSE_BLOCK)),
    "k/64": Axis(KEYS, lambda keys: -(-keys // SPARSE_BLOCK)),
}
_MAY_BROADCAST = "bias", "mask", "cos", "sin", "positions"
_PER_SEQUENCE = {
    **dict.fromkeys(("kv_lens", "kv_starts"), "..."),
    **dict.fromkeys(("q_offsets", "kv_offsets"), "b+1"),
    **dict.fromkeys(("alibi_slopes", "q_scale", "k_scale", "v_scale", "verticals", "slashes"), "... _"),
    "page_table": "b pages",
    "token_table": "b k",
}


def _attention(arrays: Arrays, options: Options) -> Patterns:
    form = options.form

    def rows(name: str, length: str) -> str:
        if name in arrays and len(arrays[name].shape) == 2:
            return f"{length} _"
        return f"... _ {length} _" if form.layout == "hsd" else f"... {length} _ _"

    queries = "b _ _" if form.keys == "tokens" else rows("q", "q")
    keys = {name: rows(name, "k") for name in "kv"} if form.keys in ("dense", "packed") else {}
    return {
        **_PER_SEQUENCE,
        **keys,
        "q": queries,
        "out": queries if form.keys == "tokens" else rows("out", "q"),
        "qkv": "... q _ _ _",
        "kv": "... k _ _ _",
        **dict.fromkeys(("bias", "mask"), "... _ q slots" if form.keys == "paged" else "... _ q k"),
        **dict.fromkeys(("index.block_count", "index.column_count"), "... _ q/64"),
        **dict.fromkeys(("index.block_offset", "index.column_index"), "... _ q/64 _"),
    }


def _merge_pair(arrays: Arrays, options: Options) -> Patterns:
    return {"*": "... _", **dict.fromkeys(("lse_a", "lse_b", "out[1]"), "...")}


def _merge_stack(arrays: Arrays, options: Options) -> Patterns:
    rank = len(arrays["lses"].shape)
    rows, axis = _leading(rank - 1), options.axis % rank
    stack, merged = " ".join([*rows[:axis], "q", *rows[axis:]]), "k ..." if "offsets" in arrays else "..."
    return {"outs": f"{stack} _", "lses": stack, "offsets": "k+1", "out[0]": f"{merged} _", "out[1]": merged}


def _rotary(arrays: Arrays, options: Options) -> Patterns:
    tables = "" if "positions" in arrays else "... _"
    rows = {name: "b _" if len(x.shape) == 2 else "... _ _" for name, x in arrays.items()}
    return rows | {"cos": tables, "sin": tables, "positions": "..."}


def _always(patterns: Patterns) -> Callable[[Arrays, Options], Patterns]:
    return lambda arrays, options: patterns


PATTERNS: dict[str, Callable[[Arrays, Options], Patterns]] = {
    **dict.fromkeys(("attention", "attention_weights", "key_mass", "estimate"), _attention),
    **dict.fromkeys(("gated", "rms_norm", "residual_norm"), _always({"*": "... _"})),
    **dict.fromkeys(("rotary_table", "mask"), _always({})),
    "append": _always(_PER_SEQUENCE | dict.fromkeys("kv", "... q _ _")),
    "merge_state": _merge_pair,
    "merge_states": _merge_stack,
    "rotary": _rotary,
    "lines": _always({"verticals": "b _ k", "slashes": "b _ q"}),
    "block_mask": _always({"block_mask": "b _ q/64 k/64"}),
}


def varying_axes(op: Op, arrays: Arrays, options: Options) -> Axes:
    """Of the phantoms among `arrays`."""
    arrays = {name: x for name, x in arrays.items() if isinstance(x, Phantom)}
    patterns, words = PATTERNS[op.name](arrays, options), _WORDS
    if "page_table" in arrays:
        page_size = max(arrays["k_cache" if "k_cache" in arrays else "k"].shape[1], 1)
        pages = Axis(KEYS, lambda keys: -(-keys // page_size))
        words = words | {"pages": pages, "slots": Axis(KEYS, lambda keys: pages.length(keys) * page_size)}

    def axes_of(name: str, rank: int) -> dict[int, Axis]:
        pattern = patterns.get(name, patterns.get("*", ""))
        named = pattern.replace("...", " ".join(_leading(rank + 1 - len(pattern.split())))).split()
        may_broadcast = parameter_of(name) in _MAY_BROADCAST
        return {
            i: words.get(word, Axis(word))._replace(may_broadcast=may_broadcast)
            for i, word in enumerate(named, rank - len(named))
            if word != "_" and i >= 0
        }

    return {name: axes_of(name, len(x.shape)) for name, x in arrays.items()}


def _leading(count: int) -> list[str]:
    return [f"b{i}" if i else "b" for i in reversed(range(count))]
