"""Functions under autograd, ``torch.compile`` and ``torch.export``."""

import functools
import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks, flex_attention
from torch.utils.checkpoint import checkpoint

import cupyattn as ca
from tests.support import functions, reference


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 80))
        self.log_temperature = torch.nn.Parameter(torch.tensor(0.3))
        self.threshold = torch.nn.Parameter(torch.tensor(0.5))  # that only the mask reads
        self.register_buffer("document", torch.arange(80).view(2, 40) // 7)

    def forward(self, q, cap=1.5, width=4):
        def score_mod(score, b, h, q_idx, kv_idx):
            score = torch.where(q_idx > kv_idx, score * cap, score.clamp(max=2)) * self.log_temperature.exp()
            score += self.table[h][q_idx - kv_idx]
            return score + (kv_idx / q.shape[1]).to(score.dtype)

        mask_mod = and_masks(
            lambda b, h, q_idx, kv_idx: self.document[b, q_idx] == self.document[b, kv_idx],
            lambda b, h, q_idx, kv_idx: q_idx - kv_idx < width + self.threshold,
        )
        return ca.attention(q, q * 0.5, q.flip(1), score_mod=score_mod, mask_mod=mask_mod)


def with_gradients(function, layer, q, *numbers):
    out = function(q := q.detach().requires_grad_(), *numbers)
    return out, *torch.autograd.grad(out.square().sum(), (q, layer.table, layer.log_temperature))


def assert_same(function, layer, q, *numbers):
    torch.testing.assert_close(*(with_gradients(f, layer, q, *numbers) for f in (function, layer)))


def test_autograd_finds_the_tensors():
    layer = Layer().double()
    q = torch.randn(2, 9, 2, 3, dtype=torch.float64, requires_grad=True)
    arguments = (q, layer.table, layer.log_temperature)  # which the check changes in place
    assert torch.autograd.gradcheck(lambda q, *_: layer(q), arguments, fast_mode=True)
    out = layer(q)
    out.sum().backward(retain_graph=True)
    assert layer.threshold.grad is None
    layer.document.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_indices_are_flex_attentions():
    q = torch.randn(2, 3, 9, 16)
    score_mod = functions.bind(functions.every_table, 2, 3, 9, "cpu")
    expected = flex_attention(q, q, q, score_mod=lambda s, b, h, i, j: score_mod(s, b, h, i, j))
    torch.testing.assert_close(ca.attention(q, q, q, score_mod=score_mod, layout="hsd"), expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_with_changing_numbers_and_lengths(backend):
    layer, counter = Layer(), CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for call in range(5):
        assert_same(compiled, layer, torch.randn(2, 9 + call, 2, 8), 0.5 + call, 2 + call)
    assert counter.frame_count == 2


@pytest.mark.gpu
def test_compiled_by_inductor():
    def score_mod(score, b, h, q_idx, kv_idx, factor):
        return score * factor + table[h, q_idx - kv_idx]

    def attend(q, k, v, factor, attention=ca.attention):
        return attention(q, k, v, score_mod=functools.partial(score_mod, factor=factor), mask_mod=mask_mod)

    q, k, v = (torch.randn(2, 700, heads, 64, device="cuda", dtype=torch.float16) for heads in (4, 2, 2))
    table = torch.randn(4, 1400, device="cuda", requires_grad=True)
    mask_mod = functions.bind(functions.same_document, 2, 4, 700, "cuda")
    compiled = torch.compile(attend, fullgraph=True)
    for factor in (0.5, 0.75, 1.25):
        out, expected = compiled(q, k, v, factor), attend(q, k, v, factor)
        with torch.no_grad():
            attend(q, k, v, factor, functools.partial(reference.assert_attention, out))
        gradients = [torch.autograd.grad(x, table, q) for x in (out, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_compiled_in_numpys_spelling_and_inside_a_checkpoint():
    def score_mod(score, b, h, q_idx, kv_idx):
        capped = np.where(q_idx > kv_idx, 3 * np.tanh(score / 3.0), np.clip(score, -1, 1))
        return capped + layer.table[h, q_idx] * kv_idx.astype("float32") * layer.log_temperature

    def attend(q):
        return checkpoint(
            lambda q: ca.attention(q, q + 1, q * 2, score_mod=score_mod), q, use_reentrant=False
        )

    layer, q = Layer(), torch.randn(2, 9, 2, 8)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(f, layer, q) for f in (compiled, attend)))


def test_what_the_compiler_cannot_follow_is_traced_without_it():
    def attend(score_mod):
        return torch.compile(lambda q: ca.attention(q, q, q, score_mod=score_mod), backend="aot_eager")(q)

    def broken(score, b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        return score * kv_idx

    q = torch.randn(9, 2, 8)
    torch.testing.assert_close(attend(broken), ca.attention(q, q, q, score_mod=broken))
    with pytest.raises(TypeError, match="score_mod asks whether"):
        attend(lambda s, b, h, i, j: s if i > j else -s)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_stored_and_trains(strict):
    layer, file = Layer(), io.BytesIO()
    shapes = [{1: torch.export.Dim("length", max=40)}]
    program = torch.export.export(layer, (torch.randn(2, 9, 2, 8),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded, q = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.randn(2, 21, 2, 8)
    torch.testing.assert_close(with_gradients(loaded, loaded, q), with_gradients(layer, layer, q))
    loaded.document = loaded.document.float()
    with pytest.raises((TypeError, RuntimeError), match="dtype"):
        loaded(q)
