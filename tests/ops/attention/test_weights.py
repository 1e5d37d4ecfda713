"""`attention_weights` and `key_mass`, against the softmax written out in float64."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support import reference
from tests.support.cases import MEDIUM, SMALL, Case, Inputs
from tests.support.kinds import KINDS

MIXED = [(1, 700), (150, 200), (0, 5), (3, 0), (20, 300), (70, 40)]
FLOAT32, FLOAT64 = {"dtype": torch.float32, "dim": 64}, {"dtype": torch.float64, "dim": 64}
TERMS = {"bias": "bhqk", "mask": "bhqk", "alibi_slopes": "bh"}


def arguments(inputs):
    """Those of the case's attention call that shape the softmax."""
    renamed = {name.removesuffix("_cache"): x for name, x in inputs.arguments.items()}
    others = "v", "v_scale", "out", "return_lse", "invariant", "precision"
    return {name: x for name, x in renamed.items() if name not in others}


def exact_weights(inputs):
    """(heads, queries, capacity) for each sequence: attention's output where the values are the identity."""
    parts = zip(
        inputs.q.split(inputs.q_lens), inputs.k.split(inputs.kv_lens), inputs.per_sequence, strict=True
    )
    for q, k, options in parts:
        identity = torch.eye(len(k), inputs.capacity, device=k.device)[:, None].expand(-1, k.shape[1], -1)
        yield reference.attention(q, k, identity, **inputs.options, **options)[0].transpose(0, 1)


def assert_relative(actual, exact, case, what):
    """Each entry is right for its own size, so that a hidden key's is exactly 0."""
    error = {torch.float64: 1e-12, torch.float32: 2e-5}.get(case.dtype, 1e-4)
    if case.softcap and actual.is_cuda and case.dtype.itemsize == 2:
        error += case.softcap * 2**-9  # the GPU's tanh has 11 bits, in the score and in the lse
    kept = torch.finfo(actual.dtype)
    allowed = (error + kept.eps / 2) * exact + kept.tiny * max(kept.eps, actual.itemsize > 2) * (exact > 0)
    reference.assert_close(actual, exact, allowed + 1e-35 * (exact > 0), f"{what} of {case}")


def check(case, kind):
    inputs = Inputs(case if kind.on_gpu else case.shrunk(), kind.device)
    exact = list(exact_weights(inputs))
    mass = kind.call(ca.key_mass, **arguments(inputs))
    assert mass.dtype == torch.promote_types(case.dtype, torch.float32)
    assert_relative(mass, torch.stack([x.sum(1) for x in exact]), case, "key_mass")
    assert torch.equal(mass, kind.call(ca.key_mass, **arguments(inputs)))
    if "paged" not in case.form:
        weights = kind.call(ca.attention_weights, **arguments(inputs))
        assert weights.dtype == case.dtype
        assert_relative(weights, torch.stack(exact), case, "attention_weights")


CASES = {
    "plain": Case("dense", [(300, 523)] * 2, **MEDIUM),
    "causal": Case("padded", [(333, 700), (333, 100), (333, 0)], heads=(8, 1), causal=True, **MEDIUM),
    "window and sinks": Case("padded", [(270, 801), (270, 270)], window=(90, 7), sinks=True, **MEDIUM),
    "many queries": Case("dense", [(3000, 77)], heads=(3, 3), **MEDIUM),
    "odd group": Case("padded", [(9, 600), (9, 5)], heads=(14, 2), causal=True, **MEDIUM),
    "decode": Case("paged", [(1, 1500), (1, 0), (1, 17)], heads=(8, 2), **MEDIUM),
    "decode of many heads": Case("paged", [(1, 300), (1, 129)], heads=(80, 1), **MEDIUM),
    "speculative decode": Case("paged", [(5, 900), (5, 3)], heads=(12, 2), causal=True, **MEDIUM),
    "mixed": Case("paged_ragged", MIXED, causal=True, sinks=True, **MEDIUM),
    "mixed in a window": Case("paged_ragged", MIXED, window=(40, 0), page_size=5, **MEDIUM),
    "mixed at the limit of a decode": Case("paged_ragged", [(n, 300) for n in (16, 17, 15)], **MEDIUM),
    "float8": Case("paged_ragged", MIXED, causal=True, float8="bh", **MEDIUM),
    "every term": Case("padded", [(150, 600), (150, 70)], softcap=3.0, causal=True, **TERMS, **SMALL),
    "misaligned": Case("dense", [(70, 130)], dim=20, scale=-0.3, layouts=("misaligned",) * 4),
    "float32": Case("padded", [(150, 201), (150, 70)], causal=True, **FLOAT32),
    "float64": Case("padded", [(150, 201), (150, 70)], causal=True, **FLOAT64),
}


