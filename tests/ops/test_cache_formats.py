"""append_kv into float8 caches and latent caches."""

import pytest
import torch

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import FakeGpu, fake, plan

FLOAT8 = torch.float8_e4m3fn
UNWRITTEN = 0xFF  # a NaN that append_kv never stores
TABLE, LENGTHS = [[3, 1], [0, 2]], [6, 3]
PLACES = [[3, 1, 1], [0, 0, 0]], [[3, 0, 1], [0, 1, 2]]  # of three new tokens each, in pages of 4


def encoded(values, scale=1.0):
    """The bytes that a cache must get, by torch's own rounding."""
    scaled = values.float() / torch.as_tensor(scale).float().reshape(-1, 1)
    return scaled.clamp(-448, 448).to(FLOAT8).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)


def float8_cache(kind, *shape):
    return torch.full(shape, UNWRITTEN, dtype=torch.uint8, device=kind.device).view(FLOAT8)


def assert_holds(cache, new_bytes):
    expected = torch.full(cache.shape, UNWRITTEN, dtype=torch.uint8)
    expected[PLACES] = new_bytes
    assert torch.equal(cache.view(torch.uint8).cpu(), expected)


@pytest.mark.parametrize(
    ("dtype", "dims"),
    [
        (torch.bfloat16, (192, 128)),
        (torch.float16, (7, 9)),
        (torch.float32, (64, 8)),
        (torch.float64, (6, 2)),
    ],
)
@pytest.mark.parametrize(
    "scales",
    [(None, 0.013), ([0.5, 0.01, 3.0], torch.tensor([0.3, 7, 0.004]).bfloat16()), (torch.tensor(0.3), 2)],
)
def test_a_float8_cache_holds_value_over_scale(kind, dtype, dims, scales):
    caches = [float8_cache(kind, 5, 4, 3, dim) for dim in dims]
    new = [3 * torch.randn(2, 3, 3, dim, dtype=dtype) for dim in dims]
    kind.call(ca.append_kv, *caches, *new, TABLE, LENGTHS, k_scale=scales[0], v_scale=scales[1])
    for cache, tokens, scale in zip(caches, new, scales, strict=True):
        assert_holds(cache, encoded(tokens, 1.0 if scale is None else scale))


@pytest.mark.parametrize("packed", [False, True])
def test_each_sequence_may_have_its_own_scales_and_no_values(kind, packed):
    cache, k, scales = (
        float8_cache(kind, 5, 4, 3, 128),
        3 * torch.randn(2, 3, 3, 128).bfloat16(),
        torch.rand(2, 3),
    )
    new, options = (k.flatten(0, 1), {"q_offsets": [0, 3, 6]}) if packed else (k, {})
    kind.call(ca.append_kv, cache, None, new, None, TABLE, LENGTHS, k_scale=scales, **options)
    assert_holds(cache, torch.stack(list(map(encoded, k, scales))))


def assert_rounds_every_boundary(kind):
    """Each float32 whose low 16 bits are zero, which takes in every tie, and its two neighbours."""
    bits = (torch.arange(-(2**15), 2**15) * 2**16 + torch.tensor([[-1], [0], [1]])).int()
    k = bits.view(torch.float32).reshape(-1, 2, 256)
    caches = float8_cache(kind, 2, 1, *k.shape)
    options = {"q_offsets": [0, len(k)], "v_scale": 3.0}
    kind.call(ca.append_kv, caches[0], caches[1], k, k, [[0]], [len(k)], **options)
    assert torch.equal(caches.view(torch.uint8).cpu()[:, 0], torch.stack([encoded(k), encoded(k, 3.0)]))


def test_rounding_is_to_nearest_even_and_saturates(backend):
    assert_rounds_every_boundary(backend)


def test_cards_without_the_instruction_round_alike(gpu_kind, force_arch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card always rounds in software")
    force_arch(86)
    assert_rounds_every_boundary(gpu_kind)


@pytest.mark.parametrize("dim", [32, 5])
def test_float8_tokens_are_copied(backend, dim):
    caches, new = float8_cache(backend, 2, 5, 4, 3, dim), torch.randn(2, 2, 3, 3, dim).to(FLOAT8)
    backend.call(ca.append_kv, caches[0], caches[1], new[0], new[1], TABLE, LENGTHS)
    for i in range(2):
        assert_holds(caches[i], new[i].view(torch.uint8))


@pytest.mark.parametrize("heads", [1, 2])
def test_a_latent_cache_takes_its_first_columns_from_v(kind, heads):
    cache = torch.zeros(5, 4, heads, 576, dtype=torch.bfloat16, device=kind.device)
    k = torch.randn(2, 3, heads, 576).bfloat16().to(kind.device)
    for v in (k[..., :512], -k[..., :512]):
        kind.call(ca.append_kv, cache, cache[..., :512], k, v, TABLE, LENGTHS)
        expected = torch.zeros_like(cache)
        expected[PLACES] = torch.cat([v, k[..., 512:]], -1)
        assert torch.equal(cache, expected)


def test_a_latent_float8_cache(backend):
    cache, k = float8_cache(backend, 5, 4, 1, 576), torch.randn(2, 3, 1, 576).bfloat16()
    backend.call(
        ca.append_kv, cache, cache[..., :512], k, k[..., :512], TABLE, LENGTHS, k_scale=0.1, v_scale=0.1
    )
    assert_holds(cache, encoded(k, 0.1))


def test_a_plan_for_a_latent_cache_refuses_other_columns():
    cache, k = fake((5, 4, 1, 576)), fake((2, 3, 1, 576))
    table, lengths = fake((2, 2), "int32"), fake((2,), "int32")
    with FakeGpu() as gpu:
        ca.append_kv(cache, cache[..., :512], k, k[..., :512], table, lengths)
        with pytest.raises(ValueError, match="shares memory"):
            ca.append_kv(cache, cache[..., 64:], k, k[..., :512], table, lengths)
    assert len(gpu.programs) == 1 and [event[0] for event in gpu.events] == ["launch"]


@pytest.mark.parametrize(
    ("arch", "dtype", "dim"),
    [*((arch, "bfloat16", 128) for arch in ARCHS), (90, "float16", 7), (90, "float64", 6)],
)
def test_rounding_is_part_of_the_one_launch(arch, dtype, dim):
    caches, new = [fake((9, 16, 8, dim), "float8_e4m3fn") for _ in "kv"], fake((4, 1, 8, dim), dtype)
    indices, scales = (fake((4, 2), "int32"), fake((4,), "int32")), fake((8,), "float32")
    program = plan(ca.append_kv, *caches, new, new, *indices, k_scale=2, v_scale=scales, arch=arch)
    assert len(program.launches) == 1
    assert_compiles(program)
