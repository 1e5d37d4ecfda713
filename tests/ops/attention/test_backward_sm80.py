"""The mma.sync backward kernels: dense, sparse, and for the bias."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import cupyattn as ca
from cupyattn.core.problem import SparseLists
from cupyattn.core.views import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, sum_dtype
from cupyattn.cuda.attention import backward, step_sm80, tiles
from cupyattn.jit.program import Program
from cupyattn.jit.target import SHARED_KIB, Target
from tests.support import functions
from tests.support.cases import LARGE, MEDIUM, SMALL, Case, Inputs, draw_lengths, sparse_forms
from tests.support.compiling import assert_compiles, assert_launch_compiles, exhaustive
from tests.support.gradient_cases import check_gradients, differentiate, training_forms
from tests.support.kinds import KINDS
from tests.support.sparse_lists import Lists
from tests.support.storage import WILD

from .test_backward_kernels import described

CUPY = KINDS["cupy"]
PACKED_SPARSE = Case("ragged", [(150, 200)] * 3, lists=Lists(), spare_rows=(0, 0), dtype=torch.float64)


def planned(arch, bias=None, sparse=False, **settings):
    """`bias` is the shape that it has before it is broadcast."""
    gradients, array = described(**settings), Program(Target.of(arch)).scratch
    problem = gradients.problem
    if bias:
        problem.bias = array(bias, sum_dtype(problem.q.dtype)).broadcast_to((4, 16, 4096, 4096))
        gradients.d_bias = problem.bias
    if sparse:
        problem.sparse = SparseLists(*[array((4, 16, 64), INT32), array((4, 16, 64, 9), INT32)] * 2)
    program = Program(Target.of(arch))
    backward.differentiate(program, gradients)
    passes = "prepare_rows", "finish_rows", "sum_terms", "copy_rows"
    program.launches = [launch for launch in program.launches if launch.kernel.entry not in passes]
    return program


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        (75, {"dim": 128, "dtype": FLOAT16}),
        exhaustive(75, {"dim": 256, "dtype": FLOAT32, "sparse": True}),
        (80, {"dim": 128}),
        (80, {"dim": 96}),
        (80, {"dim": 32, "dropout": True}),
        exhaustive(80, {"dim": 64, "dtype": FLOAT16}),
        (86, {"dim": 7, "value_dim": 80, "dtype": FLOAT64, "bias": (4096,)}),
        (89, {"dim": 192, "value_dim": 128, "softcap": 3.0, "dropout": True}),
        (90, {"dim": 128, "sparse": True}),
        exhaustive(90, {"dim": 128, "sparse": True, "invariant": True}),
        exhaustive(100, {"dim": 256}),
        (90, {"dim": 512}),
        (120, {"dim": 96, "dtype": FLOAT32}),
    ],
    ids=str,
)
def test_the_kernels_compile(arch, settings):
    assert_compiles(planned(arch, **settings))


def test_wide_sparse_float64_compiles_for_turing_with_a_few_spills():
    program = planned(75, dim=200, dtype=FLOAT64, sparse=True, invariant=True)
    assert program.launches
    for launch in program.launches:
        assert_launch_compiles(launch, program.target, 20)


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_some_tile_fits_each_card(arch):
    target, dims = Target.of(arch), tiles.HEAD_DIMS
    for dim, value_dim, size, *flags in itertools.product(dims, dims[:-1], (2, 4, 8), *[(False, True)] * 2):
        needs = step_sm80.Needs(tiles.Widths(dim, value_dim, size, size), *flags)
        tile = step_sm80.choose_tile(needs, target)
        assert tile.blocks * tile.shared_bytes(needs) <= target.shared_bytes
        assert not tile.in_global_memory or (dim + value_dim) * size > 1536
        assert not tile.in_global_memory or size > 2 or arch == 75


@pytest.mark.parametrize(
    ("row_bytes", "rows"), [(8, 64), (12, 64), (16, 32)], ids=["plain", "bias", "dropout"]
)
def test_two_blocks_fit_an_a100_at_head_dim_64(row_bytes, rows):
    needs = step_sm80.Needs(tiles.Widths(64, 64), row_bytes, keeps_keys=True)
    assert step_sm80.choose_tile(needs, Target.of(80)) == step_sm80.Tile(rows, 128, blocks=2)


@pytest.mark.parametrize(
    ("settings", "entries"),
    [
        ({"dtype": BFLOAT16}, ["backward_sm90"]),
        ({"dtype": FLOAT32}, ["backward_sm80"]),
        ({"dim": 512}, ["backward_sm80"]),
        ({"dim": 63}, ["backward_sm90"]),
        ({"bias": (4096, 4096)}, ["classify_tiles", "backward_sm90"]),
        ({"bias": (4096, 4096), "invariant": True}, ["classify_tiles", "backward_sm90", "bias_backward"]),
        ({"sparse": True}, ["map_blocks", "backward_sm90", "sparse_backward"]),
        ({"sparse": True, "dim": 512}, ["sparse_backward"]),
        (
            {"sparse": True, "dim": 512, "invariant": True},
            ["bound_sums", "start_sums", "sparse_backward", "finish_sums"],
        ),
    ],
    ids=str,
)
def test_what_hopper_leaves_to_them(settings, entries):
    assert [launch.kernel.entry for launch in planned(90, **settings).launches] == entries


@pytest.mark.parametrize(
    ("shape", "blocks"),
    [((16, 4096, 4096), 16 * 64 * 64), ((4, 1, 1, 4096), 2 * 4 * 64), ((1,), 4 * 16)],
    ids=str,
)
def test_the_fewer_tiles_a_bias_has_the_more_blocks_share_each(shape, blocks):
    assert planned(90, bias=shape, invariant=True).launches[-1].blocks == blocks


def test_a_head_dim_that_is_too_wide():
    with pytest.raises(ValueError, match=r"head dim 513, .* 512 for values"):
        planned(90, dim=64, value_dim=513)


@pytest.mark.parametrize("invariant", [False, True])
def test_sparse_scratch_is_linear_in_the_rows(invariant):
    """dQ in float32, and the columns' dK and dV likewise, or for repeatable sums in 64 bits and in 16."""
    per_element = 4 + 2 * (8 + 2 if invariant else 4)
    assert (
        planned(90, sparse=True, invariant=invariant).scratch_bytes < 1.03 * per_element * 4 * 4096 * 16 * 128
    )