@pytest.mark.parametrize("name", CASES)
def test_against_the_softmax(backend, name):
    check(CASES[name], backend)


def test_every_kind(kind):
    check(CASES["causal"], kind)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        (None, Case("paged_ragged", MIXED, causal=True, **SMALL)),
        (None, Case("paged_ragged", MIXED, causal=True, dim=256)),
        (None, Case("paged", [(2, 300)], heads=(16, 1), dim=576, value_dim=32)),
        (80, CASES["mixed"]),
        (75, Case("paged", [(40, 90)], causal=True, **MEDIUM)),
        (86, Case("paged", [(40, 90)], dtype=torch.float64, dim=576, value_dim=32)),
    ],
    ids=str,
)
def test_other_tiles(force_arch, arch, case):
    force_arch(arch)
    check(case, KINDS["cupy"])


@st.composite
def cases(draw):
    form = draw(st.sampled_from(["padded", "paged", "paged_ragged"]))
    keys = draw(st.lists(st.integers(0, 600), min_size=1, max_size=4))
    queries = st.sampled_from([0, 1, 2, 7, 16, 33, 64, 65, 290])
    same = draw(queries)
    kv_heads, sides = draw(st.integers(1, 2)), st.none() | st.integers(0, 300)
    return Case(
        form,
        [(draw(queries) if form == "paged_ragged" else same, n) for n in keys],
        heads=(kv_heads * draw(st.sampled_from([1, 2, 3, 4, 8, 12])), kv_heads),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(sides, sides)),
        sinks=draw(st.booleans()),
        page_size=draw(st.sampled_from([1, 5, 16, 256])),
        **MEDIUM,
    )


def test_any_lengths(backend):
    @settings(max_examples=60 if backend.on_gpu else 12)
    @given(cases())
    def run(case):
        check(case, backend)

    run()


def test_layouts_and_leading_axes(backend):
    q, k = torch.randn(2, 3, 70, 4, 128).bfloat16(), torch.randn(3, 90, 2, 128).bfloat16()
    for function in (ca.attention_weights, ca.key_mass):
        expected = torch.stack([backend.call(function, x, k) for x in q])
        assert torch.equal(backend.call(function, q, k), expected)
        assert torch.equal(
            backend.call(function, q.transpose(-2, -3), k.transpose(1, 2), layout="hsd"), expected
        )
        one_head = backend.call(function, q[0, 0, :, 0], k[0, :, 0])
        torch.testing.assert_close(one_head, expected[0, 0, 0])


