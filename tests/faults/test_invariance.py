"""With `invariant=True`, a token's output and lse have the same bits however the token arrives."""

import math

import pytest
import torch

import cupyattn as ca
from cupyattn.cuda.attention import tiles
from cupyattn.cuda.attention.params import CHUNK_KEYS
from cupyattn.jit.target import Target
from tests.support import reference
from tests.support.cases import FLOAT8, LARGE, MEDIUM, SMALL, Case, Inputs, check
from tests.support.compiling import ARCHS
from tests.support.kinds import KINDS
from tests.support.samples import assert_same_bits
from tests.support.sparse_lists import Lists
from tests.support.storage import place, store_paged

LENGTH = 560  # with four heads to a KV head, Hopper takes the whole of it in other tiles than a chunk
CHUNKS = (0, 1), (1, 130), (130, 401), (401, 404), (404, 405), (559, 560)
NEIGHBOURS = [(1, 300), (140, 170), (0, 3)]


class Sequence:
    """One causal sequence, and the ways to attend to its queries from `first` to `last`."""

    def __init__(
        self, kind, dtype, dim, value_dim=None, heads=(4, 1), offset=0, spread=1, length=LENGTH, **options
    ):
        """Each score is about `offset`, give or take up to three times `spread`."""
        self.kind, self.options = kind, {"causal": True, "invariant": True, "return_lse": True, **options}
        self.q = torch.randn(length, heads[0], dim) * 3 * spread * torch.rand(length, heads[0], 1)
        self.k, self.v = (torch.randn(length, heads[1], n) for n in (dim, value_dim or dim))
        self.q[..., 0], self.k[..., 0] = offset * dim**0.5 / 64, 64
        self.q, self.k, self.v = (x.to(kind.device, dtype) for x in (self.q, self.k, self.v))

    def call(self, function, *arrays, **options):
        return self.kind.call(function, *arrays, **self.options, **options)

    def alone(self, first, last, layout="plain", **options):
        arrays = self.q[first:last], self.k[:last], self.v[:last]
        return self.call(ca.attention, *[place(x, layout, math.nan)[0] for x in arrays], **options)

    def misaligned(self, first, last):
        return self.alone(first, last, "shifted")

    def padded(self, first, last):
        q, k, v = (torch.stack([9 * x.flip(0), x, -x]) for x in (self.q[first:last], self.k, self.v))
        return [x[1] for x in self.call(ca.attention, q, k, v, kv_lens=torch.tensor([len(self.k), last, 5]))]

    def ragged(self, first, last):
        q, k, v, q_lens, kv_lens = self._packed(first, last)
        state = self.call(ca.varlen_attention, q, k, v, _offsets(q_lens), _offsets(kv_lens))
        return [x.split(q_lens)[2] for x in state]

    def paged(self, first, last, page_size=16):
        q, k, v, q_lens, kv_lens = self._packed(first, last)
        pages = self._pages(k, v, kv_lens, page_size)
        return [
            x.split(q_lens)[2] for x in self.call(ca.paged_attention, q, *pages, q_offsets=_offsets(q_lens))
        ]

    def small_pages(self, first, last):
        return self.paged(first, last, 5)

    def tokens(self, first, last):
        """Each query is a decode step of its own."""
        k, v, table, _ = self._pages(self.k, self.v, [len(self.k)], 1)
        steps = table.expand(last - first, -1), torch.arange(first, last) + 1
        return self.call(ca.token_attention, self.q[first:last], k[:, 0], v[:, 0], *steps)

    def _pages(self, k, v, lengths, page_size):
        return *store_paged(k, v, lengths, [0] * len(lengths), page_size, math.nan), torch.tensor(lengths)

    def _packed(self, first, last):
        """As the third of four sequences."""
        q_lens, kv_lens = zip(*NEIGHBOURS[:2], (last - first, last), NEIGHBOURS[2], strict=True)
        own = (self.q[first:last], q_lens), (self.k[:last], kv_lens), (self.v[:last], kv_lens)
        packed = [(9 * torch.randn(sum(lengths), *x.shape[1:])).to(x) for x, lengths in own]
        for rows, (x, lengths) in zip(packed, own, strict=True):
            rows.split(lengths)[2].copy_(x)
        return *packed, list(q_lens), list(kv_lens)


