"""Each option through every function, alone and with all the others."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import reference
from tests.support.cases import (
    FUNCTIONS,
    MEDIUM,
    SMALL,
    Case,
    Inputs,
    check,
    every_form,
    sparse_forms,
    unpacked_forms,
)
from tests.support.sparse_lists import PATTERNS, Lists
from tests.support.storage import ALIGNED_LAYOUTS

BROADCASTS = ("bhqk", "qk", "bk", "hk", "bhq", "bqk")


def contiguous(cases):
    """Paged keys would double the kernels to compile. The test of all options together has them."""
    return [case for case in cases if case.form in ("dense", "padded", "ragged")]


@pytest.mark.parametrize("scale", [0.03, 0.4, -0.125, 0.0])
def test_scale(kernels, scale):
    """Zero and negative scales must not turn a hidden key's -inf into NaN or +inf."""
    check(kernels, *contiguous(every_form(scale=scale, causal=True)), *sparse_forms(scale=scale, causal=True))


def test_sinks(kernels):
    check(kernels, *every_form(sinks=True, causal=True, **MEDIUM), *sparse_forms(sinks=True, **MEDIUM))


def test_without_lse(kernels):
    check(kernels, *every_form(return_lse=False), *sparse_forms(return_lse=False))


def test_int64_indices(kernels):
    options = {"index_dtype": torch.int64, "window": (60, 0)}
    check(kernels, *every_form(**options), *sparse_forms(**options))


@pytest.mark.parametrize(("softcap", "scale"), [(2.0, None), (50.0, 2.0), (5.0, -0.1)])
def test_softcap_with_scores_well_above_it(kernels, softcap, scale):
    check(kernels, *contiguous(every_form(softcap=softcap, scale=scale, causal=softcap < 10, **MEDIUM)))


def test_a_softcap_far_above_the_scores_changes_little(kernels):
    check(kernels, *contiguous(every_form(softcap=1000.0, **MEDIUM)))


@pytest.mark.parametrize(("axes", "causal"), [("h", True), ("bh", False)])
def test_alibi(backend, axes, causal):
    check(backend, *contiguous(every_form(alibi_slopes=axes, causal=causal, heads=(6, 2))))


@pytest.mark.parametrize("axes", BROADCASTS)
def test_bias(backend, axes):
    check(backend, *contiguous(unpacked_forms(bias=axes, causal=len(axes) == 3, heads=(6, 2))))


def test_bias_in_the_dtype_of_q(backend):
    check(backend, *contiguous(unpacked_forms(bias="bhqk", bias_dtype=torch.bfloat16, scale=-0.1, **MEDIUM)))


@pytest.mark.parametrize("axes", BROADCASTS)
def test_mask(backend, axes):
    check(backend, *contiguous(unpacked_forms(mask=axes, causal=len(axes) == 3, heads=(6, 2))))


@pytest.mark.parametrize("name", ["bias", "mask"])
def test_bias_and_mask_may_be_transposed(backend, name):
    for case in contiguous(unpacked_forms(**{name: "bhqk"})):
        inputs = Inputs(case, backend.device)
        inputs.arguments[name] = inputs.arguments[name].mT.contiguous().mT
        inputs.judge(inputs.run(backend))


def test_all_options_together(kernels):
    options = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": "bh", "window": (120, 9), "sinks": True}
    check(kernels, *unpacked_forms(bias="bhqk", mask="bqk", **options), *sparse_forms(**options))


def test_softcap_and_alibi_over_packed_pages_and_tokens(backend):
    cases = every_form(softcap=4.0, alibi_slopes="bh", causal=True, **MEDIUM)
    check(backend, *[case for case in cases if case.form in ("paged_ragged", "tokens")])


@pytest.mark.parametrize("queries", [1, 100])
def test_slopes_and_sinks_as_lists_and_strided_halves(backend, queries):
    q, k, v = (torch.randn(2, n, 4, 64, device=backend.device).half() for n in (queries, 150, 150))
    slopes, sinks = torch.rand(4, 2, device=backend.device).half().T
    for convert in (torch.Tensor.tolist, torch.Tensor.detach, torch.Tensor.double):
        options = {"alibi_slopes": convert(slopes), "sinks": convert(sinks), "return_lse": True}
        result = backend.call(ca.attention, q, k, v, **options)
        reference.assert_attention(result, q, k, v, alibi_slopes=slopes, sinks=sinks)


@st.composite
def random_cases(draw):
    """Draws only what costs no new kernel."""
    form = draw(st.sampled_from(list(FUNCTIONS)))
    queries = st.just(1) if form == "tokens" else st.one_of(st.integers(0, 9), st.integers(0, 300))
    keys = st.one_of(st.integers(0, 200), st.integers(0, 1500))
    queries = queries if "ragged" in form else st.just(draw(queries))
    keys = st.just(draw(keys)) if form == "dense" else keys
    kv_heads, side = draw(st.integers(1, 3)), st.one_of(st.none(), st.integers(0, 260))
    lists = st.builds(Lists, st.sampled_from(PATTERNS), st.integers(0, 5), st.integers(0, 140), st.booleans())
    return Case(
        form,
        draw(st.lists(st.tuples(queries, keys), min_size=1, max_size=6)),
        heads=(kv_heads * draw(st.integers(1, 9)), kv_heads),
        page_size=draw(st.sampled_from([1, 5, 16, 32, 48, 200])),
        lists=draw(st.one_of(st.none(), lists)) if form in ("dense", "ragged") else None,
        causal=draw(st.booleans()),
        window=draw(st.one_of(st.none(), st.tuples(side, side))),
        sinks=draw(st.booleans()),
        return_lse=draw(st.booleans()),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        spare_rows=draw(st.tuples(st.integers(0, 70), st.integers(0, 200))),
        layouts=draw(st.tuples(*[st.sampled_from(ALIGNED_LAYOUTS)] * 4)),
    )


@pytest.mark.parametrize("size", [SMALL, MEDIUM], ids=["64", "128"])
def test_random_cases(kernels, size):
    # Shrinking would take minutes, and the report describes the case in full.
    @settings(max_examples=60, phases=[Phase.generate])
    @given(random_cases())
    def run(case):
        check(kernels, replace(case, **size))

    run()
