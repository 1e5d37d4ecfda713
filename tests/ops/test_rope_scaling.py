import sys

import numpy as np
import pytest
import torch

import cupyattn as ca
from tests.support.compiling import assert_compiles
from tests.support.fake_gpu import fake, plan
from tests.test_manual import blocks

HOST = np.empty(0)
TRAINED = {"original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, **TRAINED}
NESTED = {"full_attention": YARN, "sliding_attention": {"rope_theta": 1e3}}

pytestmark = pytest.mark.filterwarnings("error:scaling has")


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


def assert_tables(tables, expected):
    """Transformers repeats each pair's entry, and rounds its angles to float32."""
    for table, doubled in zip(tables, expected, strict=True):
        np.testing.assert_allclose(np.tile(table, 2), doubled[0], atol=2e-5, rtol=0)


def model_tables(module, length, *layer_type):
    return module(torch.zeros(1), torch.arange(length)[None], *layer_type)


def modeling(family):
    return pytest.importorskip(f"transformers.models.{family}.modeling_{family}")


@pytest.mark.parametrize("share", [1.0, 0.5])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "proportional"},
        {"rope_type": "proportional", "factor": 2.0},
        LLAMA3,
        YARN,
        {**YARN, "factor": None},
        {**YARN, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
        {**YARN, "attention_factor": 1.5},
        {"rope_type": "longrope", **TRAINED},
        {"rope_type": "longrope", "factor": 9.0, **TRAINED},
        {"rope_type": "longrope", "attention_factor": 1.2, **TRAINED},
    ],
)
def test_scalings_agree_with_transformers(scaling, share):
    neox, scaling = modeling("gpt_neox"), {**scaling, "rope_theta": 5e5, "partial_rotary_factor": share}
    if scaling["rope_type"] == "longrope":
        scaling["short_factor"], scaling["long_factor"] = (1 + 3 * torch.rand(2, int(32 * share))).tolist()
    config = neox.GPTNeoXConfig(
        hidden_size=128, num_attention_heads=2, max_position_embeddings=6000, rope_parameters=scaling
    )
    for length in (2, 4096, 4097, 6000, 7000):
        module = neox.GPTNeoXRotaryEmbedding(config)
        amplitude = module(torch.zeros(1), torch.tensor([[0, length - 1]]))[0][0, 0, 0]
        cos, sin = (table[1] for table in ca.rotary_table(length, 64, scaling=config, like=HOST))
        np.testing.assert_allclose(np.arctan2(sin, cos), module.inv_freq, rtol=2e-6)
        np.testing.assert_allclose(np.hypot(sin, cos), amplitude, rtol=2e-6)
    tables = ca.rotary_table(50, 64, scaling=config, like=HOST)
    assert_tables(tables, model_tables(neox.GPTNeoXRotaryEmbedding(config), 50))
    for form in (config.to_dict(), {**config.rope_parameters, "max_position_embeddings": 6000}):
        np.testing.assert_array_equal(ca.rotary_table(50, 64, scaling=form, like=HOST), tables)


