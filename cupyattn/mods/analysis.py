"""What the nodes of a graph depend on, and what depends on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .graph import COMPARISONS, Node

_STEPS = (*COMPARISONS, "floor", "floordiv", "mod", "round", "sign")
_SPREAD_NAN = ("add", "sub", "mul", "div", "neg", "abs", "minimum", "maximum", "exp", "exp2", "tanh", "cast")


def ancestors(nodes: Sequence[Node], places: Iterable[int]) -> list[int]:
    """The nodes at `places` and all that they are computed from, in order."""
    found = set(places)
    for place in reversed(range(len(nodes))):
        if place in found:
            found.update(nodes[place].args)
    return sorted(found)


def pair_inputs(nodes: Sequence[Node]) -> list[frozenset[str]]:
    """For each node, those of "score", "q_idx" and "kv_idx" that it depends on."""
    inputs: list[frozenset[str]] = []
    for node in nodes:
        own = frozenset({node.op} & {"score", "q_idx", "kv_idx"})
        inputs.append(own.union(*(inputs[arg] for arg in node.args)))
    return inputs


def by_distance(nodes: Sequence[Node]) -> list[bool]:
    """For each node, whether it stays the same when the query and the key move on together."""
    drifts: list[int | None] = []  # how far it moves when both move by one; None if that is not a constant
    for op, kind, args, _ in nodes:
        own = [drifts[arg] for arg in args]
        factors = [nodes[arg].value for arg in args if nodes[arg].op == "const"]
        known = [drift for drift in own if drift is not None]
        if op in ("q_idx", "kv_idx"):
            drifts.append(1)
        elif op == "score" or len(known) < len(own):
            drifts.append(None)
        elif not any(known):
            drifts.append(0)
        elif op in COMPARISONS and all(nodes[arg].op in ("q_idx", "kv_idx") for arg in args):
            drifts.append(0)  # not for sums of them, which may wrap
        elif kind not in ("int", "long"):
            drifts.append(None)
        elif op in ("add", "sub", "neg"):
            drifts.append(sum(known) if op == "add" else sum(known[:-1]) - known[-1])
        elif op == "mul" and factors:
            drifts.append(sum(known) * int(factors[0] or 0))
        else:
            drifts.append(known[0] if op == "cast" else None)
    return [drift == 0 for drift in drifts]


def before_steps(nodes: Sequence[Node]) -> set[int]:
    """The nodes on which a step function depends, so that their last bit can change the result by much."""
    steps = [
        place
        for place, node in enumerate(nodes)
        if node.op in _STEPS or (node.op == "cast" and node.type != "float")
    ]
    return set(ancestors(nodes, steps))


def spreading_nan(nodes: Sequence[Node], result: int) -> set[int]:
    """The float nodes whose NaN is sure to make the result NaN."""
    found = {result}
    for place in reversed(range(result + 1)):
        if place in found and nodes[place].op in _SPREAD_NAN:
            found.update(arg for arg in nodes[place].args if nodes[arg].type == "float")
    return found


def distance_term(nodes: Sequence[Node]) -> int | None:
    """The last float that depends on the distance from query to key, and on neither them nor the score.

    A product does not count, since a sum that reads it is fused with it.
    """
    inputs, constant = pair_inputs(nodes), by_distance(nodes)
    places = [
        place
        for place, node in enumerate(nodes)
        if node.type == "float"
        and node.op != "mul"
        and constant[place]
        and inputs[place] == {"q_idx", "kv_idx"}
    ]
    return places[-1] if places else None
