"""Launches rowwise/activations.cu."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..core.views import VECTOR_BYTES, View, collapse
from ..jit.compiler import Kernel
from ..jit.program import Program
from ..jit.structs import scalar
from .rows import MAX_COLUMNS, launch_thread_groups, thread_group_size, vector_width

THREADS = 256  # at most 512
_LONG_ROW = 1 << 16  # from here on, a ragged end is worth a launch of its own


def gated(
    program: Program,
    activation: str,
    inputs: Sequence[View],
    outputs: Sequence[View | None],
    backward: bool,
    alpha: float,
    limit: float | None,
    offset: float,
) -> None:
    """`inputs` are the gate, the factors and, going backward, the incoming gradient. All have one shape."""
    operands = {f"output{i}": view for i, view in enumerate(outputs) if view is not None}
    operands |= {f"input{i}": view for i, view in enumerate(inputs)}
    operands = dict(zip(operands, _in_memory_order(list(operands.values())), strict=True))
    wanted = sum(1 << i for i, view in enumerate(outputs) if view is not None)
    *leading, columns = operands["input0"].shape
    factors, clamped = len(inputs) - 1 - backward, (alpha, limit, offset) != (1, None, 0)
    numbers = {"alpha": alpha, "limit": math.inf if limit is None else limit, "offset": offset}
    values = {name: scalar(number) for name, number in numbers.items()}

    for start, length in _pieces(operands, columns):
        piece = _narrowed(operands, start, length)
        width = _width(piece)
        narrow = width * inputs[0].dtype.itemsize < VECTOR_BYTES
        # Of each input, per thread. The gradient of more would take registers that cost occupancy.
        vectors = (1 if backward else 2) * (2 if narrow else 1)
        kernel = Kernel.of(
            "rowwise/activations.cu", "gated", ELEMENT=inputs[0].dtype, WIDTH=width, VECTORS=vectors,
            ACTIVATION=activation, FACTORS=factors, BACKWARD=backward, CLAMPED=clamped, WANTED=wanted,
            **_access([piece[f"input{i}"] for i in range(len(inputs))], width),
        )  # fmt: skip
        jobs = -(-length // (width * vectors))
        size = thread_group_size(jobs)
        launch_thread_groups(
            program,
            kernel,
            THREADS,
            piece,
            len(leading),
            {**values, "columns": length},
            size,
            -(-jobs // size),
        )


def _in_memory_order(views: list[View]) -> list[View]:
    """The fewest axes, in the order that walks the first view forward through memory."""
    order = sorted(range(views[0].ndim), key=lambda axis: -abs(views[0].strides[axis]))
    permuted = [v.restride([v.shape[a] for a in order], [v.strides[a] for a in order]) for v in views]
    return collapse(permuted, len(order))


def _pieces(operands: Mapping[str, View], columns: int) -> list[tuple[int, int]]:
    """The starts and lengths of the column ranges that get a launch each."""
    body = columns - columns % VECTOR_BYTES
    if body == columns or columns < _LONG_ROW or _width(_narrowed(operands, 0, body)) == _width(operands):
        body = columns
    starts = [i * MAX_COLUMNS for i in range(-(-body // MAX_COLUMNS))]  # so a plan fixes only their number
    pieces = [(start, min(MAX_COLUMNS, body - start)) for start in starts]
    return pieces if body == columns else [*pieces, (body, columns - body)]


def _narrowed(operands: Mapping[str, View], start: int, length: int) -> dict[str, View]:
    return {name: view.narrow(-1, start, length) for name, view in operands.items()}


def _width(operands: Mapping[str, View]) -> int:
    """An input that repeats one element along its rows fills a vector of any width.

    One that is every other column, as an interleaved gate is, takes half of a vector twice as wide.
    """
    alternate = [view for name, view in operands.items() if "input" in name and view.strides[-1] == 2]
    output, *others = (view for view in operands.values() if not any(view is a for a in alternate))
    width = vector_width([output, *(view for view in others if view.strides[-1])])
    for view in alternate:
        *leading, columns = view.shape
        both = view.restride((*leading, 2 * columns), (*view.strides[:-1], 1), -_parity(view))
        width = min(width, max(vector_width([both]) // 2, 1))
    return width


def _parity(view: View) -> int:
    return (view.buffer.misalignment + view.offset) // view.dtype.itemsize % 2


def _access(inputs: Sequence[View], width: int) -> dict[str, int]:
    """The macros that say how each input is loaded."""
    masks = dict.fromkeys(("REPEATED", "EVEN", "ODD"), 0)
    for i, view in enumerate(inputs):
        if view.strides[-1] == 0:
            masks["REPEATED"] |= 1 << i
        elif width > 1 and view.strides[-1] == 2:
            masks["ODD" if _parity(view) else "EVEN"] |= 1 << i
    return masks
