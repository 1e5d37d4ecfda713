"""Shapes, strides, dtypes and options in any combination. On a GPU each example compiles its own kernels."""

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.cases import FUNCTIONS, GPU_DTYPES, Case, check
from tests.support.gradient_cases import check_gradients
from tests.support.sparse_lists import PATTERNS, Lists
from tests.support.storage import ALIGNED_LAYOUTS, SCALAR_LAYOUTS


@st.composite
def any_case(draw, forms, most_dim, trains=False):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    form, dtype = pick(*forms), pick(*GPU_DTYPES)
    cached = "paged" in form or form == "tokens"
    queries = st.just(1) if form == "tokens" else st.one_of(st.integers(1, 5), st.integers(0, 150))
    queries = queries if "ragged" in form else st.just(draw(queries))
    keys = st.just(draw(st.integers(1, 300))) if form == "dense" else st.integers(0, 300)
    dims = st.one_of(st.sampled_from([32, 64, 80, 128]), st.integers(1, 40), st.integers(1, most_dim))
    dim, value_dim = draw(dims), draw(dims)
    lists = Lists(pick(*PATTERNS)) if form in ("dense", "ragged") and pick(False, False, True) else None
    scores = [None, None, "bhqk", "qk", "bk", "hq"] if form in ("dense", "padded", "paged") else [None]
    kv_heads, side = draw(st.integers(1, 3)), st.one_of(st.none(), st.integers(0, 200))
    float8_q = dtype.itemsize == 2 and not (lists or trains) and pick(False, False, True)
    return Case(
        form,
        draw(st.lists(st.tuples(queries, keys), min_size=1, max_size=3)),
        heads=(kv_heads * draw(st.integers(1, 5)), kv_heads),
        dtype=dtype,
        dim=dim,
        value_dim=value_dim,
        latent=cached and value_dim <= dim and pick(False, True),
        float8=pick(*[None] * 2 * (not float8_q), "number", "h", "bh") if cached or float8_q else None,
        float8_q=float8_q,
        page_size=pick(1, 7, 16, 64),
        lists=lists,
        scale=pick(None, 0.05, -0.1),
        softcap=pick(None, None, 3.0),
        alibi_slopes=pick(None, None, "h", "bh"),
        bias=None if lists else pick(*scores),
        bias_dtype=pick(*GPU_DTYPES),
        mask=None if lists else pick(*scores),
        causal=pick(False, True),
        window=draw(st.one_of(st.none(), st.tuples(side, side))),
        sinks=pick(False, True),
        dropout=0.0 if cached or lists else pick(0.0, 0.0, 0.2),
        invariant=pick(False, False, True),
        return_lse=pick(True, False),
        layouts=tuple(pick(*ALIGNED_LAYOUTS, *SCALAR_LAYOUTS) for _ in range(4)),
        seed=draw(st.integers(0, 9)),
    )


def run_examples(kind, judge, cases, count):
    # Shrinking would take minutes, and the report describes the case in full.
    @settings(max_examples=count, phases=[Phase.generate])
    @given(cases)
    def run(case):
        judge(kind, case)

    run()


def test_results(backend):
    run_examples(backend, check, any_case(list(FUNCTIONS), 512), 5 if backend.on_gpu else 70)


def test_gradients(backend):
    cases = any_case(["dense", "padded", "ragged"], 256, trains=True)
    run_examples(backend, check_gradients, cases, 3 if backend.on_gpu else 40)
