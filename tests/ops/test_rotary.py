import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.support.rotation import assert_rotated, random_tables

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_q_and_k_by_position(backend, dtype, interleaved):
    q, k = torch.randn(2, 19, 7, 64, dtype=dtype), torch.randn(2, 19, 2, 80, dtype=dtype)
    (cos, sin), positions = random_tables(50, 24), torch.randint(50, (2, 19))
    results = backend.call(ca.rotary, (q, k), cos, sin, positions=positions, interleaved=interleaved)
    for result, x in zip(results, (q, k), strict=True):
        assert_rotated(result, x, cos[positions], sin[positions], interleaved)
        assert torch.equal(result[..., 48:].cpu(), x[..., 48:])


@pytest.mark.parametrize("pairs", [16, 64])
def test_in_place_in_a_fused_projection(kind, pairs):
    tokens = 3001 if kind.on_gpu else 30  # enough for a thread to take several heads
    before = torch.randn(tokens, 30 + 5 + 5, 128, dtype=torch.bfloat16)
    qkv = before.to(kind.device, copy=True)
    q, k = kind(qkv[:, :30]), kind(qkv[:, 30:35])
    (cos, sin), positions = random_tables(99, pairs), torch.randint(99, (tokens,), dtype=torch.int32)
    results = ca.rotary((q, k), kind(cos), kind(sin), positions=kind(positions), out=(q, k))
    assert results[0] is q and results[1] is k
    assert_rotated(qkv[:, :35], before[:, :35].to(kind.device), cos[positions], sin[positions])
    assert torch.equal(qkv[:, 35:].cpu(), before[:, 35:])


def test_out_may_be_another_array_or_another_view_of_x(kind):
    x, (cos, sin) = torch.randn(5, 3, 16, device=kind.device), random_tables(5, 4)
    before, other = x.clone(), torch.full_like(x, math.nan)
    for target in (other, x[:]):
        out = kind(target)
        assert ca.rotary(kind(x), kind(cos), kind(sin), out=out) is out
        assert_rotated(target, before, cos, sin)


@pytest.mark.parametrize("tokens", [(6,), (3, 2, 3, 2, 3)])
def test_three_members_and_axes_that_cannot_be_joined(backend, tokens):
    xs = [torch.randn(*tokens[::-1], heads, 16, device=backend.device) for heads in (1, 3, 2)]
    xs = tuple(x.permute(*reversed(range(len(tokens))), -2, -1) for x in xs)
    cos, sin = random_tables(tokens[-1], 8)
    for result, x in zip(backend.call(ca.rotary, xs, cos, sin), xs, strict=True):
        assert_rotated(result, x, cos, sin)


def test_reversed_views_and_one_head(backend):
    x, (cos, sin) = torch.randn(6, 10), random_tables(6, 5)
    result = ca.rotary(
        backend(x)[::-1, ::-1], backend(cos)[::-1], backend(sin)[:, ::-1], positions=[5, 4, 3, 2, 1, 0]
    )
    assert_rotated(backend.tensor(result)[:, None], x.flip(0, 1)[:, None], cos, sin.flip(0, 1))


@settings(max_examples=40)
@given(data=st.data())
def test_random_layouts(backend, data):
    batch, seq, heads, pairs, rest = (data.draw(st.integers(low, 5)) for low in (0, 1, 1, 0, 0))
    unit, skip = data.draw(st.sampled_from([(1, 1), (2, 0), (8, 0), (8, 1)]))
    pairs, dim, interleaved = pairs * unit, (2 * pairs + rest) * unit, data.draw(st.booleans())
    memory = torch.randn(heads, batch, seq, dim + skip, dtype=torch.float16, device=backend.device)
    x, before = memory[..., skip:].permute(1, 2, 0, 3), memory.clone()
    cos, sin = (table.half() for table in random_tables(seq, pairs))
    array = backend(x)
    out = array if data.draw(st.booleans()) else None
    result = ca.rotary(array, backend(cos), backend(sin), interleaved=interleaved, out=out)
    assert result.shape == x.shape
    if x.numel():
        assert_rotated(backend.tensor(result), before[..., skip:].permute(1, 2, 0, 3), cos, sin, interleaved)
    assert torch.equal(memory[..., :skip], before[..., :skip])


@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, -4, 1, 2, 5, 6, 7, 8]), (True, [-2, 1, -4, 3, 5, 6, 7, 8])]
)
def test_features_past_the_width_pass_through(backend, interleaved, expected):
    x = torch.arange(1.0, 9.0).reshape(1, 1, 8)
    result = backend.call(ca.rotary, x, torch.zeros(1, 2), torch.ones(1, 2), interleaved=interleaved)
    assert result.flatten().tolist() == expected
    with pytest.raises(ValueError, match=r"cos has 5 .* only 8"):
        backend.call(ca.rotary, x, torch.zeros(1, 5), torch.ones(1, 5), interleaved=interleaved)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 4e-3)])
