"""Shapes, strides and head dims."""

import math

import pytest
import torch

import cupyattn as ca
from tests.support import reference
from tests.support.cases import LARGE, MEDIUM, SMALL, Case, Inputs, check, every_form, sparse_forms
from tests.support.probes import assert_rows, each_head_count, ramp, zeros
from tests.support.storage import ALIGNED_LAYOUTS, SCALAR_LAYOUTS

MIXED = [(150, 200), (1, 700), (3, 40)]


def normal(kind, *shapes):
    return [(1.5 * torch.randn(shape, device=kind.device)).half() for shape in shapes]


def prefill_and_decode(**settings):
    return [Case("padded", [(m, 270), (m, 33)], causal=True, **settings) for m in (150, 2)]


@pytest.mark.parametrize("layout", ALIGNED_LAYOUTS[1:] + SCALAR_LAYOUTS)
def test_strides_in_every_function(backend, layout):
    options = {"layouts": (layout,) * 4, "window": (100, 0)}
    check(backend, *every_form(**options), *sparse_forms(**options))


@pytest.mark.parametrize("layout", SCALAR_LAYOUTS)
def test_misaligned_rows_beside_unused_ones(backend, layout):
    """A warp loads four rows at a time, and the window starts at each of those places."""
    lengths = [(70, keys) for keys in range(200, 204)]
    check(backend, Case("padded", lengths, window=(100, 0), layouts=(layout,) * 4))


@pytest.mark.parametrize("argument", range(4), ids=["q", "k", "v", "out"])
def test_each_argument_has_its_own_strides(backend, argument):
    for layout in ALIGNED_LAYOUTS[1:] + SCALAR_LAYOUTS:
        layouts = tuple(layout if i == argument else "plain" for i in range(4))
        check(backend, *prefill_and_decode(layouts=layouts))


@pytest.mark.parametrize("form", ["ragged", "paged_ragged", "sparse"])
@pytest.mark.parametrize(
    ("size", "dim", "value_dim"), [(SMALL, 40, 56), (LARGE, 200, 248)], ids=["64", "256"]
)
def test_padded_head_dims(backend, form, size, dim, value_dim):
    check(backend, *padded_cases(form, size, dim, value_dim))


@pytest.mark.parametrize("form", ["ragged", "paged_ragged", "sparse"])
def test_padded_head_dims_on_ampere_too(kernels, form):
    check(kernels, *padded_cases(form, MEDIUM, 120, 104))


def padded_cases(form, size, dim, value_dim):
    """Rows are sliced from wider ones, so reading a padded feature finds NaN and writing one shows."""
    options = {**size, "dim": dim, "value_dim": value_dim, "layouts": ("sliced",) * 4}
    if form == "sparse":
        return sparse_forms(**options)[1:]
    return [Case(form, MIXED, page_size=n, **options) for n in ((16,) if form == "ragged" else (16, 3))]


