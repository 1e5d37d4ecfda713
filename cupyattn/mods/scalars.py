"""The numbers other than Python's own with which a score or mask function may compute."""

from __future__ import annotations

import functools
import numbers
import sys
from typing import Any

import numpy as np

from .lowering import type_of
from .spellings import dtype_name


def is_tensor(x: Any) -> bool:
    return _has_gradients(type(x))  # type: ignore[arg-type]


@functools.cache  # since a class is slow to say that it lacks an attribute
def _has_gradients(kind: type) -> bool:
    return hasattr(kind, "grad_fn")


def simplest(x: Any, q: Any) -> Any:
    """A scalar as a Python number, an ``np.int64`` or a 0-d array of q's kind. All else stays as it is."""
    torch = sys.modules.get("torch")
    if isinstance(x, np.generic | np.ndarray) and x.ndim == 0:
        return _item(x)
    if isinstance(x, numbers.Real):
        return int(x) if isinstance(x, numbers.Integral) and abs(int(x)) < 2**63 else float(x)
    if torch and isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _symbol_as_tensor(torch, x, q)
    if torch and is_tensor(x) and x.ndim == 0 and x.is_cpu and not getattr(q, "is_cpu", False):
        # As in torch, a scalar on the host may meet arrays anywhere.
        if not (x.requires_grad or torch._C._len_torch_dispatch_stack()):
            return _item(x)
        return x.to(q.device) if is_tensor(q) else x
    return x


def _item(x: Any) -> Any:
    value = x.item()
    return np.int64((value + 2**63) % 2**64 - 2**63) if type_of(dtype_name(x.dtype)) == "long" else value


def _symbol_as_tensor(torch: Any, x: Any, q: Any) -> Any:
    """A number that torch's compiler has left open. It follows a float only through arithmetic."""
    if isinstance(x, torch.SymFloat):
        return q.new_ones((), dtype=torch.float64) * x
    if isinstance(x, torch.SymBool):
        return bool(x)
    # A comparison of `x` itself is a guard, which the open lengths of an exported program do not allow.
    known = x.node.hint if torch.compiler.is_exporting() or x.node.hint is None else x
    narrow = known is not None and -(2**31) <= known < 2**31
    return q.new_full((), x, dtype=torch.int32 if narrow else torch.int64)
