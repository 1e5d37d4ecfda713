"""Compares "cupyattn" with "eager" in each of transformers' models: `python -m tools.transformers_sweep`.

Each class runs on the CPU in a process of its own, and its verdict is appended to a file, so that a sweep
can be stopped and resumed. Fails if a model differs or crashes where "sdpa" does not.
"""

from __future__ import annotations

import argparse
import collections
import gc
import inspect
import json
import multiprocessing
import re
import resource
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import cupyattn as ca

from . import tiny_models
from .tiny_models import LENGTH

TOLERANCE = 1e-3  # of a tensor's norm. One wrong key changes it by a tenth or so.
VERDICTS = {
    "agrees": "agree with eager attention",
    "keeps its own": "agree, and never call cupyattn: they have attention of their own, or none",
    "lacks weights": "agree, but give None for some weights: they tell no layer of output_attentions",
    "like sdpa": 'differ or fail, and so does "sdpa"',
    "unstable": "differ, and so does eager attention when its weights change in their last bits",
    "not built": "could not be made tiny, or run with guessed inputs",
    "differs": "differ in silence",
    "crashes": "crash",
}
FAULTS = ("differs", "crashes")

Inputs = dict[str, Any]
Tensors = dict[str, torch.Tensor]


def unpadded(model: Any, inputs: Inputs) -> Any:
    return model(**inputs)


def padded(model: Any, inputs: Inputs) -> Any:
    """The last row loses a third of its positions. The attention weights are compared too."""
    name = next(x for x in ("input_ids", "input_values", "input_features", "inputs_embeds") if x in inputs)
    mask = torch.ones(inputs[name].shape[:2], dtype=torch.int64)
    mask[-1, 2 * mask.shape[1] // 3 :] = 0
    return model(**inputs, attention_mask=mask, output_attentions=True)


def packed(model: Any, inputs: Inputs) -> Any:
    positions = torch.cat([torch.arange(7), torch.arange(LENGTH - 7)]).expand_as(inputs["input_ids"])
    return model(**inputs, position_ids=positions, use_cache=False)[0]


def samples_alone(model: Any, inputs: Inputs) -> Any:
    """Also right for `packed`, in a model whose eager attention lets the samples see each other."""
    samples = inputs["input_ids"].split([7, LENGTH - 7], 1)
    return torch.cat([model(**inputs | {"input_ids": sample})[0] for sample in samples], 1)


def cached_decode(model: Any, inputs: Inputs) -> Any:
    """A prompt with padding on the left, then two tokens at once, then one."""
    takes = inspect.signature(model.forward).parameters
    cache_name = next(name for name in ("cache", "past_key_values") if name in takes)
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    tokens, mask = inputs[name], torch.ones_like(inputs[name])
    mask[-1, :2] = 0
    cache, steps = None, []
    for start, end in ((0, 6), (6, 8), (8, 9)):
        step = {name: tokens[:, start:end], name.replace("input_ids", "attention_mask"): mask[:, :end]}
        output = model(**inputs | step | {cache_name: cache}, use_cache=True)
        cache = output[cache_name]
        steps.append(output[0][:, -1])
    return steps


CASES = (unpadded, padded, packed, cached_decode)


def run_case(case: Callable[[Any, Inputs], Any], model: Any, inputs: Inputs) -> Tensors:
    torch.manual_seed(2)
    with torch.no_grad():
        return dict(_float_tensors("output", case(model, inputs)))


def _float_tensors(path: str, output: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(output, torch.Tensor) and output.is_floating_point():
        yield path, output
    elif isinstance(output, dict | list | tuple):
        for key, item in output.items() if isinstance(output, dict) else enumerate(output):
            yield from _float_tensors(f"{path}.{key}", item)


def difference(actual: Tensors, expected: Tensors, weights: bool) -> str | None:
    for name, exact in expected.items():
        if "attentions" in name and not weights:
            continue
        if name not in actual or actual[name].shape != exact.shape:
            return f"{name} has another shape" if name in actual else f"{name} is missing"
        ours, exact = (x.double().nan_to_num(0).clamp(-1e4, 1e4) for x in (actual[name], exact))
        if (ours - exact).norm() > TOLERANCE * exact.norm():
            return f"{name} is off by {(ours - exact).norm() / exact.norm():.2g} of its norm"
    return None


def eager_results(model_class: Any) -> tuple[Any, Inputs, dict[Any, Tensors]]:
    """The first config and inputs that work, and the results of the cases that the model takes."""
    errors: list[Exception] = []
    for config in tiny_models.configs(model_class):
        model = tiny_models.build(model_class, config, "eager")
        for inputs in tiny_models.inputs(model):
            results = {}
            for case in CASES:
                try:
                    results[case] = run_case(case, model, inputs)
                except Exception as error:
                    errors.append(error)
                    if case is unpadded:
                        break
            if results and not any(x.isnan().any() for x in results[unpadded].values()):
                return config, inputs, results
    raise errors[0] if errors else LookupError("no known input gives a finite output")


def compare(name: str, once_built: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """The verdict on one class, with the cases that it ran or the reason."""
    ca.compat.transformers.register()
    try:
        model_class = getattr(transformers, name)
        config, inputs, expected = eager_results(model_class)
    except Exception as error:
        return {"verdict": "not built", "reason": str(error)[:200]}
    once_built()

    def fault(implementation: str | None, cases: Any, weights: bool = False) -> tuple[str, Any, str] | None:
        case = unpadded
        try:
            model = tiny_models.build(model_class, config, implementation)
            if implementation == "eager":
                for weight in model.parameters():
                    weight.data *= 1 + 2**-22 * torch.randn_like(weight)
            for case in cases:
                actual = run_case(case, model, inputs)
                reason = difference(actual, expected[case], weights and case is padded)
                if reason and case is packed:
                    eager = tiny_models.build(model_class, config, "eager")
                    reason = difference(actual, run_case(samples_alone, eager, inputs), False) and reason
                if reason:
                    return "differs", case, f"{case.__name__}: {reason}"
        except Exception:
            return "crashes", case, traceback.format_exc(-3)
        return None

    spy = mock.Mock(wraps=ca.compat.transformers.attention_forward)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, cupyattn=spy):
        ours = fault("cupyattn", expected, weights=True)
    if ours is None:
        return {
            "verdict": "agrees" if spy.called else "keeps its own",
            "cases": [c.__name__ for c in expected],
        }
    verdict, case, reason = ours
    if re.search("attentions.* is missing", reason) and not fault("cupyattn", expected):
        return {"verdict": "lacks weights", "reason": reason}
    # A model that refuses "sdpa" still uses it by default in those of its parts that take it.
    theirs = fault("sdpa" if model_class._supports_sdpa else None, [case])
    if theirs and theirs[0] == verdict:
        verdict = "like sdpa"
    elif verdict == "differs" and fault("eager", [case]):  # as when a top-k meets a near tie
        verdict = "unstable"
    return {"verdict": verdict, "reason": reason}


def compare_within_limits(name: str, seconds: int, gigabytes: int) -> dict[str, Any]:
    """The limit is on CPU time, so that a busy machine changes no verdict."""

    def once_built() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (5 * seconds, 5 * seconds))  # it runs several times more
        sender.send({"verdict": "crashes", "reason": "its process died, or went over the limits"})

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, 5 * seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))
        sender.send(compare(name, once_built))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    gc.freeze()  # or the child's collector would copy all of the parent's pages
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30 * seconds)
    process.kill()
    process.join()
    record = {"verdict": "not built", "reason": "over the limits"}
    while receiver.poll():
        record = receiver.recv()
    return record


