"""The mask that a model is given: who may read or edit it, and how packed samples stay apart."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from transformers.masking_utils import create_bidirectional_mask, create_causal_mask

from cupyattn.compat import transformers_mask

from .test_transformers import (
    LENGTH,
    as_eager,
    assert_like_eager,
    batch,
    build,
    calls,
    generate,
    on_gpu,
    outputs_and_gradients,
)  # fmt: skip

__all__ = ["calls"]  # a fixture
pytestmark = pytest.mark.xdist_group("transformers")

LOWEST = torch.finfo(torch.float16).min


def hide_key_4(model):
    def hook(module, args, kwargs):
        kwargs["attention_mask"][..., 4] = LOWEST

    model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
    return model


def compiled(model, arrays):
    """Adds to `arrays` the names of those that the compiled graph gives to attention."""

    def compiler(graph, inputs):
        for node in graph.graph.nodes:
            if str(node.target).startswith("cupyattn."):
                arrays.update(json.loads(node.args[-1])["tensors"])
        return make_boxed_func(graph)

    if model.config._attn_implementation == "eager":
        return model
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_reaches_a_step_on_a_static_cache(mode):
    inputs = batch("left", length=10)
    run = mode()(lambda model: generate(model, inputs, cache_implementation="static"))
    assert_like_eager(hide_key_4(build("llama", num_hidden_layers=1)), run)


@pytest.mark.parametrize("device", ["cpu", on_gpu()])
@pytest.mark.parametrize("edited", [False, True])
def test_an_edit_reaches_a_compiled_model(edited, device):
    inputs, arrays = batch("left", device, 10), set()

    @torch.no_grad()
    def run(model):
        return {"logits": compiled(model, arrays)(**inputs).logits[inputs["attention_mask"].bool()]}

    model = build("llama", num_hidden_layers=1)
    assert_like_eager(hide_key_4(model) if edited else model, run, device)
    assert ("bias" in arrays) == edited


def causal_mask(**options):
    config = build("llama", num_hidden_layers=1).config
    return create_causal_mask(config, torch.zeros(1, 4, 8), options.pop("padding", None), None, **options)


@pytest.mark.parametrize(
    "read",
    [
        torch.clone, copy.deepcopy, lambda m: torch.tensor(m.tolist()), lambda m: torch.tensor(m.numpy()),
        lambda m: pickle.loads(pickle.dumps(m)), torch.from_dlpack, lambda m: m.detach().data,
        torch.vmap(torch.clone),
    ],
)  # fmt: skip
@pytest.mark.parametrize("function", [False, True])
def test_every_way_to_read_a_mask(read, function):
    config = build("bert", num_hidden_layers=1).config
    overlay = {"and_mask_function": lambda b, h, q, k: k <= q}
    mask = (
        create_bidirectional_mask(config, torch.zeros(1, 4, 8), None, **overlay)
        if function
        else causal_mask()
    )
    assert torch.equal(read(mask) == 0, torch.ones(1, 1, 4, 4, dtype=torch.bool).tril())


def test_a_mask_is_that_of_its_arguments_as_they_were():
    padding, positions = torch.ones(1, 4, dtype=torch.bool), torch.tensor([[0, 1, 0, 1]])
    masks = causal_mask(padding=padding), causal_mask(position_ids=positions)
    padding[0, 0], positions[0, 0] = False, 5
    assert [(mask == 0).sum(-1).flatten().tolist() for mask in masks] == [[1, 2, 3, 4], [1, 2, 1, 2]]


@pytest.mark.parametrize("padded", [False, True])
def test_a_model_on_the_meta_device(padded):
    inputs = batch("left", "meta", 8)
    logits = (
        build("llama").to("meta")(inputs["input_ids"], inputs["attention_mask"] if padded else None).logits
    )
    assert logits.is_meta and logits.shape[:2] == (3, 8)


def assign(x):
    x[..., 0] = LOWEST


def checkpointed(function, *args):
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


EDITS = {
    "another tensor": lambda mask: assign(mask.clone()),
    "assignment": assign,
    "through a view": lambda mask: assign(mask[0].mT),
    "detached": lambda mask: assign(mask.detach()),
    "method": lambda mask: mask.add_(1),
    "checkpointed": lambda mask: checkpointed(lambda: assign(mask) or mask.sum()),
}


@pytest.mark.parametrize(
    ("edit", "in_checkpoint"), [*((edit, False) for edit in EDITS), ("assignment", True)]
)
def test_the_compiler_notices_an_edit(edit, in_checkpoint):
    def has_bias(mask):
        return torch.tensor("bias" in transformers_mask.mask_options(mask, 4, 4))

    def function():
        mask = transformers_mask.make_mask(1, 4, 4)
        EDITS[edit](mask)
        return checkpointed(has_bias, mask) if in_checkpoint else has_bias(mask)

    torch.compiler.reset()
    with torch.no_grad():
        assert torch.compile(function, fullgraph=True, backend="eager")() == (edit != "another tensor")


def test_a_detached_mask_shares_an_edit():
    mask = causal_mask()
    twin = mask.detach()
    mask[..., 0] = LOWEST
    assert transformers_mask.mask_options(twin, 4, 4)["bias"][0, 0, 3, 0] == LOWEST


def packed(lengths, offsets, device="cpu"):
    samples = batch("none")["input_ids"][0, : sum(lengths)].split(lengths)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    inputs = collate([{"input_ids": sample.tolist()} for sample in samples])
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items() if name != "labels"}


def alone_if_eager(inputs, **options):
    """Eager attention keeps samples apart only by their positions, and only without a cache."""

    def run(model):
        if model.config._attn_implementation != "eager":
            return outputs_and_gradients(model, inputs | options)
        alone = {"input_ids": inputs["input_ids"], "position_ids": inputs["position_ids"], "use_cache": False}
        return outputs_and_gradients(model, alone)

    return run


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(("name", "device"), [("gemma2", "cpu"), ("gpt_oss", "cpu"), on_gpu("llama")])
def test_packed_samples_go_to_varlen_attention(name, device, offsets, use_cache, calls):
    lengths = [3, 1, 40, LENGTH - 44]
    inputs = packed(lengths, offsets, device) | {"use_cache": use_cache}

    def run(model):
        def one_by_one(input_ids, forward=model.forward, **_):
            return [torch.cat([forward(ids).logits for ids in input_ids.split(lengths, 1)], 1)]

        if model.config._attn_implementation == "eager":
            model.forward = one_by_one
        return outputs_and_gradients(model, inputs)

    assert_like_eager(build(name), run, device)
    assert [options["offsets"].tolist() for options in calls] == [[0, 3, 4, 44, LENGTH]] * 2
    assert not any("mask" in options or "bias" in options for options in calls)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_each_packed_sample_has_the_logits_that_it_has_alone():
    model, inputs = build("llama"), packed([3, 4], offsets=True)
    alone = [as_eager(model)(ids).logits for ids in inputs["input_ids"].split([3, 4], 1)]
    cache = {"past_key_values": transformers.StaticCache(model.config, 12)}
    for more in ({}, {"attention_mask": torch.ones(1, 7)}, cache):
        torch.testing.assert_close(model(**inputs, **more).logits, torch.cat(alone, 1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("offsets", [False, True])
def test_packed_samples_beside_an_edited_mask(offsets):
    model = hide_key_4(build("llama", num_hidden_layers=1))
    assert_like_eager(model, alone_if_eager(packed([3, 9], offsets)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_used_again_keeps_no_samples(mode, calls):
    model, ids = build("llama"), batch("none", length=4)["input_ids"][:1]
    with mode():
        mask, positions = causal_mask(), torch.tensor([[0, 1, 0, 1]])
        model(ids, mask, positions)
        positions[0, 2:] = torch.tensor([2, 0])
        model(ids, mask, positions)
        model(ids, mask)
    offsets = [options.get("offsets") for options in calls]
    assert offsets[0] is offsets[1] and offsets[2] is offsets[3]  # the layers of a pass share one reading
    assert [x if x is None else x.tolist() for x in offsets[::2]] == [[0, 2, 4], [0, 3, 4], None]


def test_several_packed_rows(calls):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [5, 6, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 6]])
    inputs = {"input_ids": batch("none", length=7)["input_ids"], "position_ids": positions}
    for use_cache in (False, True):
        assert_like_eager(build("llama"), alone_if_eager(inputs, use_cache=use_cache))
    assert [options["offsets"].tolist() for options in calls] == [[0, 3, 7, 9, 14, 21]] * 4


@pytest.mark.parametrize("device", ["cpu", on_gpu()])
@pytest.mark.parametrize(("offsets", "use_cache"), [(True, False), (False, True)])
def test_packed_samples_in_a_compiled_model(offsets, use_cache, device):
    run = alone_if_eager(packed([30, LENGTH - 30], offsets, device), use_cache=use_cache)
    arrays = set()
    assert_like_eager(build("llama", num_hidden_layers=1), lambda model: run(compiled(model, arrays)), device)
    assert "q" in arrays and not arrays & {"bias", "mask"}
