"""A prefill's tile follows its lengths. Every choice gives the same results."""

from dataclasses import replace

import pytest

import cupyattn as ca
from tests.support import functions
from tests.support.cases import LARGE, MEDIUM, SMALL, Case, check
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan

DROPOUT = {"dropout": 0.1, "seed": 1}


def prefill(batch, length, dim, heads=8, **options):
    x = fake((batch, length, heads, dim))
    return plan(ca.attention, x, x, x, **options)


def tile_of(program):
    macros = dict(program.launches[-1].kernel.macros)
    return macros["TILE_ROWS"], macros["KEYS"]


@pytest.mark.parametrize(
    ("sizes", "options", "tile"),
    [
        ((124, 133, 64), {}, (192, 96)),
        ((124, 133, 128), {}, (192, 64)),
        ((124, 133, 128), {"invariant": True}, (128, 128)),
        ((124, 133, 256), {}, (128, 64)),
        ((64, 256, 64), {}, (128, 128)),
        ((14, 300, 96, 4), DROPOUT, (192, 64)),  # one round of tiles, not two
        ((64, 256, 96), DROPOUT, (128, 64)),
        ((4, 4096, 64, 32), {}, (192, 96)),
        ((4, 4096, 128, 16), {}, (128, 128)),
        ((1, 2048, 128, 12), {"causal": True}, (128, 128)),  # the longest tile would set the time
        ((124, 133, 64), {"arch": 80}, (64, 64)),
        ((8, 2048, 64), {"arch": 80}, (128, 128)),
        ((8, 2048, 64), {"arch": 80, **DROPOUT}, (128, 64)),
        ((8, 2048, 64), {"arch": 80, "invariant": True, **DROPOUT}, (128, 128)),
        ((16, 1024, 256), {"arch": 80, "causal": True}, (128, 96)),
        ((32, 512, 256), {"arch": 80, "causal": True}, (64, 32)),
        ((8, 2048, 192), {"arch": 80}, (64, 64)),
        ((8, 2048, 192), {"arch": 86}, (128, 64)),  # which has no room for two small ones
    ],
    ids=str,
)
def test_which_tile_is_chosen(sizes, options, tile):
    assert tile_of(prefill(*sizes, **options)) == tile


@pytest.mark.parametrize("arch", [80, 90])
def test_the_tiles_for_short_sequences_compile(arch):
    assert_compiles(prefill(124, 133, 128, arch=arch, **DROPOUT))


@pytest.mark.parametrize("size", [SMALL, MEDIUM, {**LARGE, "dim": 192}], ids=["64", "128", "192"])
def test_many_short_sequences(kernels, size):
    case = Case("dense", [(133, 150)] * 18, heads=(4, 4), **size)
    grouped = replace(case, lengths=[(75, 129)] * 36, heads=(4, 2), causal=True)
    check(kernels, case, grouped, replace(case, lengths=[(385, 385)] * 11), replace(case, dropout=0.25))


@pytest.mark.parametrize("dim", [32, 64])
def test_dropout_in_the_usual_tiles(kernels, dim):
    check(kernels, Case("dense", [(256, 320)] * 2, dim=dim, dropout=0.25))


def test_many_short_sequences_with_a_cap_and_masks(kernels):
    options = {"softcap": 4.0, "mask": "bk", "mask_mod": functions.same_document}
    check(kernels, Case("dense", [(133, 150)] * 18, heads=(4, 4), **options, **MEDIUM))
