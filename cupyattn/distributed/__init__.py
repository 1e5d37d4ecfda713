"""Attention over the ranks of a `torch.distributed` group. Every rank must make the same calls."""

from .paged import sharded_paged_attention
from .ring import ring_attention
from .sharding import shard, unshard

__all__ = ["ring_attention", "shard", "sharded_paged_attention", "unshard"]
