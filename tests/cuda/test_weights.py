"""The launches of `attention_weights` and `key_mass`, with no GPU."""

import ml_dtypes
import pytest

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles, exhaustive
from tests.support.fake_gpu import fake, plan


def own_kernel(program):
    program.launches = [launch for launch in program.launches if launch.kernel.entry == "weigh_keys"]
    return program


def paged(queries, dim=128, dtype="bfloat16", stored=None, arch=90, **options):
    q, cache = fake((3, queries, 8, dim), dtype), fake((99, 16, 2, dim), stored or dtype)
    where = {"page_table": fake((3, 40), "int32"), "kv_lens": fake((3,), "int32")}
    return plan(ca.key_mass, q, cache, **where, arch=arch, **options)


@pytest.mark.parametrize(
    "call",
    [
        {"queries": 1},
        {"queries": 500},
        exhaustive({"queries": 500, "dim": 256}),
        {"queries": 4, "stored": ml_dtypes.float8_e4m3fn, "arch": 89},
        {"queries": 500, "dtype": "float32", "dim": 64, "arch": 120},
        exhaustive({"queries": 500, "arch": 75}),
    ],
    ids=str,
)
def test_key_mass_compiles(call):
    assert_compiles(own_kernel(paged(**call)))


def test_weights_compile_with_every_option():
    q, bias = fake((2, 300, 4, 64)), fake((4, 300, 300), "float32")
    options = {"bias": bias, "mask": fake((300, 300), "bool"), "alibi_slopes": fake((4,)), "softcap": 5.0}
    assert_compiles(own_kernel(plan(ca.attention_weights, q, q, **options)), spills_allowed=True)


def test_key_mass_compiles_with_a_tile_map():
    q, ids = fake((2, 3000, 4, 128)), fake((2, 3000), "int32")
    program = plan(ca.key_mass, q, q, mask_mod=lambda b, h, i, j: ids[b, i] == ids[b, j])
    assert_compiles(own_kernel(program))


@pytest.mark.parametrize("arch", ARCHS)
def test_every_width_fits_every_card(arch):
    for dtype in ("float16", "float32", "float64"):
        for dim in (8, 128, 256, 576):
            program = paged(100, dim, dtype, arch=arch)
            assert max(launch.shared_bytes for launch in program.launches) <= program.target.shared_bytes


@pytest.mark.parametrize(("queries", "keys"), [(2**17, 2**17), (2**20, 100), (1, 2**20), (4096, 4096)])
def test_scratch_is_linear_in_the_queries(queries, keys):
    program = plan(ca.key_mass, fake((1, queries, 8, 128)), fake((1, keys, 2, 128)))
    assert program.scratch_bytes <= (64 << 20) + 72 * 8 * queries
