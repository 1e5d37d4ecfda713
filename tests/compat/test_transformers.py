"""Whole models against their own eager attention, and the function that they call against the reference."""

import copy
import functools
import os
from types import SimpleNamespace

import pytest
import torch
import transformers

import cupyattn as ca
from tests.support import reference
from tools import transformers_sweep

pytestmark = pytest.mark.xdist_group("transformers")  # so that models and kernels are built once

LENGTH, WINDOW, VOCABULARY = 72, 20, 50
# Large weights make the scores peaked. Every expert is used, so that rounding cannot change the routing.
SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=32, num_hidden_layers=2, num_attention_heads=4,
    initializer_range=0.2, pad_token_id=0, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
GROUPED = dict(SIZES, num_key_value_heads=2, head_dim=64)
DECODERS = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "mistral": dict(GROUPED, sliding_window=WINDOW),
    "gemma2": dict(GROUPED, sliding_window=WINDOW, attn_logit_softcapping=2.0, query_pre_attn_scalar=100),
    "gpt_oss": dict(GROUPED, sliding_window=WINDOW, num_local_experts=2, num_experts_per_tok=2),
    "deepseek_v3": dict(
        SIZES, num_key_value_heads=4, q_lora_rank=16, kv_lora_rank=16, first_k_dense_replace=2,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    ),
}  # fmt: skip
OTHERS = {
    "bert": dict(SIZES, hidden_size=256, initializer_range=0.1),
    "vit": dict(SIZES, hidden_size=256, initializer_range=0.1, image_size=18, patch_size=2),
    "modernbert": dict(SIZES, local_attention=WINDOW, cls_token_id=1, sep_token_id=2),
    "llama4_text": dict(GROUPED, attention_chunk_size=WINDOW, moe_layers=[], intermediate_size_mlp=32),
    "deepseek_v32": dict(DECODERS["deepseek_v3"], index_topk=WINDOW, index_n_heads=16),
    "splinter": dict(SIZES, initializer_range=0.1, question_token_id=1),
    "bloom": dict(vocab_size=VOCABULARY, hidden_size=64, n_layer=1, n_head=4, initializer_range=0.2),
}


def on_gpu(*values):
    return pytest.param(*values, "cuda", marks=pytest.mark.gpu)


def build(name, **changes):
    """A model that uses cupyattn, whose weights float16 holds exactly."""
    ca.compat.transformers.register()
    config = transformers.AutoConfig.for_model(name, **(DECODERS | OTHERS)[name] | changes)
    auto = transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModel
    model = auto.from_config(config, attn_implementation="cupyattn", experts_implementation="eager")
    return model.half().float().eval()


def as_eager(model):
    model = copy.deepcopy(model)
    model.config._attn_implementation = "eager"
    return model