def test_blocks_that_each_scan_the_batch_are_few():
    launches = planned(90, sparse=True, invariant=True).launches[1:]
    assert max(launch.blocks for launch in launches) <= 5 * Target.of(90).processors


@pytest.mark.gpu
@pytest.mark.parametrize("size", [SMALL, MEDIUM], ids=["64", "128"])
@pytest.mark.parametrize("invariant", [False, True])
def test_amperes_tiles(force_arch, size, invariant):
    force_arch(80)
    options = {"invariant": invariant, **size}
    edges = [(63, 129), (64, 128), (65, 127), (129, 64), (257, 257), (128, 385)]
    many = draw_lengths(70, (0, 1, 64, 150, 300), (0, 1, 128, 150, 300))
    check_gradients(
        CUPY,
        *training_forms(window=(70, 130), **options),
        Case("ragged", edges, **options),
        Case("ragged", many, heads=(6, 3), causal=True, spare_rows=(200, 300), **options),
        Case("dense", [(1100, 1400)] * 3, heads=(15, 5), causal=True, **options),
        Case("dense", [(600, 600)], heads=(12, 1), **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "settings"), [(80, {"dim": 96}), (80, {"dim": 72, "value_dim": 24}), (86, SMALL)], ids=str
)
def test_values_that_stay_in_registers(force_arch, arch, settings):
    force_arch(arch)
    many = Case("dense", [(130, 300)] * 25, heads=(4, 2), **settings)  # so that a block takes several tiles
    check_gradients(CUPY, *training_forms(causal=True, **settings), many)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64])
def test_amperes_tiles_for_dropout(force_arch, dim):
    force_arch(80)
    options = {"dropout": 0.25, "dim": dim}
    masked = Case("dense", [(600, 700)], mask_mod=functions.same_document, invariant=True, **options)
    check_gradients(CUPY, *training_forms(window=(70, 130), **options), masked)


@pytest.mark.gpu
def test_amperes_two_blocks_with_a_bias(force_arch):
    force_arch(80)
    check_gradients(CUPY, *training_forms(bias="hqk", causal=True, **SMALL)[:3])


@pytest.mark.gpu
def test_the_widest_heads(force_arch):
    force_arch(80)
    check_gradients(CUPY, *training_forms(causal=True, **LARGE))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        (None, {"dim": 512, "dtype": torch.bfloat16}),
        (None, {"dim": 570, "value_dim": 300, "dtype": torch.float32, "invariant": True}),
        (75, {"dim": 576, "value_dim": 512, "dtype": torch.float16}),
    ],
    ids=str,
)
def test_head_dims_past_256(force_arch, arch, settings):
    force_arch(arch)
    check_gradients(CUPY, Case("ragged", [(130, 70), (3, 0), (40, 100)], (2, 1), causal=True, **settings))


