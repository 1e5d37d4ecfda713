"""What can be checked of the generated CUDA without a GPU."""

import functools

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings

import cupyattn as ca
from tests.support import functions
from tests.support.compiling import assert_compiles, assert_launch_compiles, exhaustive
from tests.support.fake_gpu import FakeGpu, fake, plan


def bound(function, length):
    made = functions.bind(function, 2, 4, length, "meta").keywords
    arrays = {name: fake(x.shape, str(x.dtype).removeprefix("torch.")) for name, x in made.items()}
    return functools.partial(function, **arrays)


def documents(b, h, q_idx, kv_idx, document):
    return (document[b, q_idx] == document[b, kv_idx]) & (kv_idx <= q_idx)


def trained(arch=90, dtype="bfloat16", length=1024, wrt=("q", "k", "v"), **options):
    """The programs of both passes."""
    q, k, v, d_out = (fake((2, length, 4, 128), dtype) for _ in range(4))
    with FakeGpu(arch) as gpu:
        ca.vjp(ca.attention, q, k, v, wrt=wrt, **options)[1](d_out)
    return gpu.programs


def entries(program):
    return [launch.kernel.entry for launch in program.launches]


def test_hoppers_kernels_take_functions_and_tables_with_at_most_a_few_spills():
    score_mod, mask_mod = bound(functions.relative, 4096), bound(documents, 4096)
    for options in ({"mask_mod": mask_mod}, {"score_mod": score_mod, "wrt": ("q", "by_distance")}):
        forward, backward = trained(length=4096, **options)
        assert "prefill_sm90" in entries(forward) and "backward_sm90" in entries(backward)
        for program in (forward, backward):
            for launch in program.launches:
                assert_launch_compiles(launch, program.target, 32)


@pytest.mark.parametrize(("arch", "dtype"), [(75, "float16"), exhaustive(120, "float64")])
def test_every_kind_of_table_compiles_for_other_cards(arch, dtype):
    score_mod = bound(functions.every_table, 1024)
    wrt = ("q", *score_mod.keywords)
    _, backward = trained(arch, dtype, score_mod=score_mod, wrt=wrt, invariant=True)
    assert_compiles(backward, spills_allowed=True)


@pytest.mark.parametrize("count", [4, exhaustive(12)])
def test_random_masks_compile_with_their_bounds(count):
    @settings(max_examples=count, phases=[Phase.generate])
    @given(functions.any_mask_mod())
    def run(function):
        x = fake((2, 1024, 4, 64))
        program = plan(ca.attention, x, x, x, mask_mod=bound(function, 1024))
        assume(entries(program)[0] == "classify_tiles")  # unless it is only a window
        del program.launches[1:]
        assert_compiles(program, spills_allowed=True)

    run()


@pytest.mark.parametrize(
    ("index", "by_distance"),
    [("(j > i) * 16 + abs(i - j) % 16", True), ("(j > 2 * i) * 1", False), ("(j > h) + i - j", False)],
)
def test_a_table_by_distance_is_read_and_summed_once_for_each_diagonal(index, by_distance):
    score_mod = eval(f"lambda s, b, h, i, j, table: s + table[h, {index}]")
    programs = trained(score_mod=functools.partial(score_mod, table=fake((4, 32), "float32")), wrt="table")
    forward, backward = ("".join(x.kernel.source(90) for x in program.launches) for program in programs)
    assert ("#define DISTANCE_TERM 1" in forward) == by_distance
    assert ("constexpr Varies VARIES = Varies::BY_DISTANCE" in backward) == by_distance


def test_the_map_takes_a_few_bits_for_each_tile():
    length = 1 << 20
    x, ids = fake((1, length, 16, 128)), fake((1, length), "int32")
    program = plan(ca.attention, x, x, x, mask_mod=functools.partial(documents, document=ids))
    assert 8 * program.scratch_bytes <= 2.1 * (length / 128) ** 2


def test_other_numbers_and_arrays_need_no_other_kernel():
    def kernels(cap, length):
        x, slopes = fake((1, length, 4, 64)), fake((4,), "float32")

        def score_mod(score, b, h, q_idx, kv_idx):
            return cap * np.tanh(score / cap) - slopes[h] * abs(q_idx - kv_idx)

        return [launch.kernel for launch in plan(ca.attention, x, x, x, score_mod=score_mod).launches]

    assert kernels(30.0, 32768) == kernels(7.5, 65536)  # both long enough for clusters of two blocks
