"""Score and mask functions in every form of attention, forward and backward, against float64.

Each function is a kernel to compile in each form, so most tests share `BOTH`.
"""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.ops.attention.conftest import kernels  # noqa: F401
from tests.support import functions
from tests.support.cases import MEDIUM, Case, check, every_form, sparse_forms
from tests.support.gradient_cases import check_gradients, training_forms
from tests.support.sparse_lists import Lists

BOTH = {"score_mod": functions.relative, "mask_mod": functions.same_document}
LONG = [(1100, 1100), (700, 1300)]  # for which the GPU skips tiles


def test_every_form(kernels):  # noqa: F811
    check(kernels, *every_form(**BOTH), *sparse_forms(**BOTH), Case("ragged", LONG, causal=True, **BOTH))


def test_gradients_in_every_form(kernels):  # noqa: F811
    long = Case("dense", LONG[:1] * 2, **BOTH)
    check_gradients(kernels, *training_forms(**BOTH), *sparse_forms(**BOTH), long)


def test_every_kind_of_array(kind):
    check_gradients(kind, Case("padded", [(150, 170), (150, 90)], **BOTH))


@pytest.mark.parametrize(
    "mask_mod",
    [functions.same_document, functions.prefix_or_band, functions.neighbourhood, functions.needles],
)
def test_masks_that_hide_whole_tiles(backend, mask_mod):
    case = Case("ragged", [*LONG, (300, 129)], mask_mod=mask_mod, **MEDIUM)
    padded = replace(case, form="padded", lengths=[(640, 1500), (640, 641)], causal=True)
    check_gradients(backend, case, padded)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("score_mod", [functions.bucketed, functions.every_table])
def test_tables_train(backend, score_mod, invariant):
    options = {"score_mod": score_mod, "invariant": invariant, **MEDIUM}
    ragged = Case("ragged", [(130, 300), (200, 133), (0, 20), (3, 0)], causal=True, **options)
    check_gradients(backend, Case("dense", [(600, 600)] * 2, **options), ragged)


def test_alibi_slopes_train(backend):
    cases = [training_forms(alibi_slopes="h")[0], training_forms(alibi_slopes="bh", causal=True)[3]]
    check_gradients(backend, *cases)


def test_the_order_of_all_options(backend):
    options = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": "bh", "window": (120, 9), "sinks": True}
    case = training_forms(bias="bhqk", mask="qk", dropout=0.25, **options, **BOTH)[1]
    check_gradients(backend, case)


def test_a_float8_cache(backend):
    check(backend, Case("paged_ragged", [(1, 700), (200, 333)], float8="bh", **BOTH))


def test_sparse_attention_takes_a_mask_and_a_bias(backend):
    case = Case("dense", [(200, 450)] * 2, lists=Lists(), bias="bhqk", mask="bhqk")
    check_gradients(backend, case, replace(case, bias="hk", mask="qk", causal=True))


def test_what_a_function_gives_at_hidden_pairs_has_no_effect(backend):
    check_gradients(backend, *training_forms(score_mod=functions.hostile_ahead, causal=True)[::3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes(backend, dtype):
    options = {"score_mod": functions.every_table, "mask_mod": functions.prefix_or_band}
    check_gradients(backend, Case("padded", [(150, 600), (150, 101)], dtype=dtype, dim=32, **options))


def test_random_functions(backend):
    lengths = [(600, 700), (130, 130)] if backend.on_gpu else [(37, 50), (20, 14)]
    sizes = {} if backend.on_gpu else {"dtype": torch.float64, "dim": 4}

    @settings(max_examples=5 if backend.on_gpu else 60, phases=[Phase.generate])
    @given(functions.any_score_mod(), functions.any_mask_mod(), st.booleans())
    def run(score_mod, mask_mod, causal):
        case = Case("ragged", lengths, score_mod=score_mod, mask_mod=mask_mod, causal=causal, **sizes)
        check_gradients(backend, case)

    run()
