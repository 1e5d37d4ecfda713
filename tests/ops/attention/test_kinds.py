"""NumPy, CuPy and torch arrays go in and come out as they are."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cupyattn as ca
from tests.support.cases import MEDIUM, SMALL, Case, Inputs, check, every_form, sparse_forms
from tests.support.kinds import KINDS
from tests.support.probes import assert_rows, ramp, zeros


@pytest.mark.parametrize("size", [SMALL, MEDIUM], ids=["float16", "bfloat16"])
def test_every_function(kind, size):
    check(kind, *every_form(causal=True, **size), *sparse_forms(**size))


def test_out_is_returned_or_allocated(kind):
    inputs = Inputs(Case("ragged", [(100, 120), (1, 50)]), kind.device)
    arrays = inputs.converted(kind)
    assert ca.varlen_attention(**arrays)[0] is arrays["out"]
    assert ca.varlen_attention(**{**arrays, "return_lse": False}) is arrays["out"]
    out, lse = map(kind.tensor, ca.varlen_attention(**{**arrays, "out": None}))
    assert out.is_contiguous() and lse.is_contiguous()
    inputs.judge((out, lse))


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, lambda x: x.cpu().numpy()], ids=["list", "numpy"])
def test_indices_from_the_host(kind, convert):
    """The second call has the same shapes, and must not be given the first one's values."""
    for case in every_form()[2:] + sparse_forms():
        for lengths in (case.lengths, case.lengths[::-1]):
            inputs = Inputs(replace(case, lengths=lengths), kind.device)
            inputs.convert_indices(convert)
            inputs.judge(inputs.run(kind))


def test_a_long_table_from_the_host(backend):
    inputs = Inputs(Case("tokens", [(1, 1500), (1, 777), (1, 1001)]), backend.device)
    inputs.convert_indices(torch.Tensor.tolist)
    inputs.judge(inputs.run(backend))


def test_inputs_are_left_alone(backend):
    for case in every_form(causal=True):
        inputs = Inputs(case, backend.device)
        tensors = {n: x for n, x in inputs.arguments.items() if isinstance(x, torch.Tensor) and n != "out"}
        before = {name: x.clone() for name, x in tensors.items()}
        inputs.run(backend)
        torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


def test_options_may_be_numpy_scalars_and_lists(backend):
    inputs = Inputs(Case("dense", [(9, 40)], scale=0.25, causal=True, window=(5, None)), backend.device)
    inputs.arguments.update(scale=np.float32(0.25), causal=np.True_, window=[np.int64(5), None])
    inputs.judge(inputs.run(backend))


@pytest.mark.parametrize("name", ["torch_cpu", pytest.param("torch_cuda", marks=pytest.mark.gpu)])
def test_tensors_are_never_detached_silently(name):
    q, v = (KINDS[name](x) for x in (zeros(1, 1, 1, **MEDIUM), ramp(4, **MEDIUM)))
    v.requires_grad_()
    with torch.no_grad():
        out, lse = ca.attention(q, q.expand_as(v), v, return_lse=True)
    assert out.dtype == torch.bfloat16
    assert_rows((out, lse), [1.5], [4])
    assert not out.requires_grad and ca.attention(q, q.expand_as(v), v).requires_grad


@pytest.mark.gpu
def test_a_cache_is_not_copied():
    inputs = Inputs(Case("paged", [(1, 30_000)], (8, 8), layouts=("heads_first",) * 4, **MEDIUM), "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    inputs.run(KINDS["torch_cuda"])
    assert torch.cuda.max_memory_allocated() - before < inputs.arguments["k_cache"].nbytes


@pytest.mark.gpu
def test_other_cuda_arrays_count_as_cupy():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    q, v = (Foreign(KINDS["cupy"](x)) for x in (zeros(1, 1, 1), ramp(4)))
    assert_rows(map(KINDS["cupy"].tensor, ca.attention(q, v, v, return_lse=True)), [1.5], [4])