def test_late_positions_keep_their_angles(kind, dtype, tolerance):
    x = kind(torch.tensor([[[1.0, 1, 0, 0]]], dtype=dtype))
    result = kind.tensor(ca.rotary(x, *ca.rotary_table(131072, 4, like=x), positions=[131071]))
    expected = [-0.817983, -0.786384, -0.575242, -0.617738]
    assert result.flatten().tolist() == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_bad_device_position_gives_nan_for_its_token(gpu_kind, in_place):
    before, (cos, sin) = torch.randn(6, 3, 64, dtype=torch.bfloat16), random_tables(9, 16)
    positions = torch.tensor([8, -1, 9, 2**32 + 1, 2**31 - 1, 0])
    x, *tables = map(gpu_kind, (before.clone(), cos, sin))
    result = gpu_kind.tensor(
        ca.rotary(x, *tables, positions=gpu_kind(positions), out=x if in_place else None)
    )
    assert result[1:5].isnan().all()
    assert_rotated(result[::5], before[::5], cos[[8, 0]], sin[[8, 0]])
    with ca.checked(), pytest.raises(IndexError, match=r"positions\[1\] is -1"):
        ca.rotary(x, *tables, positions=gpu_kind(positions))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_tokens_past_2_to_the_31_elements():
    memory = torch.empty(3, 2**30 + 64, dtype=torch.bfloat16, device="cuda")
    x = memory[:, None, :64].normal_()
    before, (cos, sin) = x.clone(), random_tables(3, 32)
    ca.rotary(x, cos.cuda(), sin.cuda(), out=x)
    assert_rotated(x, before, cos, sin)
    del memory, x
    torch.cuda.empty_cache()


X, TABLE = np.ones((3, 2, 8)), np.ones((3, 4))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x has shape"),
        ({"x": ()}, ValueError, "x is a tuple of 0"),
        ({"x": [X, X]}, TypeError, "x must be"),
        ({"x": X.astype(int)}, TypeError, "x has dtype"),
        ({"x": (X, X.astype(np.float32))}, TypeError, r"x\[1\] has dtype"),
        ({"x": (X, X[:2])}, ValueError, r"x\[1\] .* same tokens"),
        ({"x": (X, X), "out": X}, ValueError, "out, if given"),
        ({"x": (X, X), "out": (X, X)}, ValueError, "shares memory"),
        ({"out": X[::-1]}, ValueError, "out shares memory with x"),
        ({"out": X[:2].copy()}, ValueError, "out has shape"),
        ({"cos": TABLE[:2]}, ValueError, "cos has shape"),
        ({"sin": torch.ones(3, 4)}, TypeError, "sin is a torch tensor"),
        ({"sin": TABLE[:2], "positions": [0]}, ValueError, "sin has shape"),
        ({"positions": [0, 3, 1], "out": X}, IndexError, r"positions\[1\] is 3"),
        ({"positions": [0, 1]}, ValueError, "positions has shape"),
        ({"positions": [0.0]}, TypeError, "positions has dtype"),
        ({"interleaved": "yes"}, TypeError, "interleaved is"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(changes, error, message):
    with pytest.raises(error, match=message):
        ca.rotary(**{"x": X, "cos": TABLE, "sin": TABLE, **changes})
    assert (X == 1).all()


@pytest.mark.parametrize("arch", ARCHS)
def test_q_and_k_are_one_launch_of_full_vectors(arch):
    q, k, table = fake((4096, 32, 128)), fake((4096, 8, 128)), fake((4096, 64), "float32")
    program = plan(ca.rotary, (q, k), table, table, positions=fake((4096,), "int64"), out=(q, k), arch=arch)
    (launch,) = program.launches
    assert dict(launch.kernel.macros)["WIDTH"] == 8
    assert_compiles(program)


@pytest.mark.parametrize(("dtype", "pairs"), [("float16", 3), ("float32", 4), ("float64", 4)])
def test_other_variants_compile(dtype, pairs):
    table = fake((5, pairs), dtype)
    assert_compiles(plan(ca.rotary, fake((5, 2, 16), dtype), table, table, interleaved=True))


def test_length_does_not_choose_the_kernel():
    table = fake((64,), "float32")
    short, long = (plan(ca.rotary, fake((n, 32, 128)), table, table).launches[0] for n in (1, 9999))
    assert short.kernel == long.kernel
    assert short.values["heads_per_thread"] < long.values["heads_per_thread"]
