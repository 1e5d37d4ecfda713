"""Indices out of range: an IndexError wherever the host sees them, and NaN for those rows on the GPU."""

import math
import re

import pytest
import torch

import cupyattn as ca
from tests.support.cases import Case, Inputs
from tests.support.kinds import KINDS
from tests.support.probes import assert_rows, each_query_count, ints, ramp, zeros
from tests.support.sparse_lists import Lists
from tests.support.storage import GUARD, WILD

each_kernel = pytest.mark.parametrize("queries", [2, 200], ids=["decode", "prefill"])
KEYS = (300, 2500, 70, 410)


def bad_values(valid, too_high):
    """With their dtypes. The last two are `valid` again if cut to 32 bits."""
    narrow = [(torch.int32, value) for value in (-1, too_high, WILD, -(2**31))]
    return narrow + [(torch.int64, value) for value in (2**32 + valid, valid - 2**32)]


def assert_caught(kind, inputs, name, at, value, spoilt):
    """Set one entry of the argument `name`, and see that exactly the rows `spoilt` suffer."""
    field = name.removeprefix("index.")
    array = inputs.arguments[name] if field == name else getattr(inputs.arguments["index"], field)
    array[at] = value
    message = re.escape(f"{name}{list(at)} is {value},")
    with ca.checked(), pytest.raises(IndexError, match=message):
        inputs.run(kind)
    if kind.on_gpu:
        try:
            inputs.judge(inputs.run(kind), spoilt)
        except AssertionError as error:
            raise AssertionError(f"with {name}{list(at)} = {value} in {inputs.case}:\n{error}") from None
        inputs.assert_guard_intact()
    else:
        with pytest.raises(IndexError, match=message):
            inputs.run(kind)
        assert (inputs.guard_zone == GUARD).all()


def build(kind, form, queries, dtype=torch.int32, **settings):
    lengths = [(1 if form == "tokens" else queries, KEYS[2] if form == "dense" else n) for n in KEYS]
    # With fewer heads a prefill would have so few tiles that the decode kernel took it.
    settings = {"heads": (8, 2), "causal": True, "spare_rows": (0, 0), "index_dtype": dtype, **settings}
    return Inputs(Case(form, lengths, **settings), kind.device)


@each_query_count
@pytest.mark.parametrize("page", [-1, 4, WILD])
def test_a_bad_page_matters_only_if_it_is_used(kernels, queries, page):
    cache = ramp(32).reshape(2, 16, 1, 64).repeat(2, 1, 1, 1)

    def attend(*lengths):
        table, q = ints([[0, 1], [2, page]]), zeros(2, queries, 1)
        return kernels.call(ca.paged_attention, q, cache, cache, table, ints(lengths), return_lse=True)

    assert_rows(attend(20, 16), [9.5, 7.5], [20, 16])
    if kernels.on_gpu:
        out, lse = attend(20, 20)
        assert_rows((out[0], lse[0]), [9.5], [20])
        assert out[1].isnan().all() and lse[1].isnan().all()
    else:
        with pytest.raises(IndexError, match=r"page_table\[1, 1\]"):
            attend(20, 20)


