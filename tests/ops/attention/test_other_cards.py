"""Runs the kernels, tiles and shared memory that are chosen for other cards."""

import numpy as np
import pytest

from tests.support.cases import MEDIUM, SMALL, Case, check
from tests.support.gradient_cases import check_gradients
from tests.support.kinds import KINDS
from tools.sanitizer_cases import CASES, Data

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("arch", [75, 80, 86, 89, 100, 120])]


def test_attention(force_arch, arch):
    """A batch that mixes lengths launches both the prefill and the decode."""
    force_arch(arch)
    sizes = [MEDIUM, SMALL] if arch == 75 else [MEDIUM]  # which has an MMA for float16 only
    lengths = [(150, 200), (1, 700), (3, 40), (0, 5)]
    options = {"heads": (8, 2), "window": (300, 0), "sinks": True}
    check(KINDS["cupy"], *[Case("paged_ragged", lengths, **options, **size) for size in sizes])


def test_gradients(force_arch, arch):
    force_arch(arch)
    check_gradients(KINDS["cupy"], Case("dense", [(150, 200)] * 2, causal=True, **MEDIUM))


@pytest.mark.parametrize("name", ["merges", "rows", "rotary", "index builders"])
def test_the_other_functions_agree_with_this_cards(force_arch, arch, name):
    def arrays(result):
        return [x for part in result for x in arrays(part)] if isinstance(result, tuple | list) else [result]

    def results():
        found = arrays(CASES[name].run(Data(pytest.importorskip("cupy").asarray)))
        return [x.get().astype(np.float64) for x in found]

    expected = results()
    force_arch(arch)
    for actual, own in zip(results(), expected, strict=True):
        np.testing.assert_allclose(actual, own, rtol=2**-10, atol=2**-20)  # one rounding in float16
