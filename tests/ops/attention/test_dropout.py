"""Dropout's pattern, which a query of zeros and an identity matrix of values lay bare."""

import math
from dataclasses import replace

import pytest
import torch

import cupyattn as ca
from tests.support import reference
from tests.support.cases import SMALL, Case, check
from tests.support.gradient_cases import check_gradients, training_forms
from tests.support.kinds import KINDS

KEYS = SMALL["dim"]


def pattern(kind, leading=(2,), queries=100, **options):
    """Bool (..., heads, queries, keys). Only V has the leading axes."""
    q = torch.zeros(queries, 4, KEYS, dtype=SMALL["dtype"], device=kind.device)
    v = torch.eye(KEYS).to(q)[:, None].expand(*leading, KEYS, 2, KEYS)
    out, lse = kind.call(ca.attention, q, q.new_zeros(KEYS, 2, KEYS), v, **options, return_lse=True)
    weight = 1 / (KEYS * (1 - options["dropout"]))
    torch.testing.assert_close(out, ((out != 0) * weight).to(out))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(KEYS)))
    return (out != 0).transpose(-3, -2).cpu()


def test_results_and_gradients_have_the_one_pattern(backend):
    cases = training_forms(dropout=0.3, causal=True, sinks=True, **SMALL)
    check(backend, replace(cases[2], lengths=[(2, 3000)] * 2, heads=(8, 1)))
    check_gradients(backend, *cases)


def test_keys_that_end_in_the_middle_of_a_tile(backend):
    check(backend, Case("padded", [(150, 191), (150, 192), (150, 193)], dropout=0.3, **SMALL))


@pytest.mark.parametrize("seed", [0, -1, 2**64 + 5])
def test_sequences_are_numbered_over_the_leading_axes(backend, seed):
    """The lengths keep the leading axes from merging, so the call is several problems."""
    for shape in ((3, 1), (1, 2)):
        lengths = torch.full(shape, KEYS)
        actual = pattern(backend, (3, 2), 70, dropout=0.5, seed=seed, kv_lens=lengths).flatten(0, 1)
        expected = [reference.dropout_pattern(seed, 0.5, b, 4, 70, KEYS) for b in range(6)]
        assert torch.equal(actual, torch.stack(expected))


@pytest.mark.parametrize("rate", [0.01, 0.5, 0.9])
def test_rate_and_independence(backend, rate):
    """Every bound is five standard deviations."""
    kept = torch.stack([pattern(backend, (8,), 256, dropout=rate, seed=seed) for seed in (7, 8)])
    x = (kept.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))
    assert x.mean().abs() < 5 / math.sqrt(x.numel())
    for axis, length in enumerate(x.shape):  # seeds, sequences, heads, queries and keys
        means = x.movedim(axis, 0).flatten(1).mean(dim=1)
        assert means.abs().max() < 5 / math.sqrt(x.numel() / length)
        for lag in {1, length // 2}:
            products = x.narrow(axis, 0, length - lag) * x.narrow(axis, lag, length - lag)
            assert products.mean().abs() < 5 / math.sqrt(products.numel()), (axis, lag)


def test_with_no_seed_each_call_differs_and_torch_follows_its_own(kind):
    def two_calls():
        torch.manual_seed(3)
        return pattern(kind, dropout=0.5), pattern(kind, dropout=0.5)

    (a, b), (c, d) = two_calls(), two_calls()
    assert not torch.equal(a, b)
    assert torch.equal(a, c) == torch.equal(b, d) == kind.name.startswith("torch")


def test_a_seed_in_an_array_is_read_by_each_call(kind):
    seed = torch.zeros((), dtype=torch.int64, device=kind.device)
    for value in (5, 6):
        actual = pattern(kind, dropout=0.5, seed=seed.fill_(value))
        assert torch.equal(actual, pattern(KINDS["numpy"], dropout=0.5, seed=value))


def test_the_backward_pass_keeps_a_seed_that_was_drawn(backend):
    v = torch.eye(KEYS, dtype=SMALL["dtype"], device=backend.device)
    out, pullback = ca.vjp(ca.attention, *map(backend, (0 * v, v, v)), dropout=0.5, wrt=("v",))
    assert torch.equal(backend.tensor(pullback(backend(v))[0]).T, backend.tensor(out))


def test_no_dropout_ignores_the_seed_and_draws_nothing():
    x, state = torch.randn(5, 2, 8), torch.get_rng_state()
    assert torch.equal(ca.attention(x, x, x, dropout=0.0, seed=1), ca.attention(x, x, x))
    assert torch.equal(torch.get_rng_state(), state)
