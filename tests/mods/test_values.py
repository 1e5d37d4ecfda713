"""The indices, arrays and numbers that a function sees in the kernels, and its gradients at the edges."""

import functools
import math
import runpy

import pytest
import torch

import cupyattn as ca
from tests.support import functions, reference
from tests.support.cases import Case, Inputs
from tests.support.gradient_cases import differentiate
from tests.support.processes import ROOT
from tests.support.streams import capture

BOTH = {"score_mod": functions.relative, "mask_mod": functions.same_document}


def normal(kind, *shapes, dtype=torch.float16):
    return [torch.randn(shape, device=kind.device).to(dtype) for shape in shapes]


def both(kind, sequences, length):
    return {name: functions.bind(f, sequences, 4, length, kind.device) for name, f in BOTH.items()}


def test_several_leading_axes_count_in_c_order(backend):
    """With k broadcast, the sequences are dealt out to several problems."""
    q, k, v = normal(backend, (2, 3, 150, 4, 64), (3, 300, 2, 64), (2, 1, 300, 2, 64))
    options = both(backend, 6, 300)
    reference.assert_attention(backend.call(ca.attention, q, k, v, **options), q, k, v, **options)
    q, k, v, options = q[0, 0], k[0], v[0, 0], both(backend, 1, 300)
    reference.assert_attention(backend.call(ca.attention, q, k, v, **options), q, k, v, **options)


def read_all(score, b, h, q_idx, kv_idx, **arrays):
    total = sum(x[kv_idx].float() * 0.03125 for x in arrays.values())
    wide = (arrays["int64"][kv_idx] << 33) + (arrays["uint32"][kv_idx] * 2**31 >> 30)
    return score + total + (wide >> 33) * 0.0625 + (wide & 7) * 0.125 + (arrays["uint8"][kv_idx] * 4 > 255)


def test_arrays_of_every_dtype_and_stride(backend):
    q, k, v = normal(backend, (1, 150, 4, 64), (1, 150, 2, 64), (1, 150, 2, 64))
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 "
    names += "float8_e4m3fn float16 bfloat16 float32 float64"
    values = {name: torch.randint(0 if name[0] == "u" else -100, 100, (150, 3)) for name in names.split()}
    arrays = {name: x.to(getattr(torch, name)).to(backend.device)[:, 1] for name, x in values.items()}
    out = backend.call(ca.attention, q, k, v, score_mod=functools.partial(read_all, **arrays))
    plain = {
        n: x.cpu().to(torch.float64 if x.is_floating_point() else torch.int64) for n, x in arrays.items()
    }
    score_mod = functools.partial(read_all, **{name: x.to(backend.device) for name, x in plain.items()})
    reference.assert_attention(out, q, k, v, score_mod=score_mod)


