"""Ops under torch's autograd, autocast and tracers. Imported only once torch has a say in a call."""

import warnings

import torch
from torch.torch_version import TorchVersion

OLDEST = "2.9"

if TorchVersion(torch.__version__) < f"{OLDEST}.dev0":
    warnings.warn(
        f"cupyattn needs torch {OLDEST} or later, but this is {torch.__version__}. Tracing, torch.func and "
        f'tensor subclasses may fail. Update it: pip install --upgrade "torch>={OLDEST}"',
        RuntimeWarning,
        stacklevel=2,
    )