def batch(padding, device="cpu", length=LENGTH):
    ids = torch.randint(1, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    real = torch.arange(length) < torch.tensor([length, length - 7, 5])[:, None]
    holes = real & (torch.arange(length) % 5 != 3)
    mask = {"none": torch.ones_like(real), "right": real, "left": real.flip(1), "holes": holes}[padding]
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def assert_like_eager(model, run, device="cpu"):
    """`run(model)` gives named tensors. A GPU runs float16, and may be twice as far off as eager."""
    exact = run(as_eager(model).to(device))
    if device == "cuda":
        model = model.to(device, torch.float16)
        plain = run(as_eager(model))
    for name, actual in run(model).items():
        size = exact[name].norm()
        allowed = 2 * (plain[name] - exact[name]).norm() + 1e-3 * size if device == "cuda" else 5e-5 * size
        assert (actual - exact[name]).norm() < allowed, name


def outputs_and_gradients(model, inputs, with_padding=False):
    out = model(**inputs)[0].float()
    if "attention_mask" in inputs and not with_padding:  # which may see no key
        out = out[inputs["attention_mask"].bool()]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out.device)
    (out * weights).sum().div(16).backward()
    gradients = {name: p.grad.float().flatten() for name, p in model.named_parameters() if p.grad is not None}
    sinks = {name: gradient for name, gradient in gradients.items() if "sinks" in name}
    return {"output": out.detach(), "gradients": torch.cat(list(gradients.values())), **sinks}


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `attention` or `varlen_attention`, less those that are off."""
    seen = []

    def spy(q, k, v, *offsets, **options):
        given = options | {"offsets": offsets and offsets[0]}
        seen.append({name: value for name, value in given.items() if torch.is_tensor(value) or value})
        return (ca.varlen_attention if offsets else ca.attention)(q, k, v, *offsets, **options)

    for name in ("attention", "varlen_attention"):
        monkeypatch.setattr(ca.compat.transformers, name, spy)
    return seen


@pytest.mark.parametrize(
    ("name", "padding", "device"),
    [(name, padding, "cpu") for name in (*DECODERS, "bert") for padding in ("none", "left", "right")]
    + [(name, "holes", "cpu") for name in ("llama", "bert", "modernbert", "llama4_text", "deepseek_v32")]
    + [on_gpu(name, "none") for name in DECODERS]
    + [on_gpu("llama", "right"), on_gpu("gpt_oss", "left"), on_gpu("bert", "right")],
)
def test_outputs_and_gradients(name, padding, device, calls):
    with_padding = padding == "right" and name in ("llama", "bert")
    run = functools.partial(outputs_and_gradients, inputs=batch(padding, device), with_padding=with_padding)
    assert_like_eager(build(name), run, device)
    assert len(calls) == 2


@pytest.mark.parametrize("device", ["cpu", on_gpu()])
def test_vit(device, calls):
    pixels = torch.randn(2, 3, 18, 18).half().to(device)
    assert_like_eager(
        build("vit"), lambda m: outputs_and_gradients(m, {"pixel_values": pixels.to(m.dtype)}), device
    )
    assert [set(options) for options in calls] == [{"scale"}] * 2


def generate(model, inputs, **options):
    """The logits of each step, with the tokens prescribed so that a near tie cannot part two models."""
    result = model.generate(
        **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda row, ids: [1 + (7 * len(ids) + row) % (VOCABULARY - 1)],
        **{"disable_compile": True} | options,
    )  # fmt: skip
    return {"logits": torch.stack(result.logits)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding", "length", "device"),
    [(name, "left", WINDOW - 4, "cpu") for name in DECODERS]
    + [("gemma2", "none", WINDOW - 4, "cpu"), ("gemma2", "right", 22, "cpu"), ("mistral", "left", 30, "cpu")]
    + [on_gpu("llama", "none", LENGTH), on_gpu("gpt_oss", "left", LENGTH)],
)
def test_generation(name, padding, length, cache, device):
    inputs = batch(padding, device, length)
    assert_like_eager(build(name), lambda m: generate(m, inputs, cache_implementation=cache), device)


def test_compiled_generation_has_one_graph_for_all_steps():
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True

    def run(model):
        ours = model.config._attn_implementation == "cupyattn"
        options = {"compile_config": config, "disable_compile": False} if ours else {}
        return generate(model, batch("left", length=10), cache_implementation="static", **options)

    assert_like_eager(build("llama", num_hidden_layers=1), run)
    assert len(graphs) == 1


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_in_chunks(static):
    ids, mask = batch("left", length=48).values()

    @torch.no_grad()
    def run(model):
        config = model.config
        cache = transformers.StaticCache(config, 60) if static else transformers.DynamicCache(config=config)
        chunks = [
            model(ids[:, start:end], mask[:, :end], None, cache).logits
            for start, end in ((0, 9), (9, 15), (15, 16), (16, 40), (40, 48))
        ]
        return {"logits": torch.cat(chunks, 1)[mask.bool()]}

    assert_like_eager(build("gemma2"), run)


def test_packed_sequences_do_not_see_each_other():
    positions = torch.cat([torch.arange(30), torch.arange(LENGTH - 30)])[None]
    inputs = {"input_ids": batch("none")["input_ids"], "position_ids": positions, "use_cache": False}
    assert_like_eager(build("mistral"), lambda m: outputs_and_gradients(m, inputs))


def test_a_model_with_attention_of_its_own_gets_the_mask_that_it_expects():
    assert_like_eager(build("bloom"), lambda m: outputs_and_gradients(m, batch("left")))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_gradient_checkpointing_repeats_the_dropout(name, reentrant, calls):
    def gradients(checkpointed):
        torch.manual_seed(0)
        model = build(name, attention_dropout=0.1).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return outputs_and_gradients(model, batch("right"))

    torch.testing.assert_close(gradients(True), gradients(False))
    assert all(options["dropout"] == 0.1 and "bias" not in options for options in calls)


@pytest.mark.parametrize(
    ("name", "padding", "device"),
    [(name, "right", "cpu") for name in ("gpt_oss", "gemma2", "bert", "splinter")]
    + [on_gpu("llama", "none")],
)
def test_output_attentions(name, padding, device):
    inputs = batch(padding, device, WINDOW + 4)  # in which every query sees a key

    def run(model):
        layers = model(**inputs, output_attentions=True).attentions
        return {"weights": torch.stack(layers).detach().float()}

    assert_like_eager(build(name), run, device)


def test_the_weights_of_packed_samples_and_beside_a_sink_for_each_query():
    q, k, v = torch.randn(3, 1, 2, 7, 8)
    sinks, offsets = torch.randn(1, 2, 7, 1), torch.tensor([0, 3, 7])
    out, weights = ca.compat.transformers.attention_forward(
        None, q, k, v, None, sinks=sinks, cu_seq_lens_q=offsets, is_causal=True, output_attentions=True
    )
    visible = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril()
    expected = torch.cat([q @ k.mT / 8**0.5 + visible.log(), sinks], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close((weights, out), (expected, (expected @ v).transpose(1, 2)))


@pytest.mark.parametrize(
    ("name", "verdict"),
    [(name, "agrees") for name in ("AlignTextModel", "ClapTextModel", "SplinterModel", "T5Model")]
    + [("GraniteSWAModel", "agrees"), ("GitModel", "agrees")]
    + [("BridgeTowerModel", "lacks weights"), ("Gemma4AudioModel", "keeps its own")]
    + [(name, "keeps its own") for name in ("GPTNeoModel", "BarkSemanticModel", "SamVisionModel")],
)
def test_a_sample_of_the_sweep(name, verdict):
    record = transformers_sweep.compare(name)
    assert record["verdict"] == verdict, record


def test_the_sweep_notices_an_encoder_that_became_causal(monkeypatch):
    monkeypatch.setattr(ca.compat.transformers, "attention", functools.partial(ca.attention, causal=True))
    assert transformers_sweep.compare("SplinterModel")["verdict"] == "differs"


def test_a_model_that_would_drop_its_padding_keeps_its_own_attention():
    sizes = dict(
        GROUPED, index_n_heads=2, num_local_experts=2, num_experts_per_tok=2, dense_intermediate_size=8
    )
    ca.compat.transformers.register()
    sparse = (
        "indexed_attention"
        if hasattr(transformers.masking_utils, "create_compression_mask")
        else "minimax_m3_sparse"
    )
    for kind, expected in (("full_attention", "cupyattn"), (sparse, "sdpa")):
        config = transformers.MiniMaxM3VLTextConfig(**sizes, layer_types=["full_attention", kind])
        with torch.device("meta"):
            model = transformers.MiniMaxM3VLTextModel._from_config(config, attn_implementation="cupyattn")
        assert model.config._attn_implementation == expected


def test_autocast():
    model, inputs = build("llama"), batch("none")
    with torch.no_grad():
        exact = as_eager(model)(**inputs).logits
        with torch.autocast("cpu", torch.bfloat16):
            actual, plain = (m(**inputs).logits for m in (model, as_eager(model)))
    assert (actual - exact).norm() < 2 * (plain - exact).norm()


@pytest.mark.parametrize(
    ("name", "padding", "expected"),
    [
        ("llama", "none", {"causal"}),
        ("llama", "left", {"causal", "mask"}),
        ("mistral", "none", {"causal", "window"}),
        ("bert", "none", set()),
        ("bert", "right", {"kv_lens"}),
    ],
)
def test_no_mask_of_queries_by_keys_is_built(name, padding, expected, calls, monkeypatch):
    model = build(name)
    monkeypatch.setattr(ca.compat.transformers_mask, "sdpa_mask", lambda **_: pytest.fail("it was built"))
    with torch.no_grad():
        model(**batch(padding))
    assert [set(options) - {"scale"} for options in calls] == [expected] * 2
    assert "mask" not in expected or calls[0]["mask"].shape == (3, 1, 1, LENGTH)


def test_a_static_cache_is_read_only_as_far_as_it_is_filled(calls):
    generate(build("llama"), batch("none", length=10), cache_implementation="static")
    assert [options["kv_lens"].tolist() for options in calls[::2]] == [[n] * 3 for n in range(10, 18)]
    assert not any("mask" in options or "bias" in options for options in calls)


def test_the_layers_read_nothing_back_from_the_device():
    def reads(layers):
        model = build("gemma2", num_hidden_layers=layers)
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as log:
            model(**batch("left"))
        return sum(event.name == "aten::_local_scalar_dense" for event in log.events())

    assert 0 < reads(2) == reads(4)


def test_a_mask_that_was_edited_in_place_is_obeyed():
    ca.compat.transformers.register()
    mask = transformers.AttentionMaskInterface()["cupyattn"](batch_size=2, q_length=6, kv_length=6)
    mask[..., :3] = 0  # a prefix that every token sees
    visible = torch.ones(6, 6, dtype=torch.bool).tril() | (torch.arange(6) < 3)
    q, k, v = torch.randn(3, 2, 6, 4, 8)
    reference.assert_attention(call(q, k, v, mask), q, k, v, mask=visible)


def call(q, k, v, mask=None, module=None, **keywords):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, weights = ca.compat.transformers.attention_forward(module, *heads_first, mask, **keywords)
    assert weights is None and out.is_contiguous()
    return out


@pytest.mark.parametrize(
    ("q_len", "keywords", "causal"),
    [
        (5, {"is_causal": True}, True),
        (9, {"is_causal": True}, True),
        (12, {"is_causal": True}, True),
        (1, {"is_causal": True}, False),
        (5, {}, False),
        (5, {"module": SimpleNamespace(is_causal=True)}, False),
        (5, {"is_causal": False}, False),
        (5, {"module": SimpleNamespace(is_causal=False), "is_causal": None}, False),
        (5, {"module": SimpleNamespace(is_causal=False), "is_causal": True}, True),
    ],
)
def test_with_no_mask_only_the_keyword_makes_it_causal_from_the_top_left(q_len, keywords, causal):
    q, (k, v), bias = 3 * torch.randn(2, q_len, 4, 8), torch.randn(2, 2, 9, 2, 8), torch.randn(1, 4, q_len, 9)
    visible = torch.ones(q_len, 9, dtype=torch.bool).tril() if causal else None
    out = call(q, k, v, position_bias=bias, position_ids=None, **keywords)
    reference.assert_attention(out, q, k, v, mask=visible, bias=bias)


@pytest.mark.parametrize("additive", [False, True])
def test_a_given_mask_with_a_bias_and_a_sink_for_each_query(additive):
    q, k, v = torch.randn(3, 2, 7, 4, 8, dtype=torch.float64)
    bias, sinks, visible = (
        torch.randn(1, 4, 7, 7).double(),
        torch.randn(2, 4, 7, 1),
        torch.rand(2, 1, 7, 7) < 0.6,
    )
    out, lse = reference.attention(q, k, v, bias=bias, mask=visible)
    expected = out * torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))
    mask = visible.double().log() if additive else visible
    torch.testing.assert_close(call(q, k, v, mask, position_bias=bias, sinks=sinks), expected)


def test_a_choice_of_blocks_is_refused():
    with pytest.raises(NotImplementedError, match="block_indices"):
        call(*torch.randn(3, 1, 4, 2, 8), block_indices=torch.zeros(1, 2, 4, 1))


SENTENCES = [
    "A man is playing the guitar on a street corner.",
    "Outside, somebody performs music for the people who walk by.",
    "The central bank raised interest rates again.",
    "Borrowing money has become more expensive, and " * 9 + "so fewer people buy a house.",
]


@pytest.mark.parametrize("device", ["cpu", on_gpu()])
def test_real_weights(device):
    ca.compat.transformers.register()
    source = os.environ.get("CUPYATTN_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModel.from_pretrained(source, attn_implementation="cupyattn")
    except OSError as error:
        pytest.skip(f"cannot load {source} (CUPYATTN_MINILM may name a folder): {str(error).splitlines()[0]}")
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def run(model):
        states = model(**inputs).last_hidden_state.float()
        embeddings = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
        assert (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1).tolist() == [1, 0, 3, 2]
        return {"states": states}

    assert_like_eager(model.half().float(), run, device)
