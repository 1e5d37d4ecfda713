"""Every function past 2^31 elements in each array and past 65,535 on each axis, and at its limits."""

import itertools

import pytest
import torch

import cupyattn as ca
from tests.support import reference
from tests.support.cases import FLOAT8, MEDIUM, Case, check
from tests.support.gradient_cases import check_gradients
from tests.support.kinds import KINDS
from tests.support.rowwise import large
from tests.support.samples import (
    BATCH,
    BUILDERS,
    QKV,
    assert_same_bits,
    attention,
    each_sample,
    make,
    normal,
    with_gradients,
)
from tests.support.sparse_lists import Lists

MANY = 70_002
NUMPY, CUPY, TORCH = (KINDS[name] for name in ("numpy", "cupy", "torch_cuda"))
BATCHED = [name for name in BUILDERS if make(name, "cpu").batched]


def assert_near(actual, expected, when=""):
    """Sums may have had another order."""
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        b = b.to(a.device)
        if not a.is_floating_point():
            assert torch.equal(a, b), f"{when}: result {i}"
            continue
        largest = b.double().nan_to_num(neginf=0).abs().max()
        allowed = largest * (2**-6 if a.dtype.itemsize == 2 else 1e-4)
        reference.assert_close(a, b.double(), allowed, f"{when}: result {i}")


@large
@each_sample
def test_each_array_may_span_2_33_elements_along_each_axis(name):
    """Only 2^32 for int64. Rows of floats stay whole, except in a few calls: each would be another kernel."""
    sample = make(name)
    expected = sample.run(TORCH)
    pool = torch.empty(2**35 + 2**26, dtype=torch.uint8, device="cuda")
    for argument, tensor in sample.arrays.items():
        whole_rows = tensor.dtype in (torch.bfloat16, FLOAT8) and name not in (
            "decode",
            "activations",
            "append_kv",
        )
        for axis, length in enumerate(tensor.shape[: -1 if whole_rows else None]):
            strides = list(tensor.stride())
            strides[axis] = 64 * -(-min(2**27, 2**29 // tensor.element_size()) // max(length - 1, 1))
            spread = pool.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)
            assert_same_bits(sample.run(TORCH, **{argument: spread}), expected, f"{argument}, axis {axis}")


def repeated(sample, count):
    """The sample with its first batch entry `count` times over, in no more memory."""
    arrays = {
        name: sample.arrays[name][:1].expand(count, *sample.arrays[name].shape[1:]) for name in sample.batched
    }
    if "out" in arrays:
        arrays["out"] = None
    return TORCH.call(sample.function, **sample.arrays | arrays)


def assert_repeats(sample, count):
    expected = [x[0] for x in sample.run(TORCH)]
    results = repeated(sample, count)
    assert {len(x) for x in results} == {count}
    for extreme in (torch.amin, torch.amax):
        assert_near([extreme(x, 0) for x in results], expected, extreme.__name__)


@large
@pytest.mark.parametrize("name", BATCHED)
def test_results_may_pass_2_31_elements(name):
    """The largest does, and so does scratch that grows with it. Most batches pass 65,535 too."""
    sample = make(name)
    assert_repeats(sample, 2**31 // max(x[0].numel() for x in sample.run(TORCH)) + 3)


@large
def test_sparse_gradients_that_are_summed_in_any_order_may_too():
    """The samples' gradients are all repeatable, which for sparse keys is another path."""
    options = {"heads": (2, 2), "lists": Lists(), "invariant": False}
    sample = attention("dense", [(150, 150)] * BATCH, QKV, **options)(seed=0)
    sample = sample._replace(arrays={name: x.cuda() for name, x in sample.arrays.items()})
    assert_repeats(sample, 2**31 // sample.arrays["k"][0].numel() + 3)


@large
def test_a_rotary_table_may_pass_2_31_elements():
    length = 2**25 + 3
    cos, sin = ca.rotary_table(length, 128, like=torch.empty(0, device="cuda"))
    angles = (length - 1) * 10000 ** -(torch.arange(64, dtype=torch.float64, device="cuda") / 64)
    reference.assert_close(torch.stack([cos[-1], sin[-1]]), torch.stack([angles.cos(), angles.sin()]), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["activations", "rms_norm", "merge_state", "merge_states", "merge_segments", "rotary", "append_kv"],
)
def test_long_axes_of_rows(name):
    for axis in range(name == "merge_segments", 4):  # NumPy is slow at many segments, so they come below
        shape = [2, 2, 2, 8]
        shape[axis] = MANY + 14 * (axis == 3)  # whole vectors
        sample = make(name, shape=tuple(shape))
        assert_near(sample.run(CUPY), sample.run(NUMPY), f"shape {shape}")


@pytest.mark.gpu
def test_70000_segments():
    stacks = make("merge_states", shape=(MANY, 2, 2, 8))
    packed = {name: stacks.arrays[name].flatten(0, 1) for name in ("out_s", "lse_s")}
    results = make("merge_segments").run(CUPY, **stacks.arrays | packed, offsets=2 * torch.arange(MANY + 1))
    assert_near([x.flatten() for x in results], [x.flatten() for x in stacks.run(NUMPY)])


@pytest.mark.gpu
def test_long_axes_of_index_builders():
    for shape in set(itertools.permutations((MANY, 1, 2, 2))):
        sample = make("block_mask_to_index", shape=shape)
        mask, (counts, offsets, *_) = sample.arrays["mask"], sample.run(CUPY)
        listed = torch.arange(shape[3], device="cuda") < counts[..., None]
        assert torch.equal(counts.long(), mask.sum(-1))
        assert torch.equal(offsets[listed].long(), 64 * mask.nonzero()[:, 3])

    lines = torch.randint(4 * MANY, (2, 1, 1, MANY))
    assert_near(*[kind.call(ca.lines_to_index, *lines, 100, 4 * MANY) for kind in (CUPY, NUMPY)])
    first = torch.zeros(1, 1, 1, dtype=torch.int32)
    index = CUPY.call(ca.lines_to_index, first, first, 64 * MANY, 64 * MANY)
    assert index.block_offset.flatten().tolist() == list(range(0, 64 * MANY, 64))
    assert index.column_count.flatten().tolist() == [0] + [1] * (MANY - 1)


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 2], ids=["sequences", "heads"])
def test_estimates_for_70000(axis):
    q, k = (normal(1, n, 1, 128).cuda() for n in (2, 300))
    shapes = [(*x.shape[:axis], MANY, *x.shape[axis + 1 :]) for x in (q, k)]
    one = ca.vertical_slash_index(q, k, verticals=40, slashes=50)
    many = ca.vertical_slash_index(q.expand(shapes[0]), k.expand(shapes[1]), verticals=40, slashes=50)
    assert one.column_count.all()
    assert_near(many, [x.expand_as(y) for x, y in zip(one, many, strict=True)])


@pytest.mark.gpu
def test_long_axes_of_keys():
    settings = {"heads": (2, 1), **MEDIUM}
    paged = [Case("paged", [(m, MANY)], page_size=n, **settings) for m in (1, 40) for n in (1, MANY)]
    listed = [Case("dense", [(3, 4 * MANY)], lists=Lists(blocks=9, columns=MANY, full=True), **settings)]
    check(CUPY, *paged, *listed, Case("paged", [(40, MANY)], invariant=True, **settings))


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, 80], ids=["native", "sm80"])
def test_long_axes_of_gradients(force_arch, arch):
    force_arch(arch)
    lengths = [Case("dense", [pair], (1, 1), **MEDIUM) for pair in ((3, MANY), (MANY, 130))]
    heads = [Case("dense", [(1, 3)], (MANY, kv_heads), **MEDIUM) for kv_heads in (1, MANY)]
    check_gradients(CUPY, *lengths, *heads)


