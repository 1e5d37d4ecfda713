"""Sends a call in which torch has a say to the part that answers to it. Imported by the first such call."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from ..core.arrays import library_of, torch_library
from ..runtime.dispatch import execute
from ..runtime.registry import OPS, Arrays, Op, Options, intercepting
from . import scalars
from .autocast import autocast
from .custom_ops import before_dispatch, run_as_op
from .sharding import has_dtensor, run_sharded
from .transforms import refuse_tangents, run_transformed

_INDEX_BUILDERS = ("estimate", "lines", "block_mask")  # whose callers unpack four results


def divert(op: Op, arrays: Arrays, options: Options) -> Any:
    """Stands in for `execute`. The compiler traces no further than this."""
    if not isinstance(next(iter(arrays.values())), torch.Tensor):
        return _untraced(op, arrays, options)
    if torch.compiler.is_dynamo_compiling():
        return call_op(op.name, arrays, rebuilt(options))
    return _route(op, arrays, options)


def rebuilt(options: Options) -> Options:
    """Torch 2.9 cannot put a record that `_replace` made into its graph."""
    return type(options)(*options)


@torch.compiler.disable
def _untraced(op: Op, arrays: Arrays, options: Options) -> Any:
    if proxies := _proxies(arrays):
        return _add_node(proxies[0].tracer, op, arrays, options)
    return execute(op, arrays, options, library_of(type(next(iter(arrays.values())))))


@torch.compiler.allow_in_graph
@torch.fx.node.has_side_effect
def call_op(op_name: str, arrays: Arrays, options: Options) -> Any:
    """The node that stands for a call in the graphs of dynamo and of `torch.fx.symbolic_trace`."""
    arrays, options = scalars.among_options(arrays, options)
    return _route(OPS[op_name], arrays, scalars.as_numbers(options))


def _route(op: Op, arrays: Arrays, options: Options) -> Any:
    library = torch_library()
    if not (plain := library.all_plain(arrays)):
        if proxies := _proxies(arrays):
            return _add_node(proxies[0].tracer, op, arrays, options)
        arrays = {name: _usable(name, x) for name, x in arrays.items()}
        plain = library.all_plain(arrays)
    arrays = autocast(op, arrays)
    if intercepting.get():
        return execute(op, arrays, options, library)
    recorded = library.modes._is_in_torch_dispatch_mode and before_dispatch()
    if library.transforms() and not recorded:
        return run_transformed(op, arrays, options)
    if not plain and has_dtensor(arrays):
        return run_sharded(op, arrays, options)
    if not plain or recorded or library.count_modes() or library.traces():
        return run_as_op(op, arrays, options)
    if forward_ad._current_level >= 0:
        refuse_tangents(arrays)
    return execute(op, arrays, options, library)


def _usable(name: str, x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_nested:
        raise TypeError(
            f"{name} is a nested tensor, which cupyattn does not take. Pass {name}.values(), and give "
            f"{name}.offsets() to varlen_attention."
        )
    if x.layout != torch.strided or x.is_quantized:
        kind = "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} must be a plain strided tensor, but is a {kind} tensor.")
    if _functorch.is_legacy_batchedtensor(x):
        raise TypeError(
            f"{name} is batched by is_grads_batched=True or vectorize=True, which cupyattn does not "
            "support. Use torch.func.jacrev, or torch.vmap over torch.autograd.grad."
        )
    return _functorch.unwrap_if_dead(x)


def _proxies(arrays: Arrays) -> list[torch.fx.Proxy]:
    return [x for x in arrays.values() if isinstance(x, torch.fx.Proxy)]


def _add_node(tracer: Any, op: Op, arrays: Arrays, options: Options) -> Any:
    arguments = torch.fx.node.map_aggregate(
        (op.name, arrays, options), lambda x: x.tolist() if isinstance(x, np.ndarray | np.generic) else x
    )
    result = tracer.create_proxy("call_function", call_op, arguments, {})
    return tuple(result[i] for i in range(4)) if op.name in _INDEX_BUILDERS else result
