"""Deals a sequence out to the ranks as ring.py expects it, and joins it again."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from ..core.arrays import Array
from .ranks import Ranks, as_tensor, like
from .refusals import refuse_tracers, sendable


def shard(x: Array, *, group: Any = None, axis: int | None = None) -> Array:
    """This rank's tokens of a whole sequence: ``x[..., rank::ranks, :, :]``. Nothing is sent.

    Parameters
    ----------
    x : array, shape (..., L, H, D)
        `L` is a multiple of the number of ranks.
    group : torch.distributed.ProcessGroup, optional
    axis : int, optional
        The sequence axis: -3 by default, or 0 if `x` has fewer axes. Token ids (B, L) need ``axis=1``.
    """
    ranks, tensor = Ranks(group, x), as_tensor("x", x)
    axis = _sequence_axis(tensor, axis)
    if tensor.shape[axis] % ranks.count:
        raise ValueError(
            f"x has shape {tuple(tensor.shape)}, but axis {axis} must be a multiple of the {ranks.count} "
            "ranks. Pad the sequence at its end, which a causal mask hides from the real tokens."
        )
    dealt = tensor.unflatten(axis, (tensor.shape[axis] // ranks.count, ranks.count))
    return like(x, dealt.select(axis + 1, ranks.rank))


@torch.compiler.disable
def unshard(x: Array, *, group: Any = None, axis: int | None = None) -> Array:
    """The whole sequence, on every rank, from each rank's part. It undoes `shard`, and has its parameters.

    Under torch's autograd, `x` gets its part of this rank's gradient, so all ranks should compute one loss.
    """
    refuse_tracers("unshard", "x", x)
    ranks, tensor = Ranks(group, x), as_tensor("x", sendable("x", x))
    ranks.agree(x=tensor, axis=axis)
    axis = _sequence_axis(tensor, axis)
    parts = list(ranks.gather(tensor))
    parts[ranks.rank] = tensor
    return like(x, torch.stack(parts, axis + 1).flatten(axis, axis + 1))


def _sequence_axis(x: torch.Tensor, axis: int | None) -> int:
    axis = max(x.ndim - 3, 0) if axis is None else axis
    if not isinstance(axis, numbers.Integral) or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis is {axis!r}, but x has shape {tuple(x.shape)}.")
    return axis % x.ndim
