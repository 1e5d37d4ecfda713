"""What can be checked of the attention kernels without a GPU: that they compile, and which are launched."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cupyattn as ca
from cupyattn.cuda.attention import tiles
from cupyattn.jit.structs import divisor
from cupyattn.jit.target import SHARED_KIB, Target
from tests.support.compiling import ARCHS, assert_compiles, assert_launch_compiles, exhaustive, sampled
from tests.support.fake_gpu import fake, plan


def dense(dim=128, queries=4096, keys=4096, dtype="bfloat16", value_dim=None, **options):
    q, k = fake((2, queries, 16, dim), dtype), fake((2, keys, 4, dim), dtype)
    return plan(ca.attention, q, k, fake((2, keys, 4, value_dim or dim), dtype), **options)


def paged(dim=128, queries=1, batch=4, heads=32, page_size=16, keys=4096, tokens=None, **options):
    cache, lens = fake((999, page_size, 8, dim)), fake((batch,), "int32")
    q = fake((batch, queries, heads, dim) if tokens is None else (tokens, heads, dim))
    offsets = None if tokens is None else fake((batch + 1,), "int64")
    table = fake((batch, keys // page_size), "int32")
    return plan(ca.paged_attention, q, cache, cache, table, lens, q_offsets=offsets, causal=True, **options)


def sparse(dim=128, **options):
    x, counts, entries = fake((1, 4096, 8, dim)), fake((1, 8, 64), "int32"), fake((1, 8, 64, 9), "int32")
    return plan(ca.sparse_attention, x, x, x, (counts, entries, counts, entries), causal=True, **options)


def entries(program):
    return [launch.kernel.entry for launch in program.launches]


def assert_tuned(program):
    """No spill, save a few words where looking keys up meets accumulators that leave almost no registers."""
    for launch in program.launches:
        macros = dict(launch.kernel.macros)
        crowded = {
            "prefill_sm80": macros["DIM"] <= 128,
            "prefill_sm90": macros["DIM"] == 256,
        }
        limit = 48 if crowded.get(launch.kernel.entry) and macros["SOURCE"] != "CONTIGUOUS" else 0
        assert_launch_compiles(launch, program.target, limit)


@pytest.mark.parametrize(
    ("arch", "dim"),
    sampled(
        itertools.product(ARCHS, [64, 128, 256]),
        [(75, 128), (80, 128), (90, 64), (90, 128), (90, 256), (100, 64), (120, 256)],
    ),
)
def test_prefill_and_decode_compile(arch, dim):
    prefill, decode = dense(dim, arch=arch), paged(dim, arch=arch)
    assert entries(prefill) == ["prefill_sm90" if arch == 90 else "prefill_sm80"]
    assert entries(decode) == ["decode"]
    assert_tuned(prefill)
    assert_tuned(decode)


@pytest.mark.parametrize(
    ("arch", "dim"), sampled(itertools.product([86, 90], [64, 128, 256]), [(86, 128), (90, 128)])
)
def test_the_other_key_sources_compile(arch, dim):
    assert_tuned(paged(dim, queries=2048, arch=arch))
    assert_tuned(sparse(dim, arch=arch))


@pytest.mark.parametrize(
    "settings",
    [
        exhaustive({"dim": 64, "queries": 500, "keys": 500, "dtype": "float16"}),
        {"dim": 80, "softcap": 30.0},
        exhaustive({"dim": 192, "value_dim": 128}),
        {"queries": 8},
        exhaustive({"queries": 16, "dim": 256}),
    ],
    ids=str,
)
def test_the_other_tiles_compile(settings):
    assert_tuned(dense(**settings))


@pytest.mark.parametrize(("queries", "dim"), sampled([(1, 20), (500, 20), (500, 40)], [(1, 20), (500, 40)]))
def test_every_option_compiles_at_once(queries, dim):
    terms = {"bias": fake((500,), "float32"), "mask": fake((500,), "bool"), "alibi_slopes": fake((16,))}
    assert_compiles(dense(dim, queries, 500, softcap=5.0, **terms), spills_allowed=True)


def cached(dim, value_dim=None, dtype="bfloat16", stored=None, queries=1, **options):
    """A paged call whose V has K's strides, as a view of it would."""
    q, k = fake((64, queries, 16, dim), dtype), fake((999, 64, 1, dim), stored or dtype)
    table, lens = fake((64, 64), "int32"), fake((64,), "int32")
    return plan(ca.paged_attention, q, k, k[..., :value_dim], table, lens, **options)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    sampled(
        itertools.product(ARCHS, ["float32", "float64"]),
        [(75, "float32"), (120, "float64")],
    ),
)
def test_wide_types_compile(arch, dtype):
    assert_compiles(dense(64, dtype=dtype, arch=arch), spills_allowed=True)
    assert_compiles(cached(128, dtype=dtype, arch=arch), spills_allowed=True)


