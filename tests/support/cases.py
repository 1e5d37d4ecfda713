"""Describes an attention call in a few numbers, then builds it, runs it and judges it.

Every case is hostile in the same ways: half the rows have peaked scores and half flat ones, tables are
shuffled, whatever no query can see is NaN or a wild index, and `out` lies inside a guard zone.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import pytest
import torch

import cupyattn as ca

from . import functions, reference
from .sparse_lists import Lists, count_listings, draw_lists
from .storage import GUARD, place, store_packed, store_padded, store_paged

GPU_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT8 = torch.float8_e4m3fn
# Each dtype, padded head dim, key source and score option is a kernel to compile, so tests share these.
SMALL = {"dtype": torch.float16, "dim": 64}
MEDIUM = {"dtype": torch.bfloat16, "dim": 128}
LARGE = {"dtype": torch.float16, "dim": 256}
LATENT = {"dtype": torch.bfloat16, "dim": 576, "value_dim": 512, "latent": True, "causal": True}
each_size = pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE], ids=["64", "128", "256"])

FUNCTIONS = {
    "dense": ca.attention,
    "padded": ca.attention,
    "ragged": ca.varlen_attention,
    "paged": ca.paged_attention,
    "paged_ragged": ca.paged_attention,
    "tokens": ca.token_attention,
}
HOST_PRODUCTS = 3e7  # the most work in one case on NumPy


@dataclass(frozen=True)
class Case:
    form: str  # one of FUNCTIONS
    lengths: list  # (queries, keys) for each sequence
    heads: tuple = (4, 2)
    dtype: torch.dtype = torch.float16
    dim: int = 64
    value_dim: int | None = None
    latent: bool = False  # V is a view of K's first features
    float8: str | None = None  # the cache's scales: "none", "number", or the axes of arrays, "h" or "bh"
    float8_q: bool = False  # with such scales too; `dtype` is then the result's
    precision: str | None = None
    page_size: int = 16
    lists: Lists | None = None  # makes a dense or ragged case sparse
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: str | None = None  # the axes along which it varies, out of "bh"
    bias: str | None = None  # likewise, out of "bhqk"
    bias_dtype: torch.dtype = torch.float32
    mask: str | None = None  # likewise
    score_mod: Callable | None = None  # as in functions.py
    mask_mod: Callable | None = None
    causal: bool = False
    window: tuple | None = None
    sinks: bool = False
    dropout: float = 0.0
    invariant: bool = False
    return_lse: bool = True
    index_dtype: torch.dtype = torch.int32
    spare_rows: tuple = (0, 3)  # before and after packed sequences
    layouts: tuple = ("plain",) * 4  # of q, k, v and out, as in `place`
    poison: bool = True
    seed: int = 0

    def __repr__(self):
        changed = [f.name for f in fields(self)[2:] if getattr(self, f.name) != f.default]
        lengths = f"{self.lengths[:8]}" + f" and {len(self.lengths) - 8} more" * (len(self.lengths) > 8)
        return f"Case({', '.join([repr(self.form), lengths, *[f'{n}={getattr(self, n)}' for n in changed]])})"

    def shrunk(self):
        """Small enough for NumPy."""
        lengths = self.lengths[:40]
        while sum((m + 4) * n for m, n in lengths) * self.heads[0] * self.dim > HOST_PRODUCTS:
            lengths = [((m + 1) // 2, (n + 1) // 2) for m, n in lengths]
        return replace(self, lengths=lengths)


class Inputs:
    """A case's `arguments` as tensors, which a test may alter, and the means to judge its result."""

    def __init__(self, case, device):
        torch.manual_seed(case.seed)
        self.case, self.device = case, device
        self.function = ca.sparse_attention if case.lists else FUNCTIONS[case.form]
        self.q_lens, self.kv_lens = ([pair[side] for pair in case.lengths] for side in (0, 1))
        self.spare_rows = case.spare_rows if "ragged" in case.form else (0, 0)
        self.q_offsets = list(itertools.accumulate(self.q_lens, initial=self.spare_rows[0]))
        heads, kv_heads = case.heads
        sharpness = torch.where(torch.rand(sum(self.q_lens), heads, 1, device=device) < 0.5, 0.3, 3.0)
        self.q = (self._normal(sum(self.q_lens), heads, case.dim) * sharpness).to(case.dtype)
        self.k = self._normal(sum(self.kv_lens), kv_heads, case.dim).to(case.dtype)
        self.v = self._normal(sum(self.kv_lens), kv_heads, case.value_dim or case.dim).to(case.dtype)
        if case.latent:
            self.v = self.k[..., : self.v.shape[-1]]
        self.options = {name: getattr(case, name) for name in ("scale", "softcap", "causal", "window")}
        self.options["sinks"] = 3 * self._normal(heads) + 2 if case.sinks else None
        self.per_sequence = [{} for _ in case.lengths]  # more options for the reference
        self.arguments = {**self.options, "return_lse": case.return_lse, "invariant": case.invariant}
        self.arguments["precision"] = case.precision
        self.stored = {"q": self.q, "k": self.k, "v": self.v} | (self._add_scales() if case.float8 else {})
        if case.dropout:
            self._add_dropout()
        if case.lists:
            self._add_lists()
        self._add_qkv()
        self._add_score_arrays()
        self._add_functions()

    def _normal(self, *shape):
        return torch.randn(
            shape, device=self.device, dtype=torch.promote_types(self.case.dtype, torch.float32)
        )

    def _add_scales(self):
        """What a float8 cache holds, still in float32. The inputs become what that stands for, unrounded."""
        case, stored = self.case, {}
        for name, size in [("k", 0.05), ("v", 0.02)] + [("q", 0.1)] * case.float8_q:
            shape = {"h": case.heads[1:], "bh": (len(case.lengths), case.heads[1])}.get(case.float8, ())
            scale = size * (1 + torch.rand(shape, device=self.device))
            if case.float8 == "none":
                scale = torch.ones_like(scale)
            else:
                self.arguments[f"{name}_scale"] = scale if shape else scale.item()
            counts = torch.tensor(self.q_lens if name == "q" else self.kv_lens, device=self.device)
            by_key = scale.expand(len(counts), case.heads[1]).repeat_interleave(counts, dim=0)[..., None]
            by_key = by_key.repeat_interleave(getattr(self, name).shape[1] // case.heads[1], dim=1)
            stored[name] = (getattr(self, name).float() / by_key).to(FLOAT8).float()
            if case.latent and name == "v":
                stored["v"] = stored["k"][..., : stored["v"].shape[-1]]
            setattr(self, name, stored[name].double() * by_key)
        return stored

    def _add_dropout(self):
        case = self.case
        seed = 2**63 + 12345 * case.seed + 1
        self.arguments.update(dropout=case.dropout, seed=seed)
        for b, options in enumerate(self.per_sequence):
            kept = reference.dropout_pattern(seed, case.dropout, b, case.heads[0], *case.lengths[b])
            options.update(dropout=case.dropout, kept=kept.to(self.device))

    def _add_lists(self):
        index = draw_lists(self.case.lists, self.case.lengths, self.case.heads[0])
        self.arguments["index"] = ca.SparseIndex(*[x.to(self.device, self.case.index_dtype) for x in index])
        for b, options in enumerate(self.per_sequence):
            options["listings"] = count_listings(
                [x[b] for x in self.arguments["index"]], *self.case.lengths[b]
            )

    def _add_qkv(self):
        case = self.case
        first_seen = [self._first_seen(*pair) if case.poison else 0 for pair in case.lengths]
        filler = math.nan if case.poison else 0.0
        (q, k, v), indices = self.stored.values(), {}
        k, v = (x.masked_fill(self._unseen(first_seen), filler) if case.poison else x for x in (k, v))
        if "ragged" in case.form:
            q, indices["q_offsets"] = store_packed(q, self.q_lens, case.spare_rows, filler)
        elif case.form != "tokens":
            q = q.unflatten(0, (len(case.lengths), self.q_lens[0]))
        if case.form == "ragged":
            (k, _), (v, indices["kv_offsets"]) = (
                store_packed(x, self.kv_lens, case.spare_rows, filler) for x in (k, v)
            )
        elif case.form in ("dense", "padded"):
            k, v = (store_padded(x, self.kv_lens, 3 * (case.form == "padded"), filler) for x in (k, v))
        elif case.form == "tokens":
            k, v, indices["token_table"] = store_paged(k, v, self.kv_lens, first_seen, 1, filler)
            k, v = k[:, 0], v[:, 0]
        else:
            k, v, indices["page_table"] = store_paged(k, v, self.kv_lens, first_seen, case.page_size, filler)
        if case.form not in ("dense", "ragged"):
            indices["kv_lens"] = torch.tensor(self.kv_lens)
        self.arguments.update({name: x.to(self.device, case.index_dtype) for name, x in indices.items()})
        self.capacity = k.shape[1] * (indices["page_table"].shape[1] if "paged" in case.form else 1)

        names = ("q", "k_cache", "v_cache") if "paged" in case.form else "qkv"
        for name, tensor, layout in zip(names, (q, k, v), case.layouts, strict=False):
            view, buffer = place(tensor, layout, filler)
            if case.float8_q if name == "q" else case.float8:
                view = buffer.to(FLOAT8).as_strided(view.shape, view.stride(), view.storage_offset())
            self.arguments[name] = view
        if case.latent:
            self.arguments[names[2]] = self.arguments[names[1]][..., : v.shape[-1]]
        out = q.new_full((*q.shape[:-1], v.shape[-1]), GUARD, dtype=case.dtype)
        self.arguments["out"], self.guard_zone = place(out, case.layouts[3], GUARD)

    def _first_seen(self, q_len, kv_len):
        left = (self.case.window or (None, None))[0]
        return kv_len if q_len == 0 else 0 if left is None else max(kv_len - q_len - left, 0)

    def _unseen(self, first_seen):
        """Which packed keys (keys, kv_heads, 1) no query can see."""
        if not self.case.lists:
            unseen = [torch.arange(n) < first for n, first in zip(self.kv_lens, first_seen, strict=True)]
            return torch.cat(unseen)[:, None, None].to(self.device)
        unseen = []
        for (m, n), options in zip(self.case.lengths, self.per_sequence, strict=True):
            ahead = torch.arange(n, device=self.device) - torch.arange(n - m, n, device=self.device)[:, None]
            seen = (options["listings"] > 0) & reference.in_window(ahead, self.case.causal, self.case.window)
            unseen.append(~seen.any(dim=1).unflatten(0, (self.case.heads[1], -1)).any(dim=1).T)
        return torch.cat(unseen)[..., None]

    def _add_score_arrays(self):
        case, count = self.case, len(self.case.lengths)
        sizes = {"b": count, "h": case.heads[0], "q": self.q_lens[0], "k": self.capacity}

        def uniform(axes):
            return torch.rand([n if axis in axes else 1 for axis, n in sizes.items()], device=self.device)

        if case.alibi_slopes:
            slopes = 2 ** (-1 - 7 * uniform(case.alibi_slopes)[..., 0, 0])
            self.arguments["alibi_slopes"] = slopes if "b" in case.alibi_slopes else slopes[0]
            for options, row in zip(self.per_sequence, slopes.expand(count, -1), strict=True):
                options["alibi_slopes"] = row
        if case.bias:
            bias = (6 * uniform(case.bias) - 3).masked_fill(uniform(case.bias) < 0.1, -math.inf)
            self.arguments["bias"] = bias.to(case.bias_dtype)
            for b, n in enumerate(self.kv_lens if case.poison and {"b", "k"} <= set(case.bias) else ()):
                self.arguments["bias"][b, ..., n:] = math.nan
        if case.mask:
            # Whole rows and long runs of keys are hidden too, as a kernel may skip those.
            runs = (
                torch.arange(self.capacity, device=self.device) // 200 % 3 != 1 if "k" in case.mask else True
            )
            self.arguments["mask"] = (
                (uniform(case.mask) < 0.7) & (uniform(set(case.mask) - {"k"}) < 0.95) & runs
            )
        for name in {"bias", "mask"} & set(self.arguments):
            for options, array, n in zip(
                self.per_sequence, self.arguments[name].expand(*sizes.values()), self.kv_lens, strict=True
            ):
                options[name] = array[..., :n]

    def _add_functions(self):
        case = self.case
        sizes = len(case.lengths), case.heads[0], max(1, *self.q_lens, *self.kv_lens), self.device
        for name in ("score_mod", "mask_mod"):
            if function := getattr(case, name):
                bound = functions.bind(function, *sizes, torch.promote_types(case.dtype, torch.float32))
                self.arguments[name] = self.options[name] = bound
                for b, options in enumerate(self.per_sequence):
                    options["first_sequence"] = b

    def convert_indices(self, convert):
        for name in {"q_offsets", "kv_offsets", "kv_lens", "page_table", "token_table"} & set(self.arguments):
            self.arguments[name] = convert(self.arguments[name])
        if self.case.lists:
            self.arguments["index"] = ca.SparseIndex(*map(convert, self.arguments["index"]))

    def converted(self, kind):
        """The arguments as arrays of one kind, over the same memory."""
        arrays = {name: kind(value) for name, value in self.arguments.items()}
        if self.case.lists:
            arrays["index"] = ca.SparseIndex(*map(kind, arrays["index"]))
        return arrays

    def run(self, kind):
        return kind.call(self.function, **self.arguments)

    def expected(self, dtype):
        """The reference's `out` and `lse`, with all sequences' rows packed."""
        sequences = zip(
            self.q.split(self.q_lens), self.k.split(self.kv_lens), self.v.split(self.kv_lens), strict=True
        )
        states = [
            reference.attention(*qkv, **self.options, **options, dtype=dtype)
            for qkv, options in zip(sequences, self.per_sequence, strict=True)
        ]
        out, lse = (torch.cat(parts) for parts in zip(*states, strict=True))
        return tuple(
            store_packed(x, self.q_lens, self.spare_rows, empty)[0]
            for x, empty in ((out, 0), (lse, -math.inf))
        )

    def rows_of(self, *sequences):
        """A mask (rows, heads) for `judge`."""
        rows = torch.zeros(self.q_offsets[-1] + self.spare_rows[1], self.case.heads[0], dtype=torch.bool)
        for b in sequences:
            rows[self.q_offsets[b] : self.q_offsets[b + 1]] = True
        return rows.to(self.device)

    def judge(self, result, spoilt=None):
        """The result is accurate, except that the `spoilt` rows are NaN throughout."""
        case = self.case
        out, lse = result if case.return_lse else (result, None)
        assert out.dtype == case.dtype and out.shape == (*self.arguments["q"].shape[:-1], self.v.shape[-1])
        exact, exact_lse = self.expected(torch.float64)
        where = {"axes": ("row", "head", "dim"), "locate": self._locate}

        def mended(actual, expected, what):
            actual = actual.reshape(expected.shape)
            if spoilt is None:
                return actual
            rows = (spoilt if actual.ndim == 2 else spoilt[..., None]).expand(actual.shape)
            reference.assert_close(actual.isnan().double(), rows.double(), 0.0, f"isnan({what})", **where)
            return torch.where(rows, expected.to(actual.dtype), actual)

        if case.float8_q or case.precision:
            self._judge_eight_bits(mended(out, exact, "out"), exact, where)
        else:
            reference.assert_accurate(mended(out, exact, "out"), exact, self.expected(case.dtype)[0], **where)
        nothing_visible = (exact_lse == -math.inf)[..., None]
        assert not (mended(out, exact, "out").ne(0) & nothing_visible).any(), "a row with no key is not 0"
        if lse is not None:
            assert lse.dtype == torch.promote_types(case.dtype, torch.float32) and lse.shape == out.shape[:-1]
            # Far tighter than half-precision torch, so that one key too many or too few shows.
            allowed = (10 + exact_lse.abs()) * (1e-13 if case.dtype == torch.float64 else 1e-5)
            if case.softcap and self.device != "cpu":
                allowed += case.softcap * 2**-10  # the GPU's tanh has 11 bits
            if case.float8_q or case.precision:
                allowed = 0.07 if case.float8_q else 0.25
            reference.assert_close(mended(lse, exact_lse, "lse"), exact_lse, allowed, "lse", **where)

    def _judge_eight_bits(self, out, exact, where):
        """Each sequence is within the documented bound, and no single row is far outside it."""
        reference.assert_close(out, exact, 0.25 * exact.abs().amax(dim=-1, keepdim=True) + 0.02, **where)
        for b, rows in enumerate(map(slice, self.q_offsets, self.q_offsets[1:])):
            error = reference.relative_rms(out[rows], exact[rows])
            assert error <= (0.035 if self.case.float8_q else 0.05), f"sequence {b} has the error {error}"

    def assert_guard_intact(self):
        """Erases the output."""
        self.arguments["out"].fill_(GUARD)
        stray = (self.guard_zone != GUARD).nonzero().flatten() - self.arguments["out"].storage_offset()
        assert not len(stray), f"wrote outside out, at the element offsets {reference.runs(stray.tolist())}"

    def _locate(self, wrong):
        rows = wrong.flatten(1).any(dim=1)
        found = [
            f"sequence {b} ({m} x {n}), rows {reference.runs(hits.tolist(), 4)}"
            for b, ((m, n), first) in enumerate(zip(self.case.lengths, self.q_offsets, strict=False))
            if len(hits := rows[first : first + m].nonzero().flatten())
        ]
        return f"in {len(found)} of {len(self.case.lengths)} sequences: " + "; ".join(found[:6])


def examine_result(kind, inputs):
    inputs.judge(inputs.run(kind))
    inputs.assert_guard_intact()


def failure(kind, case, examine=examine_result):
    """What is wrong with a case's result, or None."""
    inputs = Inputs(case, kind.device)
    try:
        examine(kind, inputs)
    except AssertionError as error:
        return str(error)
    except Exception as error:
        raise RuntimeError(f"{case} raised {error!r}") from error
    return None


def check(kind, *cases, examine=examine_result):
    """Runs every case before it fails, since which of them pass is the best clue."""
    cases = [case if kind.on_gpu else case.shrunk() for case in cases]
    failures = {i: text for i, case in enumerate(cases) if (text := failure(kind, case, examine))}
    lines = [f"{len(failures)} of {len(cases)} cases fail: numbers {reference.runs(list(failures))}"]
    for i in list(failures)[:3]:
        clean = "fails" if failure(kind, replace(cases[i], poison=False), examine) else "PASSES"
        lines.append(f"{i}: {cases[i]}, which {clean} with zeros in unused memory\n  {failures[i]}")
    lines += [f"{i}: {cases[i]}: {failures[i].splitlines()[0]}" for i in list(failures)[3:10]]
    if failures:
        pytest.fail("\n".join(lines), pytrace=False)


def draw_lengths(count, queries, keys):
    """`count` pairs, each drawn from the two sequences."""
    generator = torch.Generator().manual_seed(count)
    picks = torch.randint(1 << 30, (count, 2), generator=generator).tolist()
    return [(queries[i % len(queries)], keys[j % len(keys)]) for i, j in picks]


def every_form(**settings):
    """A prefill and a decode through each function but the sparse one."""
    mixed = [(1, 700), (200, 333), (0, 20), (3, 0), (130, 70), (5, 129)]
    return [
        *unpacked_forms(**settings),
        Case("ragged", mixed, **settings),
        Case("paged_ragged", mixed, **settings),
        Case("tokens", [(1, 300), (1, 1), (1, 0), (1, 77)], **settings),
    ]


def unpacked_forms(**settings):
    """The part of `every_form` that takes a bias and a mask."""
    cases = [Case("dense", [(200, 270)] * 2, **settings), Case("dense", [(1, 700)] * 2, **settings)]
    for form, queries in itertools.product(("padded", "paged"), (150, 3)):
        cases.append(Case(form, [(queries, keys) for keys in (450, 0, 101)], **settings))
    return cases


def sparse_forms(**settings):
    return [
        Case("dense", [(200, 450)] * 2, lists=Lists(), **settings),
        Case("ragged", [(130, 300), (1, 200), (0, 9), (70, 40)], lists=Lists(), **settings),
    ]
