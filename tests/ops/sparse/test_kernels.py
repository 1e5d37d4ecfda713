"""What can be checked of the index kernels without a GPU."""

import pytest

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles, exhaustive
from tests.support.fake_gpu import fake, plan


def plan_estimate(tokens=4096, dtype="bfloat16", dim=128, arch=90):
    q, k = fake((1, tokens, 32, dim), dtype), fake((1, tokens, 8, dim), dtype)
    return plan(ca.vertical_slash_index, q, k, verticals=1000, slashes=2000, arch=arch)


@pytest.mark.parametrize("arch", [exhaustive(ARCHS[0]), 90, exhaustive(ARCHS[-1])])
def test_every_builder_compiles(arch):
    lines, counts = fake((2, 3, 50), "int32"), fake((2, 3, 4), "int64")
    index = ca.SparseIndex(counts, fake((2, 3, 4, 5), "int32"), counts, fake((2, 3, 4, 6), "int64"))
    assert_compiles(plan_estimate(arch=arch))
    assert_compiles(plan(ca.lines_to_index, lines, lines, 200, 300, arch=arch))
    assert_compiles(plan(ca.block_mask_to_index, fake((2, 3, 4, 5), "bool"), arch=arch))
    assert_compiles(plan(index.to_mask, 200, 300, arch=arch))


@pytest.mark.parametrize(
    ("arch", "dtype", "dim", "resident"),
    [
        (75, "float16", 256, True),
        exhaustive(75, "float64", 512, False),
        (86, "float16", 20, True),
        exhaustive(86, "bfloat16", 512, False),
        (90, "float32", 33, False),
        (90, "float64", 64, False),
    ],
)
def test_the_estimate_compiles_for_other_inputs(arch, dtype, dim, resident):
    program = plan_estimate(dtype=dtype, dim=dim, arch=arch)
    assert dict(program.launches[0].kernel.macros)["RESIDENT"] == resident
    assert_compiles(program)


@pytest.mark.parametrize("tokens", [2**17, 2**20])
def test_scratch_is_two_sums_for_each_key_and_head(tokens):
    assert plan_estimate(tokens).scratch_bytes < 8 * 32 * tokens + 2**21