@pytest.mark.parametrize("arch", sampled(zip(ARCHS), [(75,), (90,)]))
def test_float8_and_latent_caches_compile(arch):
    dtype = "float16" if arch == 75 else "bfloat16"
    assert_compiles(cached(128, dtype=dtype, stored="float8_e4m3fn", arch=arch), spills_allowed=arch != 90)
    assert_compiles(cached(576, 512, dtype, arch=arch), spills_allowed=arch != 90)


@pytest.mark.parametrize("arch", [75, exhaustive(86), 90])
def test_the_widest_rows_compile(arch):
    assert_compiles(dense(512, dtype="float64", arch=arch), spills_allowed=True)


@pytest.mark.parametrize("arch", [80, 100])
@pytest.mark.parametrize("queries", [1, 2, 1000])
@pytest.mark.parametrize("stored", ["bfloat16", "float8_e4m3fn"])
def test_latent_values_are_not_loaded(arch, queries, stored):
    program = cached(576, 512, stored=stored, queries=queries, arch=arch)
    assert dict(program.launches[0].kernel.macros)["LATENT"]


def test_wide_float8_values_keep_the_scratch_bounded():
    k, v = (fake((999, 64, 8, dim), "float8_e4m3fn") for dim in (128, 256))
    indices = fake((64, 64), "int32"), fake((64,), "int32")
    assert plan(ca.paged_attention, fake((64, 8, 64, 128)), k, v, *indices).scratch_bytes <= 64 << 20


def test_a_mask_is_classified_once_for_all_that_share_it():
    program = dense(mask=fake((4096, 4096), "bool"), bias=fake((4096,)))
    assert entries(program) == ["classify_tiles", "prefill_sm90"]
    assert program.scratch_bytes <= 2048
    assert_compiles(program, spills_allowed=True)


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
def test_invariant_calls_all_take_the_same_keys_at_a_time(dim):
    misaligned = fake((1, 300, 4, dim + 1))[..., 1:]
    programs = [dense(dim, queries, 8192, invariant=True) for queries in (1, 300, 9999)]
    programs += [paged(dim, keys=8192, invariant=True), plan(ca.attention, *[misaligned] * 3, invariant=True)]
    expected = ["decode_chunks", "prefill_sm90", "prefill_sm90", "decode_chunks", "prefill_sm80"]
    assert [entries(program) for program in programs] == [[entry] for entry in expected]
    macros = [dict(program.launches[0].kernel.macros) for program in programs]
    assert len({(own["KEYS"], own["CHUNK_TILES"]) for own in macros}) == 1