def test_score_and_mask_functions_are_a_bias_and_a_mask(backend):
    q, k = torch.randn(2, 70, 4, 128).bfloat16(), torch.randn(2, 200, 2, 128).bfloat16()
    table, document = torch.randn(4, 400), torch.randint(3, (2, 200))
    on_device = backend(table), backend(document)
    functions = {
        "score_mod": lambda score, b, h, i, j: score + on_device[0][h, i - j],
        "mask_mod": lambda b, h, i, j: on_device[1][b, i] == on_device[1][b, j],
    }
    positions, keys = torch.arange(130, 200)[:, None], torch.arange(200)
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double().repeat_interleave(2, 2)) / 128**0.5
    hidden = (document[:, positions] != document[:, None])[:, None]
    exact = (scores + table[:, positions - keys]).masked_fill(hidden, -math.inf).softmax(-1)
    for function, expected in ((ca.attention_weights, exact), (ca.key_mass, exact.sum(2))):
        assert_relative(backend.call(function, q, k, **functions).cpu(), expected, CASES["plain"], "result")

    on_device = backend(table), backend(document[:, :199])  # too short for the last query alone, if causal
    weights = backend.call(ca.attention_weights, q, k, causal=True, **functions)
    assert weights[:, :, -1].isnan().all() and not weights[:, :, :-1].isnan().any()
    with ca.checked(), pytest.raises(IndexError, match="mask_mod"):
        backend.call(ca.key_mass, q, k, causal=True, **functions)


@pytest.mark.parametrize("heads", [(4, 4), (4, 2)])
def test_mass_within_documents(backend, heads):
    """Most tiles are hidden, some are full, and several blocks share each tile of keys."""
    length = 3000 if backend.on_gpu else 600
    q, k = (torch.randn(1, length, n, 128, device=backend.device).bfloat16() for n in heads)
    document = torch.arange(length, device=backend.device) * 7 // length // 2
    ids = backend(document)
    mass = backend.call(ca.key_mass, q, k, causal=True, mask_mod=lambda b, h, i, j: ids[i] == ids[j])
    scores = torch.einsum("bihd,bjhd->bhij", q.double(), k.double().repeat_interleave(4 // heads[1], 2))
    visible = (document[:, None] == document).tril()
    exact = (scores / 128**0.5).masked_fill(~visible, -math.inf).softmax(-1).sum(2)
    assert_relative(mass, exact, CASES["plain"], "key_mass")


def test_float8_keys_without_a_table(backend):
    q, k = torch.randn(2, 40, 4, 128).bfloat16(), (8 * torch.randn(2, 90, 2, 128)).to(torch.float8_e4m3fn)
    scales = torch.tensor([0.1, 0.2])
    scores = torch.einsum(
        "bihd,bjhd->bhij", q.double(), (k.double() * scales[:, None]).repeat_interleave(2, 2)
    )
    weights = backend.call(ca.attention_weights, q, k, k_scale=scales).cpu()
    assert_relative(weights, (scores / 128**0.5).softmax(-1), CASES["float8"], "attention_weights")


def test_a_huge_bias_on_a_whole_row_changes_nothing_but_rounding(backend):
    """As the masks of transformers have it, for a row of padding."""
    inputs = Inputs(replace(CASES["every term"], lengths=[(150, 200)], form="dense"), backend.device)
    given = arguments(inputs) | {"causal": False}
    given["mask"].fill_(True), given["bias"].fill_(torch.finfo(torch.float32).min)
    torch.testing.assert_close(backend.call(ca.key_mass, **given).cpu(), torch.full((1, 4, 200), 150 / 200))


def test_huge_scores_pick_one_key(backend):
    q, k = (1e4 * torch.randn(1, n, 2, 128).bfloat16() for n in (70, 300))
    best = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()).argmax(-1)
    expected = torch.nn.functional.one_hot(best, 300)
    assert torch.equal(backend.call(ca.attention_weights, q, k).cpu(), expected.bfloat16())


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_weigh(kind, queries, keys):
    q, k = torch.ones(2, queries, 4, 128).bfloat16(), torch.ones(2, keys, 2, 128).bfloat16()
    assert kind.call(ca.attention_weights, q, k).shape == (2, 4, queries, keys)
    assert torch.equal(kind.call(ca.key_mass, q, k).cpu(), torch.zeros(2, 4, keys))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "argument", "place", "value", "spoilt"),
    [
        ("causal", "kv_lens", 1, 10**6, [1]),
        ("decode", "kv_lens", 2, -1, [2]),
        ("decode", "page_table", (0, 50), 2**31 - 1, [0]),
        ("speculative decode", "page_table", (0, 0), -1, [0]),
        ("mixed", "page_table", (1, 3), -7, [1]),
        ("mixed", "kv_lens", 2, 10**6, [2]),
        ("mixed", "q_offsets", 5, 10**6, [4, 5]),
        ("mixed", "q_offsets", 3, 100, [2, 3]),
    ],
)
def test_a_bad_index_spoils_its_sequence_alone(name, argument, place, value, spoilt):
    cupy, given = KINDS["cupy"], arguments(Inputs(CASES[name], "cuda"))
    functions = [ca.key_mass] + [ca.attention_weights] * ("page_table" not in given)
    good = [cupy.call(function, **given) for function in functions]
    given[argument][place] = value
    for function, expected in zip(functions, good, strict=True):
        expected[spoilt] = math.nan
        torch.testing.assert_close(cupy.call(function, **given), expected, rtol=0, atol=0, equal_nan=True)
        with ca.checked(), pytest.raises(IndexError, match=argument):
            cupy.call(function, **given)