@pytest.mark.parametrize(("dim", "value_dim"), [(72, 80), (192, 128)])
def test_head_dims_of_real_models(kernels, dim, value_dim):
    check(kernels, Case("ragged", MIXED, dim=dim, value_dim=value_dim, layouts=("sliced",) * 4))


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 24), (96, 88), (160, 192), (64, 256)])
def test_other_head_dims(backend, dim, value_dim):
    check(backend, Case("ragged", MIXED, dim=dim, value_dim=value_dim, layouts=("sliced",) * 4))


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (3, 20), (63, 64), (64, 33), (100, 127), (255, 250)])
def test_head_dims_that_break_alignment(backend, dim, value_dim):
    check(backend, Case("ragged", MIXED, dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("queries", [2, 90])
@pytest.mark.parametrize(
    "leading",
    [((), (), ()), ((3,), (), ()), ((1,), (3,), (1,)), ((2, 3), (2, 3), (2, 3)), ((2, 1), (3,), (2, 1, 1))],
    ids=str,
)
def test_leading_axes_broadcast(kernels, leading, queries):
    tails = (queries, 4, 64), (140, 2, 64), (140, 2, 64)
    q, k, v = normal(kernels, *[a + b for a, b in zip(leading, tails, strict=True)])
    result = kernels.call(ca.attention, q, k, v, causal=True, return_lse=True)
    q = q.expand(*torch.broadcast_shapes(*leading), -1, -1, -1)
    reference.assert_attention(result, q, k, v, causal=True)


def test_kv_lens_broadcast_over_leading_axes(kernels):
    q, k, v = normal(kernels, (2, 3, 5, 2, 64), (2, 3, 40, 2, 64), (2, 3, 40, 2, 64))
    for lengths in ([7, 40, 0], [[9], [33]], [[1, 2, 3], [40, 5, 6]], 11):
        lengths = torch.tensor(lengths, device=kernels.device)
        mask = torch.arange(40, device=kernels.device) < lengths[..., None, None, None]
        result = kernels.call(ca.attention, q, k, v, kv_lens=lengths, return_lse=True)
        reference.assert_attention(result, q, k, v, mask=mask)


@pytest.mark.parametrize("layout", ["shd", "hsd"])
def test_two_axes_are_one_head(kernels, layout):
    q, k, v = normal(kernels, (100, 64), (130, 64), (130, 40))
    out, lse = kernels.call(ca.attention, q, k, v, causal=True, layout=layout, return_lse=True)
    assert out.shape == (100, 40) and lse.shape == (100,)
    reference.assert_attention((out[:, None], lse[:, None]), q[:, None], k[:, None], v[:, None], causal=True)


@pytest.mark.parametrize("queries", [1, 150])
def test_heads_before_seq(kernels, queries):
    q, k, v = normal(kernels, (2, 6, queries, 64), (2, 2, 200, 64), (2, 2, 200, 64))
    out, lse = kernels.call(ca.attention, q, k, v, causal=True, layout="hsd", return_lse=True)
    assert out.is_contiguous() and lse.is_contiguous()
    out, lse, q, k, v = (x.transpose(1, 2) for x in (out, lse, q, k, v))
    reference.assert_attention((out, lse), q, k, v, causal=True)


@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("axis", range(4))
def test_reversed_axes(backend, queries, axis):
    def reversed_view(tensor):
        return backend(tensor)[(slice(None),) * axis + (slice(None, None, -1),)]

    q, k, v = normal(backend, (2, queries, 4, 64), (2, 200, 2, 64), (2, 200, 2, 64))
    out = torch.zeros_like(q)
    _, lse = ca.attention(
        *map(reversed_view, (q, k, v)), causal=True, return_lse=True, out=reversed_view(out)
    )
    out, q, k, v = (x.flip(axis) for x in (out, q, k, v))
    reference.assert_attention((out, backend.tensor(lse)), q, k, v, causal=True)


@each_head_count
def test_reversed_values_give_a_result_that_torch_can_take(backend, heads):
    q, v = backend(zeros(1, 4, heads)), backend(ramp(4))
    result = ca.attention(q, v, v[:, ::-1], causal=True, return_lse=True)
    assert_rows([ca.to_torch(x) for x in result], [3, 2.5, 2, 1.5], [1, 2, 3, 4])


@pytest.mark.parametrize("queries", [2, 150])
@pytest.mark.parametrize("axis", range(4))
def test_zero_strides(backend, queries, axis):
    tensors = normal(backend, (2, queries, 4, 64), (2, 200, 2, 64), (2, 200, 2, 64))
    for i, tensor in enumerate(tensors):
        q, k, v = [*tensors[:i], tensor.narrow(axis, 0, 1).expand_as(tensor), *tensors[i + 1 :]]
        result = backend.call(ca.attention, q, k, v, causal=True, return_lse=True)
        reference.assert_attention(result, q, k, v, f"with {'qkv'[i]} broadcast", causal=True)


def test_slices_of_one_projection_with_the_output_beside_them(kernels):
    (fused,) = normal(kernels, (2, 150, 12, 64))
    q, k, v, out = fused.split([4, 2, 2, 4], dim=2)
    before = fused.clone()
    kernels.call(ca.attention, q, k, v, causal=True, out=out)
    assert torch.equal(fused[:, :, :8], before[:, :, :8])
    reference.assert_attention(out, q, k, v, causal=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_strided_indices(kernels, dtype):
    def strided(x):
        order = list(range(x.ndim))[::-1]
        return torch.stack([x.permute(order), torch.full_like(x, -9).permute(order)], dim=-1)[..., 0].permute(
            order
        )

    for case in every_form(index_dtype=dtype)[2:] + sparse_forms(index_dtype=dtype):
        inputs = Inputs(case, kernels.device)
        inputs.convert_indices(strided)
        inputs.judge(inputs.run(kernels))


@pytest.mark.parametrize(
    ("q_shape", "v_shape"),
    [
        ((0, 5, 2, 64), (0, 7, 2, 64)),
        ((2, 0, 3, 5, 2, 64), (3, 7, 2, 64)),
        ((2, 0, 2, 64), (2, 7, 2, 64)),
        ((2, 5, 0, 64), (2, 7, 0, 64)),
        ((2, 5, 0, 64), (2, 7, 2, 64)),
    ],
    ids=str,
)
def test_zero_sized_axes(kind, q_shape, v_shape):
    q, v = normal(kind, q_shape, v_shape)
    out, lse = kind.call(ca.attention, q, v, v, return_lse=True)
    assert out.shape == q_shape and lse.shape == q_shape[:-1]


@pytest.mark.parametrize("queries", [2, 150])
def test_values_without_features_still_give_lse(backend, queries):
    q, k, v = normal(backend, (2, queries, 2, 64), (2, 70, 2, 64), (2, 70, 2, 0))
    reference.assert_attention(backend.call(ca.attention, q, k, v, return_lse=True), q, k, v)


@pytest.mark.parametrize("queries", [2, 150])
def test_no_sequences_no_keys_and_no_pages(kernels, queries):
    q, k, cache = normal(kernels, (queries, 2, 64), (0, 2, 64), (0, 16, 2, 64))
    zero, no_table = torch.zeros(2, dtype=torch.int32), torch.zeros(1, 0, dtype=torch.int32)
    for function, *arguments in (
        (ca.varlen_attention, q, q, q, zero[:1]),
        (ca.varlen_attention, q, k, k, torch.tensor([0, queries]), zero),
        (ca.paged_attention, q[None], cache, cache, no_table, zero[:1]),
        (ca.paged_attention, q[None], cache, cache, zero[None], zero[:1]),
        (ca.token_attention, q[:1], k, k, no_table, zero[:1]),
    ):
        out, lse = kernels.call(function, *arguments, return_lse=True)
        assert out.shape == arguments[0].shape and (out == 0).all() and (lse == -math.inf).all()
