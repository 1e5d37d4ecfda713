"""Data, float64 references and error bounds for the functions that make one pass over rows."""

import functools
import math

import pytest
import torch

from .reference import assert_close

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = ("contiguous", "padded", "misaligned", "transposed", "spread")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "none": torch.nn.functional.gelu,
    "tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def sum_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def normal(kind, shape, dtype=torch.float32, spread=1):
    return (torch.randn(shape, dtype=torch.float64) * spread).to(kind.device, dtype)


def states(kind, shape, dtype=torch.float32):
    """Outputs of `shape`, and log-sum-exps far enough apart for a wrong weight to show."""
    return normal(kind, shape, dtype), normal(kind, shape[:-1], sum_dtype(dtype), 3)


def laid_out(tensor, layout):
    """The same values with other strides, and NaN in every gap."""

    def poisoned(*shape):
        return tensor.new_full(shape, math.nan)

    if layout == "contiguous" or tensor.ndim == 0:
        view = poisoned(*tensor.shape)
    elif layout == "padded":  # no two axes can be joined, but rows stay aligned
        *leading, last = tensor.shape
        view = poisoned(*(n + 1 for n in leading), last + 8)[tuple(slice(n) for n in tensor.shape)]
    elif layout == "misaligned":
        view = poisoned(tensor.numel() + 1)[1:].view(tensor.shape)
    elif layout == "transposed":
        view = poisoned(*tensor.shape[::-1]).permute(*reversed(range(tensor.ndim)))
    else:
        view = poisoned(*tensor.shape, 3)[..., 1]
    return view.copy_(tensor)


def backwards(kind, tensor):
    """The same values as a NumPy or CuPy array whose strides are all negative."""
    return kind(tensor.flip(tuple(range(tensor.ndim))))[(slice(None, None, -1),) * tensor.ndim]


def assert_rounded(actual, exact, scale, what="out"):
    """Each element is one rounding from `exact`, after a few in sums of terms as big as `scale`."""
    info = torch.finfo(actual.dtype)
    arithmetic = 16 * torch.finfo(sum_dtype(actual.dtype)).eps * scale
    assert_close(actual, exact, info.eps * (exact.abs() + info.tiny) + arithmetic, what)


def assert_gated(out, activation, gate, *factors):
    assert out.dtype == gate.dtype
    gate, product = gate.double(), math.prod(factor.double() for factor in factors)
    assert_rounded(out, ACTIVATIONS[activation](gate) * product, (gate * product).abs())


def assert_gated_gradients(gradients, activation, inputs, incoming):
    """`gradients` has one member for each of the gate and the factors, None where it was not asked for."""
    gate, *factors = leaves = [x.detach().double().requires_grad_() for x in inputs]
    exact = torch.autograd.grad(ACTIVATIONS[activation](gate) * math.prod(factors), leaves, incoming.double())
    scale = incoming.double().abs() * math.prod(1 + x.detach().abs() for x in leaves)
    for i, (gradient, expected) in enumerate(zip(gradients, exact, strict=True)):
        if gradient is not None:
            assert gradient.dtype == inputs[i].dtype
            assert_rounded(gradient, expected, scale, f"gradient {i}")


def assert_merged(result, outs, lses, base=math.e):
    """`result` is the merge over the first axis of states whose outputs are standard normal."""
    assert result[0].dtype == outs.dtype and result[1].dtype == sum_dtype(outs.dtype)
    lses = lses.double() * math.log(base)
    lse, present = lses.logsumexp(0), lses > -math.inf
    weighted = torch.where(present[..., None], (lses - lse).exp()[..., None] * outs.double(), 0)
    assert_rounded(result[0], weighted.sum(0), 4)
    assert_rounded(result[1], lse / math.log(base), 4 + lse.abs(), "lse")


def assert_segments(result, outs, lses, offsets, segments=None, base=math.e):
    assert len(result[0]) == len(result[1]) == len(offsets) - 1
    for i in range(len(offsets) - 1) if segments is None else segments:
        part = slice(offsets[i], offsets[i + 1])
        assert_merged((result[0][i], result[1][i]), outs[part], lses[part], base)


def captured(function):
    """A CUDA graph of `function`, and the result that its replays refresh."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def large(test):
    """Marks a test that takes gigabytes of GPU memory, and gives them back after it."""

    @functools.wraps(test)
    def freeing(*args, **kwargs):
        test(*args, **kwargs)
        torch.cuda.empty_cache()

    return pytest.mark.gpu(pytest.mark.xdist_group("large")(freeing))
