"""The plots of the performance page. All but the summary are drawn from one group's rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from .page import PLOTS
from .records import OURS, Json, card, figure, is_lost, short_name
from .subjects import RACES

# Colours that the colour-blind can tell apart.
_SERIES = {
    OURS: ("cupyattn", "#0072b2"),
    "FA3": ("FlashAttention-3", "#e69f00"),
    "FA3-split": ("FlashAttention-3", "#e69f00"),
    "FA4": ("FlashAttention-4", "#cc79a7"),
    "cuDNN": ("cuDNN", "#009e73"),
}
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "savefig.dpi": 130,
}
_LOST = "#d55e00"
_WIDTH = 9  # inches


def draw(record: Json, folder: Path) -> list[Path]:
    """Save the summary, and the plot of each group that has one."""
    folder.mkdir(exist_ok=True)
    plots = {
        plot.__name__.replace("_", "-"): plot for plot in (prefill, decode, chunks, accuracy, first_call)
    }
    with matplotlib.rc_context(_STYLE):
        pictures = {"summary": summary(record)}
        for title, (stem, _) in PLOTS.items():
            if title in record["groups"]:
                pictures[stem] = plots[stem](record["groups"][title]["rows"], card(record, title))
        for stem, picture in pictures.items():
            picture.savefig(folder / f"{stem}.png")
    return [folder / f"{stem}.png" for stem in pictures]


def summary(record: Json) -> Figure:
    groups = {title: group for title in RACES if (group := record["groups"].get(title)) and group["rated"]}
    picture = _picture("Each row against its best peer; the bar is the geometric mean", 1.3 + len(groups) / 4)
    axes = picture.subplots()
    rows = [(place, row) for place, g in enumerate(groups.values()) for row in g["rows"] if row["ratio"]]
    colours = [_LOST if is_lost(row) else _SERIES[OURS][1] for _, row in rows]
    axes.scatter([row["ratio"] for _, row in rows], [place for place, _ in rows], 22, colours, alpha=0.6)
    axes.scatter([group["mean"] for group in groups.values()], range(len(groups)), 130, "black", marker="|")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    ticks = [x for x in (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 8, 16) if low <= x <= high]
    axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
    labels = [f"{RACES[title].work.replace('`', '')} ({short_name(card(record, title))})" for title in groups]
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel="the peer's figure over ours: above 1, we lead", ylim=(len(groups) - 0.4, -0.6))
    axes.grid()
    return picture


def prefill(rows: list[Json], card: str) -> Figure:
    dims = sorted({_dim(row) for row in rows})
    picture = _picture(f"Prefill of 16,384 tokens in bfloat16, {card}", 5.4)
    grid = picture.subplots(2, len(dims), sharey=True, squeeze=False)
    for causal, line in zip((False, True), grid, strict=True):
        for dim, axes in zip(dims, line, strict=True):
            chosen = [row for row in rows if (_dim(row), "causal" in row["name"]) == (dim, causal)]
            _bars(axes, chosen, lambda row, time: row["flops"] / time / 1e6, "{:.0f}")
            axes.set_xticks(range(len(chosen)), [f"{_length(row):,}" for row in chosen])
            axes.set_title(f"head dim {dim}" + ", causal" * causal)
            axes.set_xlabel("sequence length" * causal)
        line[0].set_ylabel("TFLOP/s")
    return _with_legend(picture)


def decode(rows: list[Json], card: str) -> Figure:
    rows = sorted(rows, key=lambda row: row["bytes"])
    picture = _picture(f"Decode, {card}: cupyattn reads shuffled pages, the peers contiguous keys", 5.8)
    axes = picture.subplots()

    def bandwidth(row: Json, time: float | None) -> float:
        return row["bytes"] / time / 1e6 if time else math.nan

    _bars(axes, rows, bandwidth, horizontal=True)
    floors, places = [bandwidth(row, figure(row, "floor")) for row in rows], range(len(rows))
    ends = [[place + side for place in places] for side in (-0.44, 0.44)]
    axes.vlines(floors, *ends, color="black", label="floor: a launch that only reads")
    names = [re.sub(", (32/8|d 128|pages of 16)", "", row["name"]) for row in rows]
    axes.set_yticks(
        places, [f"{name} ({row['bytes'] >> 20} MiB)" for name, row in zip(names, rows, strict=True)]
    )
    axes.set(xlabel="TB/s", ylabel="batch x keys; 32/8 heads and pages of 16 unless stated")
    return _with_legend(picture)


def chunks(rows: list[Json], card: str) -> Figure:
    ratios = {_queries_and_keys(row): row["ratio"] or math.nan for row in rows}
    queries, keys = (sorted({pair[side] for pair in ratios}) for side in (0, 1))
    picture = _picture(f"A chunk against a paged cache, {card}: the best peer's time over ours", 3.4)
    axes = picture.subplots()
    grid = [[ratios.get((m, n), math.nan) for m in queries] for n in keys]
    axes.imshow(grid, cmap="RdBu", norm=LogNorm(0.5, 2), aspect="auto", origin="lower", alpha=0.7)
    for (m, n), ratio in ratios.items():
        axes.text(queries.index(m), keys.index(n), f"{ratio:.2f}", ha="center", va="center")
    axes.set_xticks(range(len(queries)), map(str, queries))
    axes.set_yticks(range(len(keys)), [f"{n:,}" for n in keys])
    axes.set(xlabel="queries", ylabel="keys")
    return picture


def accuracy(rows: list[Json], card: str) -> Figure:
    picture = _picture(f"Error against float64: 4,096 tokens in bfloat16, {card}", 3.6)
    pair = picture.subplots(1, 2, sharey=True)
    for outliers, axes in zip((False, True), pair, strict=True):
        chosen = [row for row in rows if ("outliers" in row["name"]) == outliers]
        _bars(axes, chosen, lambda row, ppm: ppm / 1e4)
        axes.set_xticks(
            range(len(chosen)), [f"{_dim(r)}" + "\ncausal" * ("causal" in r["name"]) for r in chosen]
        )
        axes.set(title="with outliers" if outliers else "normal inputs", xlabel="head dim")
    pair[0].set_ylabel("relative RMS error, %")
    return _with_legend(picture)


def first_call(rows: list[Json], card: str) -> Figure:
    picture = _picture(f"Time to the first result, {card}", 3.2)
    titles = {"cold": "compiling", "from the disk cache": "from the disk cache, in turn in one process"}
    for (ending, title), axes in zip(titles.items(), picture.subplots(1, 2), strict=True):
        chosen = [row for row in rows if row["name"].endswith(ending)]
        _bars(axes, chosen, lambda row, milliseconds: milliseconds, "{:,.0f}", horizontal=True)
        axes.set_yticks(range(len(chosen)), [row["name"].partition(",")[0] for row in chosen])
        axes.set(title=title, xlabel="milliseconds")
    return picture


def _picture(title: str, height: float) -> Figure:
    picture = Figure((_WIDTH, height))
    picture.suptitle(title)
    return picture


def _bars(
    axes: Axes,
    rows: Sequence[Json],
    value: Callable[[Json, float], float],
    label: str = "",
    horizontal: bool = False,
) -> None:
    """At each row's place, a bar for each contender: the `value` of its figure, written as `label`."""
    names = [name for name in _SERIES if any(figure(row, name) for row in rows)]
    for index, name in enumerate(names):
        (legend, colour), width = _SERIES[name], 0.84 / len(names)
        shift = (index - (len(names) - 1) / 2) * width
        found = {i + shift: value(row, time) for i, row in enumerate(rows) if (time := figure(row, name))}
        bar = axes.barh if horizontal else axes.bar
        bars = bar(list(found), list(found.values()), width, label=legend, color=colour)
        if label:
            axes.bar_label(
                bars, fmt=label, fontsize=9 if horizontal else 19.5 / max(len(names), 3), padding=2
            )
    axes.grid(axis="x" if horizontal else "y")
    if horizontal:
        axes.margins(x=0.12 if label else 0.03, y=0.02)
        axes.invert_yaxis()
    else:
        axes.margins(x=0.02, y=0.08)


def _with_legend(picture: Figure) -> Figure:
    handles = {
        label: handle
        for axes in picture.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    picture.legend(handles.values(), handles, loc="outside lower center", ncols=4)
    return picture


def _dim(row: Json) -> int:
    return int(re.findall(r", d (\d+)", row["name"])[0])


def _queries_and_keys(row: Json) -> tuple[int, int]:
    """Of one sequence. Its name leaves out a single query."""
    queries, keys = re.findall(r" x (?:\((\d+), )?(\d+)", row["name"])[0]
    return int(queries or 1), int(keys)


def _length(row: Json) -> int:
    return int(re.findall(r" x (\d+)", row["name"])[0])
