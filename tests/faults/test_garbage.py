"""Index arrays full of nonsense: no stray write, no hang, and a message from `checked`."""

import pytest
import torch

import cupyattn as ca
from tests.support.kinds import KINDS
from tests.support.samples import BUILDERS, assert_same_bits, make

TORCH, MARGIN, GUARD = KINDS["torch_cuda"], 1 << 16, 0x5A
ANY_VALUE = {"verticals", "slashes", "document"}  # of which any value is valid


def indices_of(sample):
    return [name for name, x in sample.arrays.items() if x.dtype in (torch.int32, torch.int64)]


each_indexed_sample = pytest.mark.parametrize(
    "name", [n for n in BUILDERS if set(indices_of(make(n, "cpu"))) - ANY_VALUE]
)


def scrambled(tensor):
    """Half the entries become extremes, or plausible values with which offsets fall and overlap."""
    limits, highest = torch.iinfo(tensor.dtype), int(tensor[tensor < 10_000].max())
    extremes = torch.tensor([-1, -64, 0, 2**30, 2**31 - 64, 2**31 - 1, limits.min, limits.max])
    wild = extremes[torch.randint(len(extremes), tensor.shape)]
    wrong = torch.where(torch.rand(tensor.shape) < 0.3, wild, torch.randint(highest + 9, tensor.shape))
    return torch.where(torch.rand(tensor.shape) < 0.5, wrong, tensor.cpu()).to(tensor)


def guarded(tensor):
    """A copy, and the bytes on both sides of it."""
    buffer = torch.full((tensor.nbytes + 2 * MARGIN,), GUARD, dtype=torch.uint8, device=tensor.device)
    copy = buffer[MARGIN:-MARGIN].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return copy, (buffer[:MARGIN], buffer[-MARGIN:])


@pytest.mark.gpu
@each_indexed_sample
def test_nothing_is_written_out_of_bounds_and_the_next_call_is_right(name):
    sample = make(name)
    expected, names = sample.run(TORCH), indices_of(sample)
    for chosen in [[one] for one in names] * 3 + [names] * 3:
        arrays = {n: guarded(scrambled(x) if n in chosen else x) for n, x in sample.arrays.items()}
        sample.run(TORCH, **{n: copy for n, (copy, _) in arrays.items()})
        for n, (_, zones) in arrays.items():
            assert (torch.cat(zones) == GUARD).all(), f"wrote beside {n}, with nonsense in {chosen}"
    assert_same_bits(sample.run(TORCH), expected)


@each_indexed_sample
def test_checked_names_an_entry_of_every_index_argument(backend, name):
    sample = make(name, backend.device)
    for argument in set(indices_of(sample)) - ANY_VALUE:
        wrong = torch.full_like(sample.arrays[argument], -7)
        with ca.checked(), pytest.raises(IndexError, match=r"^[\w.]+\[[\d, ]+\] is -7, but must be from"):
            sample.run(backend, **{argument: wrong})
