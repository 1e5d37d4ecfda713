"""Past 65,535 on an axis, and past 32-bit element offsets."""

import math

import pytest
import torch

import cupyattn as ca
from tests.support.cases import MEDIUM, Case, Inputs
from tests.support.kinds import KINDS
from tests.support.probes import assert_rows, ints, ramp, rows, zeros
from tests.support.sparse_lists import Lists

MANY = 70_000


@pytest.mark.parametrize("form", ["dense", "ragged", "paged", "tokens", "heads", "sparse"])
def test_70000_sequences_or_heads(kernels, form):
    b = torch.arange(MANY)
    q, v, ones = zeros(MANY, 1), rows(b % 251), torch.ones_like(b)
    one_column = ca.SparseIndex(ints([[0]]), ints([[[]]]), ints([[1]]), ints([[[0]]]))
    function, *arguments = {
        "dense": (ca.attention, q[:, None], v[:, None], v[:, None]),
        "ragged": (ca.varlen_attention, q, v, v, torch.arange(MANY + 1)),
        "paged": (ca.paged_attention, q[:, None], v[:, None], v[:, None], b[:, None], ones),
        "tokens": (ca.token_attention, q, v, v, b[:, None], ones),
        "heads": (ca.attention, *[x.transpose(0, 1) for x in (q, v, v)]),
        "sparse": (ca.sparse_attention, q[:, None], v[:, None], v[:, None], one_column),
    }[form]
    assert_rows(kernels.call(function, *arguments, return_lse=True), b % 251, ones)


def test_70000_queries(kernels):
    j = torch.arange(MANY)
    v = rows(j % 251)
    result = kernels.call(ca.attention, zeros(MANY, 1), v, v, window=(0, 0), return_lse=True)
    assert_rows(result, j % 251, torch.ones_like(j))


@pytest.fixture
def pool():
    """A little over 2^32 bfloat16 NaNs, 8 GiB."""
    pool = torch.full((2**32 + 2**22,), math.nan, dtype=torch.bfloat16, device="cuda")
    yield pool
    pool.untyped_storage().resize_(0)  # a failure's traceback would keep it alive
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("arch", [None, 80], ids=["native", "sm80"])
@pytest.mark.parametrize("queries", [1, 200], ids=["decode", "prefill"])
def test_pages_at_elements_2_31_and_2_32(force_arch, pool, arch, queries):
    force_arch(arch)
    cache = pool[: 262145 * 16 * 8 * 128].view(262145, 16, 8, 128)
    cache[131072], cache[262144] = ramp(32, **MEDIUM)[0].cuda().split(16)
    slots = cache.view(-1, 1, 8, 128)
    slot_table = (16 * ints([131072, 262144])[:, None] + ints(range(16))).view(1, 32)
    for keys, table in ((cache, ints([[131072, 262144]])), (slots, slot_table)):
        arguments = (zeros(1, queries, 8, **MEDIUM), keys, keys, table, ints([32]))
        result = KINDS["cupy"].call(ca.paged_attention, *arguments, return_lse=True)
        assert_rows(result, [15.5] * queries, [32] * queries)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("arch", [None, 80], ids=["native", "sm80"])
@pytest.mark.parametrize(
    ("case", "axis"),
    [
        (Case("dense", [(150, 200)] * 3, **MEDIUM), 0),
        (Case("dense", [(2, 200)] * 3, **MEDIUM), 0),
        (Case("dense", [(150, 200)], **MEDIUM), 2),
        (Case("dense", [(2, 200)], **MEDIUM), 2),
        (Case("ragged", [(150, 200), (2, 100), (70, 90), (1, 80)], **MEDIUM), 0),
        (Case("ragged", [(150, 200), (70, 90)], lists=Lists(), **MEDIUM), 0),
    ],
    ids=["prefill_batch", "decode_batch", "prefill_heads", "decode_heads", "rows", "sparse_rows"],
)
def test_each_array_may_span_2_32_elements(force_arch, pool, arch, case, axis):
    force_arch(arch)
    for name in ("q", "k", "v", "out"):
        inputs = Inputs(case, "cuda")
        tensor = inputs.arguments[name]
        strides = list(tensor.stride())
        strides[axis] = 64 * math.ceil(2**26 / (tensor.shape[axis] - 1))
        inputs.arguments[name] = pool.as_strided(tensor.shape, strides).copy_(tensor)
        try:
            inputs.judge(inputs.run(KINDS["cupy"]))
        except AssertionError as error:
            raise AssertionError(f"with {name} spread out: {error}") from None