def test_every_type_of_transformers_is_known():
    for name in pytest.importorskip("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS:
        with pytest.raises(ValueError, match=f"must be one of .*{name}"):
            ca.rotary_table(2, 8, scaling={"rope_type": "?"}, like=HOST)


def test_nested_settings_of_gemma_4():
    gemma4 = modeling("gemma4")
    whole = gemma4.Gemma4Config()
    module = gemma4.Gemma4TextRotaryEmbedding(whole.text_config)
    for layer_type, dim in (("sliding_attention", 256), ("full_attention", 512)):
        for form in (whole, whole.to_dict(), whole.text_config, whole.text_config.rope_parameters):
            tables = ca.rotary_table(40, dim, scaling=form, layer_type=layer_type, like=HOST)
            assert_tables(tables, model_tables(module, 40, layer_type))


def test_a_layer_with_no_settings_is_not_rotated_and_flat_ones_hold_for_all():
    cos, sin = ca.rotary_table(5, 8, scaling={**NESTED, "local": None}, layer_type="local", like=HOST)
    assert cos.shape == (5, 4) and (cos == 1).all() and not sin.any()
    np.testing.assert_array_equal(
        *(ca.rotary_table(5, 8, scaling=YARN, layer_type=name, like=HOST) for name in ("local", None))
    )


def test_a_configs_own_settings_come_before_its_text_models():
    config = {"rope_parameters": {"rope_theta": 50.0}, "text_config": {"rope_parameters": YARN}}
    np.testing.assert_array_equal(
        ca.rotary_table(5, 8, scaling=config, like=HOST), ca.rotary_table(5, 8, base=50, like=HOST)
    )


def test_hunyuans_alpha():
    hunyuan = modeling("hunyuan_v1_dense")
    scaling = {"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0, "rope_theta": 1e4}
    config = hunyuan.HunYuanDenseV1Config(head_dim=32, rope_parameters=scaling)
    expected = model_tables(hunyuan.HunYuanDenseV1RotaryEmbedding(config), 40)
    assert_tables(ca.rotary_table(40, 32, scaling=config, like=HOST), expected)


def test_an_older_phi_config_with_its_own_amplitudes():
    scaling = {"type": "su", "short_factor": [1], "long_factor": [4], "short_mscale": 2, "long_mscale": 3}
    config = {"rope_scaling": scaling, "original_max_position_embeddings": 8, "rope_theta": 1e4}
    for length, expected in ((8, 2 * np.sin(1)), (9, 3 * np.sin(1 / 4))):
        assert ca.rotary_table(length, 2, scaling=config, like=HOST)[1][1, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "prefix", "axes"),
    [
        ("qwen2_vl", "Qwen2VL", np.repeat([0, 1, 2], [16, 24, 24])),
        ("qwen3_vl", "Qwen3VLText", np.where(np.arange(64) < 60, np.arange(64) % 3, 0)),
    ],
)
def test_the_guides_multimodal_recipe_is_qwens(family, prefix, axes):
    qwen, names = modeling(family), {"np": np, "cp": np, "ca": ca}
    [recipe] = [block for block in blocks("docs/guide.md") if "def multimodal_rotary" in block]
    exec(recipe, names)
    assert any(np.array_equal(axes, names[name]) for name in ("qwen2_axes", "qwen3_axes"))
    config = getattr(qwen, f"{prefix.removesuffix('Text')}TextConfig")(hidden_size=256, num_attention_heads=2)
    config.rope_parameters["mrope_section"] = np.bincount(axes).tolist()
    x, positions = torch.randn(2, 9, 3, 128), torch.randint(30, (3, 2, 9))
    cos, sin = (t[:, :, None] for t in getattr(qwen, f"{prefix}RotaryEmbedding")(config)(x, positions))
    tables = ca.rotary_table(30, 128, scaling=config, like=HOST)
    out = names["multimodal_rotary"](x.numpy(), tables, positions.numpy(), axes)
    np.testing.assert_allclose(out, x * cos + qwen.rotate_half(x) * sin, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "prefix", "dim"), [("qwen2_vl", "Qwen2VL", 80), ("pixtral", "Pixtral", 64)]
)
def test_axial_tables_of_vision_towers(family, prefix, dim):
    config = getattr(modeling(family), f"{prefix}VisionConfig")()
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") != "axial":
        pytest.skip("this transformers has no axial type")
    module, positions = (
        getattr(modeling(family), f"{prefix}VisionRotaryEmbedding")(config),
        torch.randint(9, (7, 2)),
    )
    entries = positions.numpy().repeat(dim // 4, axis=1), np.arange(dim // 2)
    tables = [table[entries] for table in ca.rotary_table(9, dim, scaling=config, like=HOST)]
    assert_tables(tables, [table[None] for table in module(torch.zeros(1), positions)])


@pytest.mark.parametrize(
    "scaling", [{"theta": 1e6}, {"local": {"theta": 1e6}}, {"rope_scaling": None, "local_rope_theta": 1e6}]
)
def test_an_unknown_key_is_named_in_one_warning_at_the_callers_line(scaling):
    with pytest.warns(UserWarning, match="theta'") as caught:
        tables = ca.rotary_table(8, 8, scaling=scaling, layer_type="local", like=HOST)
    assert [warning.filename for warning in caught] == [__file__]
    np.testing.assert_array_equal(tables, ca.rotary_table(8, 8, like=HOST))


def test_torch_compiles_a_call_with_a_config():
    config = modeling("gemma3").Gemma3TextConfig()

    def tables(x):
        return ca.rotary_table(len(x), 16, scaling=config, layer_type="full_attention", like=x)

    x = torch.ones(5)
    torch.testing.assert_close(torch.compile(tables, backend="aot_eager", fullgraph=True)(x), tables(x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"length": -1}, ValueError, "length is -1"),
        ({"length": 2.0}, TypeError, "length must be"),
        ({"dim": 7}, ValueError, "dim is 7"),
        ({"base": 0}, ValueError, "base is 0"),
        ({"like": [1]}, TypeError, "like must be"),
        ({"scaling": "yarn"}, TypeError, "scaling must be"),
        ({"scaling": {"rope_type": "dynamic", "factor": 2}}, ValueError, "needs 'max_position_embeddings'"),
        ({"scaling": LONG}, ValueError, "needs 'max_position_embeddings'"),
        ({"scaling": {**LONG, "long_factor": [1]}}, ValueError, "long_factor'] has 1 entries"),
        ({"scaling": {**LONG, "long_factor": 2.0}}, TypeError, "long_factor'] must be a list"),
        ({"scaling": {**LONG, "short_factor": [1, 0, 1, 1]}}, ValueError, r"short_factor'\]\[1\] is 0"),
        ({"scaling": {"rope_type": ["yarn"]}}, ValueError, "rope_type"),
        ({"scaling": {"rope_scaling": 2}}, TypeError, "scaling has rope_parameters of type int"),
        ({"scaling": NESTED}, ValueError, "layer_type is None.*'full_attention', 'sliding_attention'"),
        ({"scaling": NESTED, "layer_type": "full"}, ValueError, "layer_type is 'full'.*'full_attention'"),
        ({"layer_type": 0}, TypeError, "layer_type must be"),
        ({"scaling": {"factor": 2}}, ValueError, "rope_type None"),
        ({"scaling": {"rope_type": "yarn", "factor": 2}}, ValueError, "original_max_position_embeddings"),
        ({"scaling": {**LLAMA3, "factor": -1}}, ValueError, "factor'] is -1"),
        ({"scaling": {"rope_theta": 5e5}, "base": 1e6}, ValueError, "rope_theta"),
        ({"scaling": {"partial_rotary_factor": 1.5}}, ValueError, "partial_rotary_factor"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ca.rotary_table(**{"length": 4, "dim": 8, "like": HOST, **changes})


@pytest.mark.parametrize("arch", [80, 90])
def test_compiles(arch):
    assert_compiles(plan(ca.rotary_table, 100, 64, like=fake((1,)), arch=arch))
