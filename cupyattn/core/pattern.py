"""The checked description of a vertical-slash pattern, which both back ends take."""

from __future__ import annotations

from typing import NamedTuple

from .problem import Batch
from .views import View

NO_LINE = 2**31 - 1  # pads a list of lines: it sorts last, and meets no key
PROBE_ROWS = 64  # the last queries of a sequence, from which its lines are estimated


class Groups(NamedTuple):
    """Where each group of 64 queries sits among the keys: group r ends before 64 * (r + 1) + Lk - Lq."""

    batch: Batch
    causal: bool  # leave out the verticals from the group's end on
    q_lens: View | None = None  # (B,), for a batch without q_offsets
    after_keys: bool = False  # query 0 sits at Lk, not at Lk - Lq


class Budget(NamedTuple):
    """How many lines of one kind a head keeps, as far as its sequence has them."""

    counts: View | int  # (B, H), or the same for all
    least: int  # smaller counts are raised to this
    forced: int  # the first lines, which rank above all others
    capacity: int  # no head keeps more


class Estimate(NamedTuple):
    q: View  # (B, Lq, H, D), or (1, Tq, H, D) if packed
    k: View
    scale: float
    verticals: Budget
    slashes: Budget
