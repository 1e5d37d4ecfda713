"""Keeps a compiled backward pass from drawing dropout's seed again.

Short of memory, AOT autograd's partitioner recomputes whatever it has not been told to save, `randint` too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch import config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy


def draw_once(torch_op: Any, place: int) -> None:
    """After a call of `torch_op` whose tensor number `place` is the seed."""
    mode = get_proxy_mode()
    nodes = reversed(mode.tracer.graph.nodes) if mode else ()
    call = next((node for node in nodes if node.target is torch_op), None)
    if call is None:
        return
    seed = call.args[0][place]
    if config.activation_memory_budget > 0:
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return
    # With no budget nothing is saved, but a draw that is marked for recomputation gets its generator's state.
    pending, seen = [seed], set()
    while pending:
        seen.add(node := pending.pop())
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
        pending += [source for source in node.all_input_nodes if source not in seen]