Q, CACHE = np.zeros((1, 2, 4, 8), np.float32), np.zeros((3, 4, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_lens": None}, TypeError, "kv_lens"),
        ({"kv_lens": [9]}, IndexError, "kv_lens"),
        ({"page_table": [[0, 3]]}, IndexError, "page_table"),
        ({"page_table": None, "q_offsets": [0, 2]}, ValueError, "q_offsets"),
        ({"layout": "hsd"}, ValueError, "layout"),
        ({"k": CACHE[..., :4]}, ValueError, "^k has shape"),
        ({"k": CACHE.astype(np.float16)}, TypeError, "^k has dtype"),
        ({"k": None}, TypeError, "^k must be"),
        ({"k_scale": 2.0}, ValueError, "k_scale"),
        ({"window": 3}, TypeError, "window"),
    ],
)
def test_a_mistake_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        ca.key_mass(**{"q": Q, "k": CACHE, "page_table": [[0, 1]], "kv_lens": [7], **changes})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [ca.attention_weights, ca.key_mass])
def test_a_gradient_is_refused_only_when_asked_for(function, compiled):
    def model(q, k, bias):
        return ca.attention(q, k, k, bias=bias), function(q, k, bias=bias)

    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 2, 8), (7, 2, 8), (2, 5, 7))]
    out, result = run(*inputs)
    assert torch.equal(result, model(*[x.detach() for x in inputs])[1])
    expected = torch.autograd.grad(model(*inputs)[0].sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), inputs), expected)
    with pytest.raises(RuntimeError, match=f"{function.__name__} has no gradient"):
        run(*inputs)[1].sum().backward()


def test_a_gradient_of_zeros_does_not_let_the_next_one_through(backend):
    q = torch.randn(2, 70, 4, 128, device=backend.device).bfloat16().requires_grad_()
    ca.key_mass(q, q).backward(torch.zeros(2, 4, 70, device=backend.device))
    with pytest.raises(RuntimeError, match="key_mass has no gradient"):
        ca.key_mass(q, q).backward(torch.ones(2, 4, 70, device=backend.device))


def test_autocast_leaves_a_cache_alone():
    q, cache = torch.randn(1, 2, 4, 8), torch.randn(3, 4, 2, 8).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert ca.attention_weights(q, q).dtype == torch.bfloat16
        mass = ca.key_mass(q, cache, page_table=[[2, 0]], kv_lens=[7])
    assert torch.equal(mass, ca.key_mass(q.half(), cache, page_table=[[2, 0]], kv_lens=[7]))


def test_numpy_stores_no_weights():
    x = np.ones((5000, 4), np.float64)
    tracemalloc.start()
    mass = ca.key_mass(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2 * 8 / 6 and np.allclose(mass, 1)
