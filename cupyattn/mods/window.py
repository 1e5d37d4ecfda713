"""Finds `causal` and `window` where a mask function spells them out.

As options they cost less, and every kernel skips the keys outside them, also those that have no tile map.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .graph import Builder, Graph, Node

_LARGEST_CONSTANT = 1 << 28  # so that no sum with two positions wraps


class Window(NamedTuple):
    left: int | None
    right: int | None
    rest: Graph | None  # what the function asks besides


class _Linear(NamedTuple):
    """query * q_idx + key * kv_idx + constant"""

    query: int = 0
    key: int = 0
    constant: int = 0

    def plus(self, other: _Linear, sign: int = 1) -> _Linear:
        return _Linear(*(a + sign * b for a, b in zip(self, other, strict=True)))


@functools.lru_cache(1024)
def split_off_window(graph: Graph) -> Window:
    """Not from a function that reads arrays, since a bad index counts on both sides of an `&`."""
    if graph.find("load"):
        return Window(None, None, graph)
    nodes, kept = graph.nodes, []
    sides: dict[int, list[int]] = {1: [], -1: []}  # the bounds on q_idx - kv_idx, and on its negative
    for place in _conjuncts(nodes, len(nodes) - 1):
        limits = _as_nonpositive(nodes, nodes[place])
        if limits and all(x and x[:2] in ((1, -1), (-1, 1)) and x.constant <= 0 for x in limits):
            for limit in filter(None, limits):
                sides[limit.query].append(-limit.constant)
        elif nodes[place] != Node("const", "bool", (), True):
            kept.append(place)
    left, right = (min(bounds, default=None) for bounds in sides.values())
    if left is None and right is None:
        return Window(None, None, graph)
    builder = Builder(nodes)
    both = functools.partial(builder.add, "and", "bool")
    return Window(left, right, builder.finish(functools.reduce(both, kept)) if kept else None)


def _conjuncts(nodes: Sequence[Node], result: int) -> Iterator[int]:
    wanted = {result}
    for place in reversed(range(result + 1)):
        op, _, args, _ = nodes[place]
        if place in wanted and op in ("and", "cast") and nodes[args[0]].type == "bool":
            wanted.update(args)
        elif place in wanted:
            yield place


def _as_nonpositive(nodes: Sequence[Node], test: Node) -> list[_Linear | None]:
    """Values that are all at most 0 just where a comparison holds. None is one that is not linear."""
    if test.op not in ("lt", "le"):
        return []
    low, high = test.args
    signs = (1, -1) if nodes[low].op == "abs" else (1,)
    value, limit = _linear(nodes, nodes[low].args[0] if len(signs) == 2 else low), _linear(nodes, high)
    start = limit and _Linear(constant=int(test.op == "lt")).plus(limit, -1)
    return [start and value and start.plus(value, sign) for sign in signs]


def _linear(nodes: Sequence[Node], place: int, depth: int = 8) -> _Linear | None:
    op, kind, args, value = nodes[place]
    if kind not in ("int", "long") or not depth:
        return None
    terms = [_linear(nodes, arg, depth - 1) for arg in args] if op in ("add", "sub", "neg", "cast") else []
    known = [term for term in terms if term]
    if op in ("q_idx", "kv_idx"):
        found = _Linear(int(op == "q_idx"), int(op == "kv_idx"))
    elif op == "const":
        found = _Linear(constant=int(value or 0))
    elif known and len(known) == len(terms):
        found = (known[0] if len(known) == 2 else _Linear()).plus(
            known[-1], -1 if op in ("sub", "neg") else 1
        )
    else:
        return None
    small = max(abs(found.query), abs(found.key), abs(found.query + found.key)) <= 1
    return found if small and abs(found.constant) < _LARGEST_CONSTANT else None
