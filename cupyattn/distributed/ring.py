"""Ring attention: keys and values go round the ranks, and queries stay.

Rank ``r`` of ``n`` holds the tokens ``r, r + n, r + 2n, ...``. Between any two ranks, a causal mask or a
window is then again a causal mask or a window, so all ranks have equal work at every step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, overload

import torch

from .._torch.autocast import autocast
from .._torch.autograd import record
from ..core.arrays import Array
from ..core.checks import flag
from ..core.problem import MAX_LENGTH
from ..ops.attention.functions import attention
from ..ops.attention.gradients import ATTENTION
from ..ops.attention.options import AttentionOptions, Window
from ..ops.merge import merge_state
from ..ops.summation import assign
from ..runtime.dispatch import needs_autograd
from ..runtime.gradients import differentiable, intercept, run_backward
from ..runtime.registry import Arrays, Gradient, Intercepted, Op, intercepting
from .ranks import Ranks, Transfer, as_tensor, write
from .refusals import BY_POSITION, refuse_options


@overload
def ring_attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Any
) -> Array: ...
@overload
def ring_attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Any
) -> tuple[Array, Array]: ...
@overload
def ring_attention(q: Array, k: Array, v: Array, *, return_lse: bool, **options: Any) -> Any: ...
@differentiable
@torch.compiler.disable
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    group: Any = None,
    layout: str = "shd",
    scale: float | None = None,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Array | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
    check: bool = True,
    **refused: Any,
) -> Any:
    """`attention` over a sequence that is split between ranks. Keys and values go round, and queries stay.

    It is differentiable by torch's autograd and by `vjp`, and every rank must then run the backward pass.

    Parameters
    ----------
    q, k, v : array
        What `shard` gives of `attention`'s arguments, with the same shapes on every rank.
    group : torch.distributed.ProcessGroup, optional
    layout, scale, softcap, causal, window, sinks, invariant, return_lse, out
        As in `attention`, with positions in the whole sequence. The gradient of `sinks` covers this rank's
        queries: sum it over the ranks, like any parameter's. Any other option is an error.
    check : bool
        First compare shapes and options between the ranks. If the group has no back end for the CPU, that
        waits for the GPU.

    Returns
    -------
    out : array
    lse : array
        For this rank's queries; `lse` with ``return_lse=True``.
    """
    refuse_options(
        "ring_attention", refused, (*BY_POSITION, "kv_lens", "k_scale", "v_scale"), "is not supported"
    )
    arrays = {"q": q, "k": k, "v": v, "sinks": sinks, "out": out}
    if isinstance(q, torch.Tensor):
        arrays = autocast(ATTENTION, arrays)
    options = _Ring(
        Ranks(group),
        flag("check", check),
        flag("return_lse", return_lse),
        flag("causal", causal),
        window,
        {"layout": layout, "scale": scale, "softcap": softcap, "invariant": invariant},
    )
    if intercepting.get():  # by vjp
        raise Intercepted(_RING, arrays, options)
    if needs_autograd(arrays):
        return record(_RING, arrays, options)
    return _ring_forward(arrays, options)[0]


class _Ring(NamedTuple):
    ranks: Ranks
    check: bool
    return_lse: bool
    causal: bool
    window: Window | None
    common: dict[str, Any]  # the options of `attention` that are the same for every block

    def block(self, arrays: Arrays, source: int) -> dict[str, Any]:
        """The arguments of `attention` for this rank's queries and the keys of the rank `source`."""
        count, ahead = self.ranks.count, source - self.ranks.rank  # key i is so far after query i
        sides = AttentionOptions(causal=self.causal, window=self.window).checked().window_sides()
        if sides[0] < count - 1 and sides[1] > 0:
            raise ValueError(
                f"window is {self.window!r}, but over {count} ranks one that looks ahead must also look "
                f"back by at least {count - 1}."
            )
        block: dict[str, Any] = arrays | self.common | {"return_lse": True}
        left, right = (sides[0] + ahead) // count, (sides[1] - ahead) // count
        if left < 0 or right < 0:
            # Key i is hidden from query i. With one key fewer, query i lines up with key i - 1.
            k = block["k"]
            length = k.shape[-2 if k.ndim == 2 or block["layout"] == "hsd" else -3]
            block["kv_lens"] = k.new_full((), max(length - 1, 0) if left > 0 else 0, dtype=torch.int32)
            left, right = max(left - 1, 0), 0
        block["window"] = tuple(
            None if side == MAX_LENGTH else local for side, local in zip(sides, (left, right), strict=True)
        )
        return block

    def blocks(self, arrays: Arrays) -> Iterator[dict[str, Any]]:
        """One for each rank. While the caller works on one, the next is on its way.

        The first is this rank's own. It keeps the caller's arrays, so that its results are of their kind, and
        it alone has the sinks.
        """
        rank, count = self.ranks.rank, self.ranks.count
        q, k, v = (as_tensor(name, arrays[name]) for name in "qkv")
        for step in range(count):
            transfer = self.ranks.shift((k, v), 1) if step + 1 < count else None
            try:
                yield self.block({"q": q, "k": k, "v": v} if step else arrays, (rank - step) % count)
            finally:  # after an error too, so that the group stays usable
                if transfer is not None:
                    k, v = transfer.wait()


