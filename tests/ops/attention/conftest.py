import pytest

from tests.support.kinds import KINDS


@pytest.fixture(
    params=[
        pytest.param(("numpy", None), id="numpy"),
        pytest.param(("cupy", None), id="native", marks=pytest.mark.gpu),
        pytest.param(("cupy", 80), id="sm80", marks=pytest.mark.gpu),
    ]
)
def kernels(request, force_arch):
    """A kind of array for each set of kernels: NumPy's, this GPU's own, and Ampere's.

    Tests that would only compile shared code a second time take `backend`, which leaves Ampere out.
    """
    name, arch = request.param
    if arch:
        force_arch(arch)
    return KINDS[name]
