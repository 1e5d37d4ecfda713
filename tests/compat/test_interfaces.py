"""Signatures and import paths, which unchanged callers depend on."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cupyattn as ca
from cupyattn.compat import colossalai, flash_attn, vllm_flash_attn

from .data import assert_sequences, ints, queries, random

TAIL = """dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False"""
SPARSE_TAIL = """dropout_p=0.0, softmax_scale=None, causal=False, softcap=0.0, alibi_slopes=None,
    deterministic=False, return_attn_probs=False, *, return_softmax_lse=False, out=None"""
CACHE = """q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False"""
RAGGED = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SPARSE = "q, k, v, block_count, block_offset, column_count, column_index"
DESCALES = "scheduler_metadata=None, q_descale=None, k_descale=None, v_descale=None"
VERSION = "fa_version=2, s_aux=None, cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None"
TOKENS = "q, k, v, attn_out, kv_cache_loc, kv_cache_start_loc, kv_cache_seq_len, max_len_in_batch"

SIGNATURES = {
    flash_attn.flash_attn_func: f"q, k, v, {TAIL}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv, {TAIL}",
    flash_attn.flash_attn_kvpacked_func: f"q, kv, {TAIL}",
    flash_attn.flash_attn_varlen_func: f"q, k, v, {RAGGED}, {TAIL}, block_table=None",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q, kv, {RAGGED}, {TAIL}",
    flash_attn.flash_attn_with_kvcache: CACHE,
    vllm_flash_attn.flash_attn_varlen_func: f"""q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k,
        cu_seqlens_k=None, seqused_k=None, q_v=None, {TAIL.replace("(-1, -1)", "None")}, block_table=None,
        return_softmax_lse=False, out=None, {DESCALES}, num_splits=0, {VERSION}, output_scale=None,
        mask_mod=None, block_sparse_tensors=None, aux_tensors=None, aux_tensor_leading_dims=None,
        dynamic_causal=None""",
    vllm_flash_attn.flash_attn_with_kvcache: f"{CACHE}, *, out=None, {DESCALES}, {VERSION}",
    vllm_flash_attn.get_scheduler_metadata: """batch_size, max_seqlen_q, max_seqlen_k, num_heads_q,
        num_heads_kv, headdim, cache_seqlens, qkv_dtype=None, headdim_v=None, cu_seqlens_q=None,
        cu_seqlens_k_new=None, cache_leftpad=None, page_size=None, max_seqlen_k_new=0, causal=False,
        window_size=(-1, -1), has_softcap=False, num_splits=0, pack_gqa=None, sm_margin=0""",
    vllm_flash_attn.is_fa_version_supported: "fa_version, device=None",
    vllm_flash_attn.fa_version_unsupported_reason: "fa_version, device=None",
    vllm_flash_attn.sparse_attn_func: f"{SPARSE}, {SPARSE_TAIL}",
    vllm_flash_attn.sparse_attn_varlen_func: f"{SPARSE}, {RAGGED}, {SPARSE_TAIL}",
    vllm_flash_attn.convert_vertical_slash_indexes: """q_seqlens, kv_seqlens, vertical_indexes, slash_indexes,
        context_size, block_size_M, block_size_N, causal=True""",
    colossalai.Llama2TokenAttentionForwards.token_attn: f"{TOKENS}, other_kv_index",
    colossalai.token_attention_fwd: f"{TOKENS}, alibi=None",
    colossalai.LlamaActCombine.apply: "x_gate, x_up, activation='swiglu'",
    colossalai.rotary_embedding: "q, k, cos, sin, k_cache=None, block_tables=None, kv_lengths=None",
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_signature_is_upstreams(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert str(inspect.Signature(bare)) == f"({' '.join(SIGNATURES[function].split())})"


def run_script(script, folder, device="cpu"):
    """In a new interpreter that sees a GPU only if asked to, and finds packages in `folder`."""
    path = os.pathsep.join([str(Path(ca.__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path} | (
        {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_install_gives_every_upstream_path(tmp_path):
    script = """
import importlib.util, sys, warnings
from cupyattn import compat
compat.install(force=True)
warnings.simplefilter("error")
compat.install()
warnings.resetwarnings()

import colossalai.kernel.triton, flash_attn, flashinfer.triton, vllm_flash_attn
from colossalai.kernel.triton import rotary_embedding, token_attention_fwd
from colossalai.kernel.triton.llama_act_combine_kernel import LlamaActCombine
from colossalai.kernel.triton.token_attention_kernel import Llama2TokenAttentionForwards
from flash_attn.flash_attn_interface import flash_attn_varlen_func
from flashinfer.triton.cascade import variable_length_merge_states
from vllm_flash_attn.flash_attn_interface import get_scheduler_metadata, is_fa_version_supported
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_interface import flash_attn_combine
from vllm.vllm_flash_attn import compile_flash_attn_varlen_func_from_specs
from vllm.vllm_flash_attn.flash_attn_interface import FA3_AVAILABLE
from vllm.vllm_flash_attn.layers.rotary import apply_rotary_emb as vllms

