"""Float8 queries, and precision="8bit"."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from cupyattn.cuda.attention import prefill_sm90, quantise
from cupyattn.runtime import dispatch
from tests.support import functions, reference
from tests.support.cases import FLOAT8, MEDIUM, Case, Inputs, check, every_form
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.kinds import KINDS
from tests.support.samples import assert_same_bits
from tests.support.storage import WILD

from .test_kernels import dense, entries

QUANTISING = ["sample_channels", "quantise_rows", "quantise_values", "prefill_sm90"]
FORMS = {"float8": {"float8": "bh", "float8_q": True}, "8bit": {"precision": "8bit"}}
BOUNDS = {"float8": 0.035, "8bit": 0.05}
RAGGED = [(1, 700), (200, 333), (0, 20), (3, 0), (130, 70), (500, 600)]
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(prefill_sm90, "RUN_KEYS", (128, 384))
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


def eight(**options):
    return dense(dtype="float8_e4m3fn", **options)


def test_only_hoppers_prefill_takes_float8_queries_as_they_are():
    assert entries(eight()) == ["prefill_sm90"]
    assert entries(eight(queries=1)) == ["widen_rows", "decode"]
    for options in ({"arch": 89}, {"dim": 72}, {"dim": 512}, {"invariant": True}):
        assert entries(eight(**options)) == ["widen_rows", "prefill_sm80"]


def test_calls_quantise_only_where_that_pays(monkeypatch, quantising_pays):
    monkeypatch.setattr(quantise, "_pays", quantising_pays)
    long = {"queries": 16384, "keys": 16384, "precision": "8bit"}
    assert entries(dense(**long)) == entries(dense(**long, causal=True)) == QUANTISING
    for change in [
        *({"queries": 64}, {"keys": 512}, {"window": (500, 0)}, {"dim": 32}, {"arch": 80}, {"softcap": 9.0}),
        *({"dtype": "float32"}, {"invariant": True}, {"mask": fake((16384,), "bool")}, {"precision": None}),
    ]:
        assert "quantise_rows" not in entries(dense(**long | change)), change


def test_the_scratch_is_no_larger_than_the_inputs(monkeypatch, quantising_pays):
    monkeypatch.setattr(quantise, "_pays", quantising_pays)
    lengths, dims, quantised = (
        st.integers(2, 70).map(lambda n: 999 * n),
        st.sampled_from([40, 88, 128, 136, 200, 256]),
        [],
    )

    @settings(max_examples=60)
    @given(lengths, lengths, st.integers(1, 4), st.integers(1, 4), dims, dims, st.integers(1, 5))
    def run(queries, keys, group, kv_heads, dim, value_dim, count):
        arrays = (
            fake((queries, group * kv_heads, dim)),
            *(fake((keys, kv_heads, n)) for n in (dim, value_dim)),
        )
        program = plan(ca.varlen_attention, *arrays, *[fake((count + 1,), "int32")] * 2, precision="8bit")
        if "quantise_rows" in entries(program):
            quantised.append(program)
            assert entries(program) == QUANTISING and program.scratch_bytes <= sum(x.nbytes for x in arrays)

    run()
    assert len(quantised) > 10


def test_the_kernels_compile():
    """The few spills are between work tiles."""
    for program in (eight(), dense(precision="8bit")):
        assert_compiles(program, spills_allowed=True)
    assert_compiles(plan(ca.attention, *[fake((9, 1, 128), "float8_e4m3fn")] * 3, arch=75))


@pytest.mark.parametrize("scales", ["none", "number", "h", "bh"])
def test_float8_in_every_function(backend, scales):
    check(backend, *every_form(float8=scales, float8_q=True, causal=True, sinks=True, **MEDIUM))


@pytest.mark.parametrize("dim", [64, 80, 256])
def test_float8_head_dims_and_small_pages(backend, dim):
    case = Case("paged", [(300, 900), (300, 0), (300, 401)], dim=dim, window=(450, 9), **FORMS["float8"])
    check(backend, case, replace(case, page_size=3))


def test_float8_with_every_option(backend):
    options = {"softcap": 4.0, "bias": "bhqk", "sinks": True, "dropout": 0.25, "causal": True}
    mods = {"score_mod": functions.relative, "mask_mod": functions.same_document}
    check(backend, Case("padded", [(150, 900), (150, 600)], **options, **mods, **FORMS["float8"]))


def test_float8_in_any_layout(backend):
    layouts = "shifted", "plain", "plain", "plain"
    check(backend, Case("dense", [(200, 270)] * 2, layouts=layouts, **FORMS["float8"], **MEDIUM))


def test_an_array_of_scales_may_hold_zero_or_less(backend):
    q, k, v = torch.randn(3, 300, 2, 128, device=backend.device).to(FLOAT8)
    scales = torch.tensor([-1.0, 0.0], device=backend.device)
    out = backend.call(ca.attention, q, k, v, q_scale=scales, causal=True)
    exact = reference.attention(q.double() * scales[:, None], k.double(), v.double(), causal=True)[0]
    assert out.dtype == torch.bfloat16 and reference.relative_rms(out, exact) <= BOUNDS["float8"]


@each_form
@pytest.mark.usefixtures("short_runs")
def test_padding_and_several_runs(backend, form):
    """Unused memory is NaN, and so must reach no centre and no scale."""
    options = {**FORMS[form], **MEDIUM, "sinks": True}
    padded = [(300, 900), (300, 0), (300, 801)]
    check(
        backend,
        Case("ragged", RAGGED, causal=True, **options),
        Case("padded", padded, **options),
        Case("padded", padded, window=(300, 5), **options),
        Case(
            "padded", [(2100, 2900), (2100, 70)], heads=(8, 2), causal=True, **options
        ),  # in pairs of blocks
    )


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.usefixtures("short_runs", "small_card")
def test_three_consumers(form, dim):
    options = {**FORMS[form], **MEDIUM, "dim": dim, "heads": (8, 1)}
    check(
        KINDS["cupy"],
        Case("ragged", [(700, 700), (0, 20), (330, 401), (3, 0)], causal=True, **options),
        Case("padded", [(300, 900), (300, 97)], window=(300, 5), **options),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (80, 80), (192, 128), (256, 256)])
def test_quantised_head_dims(dim, value_dim):
    check(KINDS["cupy"], Case("ragged", RAGGED, dim=dim, value_dim=value_dim, causal=True, precision="8bit"))


@pytest.mark.gpu
@each_form
def test_a_bad_length_spoils_its_sequence_alone(form):
    inputs = Inputs(Case("padded", [(300, 900)] * 3, **FORMS[form], **MEDIUM), "cuda")
    inputs.arguments["kv_lens"][1] = WILD
    inputs.judge(inputs.run(KINDS["cupy"]), inputs.rows_of(1))


@pytest.mark.gpu
def test_a_quantised_sequence_does_not_depend_on_padding_or_neighbours():
    q, k, v = torch.randn(3, 2, 700, 2, 128, dtype=torch.bfloat16, device="cuda")
    options = {"kv_lens": [600, 700], "window": (200, 0), "precision": "8bit", "return_lse": True}
    before = [x[0] for x in ca.attention(q[:, :300], k, v, **options)]
    for x in (k, v):
        x[0, :100] = x[0, 600:] = x[1] = 3e4
    assert_same_bits([x[0] for x in ca.attention(q[:, :300], k, v, **options)], before)


def draw(data, keys):
    q, k, v = (torch.randn(length, 2, 128, device="cuda") for length in (8704, keys, keys))
    if data == "sharp":
        q *= 3
    elif data == "offset channels":
        q, k[..., ::9], v[..., ::7] = q + 0.5, k[..., ::9] + 30, v[..., ::7] - 5
    elif data == "wide channels":
        k[..., :4] *= 10
        v[..., :4] *= 10
    elif data == "outliers":
        q, k, v = (x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 0.001) for x in (q, k, v))
    elif data == "planted":  # the key has about half the weight, and the others' values add up
        direction = torch.randn_like(k[0]).sign()
        q, k[keys * 3 // 4], v = 0.7 * (q + direction), math.log(keys) / 7.6 * direction, v + 0.25
    return q, k, v


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("keys", [2048, 131072])
@pytest.mark.parametrize(
    "data", ["normal", "sharp", "offset channels", "wide channels", "outliers", "planted"]
)
def test_the_bounds(form, keys, data):
    q, k, v = (x.to(FLOAT8 if form == "float8" else torch.bfloat16) for x in draw(data, keys))
    out, lse = (x[-64:] for x in ca.attention(q, k, v, precision="8bit", return_lse=True))
    exact, exact_lse = reference.attention(q[-64:].double(), k.double(), v.double())
    assert reference.relative_rms(out, exact) <= BOUNDS[form]
    errors = (lse - exact_lse).abs()
    assert errors.max() <= 0.07 if form == "float8" else errors.square().mean().sqrt() <= 0.1


@pytest.mark.gpu
@each_form
def test_huge_scores_pick_the_best_key(form):
    k, v = torch.randn(2, 900, 2, 128, device="cuda").to(FLOAT8 if form == "float8" else torch.bfloat16)
    out = ca.attention(k[-300:], k, v, scale=1e4, causal=True, precision="8bit")
    assert reference.relative_rms(out, v[-300:].double()) <= BOUNDS[form]


@pytest.mark.parametrize("dtype", [torch.bfloat16, FLOAT8])
def test_a_gradient_is_refused_at_any_size(dtype):
    q = torch.ones(1, 1, 8).to(dtype)
    options = {} if dtype == FLOAT8 else {"precision": "8bit"}
    with pytest.raises(NotImplementedError, match=r"q requires a gradient, but attention with .* has none"):
        ca.vjp(ca.attention, *[KINDS["numpy"](q)] * 3, **options)
    sinks = torch.zeros(1, requires_grad=True)
    with pytest.raises(NotImplementedError, match="sinks requires a gradient"):
        ca.attention(q, q, q, sinks=sinks, **options)
    with torch.no_grad():
        assert ca.attention(q, q, q, sinks=sinks, **options).dtype == torch.bfloat16
