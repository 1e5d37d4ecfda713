"""Moves arrays between the ranks of a `torch.distributed` group, on NCCL or gloo."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..core.arrays import NUMPY, Array, adopt, adopt_argument
from ..ops.summation import assign
from ..runtime.interop import from_torch, to_torch

_MESSAGE_BYTES = 512


def as_tensor(name: str, array: Array) -> torch.Tensor:
    """The same memory, unless an axis is reversed."""
    if isinstance(array, torch.Tensor):
        return array
    _, array = adopt_argument(name, array)
    return to_torch(array.copy() if min(array.strides, default=0) < 0 else array)


def write(arrays: Sequence[Array], tensors: Sequence[torch.Tensor]) -> None:
    """Round into float arrays of any kind, for use on their own library's stream."""
    for array, tensor in zip(arrays, tensors, strict=True):
        if isinstance(array, torch.Tensor):
            assign(array, tensor)
        else:
            assign(array, source := from_torch(tensor))
            to_torch(source)  # so that torch does not reuse the memory before it has been read


def like(model: Array, tensor: torch.Tensor) -> Array:
    """`tensor`, contiguous, as `model`'s kind. That library allocates it, since it is the one to use it."""
    if isinstance(model, torch.Tensor):
        return tensor.contiguous()
    array = np.empty_like(adopt(model)[1], order="C", shape=tuple(tensor.shape))
    from_torch(to_torch(array).copy_(tensor))  # which orders the two streams
    return array


class Transfer(NamedTuple):
    requests: list[Any]
    sent: list[torch.Tensor]  # held until they have left
    received: list[torch.Tensor]
    device: torch.device

    def wait(self) -> list[torch.Tensor]:
        """On NCCL it is the current stream that waits, not the host."""
        for request in self.requests:
            request.wait()
        return [tensor.to(self.device) for tensor in self.received]


class Ranks:
    """A process group, as this process sees it. Messages go by the GPU that `array` is on, if by any."""

    def __init__(self, group: Any, array: Array) -> None:
        self.gpu = _gpu_of(array)
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process.")
        self.group: Any = dist.group.WORLD if group is None else group
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def shift(self, tensors: Sequence[torch.Tensor], distance: int) -> Transfer:
        """Start sending to the rank that is `distance` ahead, and receiving from the one as far behind."""
        sent = [self._outgoing(tensor) for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        operations = []
        for operation, buffers, sign in ((dist.isend, sent, 1), (dist.irecv, received, -1)):
            peer = dist.get_global_rank(self.group, (self.rank + sign * distance) % self.count)
            # Tags keep apart the transfers that are under way between two ranks.
            first_tag = (self.count + distance) * len(tensors)
            operations += [
                dist.P2POp(operation, x, peer, self.group, first_tag + i) for i, x in enumerate(buffers)
            ]
        with torch.cuda.device(sent[0].get_device()):  # NCCL sends from the current device
            return Transfer(dist.batch_isend_irecv(operations), sent, received, tensors[0].device)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked along a new first axis."""
        sent = self._outgoing(tensor)
        stack = sent.new_empty((self.count, *sent.shape))
        dist.all_gather(list(stack), sent, self.group)
        return stack.to(tensor.device)

    def agree(self, **values: Any) -> None:
        """Raise on every rank unless all have these values. Unequal transfers could hang."""
        messages = self._exchange(", ".join(f"{name} {_describe(value)}" for name, value in values.items()))
        for rank, message in enumerate(messages):
            if message != messages[self.rank]:
                raise ValueError(
                    f"All ranks need the same shapes and options, but rank {self.rank} has "
                    f"[{messages[self.rank]}] and rank {rank} has [{message}]."
                )

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """For checks that come before `agree`: if they fail here, the other ranks hear of it there."""
        try:
            yield
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            self._exchange(f"{type(error).__name__}: {error}")
            raise

    def _exchange(self, message: str) -> list[str]:
        padded = bytearray(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
        tensor = torch.frombuffer(padded, dtype=torch.uint8)
        if "cpu" not in self.backends:
            tensor = tensor.cuda(self.gpu)
        return [row.tobytes().decode(errors="replace").rstrip() for row in self.gather(tensor).cpu().numpy()]

    def _outgoing(self, tensor: torch.Tensor) -> torch.Tensor:
        backend = self.backends.get(tensor.device.type)
        if backend is None:
            raise TypeError(
                f"The arrays are on {tensor.device}, but group has only the back ends {self.backends}."
            )
        tensor = tensor.detach().contiguous()
        return tensor.cpu() if backend == "gloo" else tensor  # gloo sends from host memory only


def _gpu_of(array: Array) -> int | None:
    """None for anything that is not on one, so that a rank with bad input can still tell the others."""
    library, array = adopt(array)
    if isinstance(array, torch.Tensor):
        return array.get_device() if array.is_cuda else None
    return None if library in (None, NUMPY) else array.data.device_id


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{tuple(value.shape)}"
    return str(value)