@pytest.mark.gpu
def test_sparse_lists_at_head_dim_512():
    check_gradients(CUPY, Case("dense", [(70, 150)], (2, 1), dim=512, lists=Lists()))


@pytest.mark.gpu
def test_a_shared_bias_is_summed_in_slices():
    cases = [
        Case("dense", [(70, 133)] * 3, (2, 2), bias=axes, invariant=True, **SMALL) for axes in ("qk", "hk")
    ]
    check_gradients(CUPY, *cases)


@pytest.mark.gpu
def test_all_options_in_float32_with_any_strides():
    options = {"softcap": 4.0, "alibi_slopes": "bh", "window": (120, 9), "sinks": True, "dropout": 0.25}
    options |= {"dtype": torch.float32, "dim": 75, "value_dim": 9, "invariant": True}
    dense, padded = training_forms(layouts=("shifted", "odd_rows", "dim_first", "spaced"), **options)[:2]
    check_gradients(CUPY, replace(dense, bias="qk", mask="bhqk"), replace(padded, bias="bhk", mask="qk"))


@pytest.mark.gpu
def test_rows_too_wide_for_turings_shared_memory(force_arch):
    force_arch(75)
    check_gradients(CUPY, *training_forms(dtype=torch.float64, dim=256, value_dim=200, causal=True)[1::2])


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_sparse_lists(invariant):
    """Short sequences make most keys come several times, and long ones leave most unlisted, and so NaN."""
    options = {"invariant": invariant, **SMALL}
    lengths = draw_lengths(20, (0, 1, 64, 65, 260), (0, 3, 64, 333, 700))
    check_gradients(
        CUPY,
        *sparse_forms(window=(100, 20), **options),
        Case("dense", [(130, 50)], lists=Lists("different", 40, 600), **options),
        Case("dense", [(200, 9000)], lists=Lists("different", 35, 129, full=True), **options),
        Case("dense", [(1500, 1500)], heads=(8, 2), lists=Lists("band"), causal=True, **options),
        Case("dense", [(70, 70)], lists=Lists("different", 0, 0), **options),
        Case("ragged", lengths, lists=Lists(), index_dtype=torch.int64, spare_rows=(70, 200), **options),
    )


def gradients_of(inputs, wrt):
    out, pullback = differentiate(CUPY, inputs.function, {**inputs.arguments, "out": None}, wrt)
    return pullback(torch.ones_like(out))


@pytest.mark.gpu
@pytest.mark.parametrize("value", [-1, WILD, -WILD - 1])
@pytest.mark.parametrize("field", ca.SparseIndex._fields)
def test_a_bad_list_spoils_its_own_queries_and_no_other_sequence(field, value):
    case = Case("dense", [(200, 300)] * 2, lists=Lists(full=True), return_lse=False, invariant=True, **SMALL)
    inputs = Inputs(case, CUPY.device)
    d_q, d_k, d_v = gradients_of(inputs, tuple("qkv"))
    getattr(inputs.arguments["index"], field)[(1, 3, 2, 0)[: 3 if "count" in field else 4]] = value
    d_q[1, 128:192, 3] = math.nan
    actual = gradients_of(inputs, tuple("qkv"))
    torch.testing.assert_close(actual[0], d_q, equal_nan=True)
    for x, expected in zip(actual[1:], (d_k, d_v), strict=True):
        assert torch.equal(x[0], expected[0]) and torch.equal(x[1, :, 0], expected[1, :, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "case", "spoilt"),
    [
        ("kv_lens", Case("padded", [(150, 200)] * 3, bias="bk", invariant=True, **SMALL), [1]),
        ("kv_offsets", PACKED_SPARSE, [0, 1]),
        ("kv_offsets", replace(PACKED_SPARSE, invariant=True), [0, 1]),
    ],
    ids=["bias", "sparse", "repeatable sparse"],
)
def test_a_bad_index_spoils_the_gradients_of_its_sequences_alone(name, case, spoilt):
    inputs = Inputs(replace(case, return_lse=False), CUPY.device)
    wrt = ("q", "k", "v", "bias") if case.bias else tuple("qkv")
    good = gradients_of(inputs, wrt)
    inputs.arguments[name][1] = WILD
    for expected, actual in zip(good, gradients_of(inputs, wrt), strict=True):
        expected.view(3, -1)[spoilt] = math.nan
        torch.testing.assert_close(actual, expected, equal_nan=True)
