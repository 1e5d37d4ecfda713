"""Models with random weights under `patch_sdpa`, against themselves in float64 without it.

timm and diffusers are in the extra "models".
"""

import copy
import functools
import re
from unittest import mock

import pytest
import torch

from cupyattn.compat import patch_sdpa, sdpa
from tests.support.kinds import kind_params


def transformer():
    model = torch.nn.Transformer(128, 2, 1, 1, 16, dropout=0.0, batch_first=True)
    padding = torch.arange(9) >= torch.tensor([[9], [4]])
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding)
    masks |= {"tgt_mask": torch.ones(5, 5, dtype=torch.bool).triu(1), "tgt_is_causal": True}
    return model, [torch.randn(2, 9, 128), torch.randn(2, 5, 128)], masks


def vit():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(32, 8, num_classes=8, embed_dim=128, depth=1, num_heads=2)
    return model, [torch.randn(2, 3, 32, 32)], {}


def swin():
    """Its second block shifts the windows, so the learned bias has a mask added."""
    timm = pytest.importorskip("timm")
    model = timm.models.SwinTransformer(
        32, num_classes=8, embed_dim=128, depths=[2], num_heads=[2], window_size=4, drop_path_rate=0.0
    )
    for module in model.modules():
        if hasattr(module, "relative_position_bias_table"):
            module.fused_attn = True  # timm's default for Swin is the formula
            torch.nn.init.normal_(module.relative_position_bias_table)
    return model, [torch.randn(2, 3, 32, 32)], {}


def unet():
    model = pytest.importorskip("diffusers").UNet2DConditionModel(
        down_block_types=["CrossAttnDownBlock2D"], up_block_types=["UpBlock2D"], mid_block_type=None,
        block_out_channels=[128], layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
    )  # fmt: skip
    options = {"encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [3]]), "return_dict": False}
    return model, [torch.randn(2, 4, 6, 6), torch.tensor([3.0, 50.0]), torch.randn(2, 7, 16)], options


@pytest.mark.parametrize("torch_kind", kind_params(["torch_cpu", "torch_cuda"]))
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("build", [transformer, vit, swin, unet])
def test_a_model_runs_our_attention_and_agrees(build, training, compiled, torch_kind):
    def outcome(dtype, wrap=lambda model: model):
        own = copy.deepcopy(model).to(dtype).train(training)
        with torch.set_grad_enabled(training):
            out = wrap(own)(*(x.to(dtype) for x in inputs), **options)
        out = out[0] if isinstance(out, tuple) else out
        if not training:
            return [out.double()]
        gradients = torch.autograd.grad(out.sin().sum(), list(own.parameters()))
        return out.double(), torch.cat([x.flatten().double() for x in gradients])

    with torch.device(torch_kind.device):
        model, inputs, options = build()
    for name, weight in model.named_parameters():
        if re.search(r"(in_proj_|qkv\.|to_q\.)weight", name):  # so that the scores are peaked
            torch.nn.init.normal_(weight, std=0.15)
    torch.compiler.reset()
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True, disable=not compiled)
    # Torch's function would raise with no back end, so every call is seen to be ours.
    with patch_sdpa(), torch.nn.attention.sdpa_kernel([]):
        actual = outcome(torch.float16 if torch_kind.on_gpu else torch.float32, wrap)
    for ours, expected in zip(actual, outcome(torch.float64), strict=True):
        assert (ours - expected).norm() < (0.02 if torch_kind.on_gpu else 1e-4) * expected.norm()


def test_the_fused_path_for_inference_is_not_taken():
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.randn(2, 5, 8)
    with patch_sdpa(), torch.no_grad(), mock.patch.object(sdpa, "run_as", wraps=sdpa.run_as) as ours:
        layer(x)
        layer.self_attn(x, x, x, need_weights=False)
    assert ours.call_count == 2
