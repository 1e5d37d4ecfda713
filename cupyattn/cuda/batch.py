"""Fills the structs of common/batch.cuh."""

from __future__ import annotations

from typing import Any

from ..core.problem import Batch
from ..jit.structs import divisor, indices


def batch_values(batch: Batch) -> dict[str, Any]:
    return {
        "q_offsets": indices(batch.q_offsets),
        "kv_offsets": indices(batch.kv_offsets),
        "kv_lens": indices(batch.kv_lens),
        "kv_starts": indices(batch.kv_starts),
        "page_table": indices(batch.page_table),
        "page_size": divisor(batch.page_size),
        "count": batch.count,
        "q_rows": batch.q_rows,
        "capacity": batch.capacity,
        "appended": batch.appended,
        "right_aligned": batch.right_aligned,
        "pages": batch.pages,
    }
