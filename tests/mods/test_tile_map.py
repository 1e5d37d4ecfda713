"""The class that the GPU gives each tile, against a look at every pair."""

from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings

import cupyattn as ca
from cupyattn.core.views import INT64
from cupyattn.cuda.attention import forward
from cupyattn.cuda.attention.params import Lengths, Packing
from cupyattn.cuda.attention.tile_map import Layout, classify_tiles
from cupyattn.ops.attention import plan
from cupyattn.runtime import dispatch
from tests.support import functions

pytestmark = pytest.mark.gpu

SEQUENCES, HEADS, QUERIES, KEYS = 2, 2, 1200, 1424
# Queries and keys of a tile, and whether a line is a tile of keys. The small ones fill several words.
TILINGS = [(128, 128, False), (64, 128, True), (16, 32, False), (16, 32, True)]


def classes(tiling, **options):
    """Whether each tile is shown, and whether it is full. The map is written where the output would be."""
    queries, keys, lines_are_keys = tiling
    layouts = []

    class Classifier:
        def takes(problem, target, lengths):
            return True

        def launch(program, problem, lengths):
            layouts.append(Layout.of(problem, queries, keys, HEADS, lines_are_keys))
            with mock.patch.object(program, "scratch", return_value=problem.out._replace(dtype=INT64)):
                packing = Packing.of(problem, queries, 1)
                classify_tiles(program, problem, packing, keys, Lengths(), lines_are_keys)

    q, k = (torch.zeros(SEQUENCES, n, HEADS, 64, device="cuda").half() for n in (QUERIES, KEYS))
    with (
        mock.patch.object(forward, "KERNELS", [Classifier]),
        mock.patch.object(dispatch, "_plans", {}),
        mock.patch.object(plan, "split_off_window", lambda graph: (None, None, graph)),
    ):
        out = ca.attention(q, k, k, **options)
    shape = torch.Size([*layouts[0][:4], 2, 1])
    words = out.flatten().view(torch.int32)[: shape.numel()].view(shape)
    bits = (words >> torch.arange(32, device="cuda") & 1).bool().movedim(-2, 0).flatten(-2)
    bits = bits.transpose(-1, -2) if lines_are_keys else bits
    return bits[..., : -(-QUERIES // queries), : -(-KEYS // keys)].expand(2, SEQUENCES, HEADS, -1, -1)


def any_in_tile(pairs, tiling):
    pairs = pairs.expand(SEQUENCES, HEADS, QUERIES, KEYS).float()
    return torch.nn.functional.max_pool2d(pairs, tiling[:2], ceil_mode=True).bool()


def indices():
    ranges = range(SEQUENCES), range(HEADS), range(KEYS - QUERIES, KEYS), range(KEYS)
    return torch.meshgrid(*(torch.tensor(r, device="cuda", dtype=torch.int32) for r in ranges), indexing="ij")


def assert_exact(visible, **options):
    for tiling in TILINGS:
        shown, full = classes(tiling, **options)
        assert torch.equal(shown, any_in_tile(visible, tiling)), tiling
        assert torch.equal(full & shown, ~any_in_tile(~visible, tiling)), tiling


def bound(function):
    return functions.bind(function, SEQUENCES, HEADS, KEYS, "cuda")


@pytest.mark.parametrize(
    "function",
    [functions.same_document, functions.prefix_or_band, functions.neighbourhood, functions.needles],
)
def test_common_masks(function):
    mask_mod = bound(function)
    assert_exact(mask_mod(*indices()), mask_mod=mask_mod)


@pytest.mark.parametrize("function", [functions.same_document, functions.needles])
def test_arrays_aligned_or_not(function):
    visible = bound(function)(*indices())
    for padding in (0, 1):
        assert_exact(visible, mask=torch.nn.functional.pad(visible, (0, padding))[..., :KEYS])
    shown, _ = classes(TILINGS[0], bias=torch.where(visible, 1.0, -torch.inf))
    assert torch.equal(shown, any_in_tile(visible, TILINGS[0]))


@pytest.mark.parametrize("usual", [False, True])
def test_one_odd_pair_at_each_place_in_a_chunk(usual):
    mask = torch.full((QUERIES, KEYS), usual, device="cuda")
    for place in range(16):
        mask[128 * (place // 4) + 9, 128 * (place % 4) + 32 + place] = not usual
    assert_exact(mask, mask=mask)


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (i + j) % 700 == 699,
        lambda b, h, i, j: (i + j) % -700 == -699,
        lambda b, h, i, j: (i - j) % 700 != 0,
        lambda b, h, i, j: abs(i - j - 73) < 1,
        lambda b, h, i, j: (i - j) // 300 == -1,
    ],
    ids=["greatest remainder", "least remainder", "no remainder", "abs", "quotient"],
)
def test_masks_that_turn_on_the_very_end_of_an_interval(mask_mod):
    assert_exact(mask_mod(*indices()), mask_mod=mask_mod)


def test_a_window_hides_pairs_before_the_function_is_asked():
    mask_mod, (_, _, q_idx, kv_idx) = bound(functions.needles), indices()
    inside = (kv_idx >= q_idx - 300) & (kv_idx <= q_idx + 20)
    for tiling in TILINGS:
        shown, _ = classes(tiling, mask_mod=mask_mod, window=(300, 20))
        expected = any_in_tile(mask_mod(*indices()) & inside, tiling)
        assert torch.equal(shown & any_in_tile(inside, tiling), expected), tiling


def test_random_masks():
    @settings(max_examples=25, phases=[Phase.generate])
    @given(functions.any_mask_mod())
    def run(function):
        mask_mod = bound(function)
        assert_exact(mask_mod(*indices()), mask_mod=mask_mod)

    run()
