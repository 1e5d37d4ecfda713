import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupyattn.core.views import FLOAT16, FLOAT32, Buffer, View
from cupyattn.cpu import rows as cpu_rows
from cupyattn.cuda import rows


def offsets_in_launch(values, name):
    """What `Rows::locate` and `Strided::start` compute for each row."""
    for number in range(values["rows"]["count"]):
        offset = values[name]["data"].offset
        for length, stride in zip(values["rows"]["lengths"], values[name]["strides"], strict=False):
            quotient = number * length["multiplier"] >> length["shift"]
            offset, number = offset + (number - quotient * length["value"]) * stride, quotient
        yield offset


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9)), max_size=7), st.sampled_from([1, 2**28]))
def test_launches_reach_each_row_once(axes, items_per_row):
    shape, strides = tuple(n for n, _ in axes), tuple(s for _, s in axes)
    steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    operands = {"x": View("x", FLOAT16, (*shape, 1), (*strides, 1), Buffer(0)), "absent": None}
    operands["y"] = View("y", FLOAT32, shape, steps, Buffer(1))
    reached = []
    for count, values in rows.row_launches(operands, len(shape), items_per_row):
        assert count * items_per_row < 2**31 and len(values["x"]["strides"]) <= rows.ROW_AXES
        reached += zip(offsets_in_launch(values, "y"), offsets_in_launch(values, "x"), strict=True)
    indices = itertools.product(*map(range, shape))
    assert sorted(reached) == [(4 * i, 2 * np.dot(index, strides)) for i, index in enumerate(indices)]


@pytest.mark.parametrize(
    ("columns", "strides", "misalignment", "width"),
    [(16, (16, 1), 0, 8), (16, (-16, 1), 0, 8), (16, (20, 1), 0, 4), (6, (16, 1), 0, 2), (16, (16, 1), 2, 1),
     (16, (32, 2), 0, 1), (16, (16, -1), 0, 1)],
)  # fmt: skip
def test_vector_width(columns, strides, misalignment, width):
    x = View("x", FLOAT16, (3, columns), strides, Buffer(0, misalignment))
    wider_type = View("table", FLOAT32, (3, columns), (16, 1), Buffer(1))
    assert rows.vector_width([x, wider_type]) == width


@pytest.mark.parametrize("shape", [(), (0, 3), (50,), (3, 5, 7), (2, 40)])
@pytest.mark.parametrize("row_size", [0, 1, 5, 100])
def test_host_blocks_are_small_and_cover_each_row_once(monkeypatch, shape, row_size):
    monkeypatch.setattr(cpu_rows, "BLOCK_ELEMENTS", 16)
    visits = np.zeros(shape)
    for block in cpu_rows.row_blocks(shape, row_size):
        assert visits[block].size * row_size <= max(16, row_size)
        visits[block] += 1
    assert (visits == 1).all()
