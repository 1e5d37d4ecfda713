"""Importing this defines the ops in ``torch.ops.cupyattn``, which ``torch.export.load`` needs."""

from ._torch import custom_ops as custom_ops