@pytest.mark.parametrize("arch", [exhaustive(75), 90])
def test_invariant_kernels_compile_and_keep_the_scratch_bounded(arch):
    for program in (paged(keys=2**20, invariant=True, arch=arch), dense(64, invariant=True, arch=arch)):
        assert_compiles(program, spills_allowed=arch != 90)
        assert program.scratch_bytes <= 64 << 20


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_some_tile_fits_each_card(arch):
    target, flags = Target.of(arch), (False, True)
    sizes = [(2, 2), (4, 4), (8, 8), (2, 1), (4, 1), (8, 1)]
    for dim, value_dim, size in itertools.product(tiles.HEAD_DIMS, tiles.HEAD_DIMS[:-1], sizes):
        widths = tiles.Widths(dim, value_dim, *size)
        for is_sparse, latent in itertools.product(flags, flags):
            tile = tiles.prefill_tile(widths, target, is_sparse, latent)
            assert tile.shared_bytes(widths) <= target.shared_bytes
            assert not tile.in_global_memory or widths.widest * widths.itemsize >= 1024
        assert tiles.decode_tile(widths, target, 32, True, False) or widths.widest * widths.itemsize >= 1024
        if arch == 90 and size == (2, 2) and widths.widest <= 256:
            sources, itemsizes = ("CONTIGUOUS", "PAGED", "SPARSE"), ((), (1,), (2,), (8, 1))
            staged = None, *itertools.starmap(tiles.Entries, itertools.product(itemsizes, flags))
            for choice in itertools.product(sources, staged, flags, flags, flags):
                assert tiles.hopper_tile(widths, *choice).shared_bytes(widths) <= target.shared_bytes


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"queries": 1, "batch": 300}, ["decode"]),
        ({"queries": 16, "batch": 300}, ["decode"]),
        ({"queries": 17, "batch": 300}, ["prefill_sm90"]),
        ({"queries": 100, "batch": 1}, ["prefill_sm90", "merge_splits"]),  # too few tiles to fill the card
        ({"queries": 100, "batch": 1, "arch": 80}, ["decode"]),
        ({"tokens": 300, "batch": 300}, ["decode"]),
        ({"tokens": 2112, "batch": 65}, ["prefill_sm90", "decode"]),
    ],
    ids=str,
)
def test_which_kernels_a_paged_call_launches(settings, expected):
    assert entries(paged(**settings)) == expected


@pytest.mark.parametrize("tokens", [1024, 1023, 1000])
def test_drafts_of_unequal_lengths_read_their_keys_once(tokens):
    decode = paged(tokens=tokens, batch=64).launches[-1]
    assert dict(decode.kernel.macros)["TILE_ROWS"] == 64


def test_hopper_falls_back_where_the_copy_engine_cannot_read():
    x = fake((1, 4096, 8, 136))
    assert entries(plan(ca.attention, *[x[..., :128]] * 3)) == ["prefill_sm90"]
    assert entries(plan(ca.attention, *[x[:, :200, :, 1:129]] * 3)) == ["prefill_sm80"]
    assert entries(plan(ca.attention, *[x[:, ::-1, :, :128]] * 3)) == ["prefill_sm80"]


@pytest.mark.parametrize(("page_size", "box_keys"), [(1, 0), (4, 0), (8, 8), (16, 16), (48, 16), (256, 64)])
def test_a_copy_never_crosses_a_page(page_size, box_keys):
    assert paged(queries=512, page_size=page_size).launches[0].values["box_keys"] == box_keys


def test_lengths_make_only_a_few_variants():
    lengths = [1, 2, 5, 9, 17, 100, 129, 999, 4096, 70000]
    programs = [dense(queries=m, keys=n) for m in lengths for n in lengths]
    kernels = {launch.kernel for program in programs for launch in program.launches}
    # Five tiles of decode; blocks paired, keys split or read once, or a tall tile; two numbers of few keys.
    expected = ["decode"] * 5 + ["merge_splits"] + ["prefill_sm90"] * 6 + ["short_forward"] * 2
    assert sorted(kernel.entry for kernel in kernels) == expected


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("heads", [8, 128, 256, 1024])
def test_decode_scratch_is_bounded_and_fills_the_card(dim, heads):
    for batch in (1, 7, 133, 70000):
        program = paged(dim, batch=batch, heads=heads, keys=2**20)
        assert program.scratch_bytes <= 64 << 20
        assert program.launches[0].blocks >= 0.9 * program.target.processors


def test_decode_counts_in_64_bits_where_it_must():
    programs = [paged(batch=batch, keys=2**24) for batch in (64, 70000)]
    assert [dict(program.launches[0].kernel.macros)["COST"] for program in programs] == ["int", "i64"]
    assert_tuned(programs[1])


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplication_is_exact(value, n):
    magic = divisor(value)
    assert magic["multiplier"] < 2**32
    for dividend in (n, n // value * value, max(n // value * value - 1, 0), 2**31 - 1):
        assert dividend * magic["multiplier"] >> magic["shift"] == dividend // value
