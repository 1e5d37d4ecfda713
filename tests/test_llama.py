"""examples/llama.py against transformers, with random weights and with real ones."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import llama
from tests.support.kinds import KINDS, kind_params
from tests.support.rowwise import assert_rounded, normal

transformers = pytest.importorskip("transformers")
from benchmarks import llama as benchmark  # noqa: E402, it imports transformers

TINY = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # large enough for peaked attention
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama3": ("llama", {"rope_parameters": LLAMA_3_ROPE}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "window": ("mistral", {"sliding_window": 9}),
}
LENGTHS = [70, 1, 14, 32]  # some cross into a new page while they decode


@pytest.fixture(params=kind_params(["numpy", "cupy"]))
def backend(request):
    if request.param.on_gpu:
        pytest.importorskip("nvmath", reason="the example's matrix products on a GPU need nvmath-python")
    return request.param


def tiny(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    peer = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in peer.requires_grad_(False).named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    return peer


def port(peer, backend):
    return llama.Llama(peer.config.to_dict(), {name: backend(w) for name, w in peer.state_dict().items()})


def random_prompts(extra=0):
    return [torch.randint(TINY["vocab_size"], (n + extra,)).tolist() for n in LENGTHS]


@torch.no_grad()
def last_logits(peer, texts, count):
    """Each text alone, with no cache and no padding. The shape is (count, texts, vocabulary)."""
    return torch.stack([peer(torch.tensor([text])).logits[0, -count:] for text in texts], dim=1)


@pytest.mark.parametrize(
    ("variant", "dtype"), [("llama3", torch.float32), *[(name, torch.bfloat16) for name in VARIANTS]], ids=str
)
def test_logits_match_transformers_after_a_prefill_and_each_step(backend, variant, dtype):
    family, changes = VARIANTS[variant]
    peer, steps = tiny(family, **changes), 4
    for weight in peer.parameters():
        weight.data = weight.data.to(dtype)  # `peer.to` would round the rotary frequencies too
    model, texts = port(peer, backend), random_prompts(steps)
    cache = llama.Cache(model, [len(text) for text in texts])
    backend.tensor(cache.pages).fill_(torch.nan)
    logits = [model.prefill(cache, [text[:-steps] for text in texts])]
    logits += [model.step(cache, backend(tokens)) for tokens in torch.tensor([t[-steps:] for t in texts]).T]
    found = torch.stack([backend.tensor(array).cpu() for array in logits])

    plain = last_logits(peer, texts, steps + 1)
    exact = last_logits(peer.double(), texts, steps + 1)
    # Transformers keeps its norms, angles and softmax in float32, which hides part of its float32 error.
    allowed = 1e-5 if dtype == torch.float32 else 2 * (plain - exact).norm() / exact.norm()
    assert (found - exact).norm() / exact.norm() < allowed


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1001, 192), (1001, 4104), (3, 14336)])
def test_the_product_for_one_token(dtype, rows, columns):
    kind = KINDS["cupy"]
    x, weight = normal(kind, (1, columns), dtype), normal(kind, (rows, columns), dtype)
    assert_rounded(kind.call(llama.matvec, x, weight), x.double() @ weight.double().T, columns**0.5)


@pytest.mark.parametrize("batch", [1, 4])  # one token takes the example's own product
def test_replayed_steps_pick_the_tokens_that_transformers_picks(backend, batch):
    peer, prompts, steps = tiny(), random_prompts()[:batch], 20
    found = list(port(peer, backend).generate(prompts, steps))
    texts = [prompt + list(new[:-1]) for prompt, new in zip(prompts, zip(*found, strict=True), strict=True)]
    assert found == last_logits(peer, texts, steps).argmax(-1).tolist()
    assert len(set(itertools.chain(*found))) > steps * batch / 4


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {}, "is a qwen2"),
        ("llama", {"hidden_act": "gelu"}, "with gelu"),
        ("llama", {"attention_bias": True}, r"does not use, such as .*q_proj\.bias"),
    ],
)
def test_another_architecture_is_refused(family, changes, message):
    with pytest.raises(ValueError, match=message):
        benchmark.port(tiny(family, **changes))


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="Prompt 1 has no tokens"):
        benchmark.port(tiny()).generate([[1], []], 2)


def test_a_folder_without_a_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json and no model"):
        llama.load(str(tmp_path), np, "float32")


def test_the_script_continues_prompts_from_a_sharded_folder_without_torch(backend, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    peer, prompts, steps = tiny(), [[5, 6, 7], [9], [200, 3]], 8
    peer.bfloat16().save_pretrained(tmp_path, max_shard_size="200KB")
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    texts = [peer.generate(torch.tensor([p]), max_new_tokens=steps)[0].tolist() for p in prompts]
    peer.config.eos_token_id = end = texts[0][-3]
    peer.config.save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(TINY["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    blocked = ["torch"] if backend.on_gpu else ["torch", "cupy"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import examples.llama as e; e.main()"
    arguments = [
        *tokenizer.decode_batch(prompts),
        f"--model={tmp_path}",
        f"--steps={steps}",
        "--dtype=float32",
    ]
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *printed, speed = done.stdout.split("\n\n")
    assert printed == tokenizer.decode_batch([text[: [*text, end].index(end)] for text in texts])
    assert re.fullmatch(r"[\d.]+ tokens/s for each of 3 sequences, on (.*)\.\n", speed)
    assert ("GPU" in speed) == backend.on_gpu


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", benchmark.CONTENDERS)
def test_the_benchmark_times_single_tokens_against_the_whole_context(name, monkeypatch):
    peer, seen = benchmark.random_model(TINY, "cpu", torch.float32), []
    forward = llama.Llama.forward

    def spy(model, cache, tokens, positions):
        seen.append(positions.tolist())
        return forward(model, cache, tokens, positions)

    monkeypatch.setattr(llama.Llama, "forward", spy)
    peer.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, named: seen.append(named["position_ids"].expand(2, -1).tolist()), with_kwargs=True
    )
    run = benchmark.CONTENDERS[name](peer, 2, 40, 6)
    assert len(run()) == 6 and benchmark.step_ms(run) > 0
    assert seen == [[[position]] * 2 for position in range(39, 45)] * 2


@pytest.fixture(scope="module")
def real_model():
    """Some prompts, and the 32 tokens that transformers adds to each."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(llama.DEFAULT_MODEL, allow_patterns=["*.json", "model*.safetensors"])
    except Exception as error:  # each version of the client has its own kinds
        pytest.skip(f"{llama.DEFAULT_MODEL} cannot be downloaded: {type(error).__name__}")
    texts = [
        "Hello",
        "def fibonacci(n):\n    if n < 2:",
        "The ship left the harbour at dawn, and by noon the crew could no longer see the coast, so",
    ]
    batch = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")(
        texts, padding=True, return_tensors="pt"
    )
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    peer.generation_config.eos_token_id = None
    return texts, peer.generate(**batch, max_new_tokens=32, do_sample=False)[:, -32:].T.tolist()


@pytest.mark.exhaustive
@pytest.mark.xdist_group("real weights")  # so that they are loaded once
def test_real_weights_give_the_greedy_tokens_of_transformers(backend, real_model):
    texts, expected = real_model
    model, tokenizer, ends = llama.load(llama.DEFAULT_MODEL, llama.cupy if backend.on_gpu else np, "float32")
    prompts = [tokenizer.encode(text).ids for text in texts]
    assert len({len(prompt) for prompt in prompts}) == 3
    assert ends == {tokenizer.token_to_id("<|im_end|>")}
    assert list(model.generate(prompts, 32)) == expected