def test_operations_at_their_edges(backend):
    """Each key's score is one result, which its weight shows."""
    big, nan = 2**31 - 1, math.nan
    pairs = [(7, 0), (-7, 2), (7, -2), (-big - 1, -1), (big, 1), (-1, 32), (5, -1), (-1, -3), (3, 21)]
    reals = [nan, 1e20, -1e20, -2.75, 2.75, -0.0, math.inf, 0.5, -6.0]

    def wrap(n):
        return (n + 2**31) % 2**32 - 2**31

    def in_python(x, y, real):
        shifted = (wrap(x << y), x >> y) if 0 <= y < 32 else (0, -(x < 0))
        power = wrap(pow(x, y, 2**32)) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0
        whole = 0 if math.isnan(real) else int(max(min(real, big), -big - 1))
        return [
            wrap(x // y) if y else 0,
            x % y if y else 0,
            wrap(x + y),
            *shifted,
            power,
            whole,
            math.isnan(real),
        ]

    def score_mod(score, b, h, q_idx, kv_idx, x, y, real):
        x, y, real = x[kv_idx], y[kv_idx], real[kv_idx]
        least = torch.minimum(real, score)
        results = [x // y, x % y, x + y, x << y, x >> y, x**y, real.int(), least != least]
        return sum(torch.where(h == i, result % 11, 0) for i, result in enumerate(results)) / 4

    x, y = torch.tensor(pairs, dtype=torch.int32).T
    function = functools.partial(score_mod, x=x, y=y, real=torch.tensor(reals))
    zeros, eye = torch.zeros(9, 8, 16), torch.eye(9, 16)[:, None].expand(9, 8, 16)
    out, lse = backend.call(ca.attention, zeros[:1], zeros, eye, score_mod=function, return_lse=True)
    expected = [[n % 11 for n in in_python(*pair, real)] for pair, real in zip(pairs, reals, strict=True)]
    assert (4 * (out[0, :, :9].log() + lse[0, :, None])).round().T.tolist() == expected


def test_float_division_rounds_down(backend):
    pairs = [
        (1.5, math.inf),
        (-1.5, -math.inf),
        (-1.5, math.inf),
        (-5.5, 2.0),
        (5.5, -2.0),
        (1.0, 0.1),
        (0.0, -3.0),
    ]
    x, y = torch.tensor(pairs).T

    def score_mod(score, b, h, q_idx, kv_idx, x, y):
        return torch.where(h == 0, x[kv_idx] // y[kv_idx] / 4, (x[kv_idx] % y[kv_idx]).clamp(max=2.0))

    zeros, eye = torch.zeros(7, 2, 16), torch.eye(7, 16)[:, None].expand(7, 2, 16)
    function = functools.partial(score_mod, x=x, y=y)
    out, lse = backend.call(ca.attention, zeros[:1], zeros, eye, score_mod=function, return_lse=True)
    expected = [[a // b / 4, min(a % b, 2)] for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    torch.testing.assert_close(
        (out[0, :, :7].log() + lse[0, :, None]).T.cpu(), torch.tensor(expected), atol=1e-4, rtol=0
    )


def scaled_band(score, b, h, q_idx, kv_idx, table, factor, width):
    return torch.where(q_idx - kv_idx < width, score * factor + table[kv_idx], -math.inf)


def test_arrays_and_numbers_are_read_afresh(kind):
    q, k, v = normal(kind, (1, 150, 4, 64), (1, 150, 2, 64), (1, 150, 2, 64))
    table = torch.zeros(150, device=kind.device)
    for factor, width in ((0.5, 20), (-1.25, 90), (2.0, -3), (0.5, 20)):
        score_mod = functools.partial(scaled_band, table=table.normal_(), factor=factor, width=width)
        out = kind.call(ca.attention, q, k, v, score_mod=score_mod)
        reference.assert_attention(out, q, k, v, score_mod=score_mod)


def test_a_cuda_graph_reads_the_arrays_at_each_replay(gpu_kind):
    q, k, v = normal(gpu_kind, (2, 700, 4, 64), (2, 700, 2, 64), (2, 700, 2, 64))
    options = both(gpu_kind, 2, 700)
    arguments = {name: gpu_kind(x) for name, x in dict(options, q=q, k=k, v=v).items()}
    (out,), replay = capture(gpu_kind, lambda: [ca.attention(**arguments)])
    for _ in range(2):
        for name, fresh in both(gpu_kind, 2, 700).items():
            for keyword, array in options[name].keywords.items():
                array.copy_(fresh.keywords[keyword])
        replay()
        reference.assert_attention(out, q, k, v, **options)


@pytest.mark.parametrize("form", ["padded", "paged"])
@pytest.mark.parametrize("queries", [3, 600])
@pytest.mark.parametrize("option", ["score_mod", "mask_mod"])
def test_a_bad_index_spoils_its_queries_alone(backend, form, queries, option):
    """The arrays end before the longest sequence does. With `causal`, only its last queries get so far."""
    queries = queries if backend.on_gpu else min(queries, 20)
    inputs = Inputs(Case(form, [(queries, 640), (queries, 700)], causal=True, **BOTH), backend.device)
    (keyword, array), *_ = inputs.arguments[option].keywords.items()
    inputs.arguments[option] = functools.partial(BOTH[option], **{keyword: array[:, :698]})
    if option == "score_mod":  # the distance from a query to the first key of its document
        inputs.arguments["mask_mod"].keywords["document"].zero_()
    spoilt = inputs.rows_of()
    spoilt[-2:] = True
    inputs.judge(inputs.run(backend), spoilt)
    inputs.assert_guard_intact()
    with (
        ca.checked(),
        pytest.raises(IndexError, match=rf"{option}.* shape \(\d, 698\).* b is 1, .*q_idx is 698"),
    ):
        inputs.run(backend)
    assert (inputs.guard_zone == inputs.guard_zone.flatten()[0]).all()


def test_both_sides_count_but_hidden_pairs_do_not(backend):
    def score_mod(score, b, h, q_idx, kv_idx, table):
        return torch.where(kv_idx < 4, score + table[kv_idx], score)

    def mask_mod(b, h, q_idx, kv_idx, table):
        return (kv_idx < 4) & (table[-1 - kv_idx] == 0)

    def spoilt(**options):
        out, lse = backend.call(ca.attention, x, x, x, return_lse=True, **options)
        assert torch.equal(out.isnan().all(-1), lse.isnan()) and torch.equal(out.isnan().any(-1), lse.isnan())
        try:
            with ca.checked():
                backend.call(ca.attention, x, x, x, **options)
        except IndexError:
            assert lse.isnan().any()
        else:
            assert not lse.isnan().any()
        return lse[:, 0].isnan().nonzero().flatten().tolist()

    (x,) = normal(backend, (6, 1, 64))
    score, mask = (functools.partial(f, table=torch.zeros(4)) for f in (score_mod, mask_mod))
    seen = torch.arange(6) < torch.tensor([4, 6, 4, 4, 5, 4])[:, None]
    assert spoilt(score_mod=score, causal=True) == spoilt(mask_mod=mask, causal=True) == [4, 5]
    assert spoilt(score_mod=score, mask=seen) == spoilt(score_mod=score, bias=seen.float().log()) == [1, 4]
    assert spoilt(score_mod=score, kv_lens=torch.tensor(4)) == []
    hide = functools.partial(lambda s, b, h, i, j, seen: torch.where(seen[i, j], s, -torch.inf), seen=seen)
    assert spoilt(score_mod=hide, mask_mod=mask) == [1, 4]


def test_checked_follows_an_index_that_depends_on_the_score():
    def attend(factor):
        x = torch.ones(3, 1, 1)
        with ca.checked():
            return ca.attention(x * factor, x, x, score_mod=lambda s, b, h, i, j: torch.zeros(4)[s.long()])

    assert attend(3).eq(1).all()
    with pytest.raises(IndexError, match=r"reads it at \[4\]"):
        attend(4)


def test_a_huge_finite_score_keeps_its_gradients(backend):
    """Beside it, lse alone has lost the number of keys that share the weight."""
    q, k, v, grad = normal(backend, *[(1, 150, 4, 64), (1, 150, 2, 64), (1, 150, 2, 64), (1, 150, 4, 64)])
    table = torch.full((4, 300), -1e30, device=backend.device)
    options = both(backend, 1, 150) | {"score_mod": functools.partial(functions.relative, by_distance=table)}
    options["mask_mod"].keywords["document"].zero_()
    _, pullback = differentiate(backend, ca.attention, dict(q=q, k=k, v=v, **options), ["v"])
    expected = grad.double().unflatten(2, (2, 2)).sum(3).mean(1, keepdim=True).expand(v.shape)
    reference.assert_close(pullback(grad)[0], expected, 2e-3, "d_v")


@pytest.mark.parametrize(
    "expression",
    [
        "x.clamp(min=0) + x.clamp(-1, 1) * 2 + torch.clamp(y, max=x) * 4",
        "torch.maximum(x, y) + 2 * torch.minimum(x, 2 * y) + x.abs()",
        "torch.sqrt((x - 0.5).clamp(min=0)) + y",
        "x % (y + 2.5) + x.floor() + x.sign() + x / (y + 3) + x.to(torch.float16)",
        "x.abs() ** (y.abs() + 1) + x ** (0 * y).floor()",
    ],
)
def test_slopes_at_kinks_are_torchs(expression):
    function = eval(f"lambda x, y: {expression}")
    x, y = (
        torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in ([0, 1, -1, 0, 2], [0, 1, -1, 1, 1])
    )
    ones = torch.ones(5, 1, dtype=torch.float64)
    _, lse = ca.attention(
        ones[:1], ones, ones, score_mod=lambda s, b, h, i, j: function(x[j], y[j]), return_lse=True
    )
    actual, expected = (
        torch.autograd.grad(total, (x, y), materialize_grads=True)
        for total in (lse, function(x, y).logsumexp(0))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3 if "16" in expression else 1e-12, atol=1e-12)


def test_wrt_names_the_keywords_of_a_partial():
    def score_mod(score, b, h, q_idx, kv_idx, first, bias, unread, counts):
        return score * first[counts[kv_idx]] + bias.exp() * kv_idx + closed[kv_idx]

    q, k, v, closed, scalar = (torch.randn(s, dtype=torch.float64) for s in (*[(5, 1, 3)] * 3, 5, ()))
    arrays = {"first": closed, "bias": scalar, "unread": closed, "counts": torch.tensor([0, 1, 1, 4, 0])}
    leaves = {name: arrays[name].clone().requires_grad_() for name in ("first", "bias")}
    out = reference.attention(q, k, v, score_mod=functools.partial(score_mod, **arrays | leaves))[0]
    expected = [*torch.autograd.grad(out, list(leaves.values()), v), 0 * closed]
    for convert in (torch.Tensor.numpy, torch.Tensor.detach):
        closed = convert(arrays["first"])
        function = functools.partial(score_mod, **{name: convert(x) for name, x in arrays.items()})
        vjp = functools.partial(ca.vjp, ca.attention, convert(q), convert(k), convert(v), score_mod=function)
        actual = vjp(wrt=("first", "bias", "unread"))[1](convert(v))
        torch.testing.assert_close([torch.as_tensor(x) for x in actual], expected)
        assert len(vjp()[1](convert(v))) == 3
        with pytest.raises(ValueError, match=r"wrt names 'counts'[^\d]*float array .* functools\.partial"):
            vjp(wrt="counts")
        with pytest.raises(TypeError, match="outside the function"):  # its gradient would be lost
            vjp(wrt="x", score_mod=functools.partial(lambda s, b, h, i, j, x: (2 * x)[j], x=closed))


def test_a_tensor_in_a_partial_tells_its_size_under_vjp_too():
    def score_mod(score, b, h, q_idx, kv_idx, table):
        return score * table[h, kv_idx % table.size(1)] / (table.dim() + table.size()[0] + table.numel())

    x, function = torch.randn(5, 2, 3), functools.partial(score_mod, table=torch.randn(2, 3))
    out, _ = ca.vjp(ca.attention, x, x, x, score_mod=function, wrt="table")
    torch.testing.assert_close(out, ca.attention(x, x, x, score_mod=function))


def test_the_pictures_show_what_the_page_says():
    scores = runpy.run_path(str(ROOT / "docs/draw_functions.py"))["examples"]()
    assert len(scores) == 6 and all((ROOT / "docs" / path).exists() for path in scores)
    rows, keys = torch.arange(256)[:, None], torch.arange(256)
    assert torch.equal(torch.tensor(scores["functions/prefix.png"]).isfinite(), (keys < 80) | (keys <= rows))
    penalty = (rows - keys).abs().double().log1p() / 2
    torch.testing.assert_close(torch.tensor(scores["functions/distance.png"]), -penalty)
