"""Small calls that between them launch every kernel, on each of its paths through memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import cupyattn as ca
from cupyattn.cuda.attention import copy_pages, prefill_sm90, quantise

WILD = 2**31 - 1


class Data:
    """Makes arrays on the host and hands them to `upload`, so that the only kernels that run are ours."""

    def __init__(self, upload: Callable[[np.ndarray], Any]) -> None:
        self.upload, self.random = upload, np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = np.float16) -> Any:
        return self.upload(self.random.standard_normal(shape).astype(dtype))

    def ints(self, values: Any) -> Any:
        return self.upload(np.array(values, np.int32))

    def mask(self, *shape: int) -> Any:
        return self.upload(self.random.random(shape) < 0.5)

    def with_gradients(self, function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, ...]:
        result, pullback = ca.vjp(function, *args, **options)
        results = result if isinstance(result, tuple) else (result,)
        return *results, *pullback(*[self.normal(*x.shape, dtype=x.dtype) for x in results])


class Case(NamedTuple):
    run: Callable[[Data], Any]
    arch: int | None = None  # whose kernels to use, if not the card's
    processors: int = 4  # so few that in a small call each block takes several tiles


def dense(
    queries: int, keys: int, heads: tuple[int, int] = (2, 2), dim: int = 128, dtype: Any = np.float16,
    skip: int = 0, trains: bool = False, **options: Any,
) -> Callable[[Data], Any]:  # fmt: skip
    """`skip` misaligns the rows."""

    def run(data: Data) -> Any:
        shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
        q, k, v = (data.normal(1, *shape, skip + dim, dtype=dtype)[..., skip:] for shape in shapes)
        if trains:
            return data.with_gradients(ca.attention, q, k, v, **options)
        return ca.attention(q, k, v, return_lse=True, **options)

    return run


def bias_and_mask(data: Data) -> Any:
    q, k = data.normal(1, 150, 3, 128), data.normal(1, 528, 3, 128)
    mask = data.upload(np.arange(528) % 300 <= np.arange(150)[:, None])
    options, odd = {"mask": mask, "wrt": ("q", "bias")}, k[:, :527]
    # Memcheck takes a copy of a chunk's first bytes for one of all 16, so these have room for their last.
    odd_bias, odd_mask = (make(79056)[:79050].reshape(150, 527) for make in (data.normal, data.mask))
    return (
        data.with_gradients(ca.attention, q, odd, odd, bias=odd_bias, mask=data.mask(527)),
        ca.attention(q, odd, odd, mask=odd_mask),
        data.with_gradients(ca.attention, q, k, k, bias=data.normal(3, 150, 528), **options),
        data.with_gradients(ca.attention, q, k, k, bias=data.normal(150, 528), invariant=True, **options),
    )


def functions(data: Data) -> Any:
    """The first query has a bad index. In the packed batch, the third sequence has a bad offset."""
    q, k, documents = (
        data.normal(2, 300, 2, 128),
        data.normal(2, 600, 1, 128),
        data.ints(np.arange(600) // 250),
    )

    def score_mod(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any, gains: Any) -> Any:
        return score * gains[j] + table[h, i - j + WILD * (i == 300) // 2]

    options = {
        "score_mod": functools.partial(score_mod, table=data.normal(2, 1200), gains=data.normal(600)),
        "mask_mod": lambda b, h, i, j: documents[i] == documents[j],
        "wrt": ("q", "k", "table", "gains"),
    }
    offsets = data.ints([0, 140, 280, 290]), data.ints([0, 520, 590, WILD])
    return (
        data.with_gradients(ca.attention, q, k, k, **options),
        data.with_gradients(ca.varlen_attention, q[0], k[0], k[0], *offsets, invariant=True, **options),
    )


def ragged(data: Data) -> Any:
    """The fourth sequence has a bad offset, and the last rows belong to none."""
    q, k, v = data.normal(300, 2, 64), data.normal(500, 1, 64), data.normal(500, 1, 64)
    offsets = data.ints([0, 150, 151, 280, 290]), data.ints([0, 170, 400, 480, WILD])
    options = {"causal": True, "sinks": data.normal(2), "wrt": ("q", "k", "v", "sinks")}
    return [
        data.with_gradients(ca.varlen_attention, q, k, v, *offsets, invariant=invariant, **options)
        for invariant in (False, True)
    ]


def short_windows(data: Data) -> Any:
    """The second window of the first image has a bad length."""
    q, lengths = data.normal(8, 2, 49, 3, 32), np.full((8, 2), 45)
    lengths[0, 1] = WILD
    options = {"mask": data.mask(2, 1, 49, 49), "kv_lens": data.ints(lengths), "wrt": ("q", "k", "v", "bias")}
    return data.with_gradients(ca.attention, q, q, q, bias=data.normal(3, 49, 49), **options)


def short_ragged(data: Data) -> Any:
    """One sequence is long, the last has a bad offset, and the rows are pieces of 8 bytes."""
    q, k, offsets = (
        data.normal(420, 4, 60),
        data.normal(420, 2, 60),
        data.ints([*range(0, 300, 8), 410, WILD]),
    )
    options = {"sinks": data.normal(4), "wrt": ("q", "k", "v", "sinks")}
    return data.with_gradients(ca.varlen_attention, q, k, k, offsets, **options)


def paged(page_size: int, dtype: Any = np.float16, dim: int = 128) -> Callable[[Data], Any]:
    """Appends, then attends. The last two sequences have a bad page and a bad length."""

    def run(data: Data) -> Any:
        table = data.random.permutation(4 * (320 // page_size)).reshape(4, -1)
        k_cache = data.normal(table.size, page_size, 2, dim, dtype=dtype)
        v_cache = k_cache[..., :512] if dim > 512 else data.normal(*k_cache.shape, dtype=dtype)
        table[2, 1] = WILD
        where = data.ints(table), data.ints([300, 320, 90, WILD])
        q_offsets = data.ints([0, 140, 141, 221, 222])
        k, v = (data.normal(222, *cache.shape[2:]) for cache in (k_cache, v_cache))
        ca.append_kv(k_cache, v_cache, k, v, *where, q_offsets=q_offsets)
        q = data.normal(222, 4, dim)
        return ca.paged_attention(q, k_cache, v_cache, *where, q_offsets=q_offsets, causal=True)

    return run


def copied_pages(data: Data) -> Any:
    """As if the calls were long."""
    with mock.patch.object(copy_pages, "_pays", lambda *sizes: True):
        return paged(1)(data), paged(16, ml_dtypes.float8_e4m3fn)(data)


def sparse_blocks(data: Data) -> Any:
    """Whole and half tiles, which TMA loads."""
    q, k = data.normal(1, 300, 2, 128), data.normal(1, 300, 1, 128)
    index = ca.block_mask_to_index(data.upload(np.tri(5, dtype=bool)[None, None]))
    return data.with_gradients(ca.sparse_attention, q, k, k, index, causal=True)


def eight_bits(data: Data) -> Any:
    """As if the calls were long. In the packed ones, the third sequence has a bad offset."""
    offsets = data.ints([0, 150, 151, 290]), data.ints([0, 470, 500, WILD])
    results = []
    with (
        mock.patch.object(quantise, "_pays", lambda *sizes: True),
        mock.patch.object(prefill_sm90, "RUN_KEYS", (128, 256)),
    ):
        for dtype in (np.float16, ml_dtypes.float8_e4m3fn):
            q, k = data.normal(520, 2, 128, dtype=dtype), data.normal(530, 1, 128, dtype=dtype)
            results += [
                ca.attention(q, k, k, causal=True, precision="8bit"),
                ca.varlen_attention(q[:300], k, k, *offsets, causal=True, precision="8bit"),
            ]
    return results


def weights(data: Data) -> Any:
    """The last two paged sequences have a bad page and a bad length."""
    q, k = data.normal(1, 530, 4, 128), data.normal(1, 301, 2, 128)
    table = data.random.permutation(80).reshape(4, -1)
    table[2, 1] = WILD
    cache = data.normal(80, 16, 2, 128)
    where = {"page_table": data.ints(table), "kv_lens": data.ints([300, 320, 90, WILD])}
    return (
        ca.attention_weights(q, k, causal=True),
        ca.key_mass(q, k),
        ca.key_mass(q[0], cache, **where, q_offsets=data.ints([0, 140, 141, 221, 222]), causal=True),
        ca.key_mass(data.normal(4, 1, 4, 128), cache, **where),
        ca.key_mass(data.normal(4, 3, 4, 128), cache, **where),
    )


def tokens(data: Data) -> Any:
    """On enough processors, the long sequence is merged in two stages."""
    k, table = data.normal(9000, 1, 128), data.ints(data.random.integers(9000, size=(2, 9000)))
    return ca.token_attention(data.normal(2, 4, 128), k, k, table, data.ints([9000, 3]), return_lse=True)


def latent(dtype: Any) -> Callable[[Data], Any]:
    """The last sequence has a bad page."""

    def run(data: Data) -> Any:
        cache, table = data.normal(24, 64, 1, 576, dtype=dtype), data.random.permutation(24).reshape(4, -1)
        table[3, 1] = WILD
        where = data.ints(table), data.ints([384, 0, 300, 130])
        return ca.paged_attention(
            data.normal(4, 1, 128, 576), cache, cache[..., :512], *where, return_lse=True
        )

    return run


def sparse(data: Data) -> Any:
    q, k = data.normal(1, 300, 2, 128), data.normal(1, 330, 1, 128)
    index = ca.vertical_slash_index(q, k, verticals=40, slashes=50)
    return (
        index,
        index.to_mask(300, 330),
        *[
            data.with_gradients(ca.sparse_attention, q, k, k, index, causal=True, invariant=x)
            for x in (False, True)
        ],
    )


def index_builders(data: Data) -> Any:
    x = data.normal(1, 1100, 1, 72, dtype=np.float32)
    lines = data.ints(data.random.integers(-50, 3000, size=(1, 2, 150)))
    return (
        ca.vertical_slash_index(x, x, verticals=40, slashes=60),
        ca.lines_to_index(lines, lines, 2200, 2500),
        ca.block_mask_to_index(data.mask(1, 2, 3, 37)),
    )


def merges(data: Data) -> Any:
    outs, lses = data.normal(40, 3, 72), data.normal(40, 3, dtype=np.float32)
    return (
        data.with_gradients(ca.merge_state, outs[:20], lses[:20], outs[20:], lses[20:]),
        data.with_gradients(ca.merge_states, outs, lses, offsets=data.ints([1, 30, 30, 37, WILD])),
    )


def rows(data: Data) -> Any:
    """Short ones, and ones too long for a block's registers."""
    return [
        (
            data.with_gradients(ca.rms_norm, data.normal(count, width), data.normal(width)),
            data.with_gradients(ca.swiglu, data.normal(count, width), data.normal(width)),
            data.with_gradients(
                ca.rms_norm,
                data.normal(count, width),
                data.normal(width),
                residual=data.normal(count, width),
                offset=1.0,
                wrt=("x", "weight", "residual"),
            ),
            data.with_gradients(
                ca.swiglu, *(data.normal(count, width, 2)[..., i] for i in range(2)), limit=1.0, offset=1.0
            ),
        )
        for count, width in ((77, 72), (9, 17000))
    ]


