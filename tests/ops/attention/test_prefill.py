"""Many queries to a sequence. Lengths straddle tiles of 64 to 192 rows and 32 to 176 keys."""

import pytest

from tests.support.cases import GPU_DTYPES, LARGE, MEDIUM, SMALL, Case, Inputs, check, draw_lengths, each_size
from tests.support.kinds import KINDS

EDGES = [
    (128, 128),
    (65, 1),
    (127, 79),
    (129, 81),
    (191, 177),
    (193, 353),
    (385, 175),
    (257, 1025),
    (640, 640),
]
WINDOWS = [(0, 0), (1, 0), (63, 64), (128, 0), (200, None), (None, 100), (175, 177), (2**31, 2**40)]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_lengths_around_tile_edges(kernels, dtype, dim):
    settings = {"dtype": dtype, "dim": dim, "heads": (2, 2)}
    edges = EDGES if kernels.on_gpu else EDGES[:3]
    check(
        kernels, *[Case("dense", [pair] * 2, causal=c, **settings) for c in (False, True) for pair in edges]
    )


@each_size
def test_grouped_heads(kernels, size):
    shapes = [((2, 1), 150), ((6, 2), 150), ((8, 2), 97), ((5, 1), 200), ((14, 2), 77), ((16, 2), 130)]
    shapes += [((32, 2), 33), ((32, 1), 13), ((71, 1), 10), ((128, 1), 3), ((200, 1), 2), ((7, 7), 130)]
    check(kernels, *[Case("dense", [(m, m + 60)] * 3, heads, causal=True, **size) for heads, m in shapes])


@each_size
def test_windows(kernels, size):
    lengths = [(500, 500), (200, 900), (450, 130)]
    cases = [Case("ragged", lengths, window=window, **size) for window in WINDOWS]
    cases += [Case("dense", [pair], (3, 1), window=(100, 7), causal=True, **size) for pair in lengths]
    check(kernels, *cases)


@each_size
def test_blocks_that_share_their_loads(kernels, size):
    """No mask, and an even number of tiles per KV head. The last half tile of keys may be absent."""
    check(
        kernels,
        *(Case("dense", [(250, keys)] * 5, (16, 16), **size) for keys in (1, 30, 100, 128, 321)),
        Case("dense", [(60, 300)] * 9, (32, 8), **size),
        Case("dense", [(2300, 500)] * 3, (6, 2), **size),
    )


@each_size
def test_more_tiles_than_processors(kernels, size):
    """Persistent blocks take tile after tile, with odd and even numbers of key tiles, or none."""
    check(
        kernels,
        Case("dense", [(700, 700)] * 8, (16, 16), **size),
        Case("dense", [(1000, 1000)] * 5, (16, 4), causal=True, **size),
        Case("dense", [(900, 300)] * 6, (12, 12), causal=True, return_lse=False, **size),
        Case("padded", draw_lengths(40, [260], [0, 1, 80, 128, 129, 400]), (8, 8), **size),
        Case("paged", draw_lengths(24, [300], range(900)), (8, 2), window=(200, 0), **size),
        Case("paged", draw_lengths(24, [300], range(900)), (8, 2), page_size=5, causal=True, **size),
    )


def test_long_sequences_of_small_heads(kernels):
    """Thousands of rows to a KV head get Hopper's tallest tiles."""
    check(
        kernels,
        Case("dense", [(2049, 2100)], (3, 3), causal=True),
        Case("dense", [(2305, 500)] * 4, (4, 4)),
        Case("dense", [(577, 641)] * 6, (8, 2), window=(200, 30)),
        Case("padded", [(131, n) for n in (700, 0, 129, 5)], (32, 2), causal=True, sinks=True),
        Case("ragged", [(1100, 1200), (1, 300), (0, 9), (47, 47), (1153, 800)], (8, 1), causal=True),
    )


@pytest.mark.parametrize("form", ["ragged", "paged_ragged"])
@pytest.mark.parametrize("size", [SMALL, MEDIUM], ids=["64", "128"])
def test_ragged_batches_around_the_warp_size(kernels, form, size):
    queries = [0, 1, 1, 2, 16, 17, 32, 33, 64, 65, 128, 200, 300]
    cases = [
        Case(form, draw_lengths(count, queries, range(500)), causal=count % 2 == 0, **size)
        for count in ((1, 30, 31, 32, 33, 63, 64, 65, 131) if kernels.on_gpu else (1, 30, 33))
    ]
    check(kernels, *cases)


@each_size
def test_prefills_mixed_with_decodes(kernels, size):
    serving = [(1, 1328), (5, 18), (129, 463), (1, 4000), (700, 700), (0, 50), (8, 900), (9, 1), (17, 333)]
    every_length = [(m, 100 + m) for m in range(70)]  # wherever the line between the two kernels lies
    check(
        kernels,
        *[Case("paged_ragged", serving, heads, causal=True, **size) for heads in ((4, 4), (8, 2), (16, 2))],
        Case("ragged", serving, (6, 2), sinks=True, spare_rows=(5, 300), **size),
        Case("ragged", every_length, (2, 2), causal=True, **size),
        Case("paged_ragged", every_length, (3, 1), causal=True, spare_rows=(0, 0), **size),
        Case("paged_ragged", [(1, 200)] * 40 + [(500, 600)], (8, 1), causal=True, **size),
        Case("ragged", [(0, 5), (0, 0)], spare_rows=(100, 200), **size),
    )


@each_size
def test_page_sizes(kernels, size):
    lengths = [(200, keys) for keys in (777, 200, 31, 512)]
    cases = [
        Case("paged", lengths, (8, 2), page_size=n, causal=True, **size)
        for n in (1, 3, 8, 16, 24, 32, 48, 64)
    ]
    cases += [Case("paged", lengths, (8, 2), page_size=n, **size) for n in (7, 16, 80, 100, 128, 256, 1024)]
    cases += [
        Case("paged", lengths, (8, 2), page_size=n, window=(90, 0), **size) for n in (1, 16, 20, 64, 256)
    ]
    check(kernels, *cases)


@each_size
def test_short_chunks_over_long_keys(backend, size):
    check(
        backend,
        Case("dense", [(100, 9000)], (2, 1), causal=True, **size),
        Case("dense", [(65, 6001)], (1, 1), **size),
        Case("paged", [(40, 7000), (40, 45)], (8, 1), causal=True, **size),
        Case("paged_ragged", [(130, 5000), (1, 5000)], (4, 1), window=(3000, 0), **size),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("size", [MEDIUM, LARGE], ids=["128", "256"])
def test_with_less_shared_memory(force_arch, size):
    force_arch(86)
    lengths = [(300, 300), (1, 2000), (129, 500), (16, 700)]
    check(KINDS["cupy"], *[Case("ragged", lengths, (16, 4), causal=c, **size) for c in (False, True)])


def test_kv_offsets_default_to_q_offsets(kernels):
    inputs = Inputs(Case("ragged", [(n, n) for n in (130, 1, 0, 77)]), kernels.device)
    del inputs.arguments["kv_offsets"]
    inputs.judge(inputs.run(kernels))
