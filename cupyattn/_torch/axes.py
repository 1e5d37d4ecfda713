"""What each axis of an op's arrays and results means, for `torch.vmap` and for DTensors.

A label such as "...hQD" has a letter for each of an array's last axes, and dots if the axes before those are
leading ones, which broadcast. The call can be split along leading axes and small letters, and not along
capitals. "h" is the heads, "g" the KV heads that groups of them share, and "1" the heads of an array that has
one and no axis for it. "T" and "U" are rows packed under `OFFSETS`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..ops.attention.operands import SPARSE_NAMES
from ..runtime.registry import Arrays, Op, Options, parameter_of

LEADING = "..."
OFFSETS = {"q_offsets": "T", "offsets": "T", "kv_offsets": "U"}  # and the rows that each divides
_LISTS = dict(zip(SPARSE_NAMES, ("...hR", "...hRE") * 2, strict=True))


class Axes(NamedTuple):
    labels: dict[str, str]  # by the name of an array or a result, or of its parameter
    others: str = ""  # the label of the rest. With none, an array is whole on every rank.
    by_sequence: bool = False  # whether one launch takes only one leading axis
    one_head: tuple[str, ...] = ()  # the arrays that may lack their axis of heads

    def label(self, name: str, ndim: int) -> str:
        name = name if name in self.labels else name.removeprefix("grad_").removeprefix("saved_")
        name = name if name in self.labels else parameter_of(name)
        label = self.labels.get(name, self.others)
        if name in self.one_head and ndim < len(core(label)):
            return label.replace("h", "1").replace("g", "1")
        return label


def core(label: str) -> str:
    return label.removeprefix(LEADING)


def count_leading(label: str, ndim: int) -> int:
    return max(ndim - len(core(label).replace("1", "")), 0) if label.startswith(LEADING) else 0


def is_packed(arrays: Arrays) -> bool:
    """Then the sequences are the one leading axis, of the arrays that have an entry for each."""
    return any(arrays.get(name) is not None for name in OFFSETS)


def axes_of(op: Op, arrays: Arrays, options: Options) -> Axes | None:
    """A backward op has those of its forward op. None for an op that is not in the table."""
    rule = _TABLE.get(op.name.removesuffix("_backward"))
    return rule(arrays, options) if callable(rule) else rule


def _attention(arrays: Arrays, options: Options, result: str = "") -> Axes:
    form = options.form
    heads_first = form.layout == "hsd"
    if form.packed:
        rows, lse = "Th", "hT" if form.lse_heads_first else "Th"
    elif form.keys == "tokens":
        rows = lse = "...h"
    else:
        rows, lse = (
            "...hQ" if first else "...Qh" for first in (heads_first, heads_first or form.lse_heads_first)
        )
    keys = {"dense": "...gK" if heads_first else "...Kg", "packed": "Ug", "paged": "PSg", "tokens": "Sg"}[
        form.keys
    ]
    labels = {
        **dict.fromkeys(("q", "out"), rows + "D"),
        **dict.fromkeys(("k", "v", "k_cache", "v_cache"), keys + "D"),
        **dict.fromkeys(("lse", "lse_remainder", "remainder"), lse),
        "qkv": rows[:-1] + "XhD",
        "kv": keys[:-1] + "XgD",
        "result": result,
    }
    return Axes(
        {
            **labels,
            **_LISTS,
            **dict.fromkeys(("kv_lens", "kv_starts"), LEADING),
            **dict.fromkeys(("page_table", "token_table"), "...E"),
            **dict.fromkeys(("alibi_slopes", "sinks", "verticals", "slashes"), "...h"),
            **dict.fromkeys(("q_scale", "k_scale", "v_scale"), "...g"),
            **dict.fromkeys(("bias", "mask"), "...hQK"),
        },
        by_sequence=True,
        one_head=tuple(labels) if form.keys == "dense" and not form.packed else (),
    )


def _merge_states(arrays: Arrays, options: Options) -> Axes:
    ndim = arrays["lses"].ndim
    inner = "abcdefijklmn"[: ndim - 1 - options.axis % ndim]
    stack, merged = ("T" if is_packed(arrays) else "...A") + inner, LEADING + inner
    labels = {"outs": stack + "D", "lses": stack, "lse": merged, "out[1]": merged}
    return Axes(labels | dict.fromkeys(("out", "out[0]"), merged + "D"))


def _rotary(arrays: Arrays, options: Options) -> Axes:
    table = "...D" if arrays.get("positions") is None else "PD"
    labels = {"x": "...hD", "out": "...hD", "cos": table, "sin": table, "positions": LEADING}
    return Axes(labels, one_head=("x", "out"))


_ROWS = Axes({}, "...D")
_TABLE: dict[str, Axes | Callable[[Arrays, Options], Axes]] = {
    "attention": _attention,
    "attention_weights": lambda arrays, options: _attention(arrays, options, "...hQK"),
    "key_mass": lambda arrays, options: _attention(arrays, options, "...hK"),
    "estimate": _attention,
    "lines": Axes(_LISTS, "...hE", by_sequence=True),
    "block_mask": Axes(_LISTS, "...hRE", by_sequence=True),
    "mask": Axes(_LISTS, "...hQK", by_sequence=True),
    "append": Axes(
        dict.fromkeys(("k_cache", "v_cache", "k", "v"), "hD") | dict.fromkeys(("k_scale", "v_scale"), "h")
    ),
    "merge_state": Axes(dict.fromkeys(("lse_a", "lse_b", "lse", "out[1]"), LEADING), "...D"),
    "merge_states": _merge_states,
    "rotary": _rotary,
    "gated": Axes({}, LEADING),
    "rms_norm": _ROWS,
    "residual_norm": _ROWS,
    "llama_act_combine": _ROWS,
    "refuse_gradient": Axes({}, LEADING),
}
