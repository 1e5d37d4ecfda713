"""Generates the wrappers that sm90/wgmma.cuh describes."""

from __future__ import annotations

import functools

import numpy as np

from ..core.views import FLOAT16


@functools.cache
def wgmma_functions(dtype: np.dtype, transposed_width: int, *add_widths: int) -> str:
    """One line of CUDA, to be the value of the macro WGMMA_FUNCTIONS."""
    name = "f16" if dtype == FLOAT16 else "bf16"
    forms = [(transposed_width, True), *((width, False) for width in sorted(set(add_widths)))]
    return " ".join(
        _wrapper(name, width, left_in_registers, transposed)
        for width, transposed in forms
        for left_in_registers in (False, True)
    )


def _wrapper(type_name: str, width: int, left_in_registers: bool, transposed: bool) -> str:
    sums = [f'"+f"(sum.values[{i}])' for i in range(width // 2)]
    lefts = [f'"r"(left.quarters[{i}])' for i in range(4)] if left_in_registers else ['"l"(left)']
    slots = [f"%{i}" for i in range(len(sums) + len(lefts) + 2)]
    left_slots = ", ".join(slots[len(sums) : -2])
    operands = [
        "{" + ", ".join(slots[: len(sums)]) + "}",
        "{" + left_slots + "}" if left_in_registers else left_slots,
        slots[-2],
        "add, 1, 1",  # no operand negated
        # For each operand in shared memory, whether the product sums over its rows.
        *[str(int(not transposed))] * (1 if left_in_registers else 2),
    ]
    return (
        f"DEVICE void {'wgmma_transposed' if transposed else 'wgmma_add'}(Accumulator<{width}>& sum, "
        f"{'const Block&' if left_in_registers else 'u64'} left, u64 right, int add = 1) {{ "
        f'asm volatile("{{ .reg .pred add; setp.ne.b32 add, {slots[-1]}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{type_name}.{type_name} {", ".join(operands)}; }}"'
        f' : {", ".join(sums)} : {", ".join(lefts)}, "l"(right), "r"(add)); }}'
    )
