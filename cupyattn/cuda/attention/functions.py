"""Writes a problem's score and mask functions as the macros that the kernels expect."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.problem import Problem
from ...jit.compiler import Constant
from ...mods import analysis
from ...mods.cuda_bounds import write_bounds
from ...mods.cuda_text import Captured, Writer
from ...mods.derivative import ONE, derivatives
from .tables import TableSum

_PAIR = "const AttentionParams& p, Pair at"
_SCORE = "const AttentionParams& p, Real score, Pair at"


def distance_term(problem: Problem) -> int | None:
    """The place of the score function's, in its graph."""
    return analysis.distance_term(problem.score_mod.graph.nodes) if problem.score_mod else None


class Functions:
    """`captured` has what the written code reads. Writing the gradients adds to it."""

    def __init__(self, problem: Problem) -> None:
        self.captured, self.score, self.mask = Captured(), None, None
        self.slopes: dict[
            int, int | None
        ] = {}  # for the score's place and each float load's, its derivative's
        self.term = distance_term(problem)
        if mod := problem.score_mod:
            self.result, nodes = len(mod.graph.nodes) - 1, mod.graph.nodes
            targets = [
                place for place, n in enumerate(nodes) if n.op in ("score", "load") and n.type == "float"
            ]
            nodes, slopes = derivatives(mod.graph, targets)
            self.slopes = dict(zip(targets, slopes, strict=True))
            self.score = Writer(mod, nodes, problem.q.dtype, self.captured)
        if mod := problem.mask_mod:
            self.mask = Writer(mod, mod.graph.nodes, problem.q.dtype, self.captured)

    def macros(self) -> dict[str, Constant]:
        """Those of attention/shared/rules.cuh."""
        term, score, mask = "return 0; ", "return score; ", "return {true, false}; "
        if writer := self.score:
            # A bad load of a float gives NaN, which spares most functions a test for each score.
            spreading = analysis.spreading_nan(writer.nodes, self.result)
            bad = writer.bad(place for place in writer.loads if place not in spreading)
            score = writer.statements([*writer.loads, self.result], self.term)
            score += f"return {bad} ? NOT_A_NUMBER : n{self.result}; "
            if self.term is not None:
                term = f"{writer.statements([self.term])}return n{self.term}; "
        if writer := self.mask:
            last = len(writer.nodes) - 1
            mask = writer.statements([*writer.loads, last])
            mask += f"return {{n{last}, bool{writer.bad(writer.loads)}}}; "
        return {
            "SCORE_MOD": self.score is not None,
            "MASK_MOD": self.mask is not None,
            "DISTANCE_TERM": self.term is not None,
            "MASK_MOD_READS": _reads(self.mask),
            "MOD_FUNCTIONS": f"DEVICE Real distance_term({_PAIR}) {{ {term}}} "
            f"DEVICE Real score_mod({_SCORE}, Real term) {{ {score}}} "
            f"DEVICE Visibility mask_mod({_PAIR}) {{ {mask}}}",
        }

    def bounds(self) -> str:
        return write_bounds(self.mask)

    def gradient_macros(
        self, tables: Sequence[TableSum | None], bias: TableSum | None
    ) -> dict[str, Constant]:
        """Those of the backward kernels. `tables` go with the score function's arrays."""
        chain_rule, structs, read = "return gradient; ", [], []
        if writer := self.score:
            slope = next((s for place, s in self.slopes.items() if writer.nodes[place].op == "score"), None)
            chain_rule, read = _times_slope(writer, slope), [slope]
            sums = [table and table.capture(self.captured) for table in tables]
            for place, slope in self.slopes.items():
                load = writer.nodes[place]
                if load.op == "load" and slope is not None and sums and (own := sums[int(load.value or 0)]):
                    structs.append(_table(writer, place, slope, *own))
                    read += slope, *load.args
        if bias is not None:
            kind, start, axes = bias.capture(self.captured)
            indices = "at.sequence", "at.head", "at.query", "at.key"
            address = start + "".join(
                f" + i64({i}) * {stride}" for i, (_, stride) in zip(indices, axes, strict=True)
            )
            # A pair that does not exist has the term 0, which is never added.
            term, place_of_sum = (
                "return score_mod_gradient(p, score, at, gradient); ",
                f"return ({kind}*)({address}); ",
            )
            structs.append(_struct(bias.varies(), term, kind, place_of_sum))
        inputs = analysis.pair_inputs(self.score.nodes) if self.score else []
        names = "".join(f", Table{i}" for i in range(len(structs)))
        return {
            "GRADIENT_READS_SCORE": any("score" in inputs[place] for place in read if place is not None),
            "LEARNED_TABLES": f"DEVICE Real score_mod_gradient({_SCORE}, Real gradient) {{ {chain_rule}}} "
            + "".join(f"struct Table{i} {{ {body}}}; " for i, body in enumerate(structs))
            + f"template <int N> using Tables = TableSums<N{names}>;",
        }


def _reads(writer: Writer | None) -> str:
    if not writer or not writer.loads:
        return "READS_NOTHING"
    return "READS_BY_PAIR" if any(len(writer.inputs[load]) > 1 for load in writer.loads) else "READS_BY_SIDE"


def _times_slope(writer: Writer, slope: int | None) -> str:
    """At a hidden pair the gradient is 0, and the slope may be anything."""
    if slope is None or writer.nodes[slope] == ONE:
        return "return 0; " if slope is None else "return gradient; "
    return f"{writer.statements([slope])}return gradient == 0 ? 0 : gradient * n{slope}; "


def _table(writer: Writer, load: int, slope: int, kind: str, start: str, axes: list[tuple[str, str]]) -> str:
    nodes = writer.nodes
    inputs = analysis.pair_inputs(nodes)[load]
    if inputs <= {"kv_idx"} or inputs == {"q_idx"}:
        varies = "BY_QUERY" if "q_idx" in inputs else "BY_KEY"
    else:
        varies = "BY_DISTANCE" if analysis.by_distance(nodes)[load] else "BY_PAIR"
    address = f"({kind}*)({writer.address(load, start, axes)})"
    place_of_sum = f"{writer.statements([load])}return {writer.bad([load])} ? nullptr : {address}; "
    return _struct(varies, _times_slope(writer, slope), kind, place_of_sum)


def _struct(varies: str, term: str, kind: str, place_of_sum: str) -> str:
    return (
        f"static constexpr Varies VARIES = Varies::{varies}; "
        f"static DEVICE Real term({_SCORE}, Real gradient) {{ {term}}} "
        f"static DEVICE {kind}* sum({_SCORE}) {{ {place_of_sum}}} "
    )
