"""Generates the wrappers that sm90/wgmma.cuh describes."""

from __future__ import annotations

import functools

import numpy as np

from ..core.views import BFLOAT16, FLOAT8, FLOAT16, INT8

_TYPES = {
    FLOAT16: "k16.f32.f16.f16",
    BFLOAT16: "k16.f32.bf16.bf16",
    FLOAT8: "k32.f32.e4m3.e4m3",
    INT8: "k32.s32.s8.s8",
}


@functools.cache
def wgmma_functions(dtype: np.dtype, transposed_width: int, *add_widths: int) -> str:
    """One line of CUDA, to be the value of the macro WGMMA_FUNCTIONS. Beside int8, `wgmma_add` is float8."""
    forms = [(transposed_width, True), *((width, False) for width in sorted(set(add_widths)))]
    return " ".join(
        _wrapper(FLOAT8 if dtype == INT8 and not transposed else dtype, width, left_in_registers, transposed)
        for width, transposed in forms
        for left_in_registers in (False, True)
    )


@functools.cache
def wgmma_add_rows(dtype: np.dtype, width: int) -> str:
    """One more: as `wgmma_add`, but a descriptor `left` is that of left itself."""
    return _wrapper(dtype, width, False, False, left_by_rows=True)


def _wrapper(
    dtype: np.dtype, width: int, left_in_registers: bool, transposed: bool, left_by_rows: bool = False
) -> str:
    one_sum = '"+r"(reinterpret_cast<int&>(sum.values[{}]))' if dtype == INT8 else '"+f"(sum.values[{}])'
    sums = [one_sum.format(i) for i in range(width // 2)]
    lefts = [f'"r"(left.quarters[{i}])' for i in range(4)] if left_in_registers else ['"l"(left)']
    slots = [f"%{i}" for i in range(len(sums) + len(lefts) + 2)]
    left_slots = ", ".join(slots[len(sums) : -2])
    # For each operand in shared memory, whether the product sums over its rows.
    sums_over_rows = [not transposed and not left_by_rows] * (not left_in_registers) + [not transposed]
    operands = [
        "{" + ", ".join(slots[: len(sums)]) + "}",
        "{" + left_slots + "}" if left_in_registers else left_slots,
        slots[-2],
        "add" if dtype == INT8 else "add, 1, 1",  # no operand negated
        *(str(int(flag)) for flag in sums_over_rows if dtype.itemsize > 1),
    ]
    name = "wgmma_transposed" if transposed else "wgmma_add_rows" if left_by_rows else "wgmma_add"
    return (
        f"DEVICE void {name}(Accumulator<{width}>& sum, "
        f"{'const Block&' if left_in_registers else 'u64'} left, u64 right, int add = 1) {{ "
        f'asm volatile("{{ .reg .pred add; setp.ne.b32 add, {slots[-1]}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{width}{_TYPES[dtype]} {", ".join(operands)}; }}"'
        f' : {", ".join(sums)} : {", ".join(lefts)}, "l"(right), "r"(add)); }}'
    )
