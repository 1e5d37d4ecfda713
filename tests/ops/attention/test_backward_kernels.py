"""The scheduler of key tiles, the passes around a backward kernel, and Hopper's kernel."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import cupyattn as ca
from cupyattn.core.problem import Batch, Dropout, Gradients, Problem
from cupyattn.core.views import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64, sum_dtype
from cupyattn.cuda.attention import backward
from cupyattn.cuda.attention.backward_passes import Passes
from cupyattn.cuda.attention.key_schedule import KeySchedule
from cupyattn.jit.program import Program
from cupyattn.jit.target import Target
from tests.support import functions
from tests.support.cases import LARGE, MEDIUM, SMALL, Case, Inputs, draw_lengths, each_size
from tests.support.compiling import assert_compiles, exhaustive
from tests.support.gradient_cases import check_gradients, differentiate, training_forms
from tests.support.kinds import KINDS
from tests.support.sparse_lists import Lists
from tests.support.storage import WILD

CUPY = KINDS["cupy"]


def described(
    dim=128, value_dim=None, dtype=BFLOAT16, batch=4, lengths=(4096, 4096), heads=(16, 16), **options
):
    array, value_dim = Program(Target.of(90)).scratch, value_dim or dim
    q, out = (array((batch, lengths[0], heads[0], n), dtype) for n in (dim, value_dim))
    k, v = (array((batch, lengths[1], heads[1], n), dtype) for n in (dim, value_dim))
    lse = array(q.shape[:3], sum_dtype(dtype))
    arrays = {
        "dropout": Dropout(0.1, array((1,), INT64)),
        "sinks": array(heads[:1], lse.dtype),
    }
    options = {name: arrays.get(name, value) for name, value in options.items()}
    problem = Problem(Batch(batch, *lengths), q, k, v, out, lse, 0.1, **options)
    return Gradients(problem, out, None, q, k, v, d_sinks=problem.sinks)


def on_hopper(gradients):
    program = Program(Target.of(90))
    backward.differentiate(program, gradients)
    return program


@pytest.mark.parametrize(
    "settings",
    [
        {"dim": 128},
        exhaustive({"dim": 64, "dtype": FLOAT16}),
        exhaustive({"dim": 72, "value_dim": 32}),
        {"dim": 192, "value_dim": 128},
        {"dim": 256},
        exhaustive({"dim": 192}),
        {"dim": 64, "softcap": 30.0, "dropout": True},
    ],
    ids=str,
)
def test_hoppers_kernel_compiles(settings):
    program = on_hopper(described(**settings))
    assert [launch.kernel.entry for launch in program.launches] == [
        "prepare_rows",
        "backward_sm90",
        "finish_rows",
    ]
    assert_compiles(program)


@pytest.mark.parametrize(
    ("arch", "dtype", "dim"), [(75, FLOAT16, 20), exhaustive(86, FLOAT32, 256), (120, FLOAT64, 7)]
)
def test_the_passes_compile(arch, dtype, dim):
    program = Program(Target.of(arch))
    passes = Passes(program, described(dim, dtype=dtype, batch=1, heads=(8, 1), sinks=True), False)
    passes.before()
    passes.add_splits(2, passes.split_gradients(2))
    passes.after()
    assert len(program.launches) == 4
    assert_compiles(program)


@pytest.mark.parametrize(
    ("settings", "splits"),
    [
        ({}, 1),
        ({"batch": 1, "heads": (32, 8), "right": 0}, 1),
        ({"batch": 1, "heads": (32, 1), "right": 0}, 8),
        ({"batch": 1, "heads": (32, 1)}, 4),
        ({"batch": 2, "heads": (8, 8), "lengths": (4096, 77)}, 8),
        ({"batch": 1, "heads": (2, 2), "lengths": (100, 100)}, 1),
    ],
    ids=str,
)
def test_key_tiles_are_split_only_where_they_are_too_few(settings, splits):
    assert KeySchedule.of_key_tiles(described(**settings).problem, 64, 128, 132, False).splits == splits


def test_sparse_lists_split_key_tiles_where_that_takes_little_room():
    def splits(queries, keys, heads):
        problem = described(batch=1, lengths=(queries, keys), heads=heads, sparse=True).problem
        return KeySchedule.of_key_tiles(problem, 64, 128, 132, True).splits

    assert splits(16384, 16384, (32, 8)) == 2
    assert splits(16384, 16384, (8, 8)) == splits(2048, 131072, (16, 1)) == 1


@pytest.mark.parametrize("length", [1, 4096, 2**20])
def test_scratch_is_linear_in_the_rows(length):
    gradients = described(batch=300, lengths=(length, length), heads=(2, 1), invariant=True)
    assert on_hopper(gradients).scratch_bytes <= 1.03 * np.dtype("f4").itemsize * gradients.d_q.size


@pytest.mark.gpu
@each_size
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (70, 130)}, {"window": (0, 0)}], ids=str)
def test_lengths_around_the_edges_of_tiles(size, mask):
    edges = [(63, 129), (64, 128), (65, 127), (129, 64), (257, 257), (128, 385)]
    check_gradients(CUPY, *training_forms(**size, **mask), Case("ragged", edges, **size, **mask))


@pytest.mark.gpu
@each_size
@pytest.mark.parametrize("invariant", [False, True])
def test_more_tiles_than_blocks(size, invariant):
    options = {"invariant": invariant, **size}
    many = draw_lengths(70, (0, 1, 64, 150, 300), (0, 1, 128, 150, 300))
    check_gradients(
        CUPY,
        Case("dense", [(1100, 1100)] * 3, heads=(7, 7), **options),
        Case("dense", [(1100, 1400)] * 3, heads=(15, 5), causal=True, **options),
        Case("padded", [(700, n) for n in (1500, 0, 333)], heads=(9, 9), window=(300, 20), **options),
        Case("ragged", many, heads=(6, 3), causal=True, spare_rows=(200, 300), **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_grouped_heads_take_turns_in_a_narrow_window(invariant):
    options = {"heads": (6, 2), "window": (300, 20), "invariant": invariant, **MEDIUM}
    check_gradients(
        CUPY,
        Case("padded", [(4200, 4200), (4200, 333)], **options),
        Case("ragged", [(3000, 3500), (0, 9), (700, 650)], **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_first_tiles_that_go_ahead_of_the_others(invariant):
    """With 32 tiles of keys or more, those of the last 66 heads do."""
    options = {"mask": "k", "invariant": invariant, **SMALL}
    check_gradients(
        CUPY,
        Case("dense", [(100, 4100)] * 2, heads=(35, 35), **options),
        Case("padded", [(700, 4100), (700, 200)], heads=(4, 2), **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_fewer_tiles_than_blocks(invariant):
    options = {"invariant": invariant, **MEDIUM}
    check_gradients(
        CUPY,
        Case("dense", [(600, 600)], heads=(12, 1), causal=True, **options),
        Case("dense", [(1500, 77)] * 2, heads=(2, 2), **options),
        Case("ragged", [(900, 500), (2, 2), (300, 700)], heads=(6, 2), window=(200, 0), **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 4.0, "sinks": True, **MEDIUM},
        {"alibi_slopes": "bh", "scale": -0.2, **SMALL},
        {"dropout": 0.25, **SMALL},
        {"softcap": 4.0, "alibi_slopes": "h", "dropout": 0.5, **MEDIUM},
        {"dim": 72, "value_dim": 24},
        {"dim": 96, "value_dim": 160},
        {"dim": 192, "value_dim": 128, "invariant": True},
        {"dim": 256, "softcap": 4.0, "invariant": True},
        {"dim": 136, "value_dim": 184},
        {"dim": 40, "value_dim": 256},
    ],
    ids=str,
)
def test_options_and_head_dims(options):
    check_gradients(CUPY, *training_forms(window=(150, 30), **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"dropout": 0.25, "alibi_slopes": "h"},
        {"bias": "hqk", "mask": "bqk"},
        {"softcap": 4.0, "mask": "bk", "dropout": 0.25},
        {"score_mod": functions.every_table, "mask_mod": functions.same_document},
        {"score_mod": functions.relative, "softcap": 4.0, "dim": 192},
        {"lists": Lists("different")},
        {"lists": Lists("band"), "softcap": 4.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_where_one_consumer_hands_its_weights_to_the_other(options):
    case = Case("dense", [(200, 270)] * 2, **LARGE | options)
    check_gradients(CUPY, case, replace(case, causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layouts",
    [("sliced", "heads_first", "sliced", "heads_first"), ("plain", "plain", "plain", "spaced")],
    ids=str,
)
def test_layouts(layouts):
    check_gradients(CUPY, *training_forms(layouts=layouts, causal=True, **SMALL))


@pytest.mark.gpu
def test_keys_and_values_that_sequences_and_heads_share():
    q, k, v = (torch.randn(n, 200, h, 64, device=CUPY.device).half() for n, h in ((3, 2), (1, 2), (3, 1)))
    shared = {"q": q, "k": k.expand_as(q), "v": v.expand_as(q), "invariant": True}

    def gradients(arguments):
        out, pullback = differentiate(CUPY, ca.attention, arguments, tuple("qkv"))
        return pullback(out)

    copies = {name: shared[name].contiguous() for name in "kv"}
    torch.testing.assert_close(gradients(shared), gradients(shared | copies), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [-1, WILD])
@pytest.mark.parametrize(
    ("name", "spoilt"), [("kv_lens", [1]), ("kv_offsets", [0, 1]), ("q_offsets", [0, 1])]
)
def test_a_bad_index_spoils_the_gradients_of_its_sequences_alone(name, spoilt, value):
    case = Case(
        "padded", [(150, keys) for keys in (200, 300, 70, 140)], causal=True, return_lse=False, **SMALL
    )
    case = case if name == "kv_lens" else replace(case, form="ragged", spare_rows=(0, 0))
    inputs = Inputs(case, CUPY.device)

    def gradients():
        out, pullback = differentiate(CUPY, inputs.function, {**inputs.arguments, "out": None}, tuple("qkv"))
        for gradient, lengths in zip(
            pullback(torch.ones_like(out)), (inputs.q_lens, *[inputs.kv_lens] * 2), strict=True
        ):
            yield gradient if name == "kv_lens" else gradient.split(lengths)

    good = list(gradients())
    inputs.arguments[name][1] = value
    for expected, actual in zip(good, gradients(), strict=True):
        for b, rows in enumerate(actual):
            torch.testing.assert_close(rows, expected[b] * (math.nan if b in spoilt else 1), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True], ids=["mask_mod", "lists"])
def test_keys_that_overlap_after_a_bad_offset_leave_an_earlier_d_q_right(sparse):
    """The first and the third sequence then have a line of the tile map in common."""
    q, k, d_out = (torch.randn(n, 1, 64, device="cuda").half() for n in (192, 512, 192))
    q_offsets = torch.tensor([0, 64, 128, 192], device="cuda")
    blocks = torch.tensor([[256, 0, 0], [0, 0, 0], [0, 64, 320]], device="cuda").view(3, 1, 1, 3)
    counts = torch.tensor([1, 0, 3], device="cuda").view(3, 1, 1)
    index = ca.SparseIndex(counts, blocks, 0 * counts, blocks[..., :0])
    function = ca.sparse_attention if sparse else ca.varlen_attention
    options = {"index": index} if sparse else {"mask_mod": lambda b, h, i, j: (b == 2) | (j // 64 == 4)}

    def d_q(*kv_offsets):
        offsets = {"q_offsets": q_offsets, "kv_offsets": torch.tensor(kv_offsets, device="cuda")}
        _, pullback = differentiate(CUPY, function, {"q": q, "k": k, "v": k} | offsets | options, ("q",))
        return pullback(d_out)[0][:64]

    torch.testing.assert_close(d_q(0, 384, 0, 512), d_q(0, 384, 384, 512))
