"""Few queries to a sequence, whose keys are split among blocks and merged."""

import pytest
import torch

import cupyattn as ca
from tests.support.cases import GPU_DTYPES, MEDIUM, SMALL, Case, check, draw_lengths, each_size

KEY_EDGES = [0, 1, 2, 15, 16, 17, 31, 33, 63, 64, 65, 127, 128, 129, 255, 257, 511, 513, 1025]


def one_query(*keys):
    return [(1, n) for n in keys]


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
def test_lengths_around_tile_edges(backend, dtype, dim):
    settings = {"dtype": dtype, "dim": dim, "heads": (8, 2)}
    alone = [Case("dense", one_query(n), **settings) for n in (1, 64, 65, 1000, 4097)]
    check(backend, Case("padded", one_query(*KEY_EDGES), **settings), *alone)


@each_size
def test_group_sizes(backend, size):
    groups = [(1, 5), (3, 2), (5, 3), (8, 8), (16, 2), (17, 1), (32, 1), (48, 1), (64, 2), (71, 1)]
    check(backend, *[Case("paged", one_query(1328, 18, 463), (g * n, n), **size) for g, n in groups])


@each_size
def test_a_few_queries_each(backend, size):
    shapes = [(2, (8, 2)), (3, (5, 1)), (4, (8, 2)), (5, (6, 2)), (8, (8, 1)), (13, (5, 1)), (16, (2, 2))]
    shapes += [(17, (2, 2)), (33, (1, 1)), (64, (2, 2)), (2, (32, 1))]
    cases = [Case("paged", [(m, n) for n in (1025, m, 1, 130)], h, causal=True, **size) for m, h in shapes]
    check(backend, *cases, Case("dense", [(7, 900)] * 2, **size))


@each_size
def test_one_long_sequence(kernels, size):
    """With one KV head, every block of the GPU holds a part of the same rows."""
    check(
        kernels,
        Case("dense", one_query(40_000), (8, 1), **size),
        Case("paged", one_query(40_001), (16, 1), sinks=True, **size),
        Case("paged", [(4, 17_000)], (4, 1), causal=True, **size),
        Case("tokens", one_query(20_011), (4, 2), return_lse=False, **size),
        *[Case("dense", one_query(n), (4, 1), **size) for n in (2047, 2200, 4300, 8500, 33_800)],
    )


def test_wide_tiles_over_one_long_sequence(kernels):
    check(kernels, *[Case("paged", [(m, 30_001)], (32, 1), causal=True, **MEDIUM) for m in (1, 2, 3)])


@each_size
def test_skewed_batches(kernels, size):
    check(
        kernels,
        Case("paged", one_query(30_000, *[5] * 40), (8, 2), **size),
        Case("paged", one_query(*[3] * 17, 20_000, 0, 0, 9000, 1), (4, 1), **size),
        Case("paged", one_query(*[0] * 35, 6000), (8, 8), sinks=True, **size),
        Case("paged", one_query(0, 0, 0), **size),
        Case("ragged", [(1, 12_000), (0, 3000), (3, 7), (2, 5000), (1, 0)], (8, 2), causal=True, **size),
    )


@pytest.mark.parametrize("form", ["padded", "paged", "tokens", "paged_ragged"])
def test_hundreds_of_short_sequences(kernels, form):
    check(
        kernels,
        Case(form, draw_lengths(300, [1], range(150)), (8, 2), **MEDIUM),
        Case(form, draw_lengths(67, [1], range(1200)), (12, 3), **SMALL),
    )


@pytest.mark.gpu
def test_so_many_short_sequences_that_the_tile_is_smaller(gpu_kind):
    check(gpu_kind, Case("paged", draw_lengths(280, [1], range(150)), (32, 32), **MEDIUM))


@pytest.mark.gpu
def test_offsets_out_of_order_in_a_large_batch(gpu_kind):
    """Warps price runs of 32 sequences apart, and each has to guess where its run starts."""

    def examine(kind, inputs):
        inputs.arguments["q_offsets"][63] = 0
        inputs.judge(inputs.run(kind), inputs.rows_of(62, 63))

    check(
        gpu_kind, Case("paged_ragged", draw_lengths(300, [1], range(150)), (8, 2), **MEDIUM), examine=examine
    )


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1024, 1025, 3000])
def test_more_lengths_than_shared_memory_holds(gpu_kind, count):
    cache = torch.arange(300).half()[None, :, None, None].repeat(1, 1, 1, 64)
    q, table = torch.zeros(count, 1, 64).half(), torch.zeros(count, 1, dtype=torch.int32)
    lengths = 1 + 7 * torch.arange(count) % 300
    for queries, offsets in ((q[:, None], None), (q, torch.arange(count + 1))):
        out = gpu_kind.call(ca.paged_attention, queries, cache, cache, table, lengths, q_offsets=offsets)
        assert out[..., 0].flatten().tolist() == ((lengths - 1) / 2).tolist()


@each_size
def test_page_sizes(kernels, size):
    lengths = one_query(1, 54, 293, 70, 2048, 0)
    check(
        kernels, *[Case("paged", lengths, page_size=n, **size) for n in (1, 2, 7, 16, 32, 48, 100, 256, 4096)]
    )


@each_size
def test_windows(kernels, size):
    keys = (5000, 1, 64, 129, 1024, 0)
    cases = [Case("paged", one_query(*keys), window=(left, 0), **size) for left in (0, 15, 16, 127, 1000)]
    cases += [Case("padded", [(5, n) for n in keys], window=w, **size) for w in ((0, 0), (2, 1), (700, None))]
    check(kernels, *cases, Case("tokens", one_query(*keys), window=(100, 0), **size))


@each_size
def test_token_tables(kernels, size):
    lengths = one_query(2048, 1, 777, 0, 65)
    check(kernels, *[Case("tokens", lengths, heads, **size) for heads in ((32, 32), (8, 2), (3, 1))])


@pytest.mark.gpu
def test_decode_reads_lengths_that_the_kernel_before_it_writes(gpu_kind):
    """It guesses its schedule from what their memory held before. Lists are written there by a kernel."""
    ramp = torch.arange(2048).half()[:, None, None].expand(-1, 1, 64).contiguous()
    q, cache = gpu_kind(torch.zeros(2, 1, 1, 64).half()), gpu_kind(ramp.view(128, 16, 1, 64))
    table = gpu_kind(torch.arange(128).int().repeat(2, 1))
    lengths = [(n, 2048 - n) for n in range(1, 2048, 34)]
    outs = [ca.paged_attention(q, cache, cache, table, list(pair)) for pair in lengths]
    means = torch.stack([gpu_kind.tensor(out)[:, 0, 0, 0] for out in outs])
    assert means.tolist() == [[(m - 1) / 2, (n - 1) / 2] for m, n in lengths]


@pytest.mark.gpu
def test_a_table_so_wide_that_its_tiles_are_counted_in_64_bits(gpu_kind):
    cache = torch.arange(1024).half()[None, :, None, None].repeat(1, 1, 1, 64)
    table, lengths = (
        torch.zeros(1, 1, dtype=torch.int32, device="cuda").expand(300, 2**20),
        1 + 3 * torch.arange(300),
    )
    out = gpu_kind.call(ca.paged_attention, torch.zeros(300, 1, 1, 64).half(), cache, cache, table, lengths)
    assert out[:, 0, 0, 0].tolist() == ((lengths - 1) / 2).tolist()
