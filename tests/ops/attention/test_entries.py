"""How the kernels read a bias and a mask: once for each key, or through shared memory from any address."""

import math

import pytest
import torch

import cupyattn as ca
from tests.support.cases import LARGE, LATENT, MEDIUM, SMALL, Case, check, examine_result, unpacked_forms
from tests.support.compiling import assert_compiles, sampled
from tests.support.fake_gpu import fake, plan
from tests.support.gradient_cases import check_gradients, training_forms
from tests.support.storage import place


def prefill(dim=128, length=4095, arch=90, **options):
    x = fake((4, length, 16, dim))
    return plan(ca.attention, x, x, x, arch=arch, **options)


def macros(program):
    return dict(program.launches[-1].kernel.macros)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_padding_mask_keeps_the_plain_tile(dim):
    plain, padded = macros(prefill(dim)), macros(prefill(dim, mask=fake((4, 1, 1, 4095), "bool")))
    assert padded["KEY_MASK"] and not padded["MASK"]
    assert all(padded[name] == plain[name] for name in ("TILE_ROWS", "KEYS", "STAGES"))


@pytest.mark.parametrize("shape", [(4, 16, 1, 4095), (4095, 4095), (4095, 1)])
def test_other_masks_are_read_for_each_pair(shape):
    assert macros(prefill(mask=fake(shape, "bool")))["MASK"]


@pytest.mark.parametrize(("name", "dtype"), [("bias", "bfloat16"), ("bias", "float32"), ("mask", "bool")])
@pytest.mark.parametrize("dim", [64, 128])
def test_an_odd_length_keeps_the_tile_of_an_even_one(name, dtype, dim):
    odd, even = (macros(prefill(dim, n, **{name: fake((n, n), dtype)})) for n in (4095, 4096))
    assert odd["STAGED_ENTRIES"] and odd["SHIFTED_ENTRIES"] and not even["SHIFTED_ENTRIES"]
    assert odd["KEYS"] == even["KEYS"]


@pytest.mark.parametrize(("dim",), sampled([(64,), (128,), (192,), (256,)], [(64,)]))
def test_they_compile_with_no_spill(dim):
    assert_compiles(prefill(dim, 511, mask=fake((4, 1, 1, 511), "bool"), bias=fake((511, 511))))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_plain_tiles_have_registers_for_a_padding_mask(dim):
    assert_compiles(prefill(dim, mask=fake((4, 1, 1, 4095), "bool")))


def test_the_stride_of_a_single_query_picks_no_kernel():
    q, k = fake((4, 1, 1, 128)), fake((4, 700, 1, 128))
    assert macros(plan(ca.attention, q, k, k, mask=fake((4, 1, 1, 700), "bool")))["KEY_MASK"]


@pytest.mark.parametrize("name", ["bias", "mask"])
def test_a_table_with_no_pages(kind, name):
    """An empty tensor has no address, though its strides are those of one column."""
    q, cache = torch.randn(2, 200, 4, 64).half(), torch.randn(3, 16, 4, 64).half()
    table, lens = torch.zeros(2, 0, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    entries = torch.empty(2, 4, 200, 0, dtype=torch.float16 if name == "bias" else torch.bool)
    assert not kind.call(ca.paged_attention, q, cache, cache, table, lens, **{name: entries}).any()


@pytest.mark.parametrize("size", [SMALL, MEDIUM, {"dtype": torch.float32}], ids=["64", "128", "float32"])
def test_a_mask_of_keys(kernels, size):
    lengths = [(130, keys) for keys in (65, 96, 127, 129, 511, 705)]
    cases = [Case("dense", [pair] * 2, mask="bk", causal=pair[1] > 500, **size) for pair in lengths]
    check(kernels, *cases, *unpacked_forms(mask="bk", **size))


@pytest.mark.parametrize(
    "case",
    [
        Case("dense", [(2100, 601)] * 2, (4, 4), mask="bk"),  # three consumers
        Case("dense", [(200, 333)] * 2, mask="k", bias="hqk", **LARGE),
        Case("paged", [(150, 450), (150, 101)], mask="bk", float8="h", float8_q=True, **MEDIUM),
        Case("paged", [(1, 700), (1, 90)], (64, 1), mask="bk", page_size=64, **LATENT),
        Case("padded", [(3, 6500), (3, 2100)], mask="bk", invariant=True),
        Case("dense", [(40, 49)] * 3, mask="bk"),
    ],
    ids=["long", "bias", "float8", "latent", "invariant", "short"],
)
def test_a_mask_of_keys_in_the_other_kernels(backend, case):
    check(backend, case)


@pytest.mark.parametrize("size", [SMALL, MEDIUM], ids=["64", "128"])
def test_gradients_with_a_mask_of_keys(kernels, size):
    long = Case("dense", [(140, 705)] * 2, mask="bk", **size)
    check_gradients(kernels, long, *training_forms(mask="bk", **size)[:3])


@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "hqk", "bias_dtype": torch.float16},
        {"bias": "bk", "bias_dtype": torch.float64},
        {"mask": "bhqk", **MEDIUM},
        {"bias": "qk", "mask": "bqk"},
    ],
    ids=["float16", "float64", "mask", "both"],
)
def test_rows_at_every_address(backend, settings):
    """Sixteen rows of an odd length start at every place in a chunk. Their neighbours would spoil a score."""

    def examine(kind, inputs):
        for name in {"bias", "mask"} & set(settings):
            array = inputs.arguments[name]
            layout = ("plain", "shifted", "odd_rows")[inputs.case.seed]
            inputs.arguments[name] = place(array, layout, math.nan if name == "bias" else True)[0]
        examine_result(kind, inputs)

    lengths = [(1, 67), (0, 127), (1, 128), (0, 129), (2, 256), (0, 385), (2, 702)]
    cases = [Case("dense", [(133, keys)] * 2, seed=seed, **settings) for seed, keys in lengths]
    check(backend, *cases, examine=examine)