import importlib.metadata as metadata
assert metadata.version("flash-attn") == flash_attn.__version__ and metadata.version("flash_attn_3")
assert vllms is apply_rotary_emb is compat.flash_attn.layers.rotary.apply_rotary_emb
assert flash_attn is compat.flash_attn and flash_attn_varlen_func is flash_attn.flash_attn_varlen_func
assert get_scheduler_metadata is vllm_flash_attn.get_scheduler_metadata
assert flashinfer.triton.cascade.merge_state is compat.flashinfer.triton.cascade.merge_state
assert colossalai.kernel.triton.token_attention_kernel.token_attention_fwd is token_attention_fwd
assert importlib.util.find_spec("flash_attn") is not None
assert "torch" not in sys.modules and "cupy" not in sys.modules
assert is_fa_version_supported(2) is False and "GPU" in vllm_flash_attn.fa_version_unsupported_reason(3)
"""
    run_script(script, tmp_path)


def test_install_keeps_a_real_package_unless_forced(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("real = True")
    (tmp_path / "flash_attn/layers.py").touch()
    script = """
import sys, warnings
from cupyattn import compat
with warnings.catch_warnings(record=True) as caught:
    compat.install("flash_attn")
assert len(caught) == 1 and "force=True" in str(caught[0].message)
import flash_attn.layers
assert flash_attn.real

compat.install("flash_attn", force=True)
import flash_attn
assert flash_attn is compat.flash_attn
assert "flash_attn.layers" not in sys.modules and "flashinfer" not in sys.modules
"""
    run_script(script, tmp_path)


def test_install_reaches_inside_a_real_vllm(tmp_path):
    (tmp_path / "vllm/vllm_flash_attn").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("from vllm.vllm_flash_attn import flash_attn_varlen_func")
    (tmp_path / "vllm/vllm_flash_attn/__init__.py").write_text("raise ImportError('no extensions')")
    script = """
import sys, warnings
from cupyattn import compat
with warnings.catch_warnings(record=True) as caught:
    compat.install("vllm_flash_attn")
assert len(caught) == 1 and "vllm.vllm_flash_attn is installed" in str(caught[0].message)
compat.install("vllm_flash_attn", force=True)
assert "vllm" not in sys.modules
import vllm
assert vllm.vllm_flash_attn is compat.vllm_flash_attn
assert vllm.flash_attn_varlen_func is compat.vllm_flash_attn.flash_attn_varlen_func
"""
    run_script(script, tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transformers_runs_its_flash_attention_on_the_stand_ins(device, tmp_path):
    script = """
import contextlib, torch, transformers
from unittest import mock
from transformers import modeling_flash_attention_utils as flash
from transformers.utils import import_utils
from cupyattn import compat

assert not import_utils.is_flash_attn_2_available()  # which it remembers
compat.install(force=True)  # FlashAttention-4, if installed, has the same package
config = dict(vocab_size=9, hidden_size=128, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
ids = torch.arange(8, device=device).view(2, 4)
mask, positions = (ids != 4).long(), ids.view(1, 8) % 5

def run(name, dtype):
    torch.manual_seed(0)
    pretend = mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True)  # it insists on a GPU
    with pretend if device == "cpu" else contextlib.nullcontext():
        llama = transformers.LlamaConfig(**config, initializer_range=0.15)
        model = transformers.AutoModel.from_config(llama, attn_implementation=name).half().to(device, dtype)
    packed = model(ids.view(1, 8), position_ids=positions, use_cache=False)[0][0]
    return torch.cat([model(ids)[0].flatten(0, 1), model(ids, mask)[0][mask == 1], packed]).float()

dtype = torch.float32 if device == "cpu" else torch.float16
exact = run("eager", torch.float32)
allowed = 1e-5 * exact.norm() + 2 * (run("eager", dtype) - exact).norm()
for name in ("flash_attention_2", "flash_attention_3"):
    assert (run(name, dtype) - exact).norm() < allowed
    assert flash._flash_varlen_fn.__module__.startswith("cupyattn")
"""
    run_script(f"device = {device!r}{script}", tmp_path, device)


def test_install_names_an_unknown_library_and_installs_nothing():
    before = sys.modules.get("vllm_flash_attn")
    with pytest.raises(ValueError, match="xformers"):
        ca.compat.install("vllm_flash_attn", "xformers")
    assert sys.modules.get("vllm_flash_attn") is before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inference_mode_and_another_default_device(device):
    with torch.inference_mode():
        q, kv = queries(2, 1, 4, 64, device=device), random(2, 2, 9, 2, 64, device=device)
        caches, lengths = torch.zeros_like(kv), ints([0, 0]).to(device)
        with torch.device("cuda" if device == "cuda" else "meta"):
            result = vllm_flash_attn.flash_attn_with_kvcache(
                q, *caches, *kv, None, None, lengths, return_softmax_lse=True
            )
        assert_sequences(result, q, kv.transpose(0, 1))