def rotary(data: Data) -> Any:
    q, k, positions = data.normal(5, 7, 80), data.normal(5, 1, 80), data.ints([0, 20, 3, 21, -1])
    cos, sin = ca.rotary_table(21, 64, like=q)
    return cos, sin, data.with_gradients(ca.rotary, (q, k), cos, sin, positions=positions)


CASES = {
    "merges": Case(merges),
    "copied pages": Case(copied_pages),
    "sparse blocks": Case(sparse_blocks),
    "short tall tiles": Case(dense(133, 150, (6, 6), dropout=0.1, seed=1)),
    "rows": Case(rows),
    "rotary": Case(rotary),
    "index builders": Case(index_builders),
    "tokens": Case(tokens, processors=48),
    "float8 pages": Case(paged(16, ml_dtypes.float8_e4m3fn)),
    "eight bits": Case(eight_bits),
    "latent pages": Case(paged(16, dim=576)),
    "latent pairs": Case(latent(np.float16)),
    "latent float8": Case(latent(ml_dtypes.float8_e4m3fn)),
    "Ampere's latent pages": Case(paged(16, dim=576), arch=80),
    "invariant decode": Case(dense(2, 4200, (2, 1), invariant=True)),
    "invariant folds": Case(dense(70, 4200, (1, 1), invariant=True)),
    "misaligned": Case(dense(150, 170, skip=1, causal=True, dropout=0.1, seed=1)),
    "float32": Case(dense(150, 170, dim=64, dtype=np.float32, causal=True, trains=True)),
    "float64 decode": Case(dense(1, 700, dim=64, dtype=np.float64)),
    "Ampere's pages": Case(paged(5), arch=80),
    "Ampere's sparse": Case(sparse, arch=80),
    "Ampere's training": Case(dense(150, 170, causal=True, trains=True, invariant=True), arch=80),
    "Ampere's held values": Case(dense(150, 300, dim=96, trains=True), arch=80, processors=2),
    "Ampere's dropout": Case(dense(150, 170, dim=64, trains=True, dropout=0.1, seed=1), arch=80),
    "Turing": Case(dense(150, 170, causal=True), arch=75),
    "training": Case(dense(300, 330, causal=True, trains=True)),
    "training with split queries": Case(dense(500, 130, (2, 1), causal=True, trains=True, invariant=True)),
    "short windows": Case(short_windows),
    "short ragged": Case(short_ragged),
    "few keys": Case(dense(300, 60, (4, 2), trains=True)),
    "copied rows": Case(dense(300, 330, (4, 2), dim=122, causal=True, trains=True)),
    "rows of words": Case(dense(150, 170, dim=122)),
    "wide training": Case(dense(200, 230, (2, 1), dim=256, causal=True, trains=True), processors=2),
    "widest training": Case(dense(70, 50, (1, 1), dim=512, trains=True)),
    "ragged training": Case(ragged),
    "pages": Case(paged(16)),
    "small pages": Case(paged(5)),
    "sparse": Case(sparse),
    "weights": Case(weights),
    "bias and mask": Case(bias_and_mask),
    "functions": Case(functions),
    "Ampere's functions": Case(functions, arch=80),
    "half chunks": Case(dense(150, 300, (4, 2), dim=100, causal=True, trains=True), processors=2),
    "split keys": Case(dense(100, 1300, (2, 1), causal=True), processors=6),
    "keys read once": Case(dense(60, 1300, (2, 1), causal=True), processors=6),
    "three consumers": Case(dense(530, 200, (4, 1), dim=64)),
    "pairs of blocks": Case(dense(520, 530, (2, 1), causal=True)),
}