def _ring_forward(arrays: Arrays, ring: Any, wrt: tuple[str, ...] = ()) -> tuple[Any, tuple[Array, Array]]:
    if ring.check:
        with ring.ranks.sharing_errors():
            tensors = {name: as_tensor(name, arrays[name]) for name in "qkv"}
        ring.ranks.agree(**tensors, causal=ring.causal, window=ring.window, **ring.common)
    with contextlib.closing(ring.blocks(arrays)) as blocks:
        state = attention(**next(blocks))
        total = _widened(state[0]), _widened(state[1])
        for block in blocks:
            out, lse = attention(**block)
            merge_state(*total, _widened(out), lse, out=total)
    write(state, total)
    return state if ring.return_lse else state[0], state


def _ring_backward(
    arrays: Arrays, ring: Any, wrt: tuple[str, ...], state: tuple[Array, ...], *incoming: Array
) -> tuple[Array, ...]:
    """Given the state of all the keys, attention's own rule gives each block's share of the gradients."""
    names = ("q", "k", "v", "sinks") if "sinks" in wrt else ("q", "k", "v")

    def share(block: dict[str, Any], names: tuple[str, ...], *rows: Array) -> tuple[Array, ...]:
        op, arrays, options = intercept(attention, (), block)
        return run_backward(op, arrays, options, names, rows[:2], *rows[2:])

    def collect(transfer: Transfer | None) -> None:
        for total, part in zip((dk, dv), transfer.wait() if transfer else (), strict=False):
            assign(total, part, adds=True)

    with contextlib.closing(ring.blocks(arrays)) as blocks:
        results = share(next(blocks), names, *state, *incoming)
        dq, dk, dv = map(_widened, results[:3])
        rows = [None if x is None else as_tensor("the gradient", x) for x in (*state, *incoming)]
        homeward = None  # a block's dk and dv go straight to its owner, during the next block
        for step, block in enumerate(blocks, 1):
            q_part, *kv_parts = share(block, names[:3], *rows)
            assign(dq, q_part, adds=True)
            collect(homeward)
            homeward = ring.ranks.shift(kv_parts, -step)
        collect(homeward)
    write(results[:3], (dq, dk, dv))
    return tuple(results[names.index(name)] for name in wrt)


def _widened(array: Array) -> torch.Tensor:
    """Totals are kept in float32, so that the error does not grow with the number of ranks."""
    tensor = as_tensor("a result", array)
    return (
        tensor if tensor.itemsize > 2 else assign(tensor.new_empty(tensor.shape, dtype=torch.float32), tensor)
    )


# It runs other ops, and so has a gradient rule but no planner.
_RING = Op("ring_attention", None, _Ring, Gradient(("q", "k", "v", "sinks"), _ring_backward, _ring_forward))