def _offsets(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def assert_invariant(sequence, *ways, chunks=CHUNKS):
    whole = sequence.alone(0, len(sequence.q))
    assert whole[0].isfinite().all() and whole[0].std() > 0.01
    for way in ways:
        for first, last in chunks:
            last = min(last, first + 3) if way == "tokens" else last
            expected = [x[first:last] for x in whole]
            assert_same_bits(getattr(sequence, way)(first, last), expected, f"{way}, {first} to {last}")


EVERY_WAY = "alone", "padded", "ragged", "paged", "small_pages", "tokens", "misaligned"


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE], ids=["64", "128", "256"])
def test_in_any_batch_chunk_and_layout(backend, size):
    assert_invariant(Sequence(backend, **size), *EVERY_WAY)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"window": (150, 0)},
        {"window": (0, 0)},
        {"offset": -8},
        {"offset": 710, "spread": 3},  # on both sides of the point from which the top score is subtracted
        {"offset": -1e5, "spread": 30},
        {"heads": (6, 2), "sinks": [0.5, -9, 4, 0, 1, 20]},
    ],
    ids=str,
)
def test_windows_sinks_and_extreme_scores(settings):
    """Rows that share a warp take its branches together, yet must not feel each other."""
    assert_invariant(Sequence(KINDS["cupy"], **MEDIUM, **settings), *EVERY_WAY)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        (80, MEDIUM),
        (None, {"dtype": torch.float32, "dim": 64}),
        (None, {"dtype": torch.float64, "dim": 64}),
        (None, {"dtype": torch.bfloat16, "dim": 192, "value_dim": 128}),
        (None, {**MEDIUM, "softcap": 5.0, "alibi_slopes": [0.3, 0.01, 0.07, 0.002]}),
    ],
    ids=["sm80", "float32", "float64", "192", "cap and slopes"],
)
def test_other_kernels(force_arch, arch, settings):
    force_arch(arch)
    assert_invariant(Sequence(KINDS["cupy"], **settings), "ragged", "paged", "misaligned")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "settings", "ways"),
    [
        (None, MEDIUM, EVERY_WAY),
        (
            None,
            {**MEDIUM, "window": (2500, 0), "offset": -1e5, "spread": 30, "sinks": [-1e5, -99_800, -2e5, 1]},
            EVERY_WAY,
        ),
        (None, SMALL, ["alone"]),
        (80, MEDIUM, ["alone"]),
    ],
    ids=["128", "window", "64", "sm80"],
)
def test_keys_that_a_decode_splits(force_arch, arch, settings, ways):
    force_arch(arch)
    sequence, edge = Sequence(KINDS["cupy"], **settings, length=3 * CHUNK_KEYS + 200), 2 * CHUNK_KEYS
    chunks = (
        (5, 6),
        (edge - 2, edge + 2),
        (edge - 100, edge + 100),
        (3 * CHUNK_KEYS + 199, 3 * CHUNK_KEYS + 200),
    )
    assert_invariant(sequence, *ways, chunks=chunks)


@pytest.mark.gpu
def test_long_invariant_calls_are_right():
    """The wide table has more chunks than blocks to take them."""
    options = {"causal": True, "invariant": True, "sinks": True, **MEDIUM}
    check(
        KINDS["cupy"],
        Case("paged", [(300, 5000), (300, 2049)], (4, 1), **options),
        Case("paged", [(2, n) for n in (70_000, 0, 2048, 5, *[300] * 28)], (6, 2), **options),
    )


@pytest.mark.gpu
def test_a_float8_cache():
    class Rounded(Sequence):
        def _pages(self, *arguments):
            k, v, *where = super()._pages(*arguments)
            return k.to(FLOAT8), v.to(FLOAT8), *where

        alone = Sequence.paged

    assert_invariant(Rounded(KINDS["cupy"], **MEDIUM, k_scale=[0.7], v_scale=1.3), "small_pages", "tokens")