@each_kernel
@pytest.mark.parametrize(
    ("form", "page_size"), [("paged", 16), ("paged", 5), ("paged_ragged", 64), ("tokens", 1)]
)
def test_pages(kernels, queries, form, page_size):
    """Even rows that the causal mask keeps from the page are spoilt, and so are those of other splits."""
    name, cache = ("token_table", "k") if form == "tokens" else ("page_table", "k_cache")
    last = (KEYS[1] - 1) // page_size
    pages = len(build(kernels, form, queries, page_size=page_size).arguments[cache])
    for entry, (dtype, value) in zip((0, last, last // 2) * 2, bad_values(1, pages), strict=True):
        inputs = build(kernels, form, queries, dtype, page_size=page_size, sinks=value < 0)
        assert_caught(kernels, inputs, name, (1, entry), value, inputs.rows_of(1))


@pytest.mark.gpu
@pytest.mark.parametrize("entry", [0, 135, 280, 399])
def test_a_page_in_any_chunk_of_an_invariant_decode(entry):
    inputs = Inputs(Case("paged", [(2, 6400), (2, 4200)], invariant=True, causal=True), "cuda")
    assert_caught(KINDS["cupy"], inputs, "page_table", (0, entry), WILD, inputs.rows_of(0))


@each_kernel
def test_the_oldest_page_in_any_window(kernels, queries):
    inputs = build(kernels, "paged", queries, window=(500, 0))
    oldest = (KEYS[1] - queries - 500) // 16
    assert_caught(kernels, inputs, "page_table", (1, oldest), -1, inputs.rows_of(1))


@each_kernel
@pytest.mark.parametrize("form", ["padded", "paged", "paged_ragged", "tokens"])
def test_lengths(kernels, queries, form):
    sample = build(kernels, form, queries)
    capacity = sample.arguments["token_table"].shape[1] if form == "tokens" else sample.capacity
    for b, (dtype, value) in zip((0, 1, 2, 3, 2, 0), bad_values(50, capacity + 1), strict=True):
        inputs = build(kernels, form, queries, dtype, sinks=value < 0)
        assert_caught(kernels, inputs, "kv_lens", (b,), value, inputs.rows_of(b))


@each_kernel
@pytest.mark.parametrize(
    ("name", "form", "lists"),
    [
        ("q_offsets", "ragged", None),
        ("q_offsets", "paged_ragged", None),
        ("q_offsets", "ragged", Lists()),
        ("kv_offsets", "ragged", None),
        ("kv_offsets", "ragged", Lists()),
    ],
    ids=["q", "q_paged", "q_sparse", "kv", "kv_sparse"],
)
def test_offsets(kernels, queries, name, form, lists):
    """An offset ends one sequence and starts the next, and spoils both."""
    offsets = build(kernels, form, queries, lists=lists).arguments[name].tolist()
    changes = [(2, dtype, value) for dtype, value in bad_values(offsets[2], offsets[-1] + 1)]
    changes += [(0, torch.int32, -1), (4, torch.int32, offsets[4] + 1), (4, torch.int32, offsets[3] - 1)]
    if name == "q_offsets":
        changes.append((2, torch.int32, offsets[1] - 1))
    for i, dtype, value in changes:
        inputs = build(kernels, form, queries, dtype, lists=lists)
        spoilt = inputs.rows_of(*[b for b in (i - 1, i) if 0 <= b < len(KEYS)])
        assert_caught(kernels, inputs, name, (i,), value, spoilt)


@pytest.mark.parametrize("pattern", ["different", "same"])
@pytest.mark.parametrize("field", ca.SparseIndex._fields)
def test_sparse_lists(kernels, field, pattern):
    """Only the list's own 64 rows of its own head, not the others in their tile."""
    lists = Lists(pattern, full=True)
    capacity = lists.blocks if "block" in field else lists.columns
    values = bad_values(1, capacity + 1 if "count" in field else KEYS[2])
    for i, (dtype, value) in enumerate(values):
        inputs = build(kernels, "dense" if i % 2 else "ragged", 200, dtype, lists=lists, causal=i < 3)
        group, entry = (i + 1) % 4, () if "count" in field else ((capacity - 1) * (i % 3) // 2,)
        spoilt = inputs.rows_of()
        spoilt[400:600][64 * group : 64 * group + 64, 1] = True
        assert_caught(kernels, inputs, f"index.{field}", (2, 1, group, *entry), value, spoilt)


def test_a_packed_sequence_with_more_rows_than_lists(kernels):
    inputs = Inputs(Case("ragged", [(60, 90), (200, 200), (128, 300)], lists=Lists()), kernels.device)
    whole = inputs.run(kernels)[0].clone()
    inputs.judge(inputs.run(kernels))
    inputs.convert_indices(lambda x: x[:, :, :2] if x.ndim > 1 else x)
    with ca.checked(), pytest.raises(ValueError, match=r"index\.block_count has lists for 2 x 64"):
        inputs.run(kernels)
    if kernels.on_gpu:
        out, lse = inputs.run(kernels)
        assert out[188:260].isnan().all() and lse[188:260].isnan().all()
        assert torch.equal(out[:60], whole[:60]) and torch.equal(out[260:], whole[260:])


def test_checked_calls_give_the_same_results(kernels):
    for form, lists in (("paged_ragged", None), ("tokens", None), ("ragged", Lists())):
        inputs = build(kernels, form, 100, lists=lists, window=(50, 0))
        with ca.checked():
            inputs.judge(inputs.run(kernels))


def test_lists_are_checked_without_being_asked(backend):
    q, cache = zeros(1, 1, 1), zeros(4, 16, 1)
    with pytest.raises(IndexError, match=r"page_table\[0, 1\] is 4, but must be from 0 to 3"):
        backend.call(ca.paged_attention, q, cache, cache, [[0, 4]], [17])
    with pytest.raises(IndexError, match=r"kv_lens\[0\] is 33, but must be from 0 to 32"):
        backend.call(ca.paged_attention, q, cache, cache, ints([[0, 1]]), [33])
    with pytest.raises(IndexError, match=r"q_offsets\[2\] is 3, .* offsets never fall"):
        backend.call(ca.varlen_attention, cache[0], cache[0], cache[0], [0, 5, 3])


@each_kernel
def test_nan_in_one_sequence_stays_there(kernels, queries):
    """Packed neighbours share tiles of memory, but not their contents."""
    inputs = build(kernels, "ragged", queries)
    first, end = inputs.arguments["kv_offsets"][1:3].tolist()
    inputs.arguments["k"][first:end] = inputs.arguments["v"][first:end] = math.nan
    inputs.judge(inputs.run(kernels), inputs.rows_of(1))
