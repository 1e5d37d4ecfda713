import sys

import numpy as np
import pytest
import torch

import cupyattn as ca
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan

HOST = np.empty(0)
TRAINED = {"original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}


def test_table_is_rounded_once_from_float64(kind):
    cos, sin = kind.call(ca.rotary_table, 70001, 6, base=5e5, like=torch.empty(2, dtype=torch.bfloat16))
    angles = torch.outer(torch.arange(70001.0).double(), 5e5 ** -(torch.arange(3).double() / 3))
    for table, exact in ((cos, angles.cos()), (sin, angles.sin())):
        assert table.dtype == torch.float32
        torch.testing.assert_close(table.cpu().double(), exact, atol=2**-24, rtol=0)


@pytest.mark.gpu
def test_the_default_is_cupy_and_agrees_with_numpy():
    for table, host in zip(
        *(ca.rotary_table(99, 64, scaling=YARN, like=x) for x in (None, HOST)), strict=True
    ):
        np.testing.assert_allclose(table.get(), host, atol=2**-23, rtol=0)


def test_without_cupy_the_error_points_to_like(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="pass a NumPy array or a CPU tensor as like"):
        ca.rotary_table(4, 8)


def test_empty_tables(backend):
    for length, dim in ((0, 8), (3, 0)):
        cos, sin = ca.rotary_table(length, dim, like=backend(torch.ones(1)))
        assert cos.shape == sin.shape == (length, dim // 2)


def test_linear_scaling_stretches_positions():
    stretched = ca.rotary_table(40, 8, scaling={"type": "linear", "factor": 4}, like=HOST)
    np.testing.assert_array_equal(np.array(stretched)[:, ::4], ca.rotary_table(10, 8, like=HOST))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        LLAMA3,
        YARN,
        {**YARN, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
        {**YARN, "attention_factor": 1.5},
    ],
)
def test_scalings_agree_with_transformers(scaling):
    transformers = pytest.importorskip("transformers", minversion="5")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = transformers.LlamaConfig(
        head_dim=128, max_position_embeddings=16384, rope_parameters={**scaling, "rope_theta": 5e5}
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu")
    cos, sin = (table[1] for table in ca.rotary_table(2, 128, scaling=config.rope_parameters, like=HOST))
    np.testing.assert_allclose(np.arctan2(sin, cos), frequencies, rtol=2e-6)
    np.testing.assert_allclose(np.hypot(sin, cos), amplitude, rtol=2e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"length": -1}, ValueError, "length is -1"),
        ({"length": 2.0}, TypeError, "length must be"),
        ({"dim": 7}, ValueError, "dim is 7"),
        ({"base": 0}, ValueError, "base is 0"),
        ({"like": [1]}, TypeError, "like must be"),
        ({"scaling": "yarn"}, TypeError, "scaling must be"),
        ({"scaling": {"rope_type": "dynamic", "factor": 2}}, ValueError, "'dynamic'"),
        ({"scaling": {"factor": 2}}, ValueError, "rope_type None"),
        ({"scaling": {"rope_type": "yarn", "factor": 2}}, ValueError, "original_max_position_embeddings"),
        ({"scaling": {**LLAMA3, "factor": -1}}, ValueError, "factor'] is -1"),
        ({"scaling": {"rope_theta": 5e5}, "base": 1e6}, ValueError, "rope_theta"),
        ({"scaling": {"partial_rotary_factor": 0.5}}, ValueError, "partial_rotary_factor"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ca.rotary_table(**{"length": 4, "dim": 8, "like": HOST, **changes})


@pytest.mark.parametrize("arch", [80, 90])
def test_compiles(arch):
    assert_compiles(plan(ca.rotary_table, 100, 64, like=fake((1,)), arch=arch))