def model_classes(pattern: str) -> Iterator[str]:
    """Bare models come first, then those with a head for some task."""
    modules = {
        name: module for name, module in transformers._class_to_module.items() if ".modeling_" in module
    }
    for name in sorted(modules, key=lambda name: (bool(re.search("For[A-Z]", name)), name)):
        if re.fullmatch(pattern, name) and "pretrained" not in name.lower().removesuffix("pretraining"):
            yield name


def is_model(name: str) -> bool:
    try:
        return issubclass(getattr(transformers, name), transformers.PreTrainedModel)
    except (ImportError, TypeError):
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="a regular expression for class names")
    parser.add_argument("--file", type=Path, default=Path("build/transformers_sweep.jsonl"))
    parser.add_argument("--again", nargs="+", default=[], choices=VERDICTS, help="verdicts to rerun")
    parser.add_argument("--seconds", type=int, default=30, help="CPU time to build and run each class")
    parser.add_argument("--gigabytes", type=int, default=6, help="memory for each class")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    compare("BertModel")  # so that what all models import is imported once

    arguments.file.parent.mkdir(parents=True, exist_ok=True)
    with arguments.file.open("a+", buffering=1) as file:
        file.seek(0)
        records = {record["name"]: record for record in map(json.loads, file)}
        names = list(model_classes(arguments.pattern))
        for name in names:
            if (name not in records or records[name]["verdict"] in arguments.again) and is_model(name):
                record = compare_within_limits(name, arguments.seconds, arguments.gigabytes)
                records[name] = {"name": name, **record}
                print(json.dumps(records[name]), file=file)
                print(name, record["verdict"], flush=True)

    verdicts = collections.defaultdict(list)
    for name in filter(records.__contains__, names):
        verdicts[records[name]["verdict"]].append(name)
    print(f"\nWith transformers {transformers.__version__} (reasons are in {arguments.file}):")
    for verdict, meaning in VERDICTS.items():
        listed = verdicts[verdict] if verdict not in ("agrees", "keeps its own", "not built") else []
        print(f"{len(verdicts[verdict]):5} {meaning}", *listed)
    return int(any(verdicts[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
