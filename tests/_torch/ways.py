"""Torch's ways to run a model. Each takes a `Model`, and asserts that it agrees with a plain call."""

import contextlib
import functools
import io
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as dist
from torch._functorch import config as functorch_config
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import cupyattn.torch_ops  # noqa: F401, defines the ops

from . import calls
from .model import assert_agree, loss

WAYS = {}


def way(title, together=False, gpu=False, refuses=()):
    """With `together`, one trace holds all calls. With `gpu`, it runs only there.

    The calls that it `refuses` raise a TypeError, whatever their column.
    """

    def register(function):
        WAYS[title] = function, together, gpu, refuses
        return function

    return register


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def within(context, function):
    def wrapped(tensors):
        with context():
            return function(tensors)

    return wrapped


def converted(convert, function, back=lambda x: x):
    return lambda tensors: [back(x) for x in function({name: convert(x) for name, x in tensors.items()})]


class Lazy(types.ModuleType):
    """Like some of CuPy's modules, it imports another when it is first looked at."""

    @property
    def __class__(self):
        sys.modules.setdefault("lazy.member", types.ModuleType("lazy.member"))
        return types.ModuleType


@way("`torch.compile`, static or dynamic shapes", together=True)
def compiled(model):
    """One capture runs as it is, as the back end "eager" does, and through AOT autograd."""
    graphs = []

    def backend(graph, examples):
        assert not graphs, "one graph must serve all lengths"
        graphs.extend([graph.forward, torch._dynamo.lookup_backend("aot_eager")(graph, examples)])
        return lambda *inputs: graphs[chosen](*inputs)

    def with_any_length(x):
        torch._dynamo.maybe_mark_dynamic(x, [axis for axis, n in enumerate(x.shape) if n in (11, 13, 22, 26)])
        return x

    graph = torch.compile(model.function, backend=backend, fullgraph=True)
    function = converted(with_any_length, graph)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "lazy", Lazy("lazy"))
        for chosen, length in ((0, 11), (1, 11), (1, 13)):  # noqa: B007
            model.check(function, length=length, seed=length)


@way("Inductor, and its CUDA graphs", together=True, gpu=True)
def inductor(model):
    function = torch.compile(model.function, fullgraph=True, mode="reduce-overhead")
    for seed in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        model.check(function, seed=seed)


@way("`activation_memory_budget`", together=True)
def partitioned(model):
    with functorch_config.patch(activation_memory_budget=0.3):
        model.check(torch.compile(model.function, backend="aot_eager", fullgraph=True))


@way("`torch.export`, saved and loaded", together=True)
def exported(model):
    program, file = torch.export.export(Module(model.function), (model.inputs(1, False),)), io.BytesIO()
    program.example_inputs = None
    torch.export.save(program, file)
    model.check(torch.export.load(io.BytesIO(file.getvalue())).module())


@way("`torch.export(strict=True)`", together=True)
def exported_strictly(model):
    model.check(torch.export.export(Module(model.function), (model.inputs(1, False),), strict=True).module())


@way("`torch.jit.trace`")
def jit_traced(model):
    def flat(*tensors):
        return tuple(model.function(dict(zip(model.names, tensors, strict=True))))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(flat, tuple(model.inputs(1, False).values()), check_trace=False)
    model.check(lambda tensors: traced(*tensors.values()))


@way("`torch.fx.symbolic_trace`", refuses=(calls.stand_ins, calls.serving_stand_ins))
def symbolically_traced(model):
    graph = torch.fx.symbolic_trace(Module(model.function))
    graph.graph.eliminate_dead_code()
    graph.recompile()
    model.check(graph)


@way("`make_fx`: real, fake or before dispatch", together=True)
def made_fx(model):
    for options in ({}, {"tracing_mode": "fake"}, {"pre_dispatch": True}):
        model.check(make_fx(model.function, **options)(model.inputs(1, False)))