@pytest.mark.gpu
def test_gradients_of_70000_sequences():
    q, k, v, d_out = (normal(MANY, 2, 1, 128).cuda() for _ in range(4))
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = reference.attention(*leaves)[0]
    exact = out.detach(), *torch.autograd.grad(out, leaves, d_out.double())
    assert_near(with_gradients(ca.attention, q, k, v, incoming=[d_out]), exact, "dense")
    q, k, v, d_out, *exact = (x.flatten(0, 1) for x in (q, k, v, d_out, *exact))
    offsets = 2 * torch.arange(MANY + 1, device="cuda")
    assert_near(with_gradients(ca.varlen_attention, q, k, v, offsets, incoming=[d_out]), exact, "ragged")


@pytest.mark.parametrize("lacking", ["result", "scratch"])
def test_running_out_of_memory_raises_the_allocators_error_and_the_next_call_works(gpu_kind, lacking):
    from cupy.cuda.memory import OutOfMemoryError

    sample = make("training")
    expected = sample.run(gpu_kind)
    row = normal(1, 1, 1, 128).cuda()
    with pytest.raises(OutOfMemoryError if gpu_kind.name == "cupy" else torch.OutOfMemoryError):
        if lacking == "result":  # of 8 TiB
            gpu_kind.call(ca.attention, row.expand(2**15, 2**20, 1, 128), row, row)
        else:  # two sums for each key and head take 8 TiB
            q, k = row.expand(1, 1, 2**11, 128), row.expand(1, 2**29, 1, 128)
            gpu_kind.call(ca.vertical_slash_index, q, k, verticals=30, slashes=50)
    assert_same_bits(sample.run(gpu_kind), expected)
