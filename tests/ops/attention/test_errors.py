"""Mistakes that the host can see raise before anything is written, and name the argument."""

import math

import numpy as np
import pytest
import torch

import cupyattn as ca
from tests.support.cases import FLOAT8, Case, Inputs
from tests.support.probes import ints, zeros
from tests.support.sparse_lists import Lists
from tests.support.storage import GUARD

# Changes to a valid call with 2 sequences of 5 queries and 40 keys, 4 heads on 2, and head dim 64.
MISTAKES = {
    "dense": [
        ({"q": [[1.0]]}, TypeError, "q must be a CuPy, NumPy or torch array, but is list"),
        ({"v": None}, TypeError, "v must be .* but is NoneType"),
        ({"q": zeros(2, 5, 4, dtype=torch.int32)}, TypeError, "q has dtype int32, but must be float16"),
        ({"k": zeros(2, 40, 2).float()}, TypeError, "k has dtype float32, but must have q's dtype, float16"),
        ({"q": zeros()}, ValueError, r"q has shape \(64,\), but needs the axes"),
        ({"k": zeros(2, 40, 2, dim=32)}, ValueError, r"k has shape \(2, 40, 2, 32\) .* same head dim"),
        ({"v": zeros(2, 39, 2)}, ValueError, r"v has shape \(2, 39, 2, 64\) .* same keys and heads"),
        ({"q": zeros(2, 5, 3)}, ValueError, "q's 3 heads must be a multiple of k's 2"),
        ({"q": zeros(3, 5, 4)}, ValueError, r"k has the leading axes \(2,\), which do not broadcast"),
        ({"layout": "bhsd"}, ValueError, "layout is 'bhsd'"),
        ({"kv_lens": ints([1, 2, 3])}, ValueError, r"kv_lens has shape \(3,\)"),
        ({"window": 128}, TypeError, r"write window=\(127, 0\)"),
        ({"window": (1, 2, 3)}, TypeError, "window .* must be a pair"),
        ({"window": (1.5, 0)}, TypeError, "window .* integer or None"),
        ({"window": (-1, -1)}, ValueError, "window .* None leaves one open"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0, but must be positive"),
        ({"softcap": math.inf}, ValueError, "softcap is inf"),
        ({"causal": "no"}, TypeError, "causal is 'no'"),
        ({"dropout": 1.0}, ValueError, "dropout is 1.0, but must be at least 0 and below 1"),
        ({"dropout": -0.1}, ValueError, "dropout is -0.1"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a number"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed is 1.5"),
        ({"dropout": 0.1, "seed": torch.arange(2)}, ValueError, r"seed has .* \(2,\), but must be one int64"),
        ({"invariant": "yes"}, TypeError, "invariant is 'yes'"),
        ({"k_scale": 2.0}, ValueError, "k_scale is only for a float8 array, but k has dtype float16"),
        (
            {"k": zeros(2, 40, 2).to(FLOAT8)},
            TypeError,
            "k has dtype float8_e4m3fn, which beside q's float16 is only for caches",
        ),
        ({"q": zeros(2, 5, 4).to(FLOAT8)}, TypeError, "k has dtype float16, but must have q's dtype, float8"),
        ({"q_scale": 2.0}, ValueError, "q_scale is only for a float8 array, but q has dtype float16"),
        ({"precision": "4bit"}, ValueError, "precision is '4bit', but must be None or '8bit'"),
        ({"precision": ["8bit"]}, ValueError, r"precision is \['8bit'\]"),
        ({"return_lse": None}, TypeError, "return_lse is None"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks has shape \(2,\), .* each of 4 heads"),
        ({"alibi_slopes": torch.zeros(3, 4)}, ValueError, r"alibi_slopes has shape \(3, 4\)"),
        ({"bias": torch.zeros(5, 41)}, ValueError, r"bias has shape \(5, 41\), .* \(2, 4, 5, 40\)"),
        ({"bias": torch.ones(5, 40).bool()}, TypeError, "bias has dtype bool"),
        ({"mask": torch.ones(5, 40)}, TypeError, "mask has dtype float32, but must be bool"),
        ({"out": zeros(2, 5, 2)}, ValueError, r"out has shape \(2, 5, 2, 64\), but the result has"),
        ({"out": zeros(2, 5, 4).float()}, TypeError, "out has dtype float32"),
    ],
    "ragged": [
        ({"q": zeros(2, 5, 4)}, ValueError, r"q has shape .* \(tokens, heads, dim\)"),
        ({"q_offsets": None}, TypeError, "q_offsets must be"),
        ({"q_offsets": ints([])}, ValueError, r"q_offsets has shape \(0,\)"),
        ({"q_offsets": [0.0, 5.0, 10.0]}, TypeError, "q_offsets has dtype float64"),
        ({"kv_offsets": ints([0, 40])}, ValueError, r"kv_offsets has shape \(2,\), .* needs 3"),
        ({"mask": torch.ones(1).bool()}, ValueError, "mask is only for attention"),
    ],
    "paged": [
        ({"k_cache": zeros(40, 2)}, ValueError, r"k_cache has shape .* \(pages, page_size, kv_heads, dim\)"),
        ({"v_cache": zeros(1, 16, 2)}, ValueError, "v_cache has shape .* same keys and heads"),
        ({"page_table": torch.zeros(2, 3)}, TypeError, "page_table has dtype float32, .* int32 or int64"),
        ({"page_table": ints([0, 1])}, ValueError, r"page_table has shape \(2,\)"),
        ({"page_table": ints([[0, 1, 2]])}, ValueError, "page_table has shape .* q has 2 sequences"),
        ({"page_table": [[0, 1, 2], [3]]}, ValueError, "page_table must be an array or a rectangular list"),
        ({"kv_lens": ints([40])}, ValueError, r"kv_lens has shape \(1,\)"),
        ({"kv_lens": ints([4, 4], torch.int16)}, TypeError, "kv_lens has dtype int16"),
        ({"v_scale": torch.ones(2)}, ValueError, "v_scale is only for a float8 array"),
        ({"dropout": 0.1}, ValueError, "dropout is only for dense and ragged attention"),
        ({"kv_lens": None}, TypeError, "kv_lens must be"),
    ],
    "tokens": [
        ({"q": zeros(2, 1, 4)}, ValueError, r"q has shape .* \(batch, heads, dim\)"),
        ({"token_table": torch.zeros(2, 40)}, TypeError, "token_table has dtype float32"),
        ({"bias": torch.zeros(1)}, ValueError, "bias is only for attention"),
    ],
}


def valid_inputs(kind, form, **settings):
    return Inputs(Case(form, [(1 if form == "tokens" else 5, 40)] * 2, **settings), kind.device)


def assert_refused(kind, inputs, change, error, message):
    with pytest.raises(error, match=message):
        kind.call(inputs.function, **{**inputs.arguments, **change})
    assert (inputs.guard_zone == GUARD).all()


@pytest.mark.parametrize("form", MISTAKES)
def test_mistakes(backend, form):
    inputs = valid_inputs(backend, form)
    for mistake in MISTAKES[form]:
        assert_refused(backend, inputs, *mistake)


def test_sparse_mistakes(backend):
    inputs = valid_inputs(backend, "dense", lists=Lists())
    index = inputs.arguments["index"]
    for change, error, message in [
        ({"index": index[:3]}, TypeError, "index must be a SparseIndex"),
        ({"index": index._replace(block_count=index[0].float())}, TypeError, "block_count has dtype float32"),
        ({"index": index._replace(column_index=index[3][:, :3])}, ValueError, "column_index has shape"),
        ({"index": index._replace(block_offset=index[1][0, 0])}, ValueError, "block_offset .* needs 4 axes"),
        ({"q": zeros(2, 65, 4)}, ValueError, "65 queries need 2 lists"),
        ({"kv_offsets": ints([0, 40, 80])}, ValueError, "kv_offsets was given without q_offsets"),
        ({"dropout": 0.1}, ValueError, "dropout is only for dense and ragged attention"),
        ({"precision": "8bit"}, ValueError, "precision is only for dense and ragged attention"),
        ({"q": zeros(2, 5, 4).to(FLOAT8)}, TypeError, "q has dtype float8_e4m3fn"),
        ({"bias": torch.zeros(7)}, ValueError, "bias has shape"),
    ]:
        assert_refused(backend, inputs, change, error, message)


def test_float8_mistakes(backend):
    inputs = valid_inputs(backend, "paged", float8="number")
    wide, q = inputs.arguments["v_cache"].half(), zeros(2, 5, 4).to(FLOAT8)
    for change, error, message in [
        ({"v_cache": wide}, TypeError, "v_cache has dtype float16, but must have k_cache's dtype"),
        ({"k_cache": wide}, TypeError, "v_cache has dtype float8_e4m3fn, but must have q's dtype"),
        ({"precision": "8bit"}, ValueError, "precision is only for dense and ragged attention"),
        (
            {"q": q, "out": zeros(2, 5, 4).float()},
            TypeError,
            "out has dtype float32, but must be bfloat16 or float16",
        ),
        ({"q": q, "q_scale": -1}, ValueError, "q_scale is -1, but must be positive"),
        ({"q": q, "q_scale": torch.ones(4)}, ValueError, r"q_scale has shape \(4,\), .* \(2, 2\)"),
        ({"k_scale": 0.0}, ValueError, "k_scale is 0.0, but must be positive"),
        ({"v_scale": math.nan}, ValueError, "v_scale is nan"),
        ({"k_scale": "1"}, TypeError, "k_scale must be"),
        ({"v_scale": torch.ones(4)}, ValueError, r"v_scale has shape \(4,\), .* \(2, 2\)"),
    ]:
        assert_refused(backend, inputs, change, error, message)


def test_out_must_have_memory_of_its_own(kind):
    pool = zeros(4, 9, 2).to(kind.device)
    q, k, v, out = pool[:, :8]
    kind.call(ca.attention, q, k, v, out=out)  # on the GPU, the calls below replay this one's plan
    for name, alias in (("q", q), ("k", pool[1, 1:]), ("v", v)):
        with pytest.raises(ValueError, match=f"out shares memory with {name}"):
            kind.call(ca.attention, q, k, v, out=alias)
    with pytest.raises(ValueError, match="out is written to"):
        kind.call(ca.attention, q, k, v, out=out[:1].expand_as(out))


def test_out_must_be_writeable():
    q = np.zeros((2, 4))
    with pytest.raises(ValueError, match="out is read-only"):
        ca.attention(q, q, q, out=np.frombuffer(bytes(64)).reshape(2, 4))


def test_kinds_do_not_mix(kind):
    q = kind(zeros(4, 2))
    other = zeros(4, 2) if kind.name == "numpy" else zeros(4, 2).numpy()
    with pytest.raises(TypeError, match=r"k is a .* on the host, but q is a"):
        ca.attention(q, other, q)