@way("`checkpoint`: reentrant, not, or selective")
def checkpointed(model):
    def flat(*tensors):
        return tuple(model.function(dict(zip(model.names, tensors, strict=True))))

    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.cupyattn.attention.default])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        for options in ({"use_reentrant": True}, {}, {"context_fn": keep}):
            run = functools.partial(checkpoint, flat, **{"use_reentrant": False} | options)
            model.check(lambda tensors, run=run: run(*tensors.values()))


@way("Saved-tensor hooks")
def hooked(model):
    def reordered(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    model.check(
        within(lambda: torch.autograd.graph.saved_tensors_hooks(reordered, torch.clone), model.function)
    )


@way("Fake and meta tensors")
def without_memory(model):
    expected = [(x.shape, x.dtype) for x in model.outcome()]
    for mode in (FakeTensorMode(), None):
        given = {
            name: mode.from_tensor(x) if mode else x.to("meta") for name, x in model.inputs(0, False).items()
        }
        with mode or contextlib.nullcontext():
            leaves = [given[name].requires_grad_() for name in model.trained]
            results = model.function(given)
            results += torch.autograd.grad(loss(results), leaves) if leaves else []
        assert [(x.shape, x.dtype) for x in results] == expected
        assert {x.device.type for x in results} == {model.device if mode else "meta"}


class Dispatches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ours += [op.name()] * (op.namespace == "cupyattn")
        return op(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@way("Dispatch modes and `FlopCounterMode`")
def dispatch_modes(model):
    with Dispatches() as mode, FlopCounterMode(display=False):
        actual = model.outcome()
    assert mode.ours
    assert_agree(actual, model.outcome())


@way("Function modes and a default device")
def function_modes(model):
    model.check(within(Functions, model.function))
    model.check(within(lambda: torch.device("meta"), model.function))


@way("`torch.autocast`")
def autocast(model):
    """The inputs have the dtypes that it would choose. test_torch_ops.py tests its choices."""
    lower = functools.partial(
        converted, lambda x: x.bfloat16() if x.dtype == torch.float32 and x.shape[-1] == 8 else x
    )
    actual = model.outcome(
        lower(within(lambda: torch.autocast(model.device, torch.bfloat16), model.function))
    )
    assert_agree(actual, model.outcome(lower(model.function)))


@way("`no_grad` and `inference_mode`")
def inference(model):
    expected = model.outcome(train=False)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_agree(model.function(model.inputs()), expected)
            assert_agree(model.function(calls.pool(model.device)), expected)


@way("`torch.cuda.graph`", together=True, gpu=True)
def cuda_graph(model):
    def step():
        results = model.function(inputs)
        return [*results, *torch.autograd.grad(loss(results), [inputs[name] for name in model.trained])]

    inputs, graph, stream = model.inputs(1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        actual = step()
    for name, x in model.inputs(0, False).items():
        inputs[name].detach().copy_(x)
    graph.replay()
    assert_agree(actual, model.outcome())


@way("`torch.func.functionalize`")
def functionalized(model):
    model.check(torch.func.functionalize(model.function))


@way("`torch.func.grad`, `vjp` and `jacrev`")
def func_grad(model):
    def of_trained(trained, _):
        results = model.function(inputs | trained)
        return loss(results) + _, results

    inputs, expected = model.inputs(train=False), model.outcome()
    trained, zero = {name: inputs[name] for name in model.trained}, torch.zeros((), device=model.device)
    _, pullback, results = torch.func.vjp(of_trained, trained, zero, has_aux=True)
    assert_agree([*results, *pullback(zero + 1)[0].values()], expected)
    for transform in (torch.func.grad, torch.func.jacrev):
        (gradients, _), results = transform(of_trained, (0, 1), has_aux=True)(trained, zero)
        assert_agree([*results, *gradients.values()], expected)


def assert_maps(function, samples, mapped):
    """`function` takes a dict, whose members `mapped` differ from sample to sample."""
    samples = [samples[0] | {name: sample[name] for name in mapped} for sample in samples]
    stacked = {name: torch.stack([sample[name] for sample in samples], -1) for name in mapped}
    actual = torch.vmap(lambda own: function(samples[0] | own), in_dims=-1)(stacked)
    assert_agree(actual, [torch.stack(each) for each in zip(*map(function, samples), strict=True)])


def with_gradients(model):
    def function(tensors):
        def of_trained(trained):
            return loss(results := model.function(tensors | trained)), results

        gradients, results = torch.func.grad(of_trained, has_aux=True)({n: tensors[n] for n in model.trained})
        return [*results, *gradients.values()]

    return function if model.trained else model.function


@way("`torch.vmap`, and per-sample gradients")
def mapped(model):
    samples = [model.inputs(seed, False) for seed in range(3)]
    assert_maps(with_gradients(model), samples, [name for name in model.names if name not in calls.CACHES])


@way("Forward-mode AD: `jvp`, `jacfwd`, `hessian`")
def forward_mode(model):
    inputs = model.inputs(train=False)
    name = next((name for name in model.names if inputs[name].is_floating_point()), None)
    with forward_ad.dual_level():
        tangent = {name: forward_ad.make_dual(inputs[name], inputs[name])} if name else {}
        assert_agree(model.function(inputs | tangent), model.outcome(train=False))


@way("Second derivatives")
def second_order(model):
    inputs = model.inputs(train=False)
    first, gradient = model.trained[0], with_gradients(model)
    torch.func.grad(lambda x: gradient(inputs | {first: x})[-1].sum())(inputs[first])


@way("`is_grads_batched`, `vectorize=True`")
def legacy_vmap(model):
    inputs = model.inputs()
    total = loss(model.function(inputs))
    torch.autograd.grad(total, [inputs[n] for n in model.trained], total.new_ones(2), is_grads_batched=True)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """It has no memory, and runs every op on the tensor inside."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return pytree.tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


class Stranger(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.namespace != "cupyattn", "no rule"
        return super().__torch_dispatch__(op, types, args, kwargs)


def check_leaves(model, wrap, unwrap):
    """After a plain call, so that there is a plan which the wrappers could be mistaken for."""
    expected = model.outcome()
    inputs = {name: wrap(x.detach()).requires_grad_(x.requires_grad) for name, x in model.inputs().items()}
    results = model.function(inputs)
    gradients = (
        torch.autograd.grad(loss(results), [inputs[n] for n in model.trained]) if model.trained else ()
    )
    assert_agree([unwrap(x) for x in (*results, *gradients)], expected)


@way("`Parameter`, and subclasses with `__torch_function__`")
def subclasses(model):
    check_leaves(model, functools.partial(torch.nn.Parameter, requires_grad=False), lambda x: x)
    check_leaves(model, lambda x: x.as_subclass(Tagged), lambda x: x.as_subclass(torch.Tensor))


@way("Wrapper subclasses that pass ops on")
def wrappers(model):
    check_leaves(model, Wrapper, lambda x: x.inner)


@way("Wrapper subclasses that know only some ops")
def strangers(model):
    check_leaves(model, Stranger, lambda x: x.inner)


@way("`AsyncCollectiveTensor`")
def collective(model):
    check_leaves(model, AsyncCollectiveTensor, lambda x: x.wait() if hasattr(x, "wait") else x)


@way("`DTensor`")
def distributed(model):
    """On one rank, which sends nothing. tests/distributed has those that are sharded."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh(model.device, [0])
        check_leaves(model, lambda x: DTensor.from_local(x, mesh, [Replicate()]), DTensor.to_local)
    finally:
        dist.destroy_process_group()


@way("Negative views")
def negated(model):
    model.outcome()
    model.check(converted(lambda x: torch._neg_view(-x) if x.dtype.itemsize > 1 else x, model.function))


@way("Nested, sparse and quantized tensors")
def not_strided(model):
    model.check(
        converted(
            lambda x: x.to_sparse() if x.dtype.itemsize > 1 or x.dtype == torch.bool else x, model.function
        )
    )
