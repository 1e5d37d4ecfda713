"""The groups of rows, with the peers that they are rated against and their targets.

A new group also needs a line in report/subjects.py, for the pages.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from benchmarks.harness.workload import Workload

from .accuracy import Accuracy
from .attention import ALL_TRUE, DEFAULT, Attention, HiddenTiles, Uneven
from .caches import RECAPTURED, Float8, Latent, Replay
from .eight_bits import SIXTEEN_BITS, EightBitAccuracy, Float8Products, Quantising
from .elementwise import (
    AppendKV,
    ClampedSwiGLU,
    MergeMany,
    MergePair,
    MergeSegments,
    Norm,
    Rotary,
    SwiGLU,
    SwiGLUGradient,
)
from .first_call import SUBJECTS, FirstCall
from .functions import (
    ALIBI_STEP,
    BUILT_IN,
    VARLEN,
    LearnedTable,
    Masked,
    MaskedTraining,
    Packed,
    Scored,
    ScoredTraining,
    SpelledOut,
    chunks,
    documents,
    prefixes,
    video,
)
from .host import PLAIN, Host, HostWithFunctions
from .key_mass import FORWARD, KeyMass
from .latent import BFLOAT16, FLASH_MLA, Float8Latent, PagedLatent, TopK
from .models import UNPATCHED, ModelStep
from .ordinary import DRAWN, EVERYDAY, ODD_ROWS, SHORT
from .sparse import BlockSparse, SparseBackward, SparseTraining, VerticalSlash
from .stand_ins import NATIVE, AttentionStandIn, MergeStandIn
from .training import Backward, Training, TrainingStep


class Group(NamedTuple):
    """A row's ratio is its best peer's figure over ours, so above 1 we are ahead."""

    title: str  # picks it, and so does the part before any colon
    mean_target: float | None
    worst_target: float | None
    peers: tuple[str, ...]  # those that can win; the others run only if asked for
    rows: Sequence[Workload]
    beside: tuple[str, ...] = ()  # shown, but not rated against
    arch: int | None = None  # whose kernels to use, if not the card's
    floor_target: float | None = None  # for the floor's figure over ours, on rows of 256 MiB or more

    @property
    def name(self) -> str:
        return self.title.partition(":")[0]


def square(batch: int, length: int) -> tuple[tuple[int, int], ...]:
    return ((length, length),) * batch


def decode(batch: int, keys: int, page_size: int = 16, **options: Any) -> Attention:
    return Attention(((1, keys),) * batch, page_size=page_size, **options)


def paged(lengths: tuple[tuple[int, int], ...]) -> Attention:
    return Attention(lengths, causal=True, page_size=16)


def replay(earlier: list[int], later: list[int]) -> Replay:
    before, after = (tuple((1, keys) for keys in lengths) for lengths in (earlier, later))
    return Replay(after, page_size=16, table_keys=max(earlier + later), earlier=before)


def invariant(rows: Sequence[Attention]) -> list[Attention]:
    return [replace(row, invariant=True) for row in rows]


_RAGGED = tuple((n, n) for n in (4096, 37, 1500, 512, 8000, 129, 2048, 62))

PREFILL = [
    Attention(square(16384 // length, length), 2048 // dim, 2048 // dim, dim, causal=causal)
    for dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16384)
]
SHAPES = [
    Attention(square(1, 8192), causal=True),
    Attention(square(1, 512), causal=True),
    Attention(square(64, 197), 12, 12, 64),
    Attention(_RAGGED, causal=True),
    Attention(_RAGGED, causal=True, softcap=30.0),
]
UNEVEN = [
    Uneven(square(4, 4001), 16, 16),
    Uneven(square(16, 999), 16, 16, causal=True),
    Uneven(square(4, 4096), 16, 16, causal=True, dtype=torch.float16),
]
PAGED = [paged(square(4, 4096)), paged(((2048, 16384),) * 4)]
MIXED = [paged(((2048, 8192),) + ((1, 4096),) * 64), paged(((4, 4096),) * 32)]
SERVING = [
    Float8(((2048, 16384),), causal=True, page_size=16),
    replace(paged(((2048, 16384),)), page_size=1),
    *(paged((lengths,)) for lengths in ((128, 98304), (256, 98304), (32, 32768))),
]
CHUNKS = [paged(((q, 1024 * k),)) for q in (1, 4, 16, 32, 64, 128, 256, 384, 512) for k in (1, 4, 32, 128)]
SPARSE = [BlockSparse(square(1, 32768)), Attention(square(1, 16384), window=1023)]
GENERAL = [
    *(Attention(square(4, 4096), 16, 16, *dims, causal=True) for dims in ([80], [96], [192, 128])),
    Attention(square(4, 4096), 16, 16, bias=True),
    Attention(square(4, 4096), 16, 16, mask=True),
]
NARROW = [Attention(square(4, 4096), 64, 64, 32, causal=causal) for causal in (False, True)]
WIDE = [
    Attention(square(2, 4096), 16, 16, dim, dtype=dtype)
    for dtype in (torch.float32, torch.float64)
    for dim in (64, 128)
]
TRAINING, BACKWARD = (
    [
        kind(square(4, 4096), 2048 // dim, 2048 // dim, dim, causal=causal)
        for dim in (64, 128)
        for causal in (False, True)
    ]
    for kind in (Training, Backward)
)
FA4 = [
    row
    for kind in (Attention, TrainingStep)
    for row in (
        kind(square(4, 4096), 32, 32, 64, causal=True),
        kind(square(4, 4096), 16, 16),
        kind(square(4, 4096), 8, 8, 256, causal=True),
        kind(square(1, 16384), 16, 16, causal=True),
        kind(square(16, 1024), 16, 16, causal=True),
        kind(square(2, 8192), causal=True),
        kind(_RAGGED, causal=True),
        kind(square(1, 16384), window=1023),
    )
]
SHORT_BACKWARD = [Backward(square(16, 1024), 2048 // dim, 2048 // dim, dim, causal=True) for dim in (64, 128)]
SPARSE_BACKWARD = [SparseBackward(square(1, 16384), share=share) for share in (0.06, 0.24, 0.96)]
MASKS = [
    kind(lengths, 16, 16, pattern=pattern, measures=measures)
    for lengths, pattern, measures in (
        (square(1, 16384), documents, (5000, 300, 2084, 4000, 1000, 77, 3923)),
        (square(4, 4096), prefixes, (3000, 500, 1024, 2222)),
        (square(1, 32768), video, (32, 3, 6)),
        (square(2, 8192), chunks, (1500, 200)),
    )
    for kind in (Masked, MaskedTraining)
]
MILLION = Packed(square(1, 1 << 20), 16, 16, measures=(4096,) * 256)
SCORES = [
    Scored(square(4, 4096), 16, 16, table=True),
    *(kind(square(4, 4096), 16, 16) for kind in (Scored, ScoredTraining)),
]
SPELLED_OUT = [
    SpelledOut(square(4, 4096), 16, 16, causal=True),
    SpelledOut(square(4, 4096), 32, 32, 64, causal=True),
    SpelledOut(square(1, 16384), window=1023),
    SpelledOut(square(4, 4096), 16, 16, softcap=30.0),
]
DECODE = [
    decode(2, 2048, page_size=1, kv_heads=32),
    decode(1, 1024),
    decode(1, 8192),
    decode(1, 131072),
    decode(16, 4096),
    decode(64, 4096),
    decode(64, 4096, page_size=1),
    decode(64, 4096, heads=8, kv_heads=1),
    decode(256, 1024),
    Attention(((1, 65536),) + ((1, 512),) * 63, page_size=16),
]
SWEEP = [  # each reads 256 MiB or more
    *(decode(32, 4096, heads=8 * group) for group in (3, 4, 5, 7)),
    decode(64, 4096, dim=64),
    decode(16, 4096, dim=256),
    *(decode(batch, keys) for batch, keys in ((7, 16384), (17, 8192), (67, 2048), (133, 1024))),
    decode(64, 1024),
    decode(64, 1024, table_keys=131072),
    decode(32, 16384, window=4095),
]
REPLAY = [
    replay([256] * 64, [4096] * 64),
    replay([16384] * 64, [512] * 64),
    replay([1536] * 64, [65536] + [512] * 63),
]
CACHES = [Latent(((1, 4096),) * 64, 16, 1, 576, 512, page_size=64), Float8(((1, 4096),) * 64, page_size=64)]
LATENT = [
    PagedLatent(((1, 4096),) * 128, 128),
    PagedLatent(((2, 8192),) * 64, 128),
    PagedLatent(((1, 32768),) * 4, 128),
    *(PagedLatent(((1, 4096),) * 64, heads) for heads in (64, 16)),
    TopK(((1, 2048),) * 4096, 128),
    TopK(((1, 2048),) * 128, 64),
]
FLOAT8_LATENT = [Float8Latent(((1, 4096),) * 64, heads) for heads in (64, 16)]
ALONE = [Attention(square(1, 512), causal=True), *(decode(1, keys) for keys in (1024, 8192, 131072))]
KEY_MASS = [
    KeyMass(square(4, 4096), 16, 16),
    KeyMass(square(1, 8192), causal=True),
    KeyMass(square(16, 1024), 16, 16, causal=True),
    KeyMass(square(4, 4096), 32, 32, 64, causal=True),
    KeyMass(square(4, 4096), 8, 8, 256, causal=True),
    KeyMass(((2048, 8192),) + ((1, 4096),) * 64, causal=True, page_size=16),
    KeyMass(((32, 8192),) * 8, causal=True, page_size=16),
    KeyMass(((4, 4096),) * 32, causal=True, page_size=16),
    *(KeyMass(((1, keys),) * batch, page_size=16) for batch, keys in ((64, 4096), (1, 131072), (1, 8192))),
]
ELEMENTWISE = [MergePair(2048), MergeMany(2048), Rotary(16384), SwiGLU(8192)]
COPIES = [MergeSegments(2048), SwiGLUGradient(8192), SwiGLU(8192, operands=3), AppendKV(65536)]
COPIES += [
    ClampedSwiGLU(8192, interleaved, gradient) for gradient in (False, True) for interleaved in (False, True)
]
COPIES += [
    Norm(32768, gradient=gradient, **form)
    for gradient in (False, True)
    for form in ({}, {"offset": 1.0}, {"residual": True})
]
STAND_INS = [
    AttentionStandIn(square(4, 4096), causal=True, page_size=16),
    AttentionStandIn(((1, 4096),) * 64, page_size=16),
    AttentionStandIn(((1, 4096),) * 64, page_size=16, function="flash_attn_with_kvcache"),
    AttentionStandIn(((1, 4096),) * 64, page_size=1, function="token_attn"),
    MergeStandIn(2048),
]
MODELS = [
    ModelStep(128, 197, 12, 64, 12),
    ModelStep(16, 1024, 12, 64, 12, causal=True),
    ModelStep(2, 8192, 16, 128, 4, causal=True),
]
HOST = [
    Host(kind, is_paged, changing)
    for changing in (False, True)
    for is_paged in (False, True)
    for kind in ("CuPy", "torch")
]
HOST_FUNCTIONS = [
    HostWithFunctions(kind, functions=functions)
    for functions in (("score_mod",), ("mask_mod",), ("score_mod", "mask_mod"))
    for kind in ("CuPy", "torch")
]
ACCURACY = [
    Accuracy(square(1, 4096), 8, 8, dim, causal=causal, outliers=outliers)
    for outliers in (False, True)
    for dim in (64, 128, 256)
    for causal in (False, True)
]
FLOAT8 = [
    Float8Products(square(4, 4096), 16, 16),
    Float8Products(square(1, 16384), 16, 16),
    Float8Products(square(1, 16384), causal=True),
    Float8Products(square(1, 16384), 32, 32, 64),
    Float8Products(square(1, 16384), 8, 8, 256, causal=True),
]
QUANTISING = [Quantising(square(1, 16384), 16, 16, causal=True), Quantising(square(1, 32760), 12, 12)]
EIGHT_BIT_ACCURACY = [EightBitAccuracy(square(1, 16384), 8, 8, data=data) for data in EightBitAccuracy.KINDS]
FIRST_CALL = [FirstCall(subject, cached) for cached in (False, True) for subject in SUBJECTS]

_TORCH = "cuDNN", "FA2", "efficient"
_PREFILLERS = "FA3", "FA4", "cuDNN"
_FLEX = "Flex", "Flex-FA4"
_FLASHINFER_PREFILL = "FlashInfer-fa2", "FlashInfer-fa3"
_DECODERS = (
    "cuDNN",
    "FA3-split",
    "FA3-8",
    "FA3-16",
    "FA3-32",
    "FA3-64",
    "FlashInfer-cores",
    "FlashInfer-tensor",
)

GROUPS = [
    Group("prefill", 1.00, 0.95, _PREFILLERS, PREFILL),
    Group("shapes", 1.00, 0.95, _PREFILLERS, SHAPES),
    Group("uneven", None, 0.95, ("whole-tiles",), UNEVEN),
    Group("paged", 0.97, 0.94, ("FA3", *_FLASHINFER_PREFILL), PAGED),
    Group("mixed", 1.05, 1.00, ("FA3", "FA3-split", *_FLASHINFER_PREFILL), MIXED),
    Group("serving", 0.95, 0.85, ("FA3", "FA3-split"), SERVING),
    Group("serving: chunks", None, None, ("FA3", "FA3-split"), CHUNKS),
    Group("float8", 1.00, 0.95, ("FA3",), FLOAT8),
    Group("quantising", 1.20, 1.15, (SIXTEEN_BITS,), QUANTISING),
    Group("sparse", 1.20, 1.00, (*_FLEX, "FA4"), SPARSE),
    Group("sparse: long context", None, 7.0, ("FA3",), [VerticalSlash(square(1, 131072))], beside=("index",)),
    Group("general", 1.05, 0.90, _PREFILLERS, GENERAL),
    Group("general: head dim 32", None, 0.90, ("FA3", "cuDNN"), NARROW),
    Group("general: hidden tiles", None, 3.0, (ALL_TRUE,), [HiddenTiles(square(4, 4096), 16, 16)]),
    Group("wide", 1.50, 1.30, ("efficient", "math"), WIDE),
    Group("training", 1.00, 0.92, ("cuDNN", "FA2", "FA4"), TRAINING),
    Group("fa4", 1.08, 1.00, ("FA4",), FA4),
    Group("training: mma", None, 0.90, ("FA2",), BACKWARD + SHORT_BACKWARD, arch=80),
    Group("training: deterministic", None, 1 / 1.4, (DEFAULT,), invariant(TRAINING)),
    Group("training: sparse", None, 1 / 1.4, (DEFAULT,), invariant(SPARSE_BACKWARD)),
    Group("everyday", 1.50, 1.00, _TORCH, EVERYDAY),
    Group("drawn", 1.40, 0.97, _TORCH, DRAWN),
    Group("drawn: mma", 0.95, None, ("FA2",), DRAWN, arch=80),
    Group("short", None, 0.50, ("copy",), SHORT),
    Group("odd-rows", None, 1 / 1.25, ("aligned",), ODD_ROWS),
    Group("masks", 1.10, 0.95, _FLEX, MASKS),
    Group("masks: as arrays", 0.90, 0.75, _FLEX, [replace(row, mask=True) for row in MASKS]),
    Group("masks: a million tokens", None, 1 / 1.3, (VARLEN,), [MILLION]),
    Group("scores", 1.00, 0.95, _FLEX, SCORES),
    Group("scores: learned", None, 1 / 1.6, (ALIBI_STEP,), [LearnedTable(square(4, 4096), 16, 16)]),
    Group("spelled-out", None, 0.90, (BUILT_IN,), SPELLED_OUT),
    Group("sparse-training", 1.10, None, _FLEX, [SparseTraining(square(1, 16384), 16, 16)]),
    Group("decode", 1.00, 0.95, _DECODERS, DECODE, beside=("floor",), floor_target=0.90),
    Group("decode: many short", None, 0.95, _DECODERS, [decode(4096, 64)], beside=("floor",)),
    Group("sweep", None, 0.90, ("floor",), SWEEP),
    Group("replay", None, 1 / 1.10, (RECAPTURED,), REPLAY),
    Group("caches", 0.80, 0.75, ("floor",), CACHES),
    Group("latent", 1.00, 0.92, (FLASH_MLA,), LATENT),
    Group("latent: float8", None, 1.00, (BFLOAT16,), FLOAT8_LATENT),
    Group("invariant", None, 1 / 1.15, (DEFAULT,), invariant(PREFILL)),
    Group("invariant: decode", None, 1 / 1.3, (DEFAULT,), invariant([decode(64, 4096)])),
    Group("invariant: long decode", None, 0.50, (DEFAULT,), invariant([decode(1, 32768)])),
    Group("invariant: batch 1", None, None, (DEFAULT,), invariant(ALONE)),
    Group("key-mass", None, 1 / 1.5, (FORWARD,), KEY_MASS),
    Group("elementwise", 1.02, 0.97, ("FlashInfer", "Liger"), ELEMENTWISE),
    Group("elementwise: against a copy", None, 0.85, ("copy",), COPIES),
    Group("stand-ins", None, 1 / 1.05, (NATIVE,), STAND_INS),
    Group("patch", None, 1.00, (UNPATCHED,), MODELS),
    Group("host", 1.00, 0.95, ("SDPA",), HOST),
    Group("host: functions", None, 1.00, ("limit",), HOST_FUNCTIONS, beside=(PLAIN,)),
    Group("mma", 0.95, 0.95, ("FA2",), PREFILL, arch=80),
    Group("accuracy", None, 1 / 1.3, ("FA3",), ACCURACY),
    Group("accuracy: eight bits", None, 1.00, ("FA3",), EIGHT_BIT_ACCURACY, beside=("float8",)),
    Group("first-call", None, 1.00, ("limit",), FIRST_CALL),
]


def find(group: str, text: str) -> Workload:
    """The group's first row whose name contains `text`."""
    rows = [row for g in GROUPS if group in (g.name, g.title) for row in g.rows if text in row.name]
    if not rows:
        raise LookupError(f"Group {group!r} has no row whose name contains {text!r}.")
    return rows[0]
