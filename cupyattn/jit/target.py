"""The properties of a GPU that kernel choice depends on."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

from ..core.arrays import import_cupy

# The most shared memory that one block can have, in KiB, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class Target(NamedTuple):
    arch: int  # compute capability, 90 for 9.0
    processors: int
    shared_bytes: int
    only_device: bool = False  # that the process sees, so a call need not ask which is current

    @classmethod
    def of(cls, arch: int, processors: int = 132) -> Target:
        return cls(arch, processors, SHARED_KIB.get(arch, 99) << 10)


def find_target(device: int) -> Target:
    """The device's properties, or those of the other architecture that CUPYATTN_ARCH names."""
    arch, processors = device_properties(device)
    if arch < min(SHARED_KIB):
        raise RuntimeError(
            f"GPU {device} has compute capability {arch / 10}, but cupyattn needs {min(SHARED_KIB) / 10} "
            "or later. If `nvidia-smi -L` lists a newer GPU n: export CUDA_VISIBLE_DEVICES=n. Otherwise pass "
            "NumPy arrays or CPU tensors, which need no GPU: array.get() or tensor.cpu()."
        )
    target = Target.of(_chosen_arch(device, arch), processors)
    return target._replace(only_device=import_cupy().cuda.runtime.getDeviceCount() == 1)


def _chosen_arch(device: int, arch: int) -> int:
    forced = os.environ.get("CUPYATTN_ARCH")
    if not forced:
        return arch
    limit = Target.of(arch).shared_bytes
    # Only Hopper runs Hopper's kernels. Later cards' kernels need no instruction that Hopper lacks.
    allowed = [str(a) for a in SHARED_KIB if min(a, 90) <= arch and Target.of(a).shared_bytes <= limit]
    allowed = [a for a in allowed if a != "90" or arch == 90]
    if forced not in allowed:
        raise ValueError(f"CUPYATTN_ARCH is {forced!r}, but GPU {device} can run only {', '.join(allowed)}.")
    return int(forced)


@functools.cache
def device_properties(device: int) -> tuple[int, int]:
    """The real compute capability and the number of multiprocessors."""
    card = import_cupy().cuda.Device(device)
    return int(card.compute_capability), card.attributes["MultiProcessorCount"]