def test_eight_bits(backend):
    """Neither form may use the eight-bit tensor cores, whose results depend on the whole sequence."""
    assert_invariant(Sequence(backend, **MEDIUM, precision="8bit"), "ragged")
    assert_invariant(Sequence(backend, FLOAT8, 128, q_scale=0.7), "ragged")


def test_a_bias_and_a_mask(backend):
    """The whole has aligned rows and tiles to skip, and most chunks have neither."""
    sequence = Sequence(backend, **MEDIUM)
    bias = torch.randn(4, LENGTH, LENGTH).to(sequence.q)
    mask = (torch.rand(LENGTH, LENGTH) < 0.8) & (torch.arange(LENGTH) // 140 != 1)
    whole = sequence.alone(0, LENGTH, bias=bias, mask=mask)
    for first, last in CHUNKS:
        state = sequence.alone(first, last, bias=bias[:, first:last, :last], mask=mask[first:last, :last])
        assert_same_bits(state, [x[first:last] for x in whole], f"{first} to {last}")


@pytest.mark.gpu
def test_a_latent_cache_and_one_with_values_of_its_own():
    class Latent(Sequence):
        def _pages(self, *arguments):
            k, _, *where = super()._pages(*arguments)
            return k, k[..., :512], *where

    sequence = Latent(KINDS["cupy"], torch.bfloat16, 576, 512, heads=(2, 1))
    sequence.v = sequence.k[..., :512]
    assert_invariant(sequence, "tokens")


@pytest.mark.gpu
def test_sparse_attention_alone_packed_and_misaligned():
    case = Case(
        "ragged", [(70, 90), (200, 450), (1, 30)], lists=Lists(), causal=True, invariant=True, **MEDIUM
    )
    inputs, kind = Inputs(case, "cuda"), KINDS["cupy"]
    expected = [x[70:270] for x in inputs.run(kind)]
    index = ca.SparseIndex(*[x[1] for x in inputs.arguments["index"]])
    for layout in ("plain", "shifted"):
        arrays = [
            place(x, layout, math.nan)[0] for x in (inputs.q[70:270], inputs.k[90:540], inputs.v[90:540])
        ]
        state = kind.call(ca.sparse_attention, *arrays, index, causal=True, invariant=True, return_lse=True)
        assert_same_bits(state, expected, layout)


def test_a_short_sequence_among_many(backend):
    q, k, v = (torch.randn(300, 20, 2, 64, device=backend.device).half() for _ in "qkv")
    options = {"causal": True, "invariant": True, "return_lse": True}
    alone = backend.call(ca.attention, q[17], k[17], v[17], **options)
    assert_same_bits([x[17] for x in backend.call(ca.attention, q, k, v, **options)], alone)


def test_a_long_decode_among_64_short_ones(backend):
    q, k, v = (torch.randn(64, n, 1, 64).half() for n in (1, 2001, 2001))
    options = {"invariant": True, "return_lse": True}
    alone = backend.call(ca.attention, q[17], k[17], v[17], **options)
    batch = backend.call(ca.attention, q, k, v, kv_lens=torch.tensor([5] * 17 + [2001] + [5] * 46), **options)
    assert_same_bits([x[17] for x in batch], alone)
    reference.assert_close(alone[0].cpu(), reference.attention(q[17], k[17], v[17])[0], 2e-4)


@pytest.mark.parametrize("arch", ARCHS)
def test_sums_have_one_order_whether_or_not_v_lies_in_k(arch):
    for itemsize, stored_size in ((2, 2), (2, 1), (4, 4), (8, 8)):
        for dims in ((576, 512), (512, 512), (512, 256)):
            widths = tiles.Widths(*dims, itemsize, stored_size)
            apart, nested = (tiles.prefill_tile(widths, Target.of(arch), False, x) for x in (False, True))
            assert (apart.keys, apart.column_warps) == (nested.keys, nested.column_warps), widths
