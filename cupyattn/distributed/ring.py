"""Ring attention: keys and values go round the ranks, and queries stay.

Rank ``r`` of ``n`` holds the tokens ``r, r + n, r + 2n, ...``. Between any two ranks, a causal mask or a
window is then again a causal mask or a window, so all ranks have equal work at every step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch

from .._torch.autocast import autocast
from .._torch.autograd import record
from ..core.arrays import Array, adopt, torch_library
from ..core.checks import flag
from ..core.problem import MAX_LENGTH
from ..ops.attention.gradients import ATTENTION, refuse_eight_bits
from ..ops.attention.mods import POSITIONS, with_functions
from ..ops.attention.options import AttentionOptions, Window
from ..ops.merge import merge_state
from ..ops.sequences import Form
from ..ops.summation import assign
from ..runtime.dispatch import needs_autograd
from ..runtime.entry import run
from ..runtime.gradients import differentiable, run_backward
from ..runtime.registry import Arrays, Gradient, Intercepted, Op, intercepting
from .ranks import Ranks, as_tensor, write
from .refusals import refuse_options, refuse_tracers, sendable
from .transforms import run_transformed

Block = tuple[Arrays, AttentionOptions]

_REFUSED = "kv_lens", "bias", "mask", "dropout", "seed", "q_scale", "k_scale", "v_scale", "precision"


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
    alibi_slopes: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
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
    layout : {"shd", "hsd"}
    scale, softcap, alibi_slopes, score_mod, mask_mod, causal, window, sinks, invariant, return_lse, out
        As in `attention`, with positions in the whole sequence, so a function's arrays are not sharded. Their
        gradients, and those of `alibi_slopes` and `sinks`, cover this rank's queries: sum them over the
        ranks, like any parameter's. Any other option is an error.
    check : bool
        First compare shapes and options between the ranks. If the group has no back end for the CPU, that
        waits for the GPU.

    Returns
    -------
    out : array
    lse : array
        For this rank's queries; `lse` with ``return_lse=True``.
    """
    refuse_options("ring_attention", refused, _REFUSED, "is not supported")
    transformed = torch_library().transforms()
    refuse_tracers("ring_attention", "q", q, transforms=False)
    arrays = {"q": q, "k": k, "v": v, "alibi_slopes": alibi_slopes, "sinks": sinks, "out": out}
    ranks, check = Ranks(group, q), flag("check", check)
    with ranks.sharing_errors() if check else contextlib.nullcontext():
        if not transformed:
            arrays = {name: sendable(name, x) for name, x in arrays.items()}
        if isinstance(q, torch.Tensor):
            arrays = autocast(ATTENTION, arrays)
        options = AttentionOptions(
            Form(layout=layout).checked(), scale, softcap, causal, window, return_lse, invariant
        )
        ring = _Ring(ranks, check, with_functions(arrays, options.checked(), score_mod, mask_mod))
    if intercepting.get():  # by vjp
        raise Intercepted(_RING, arrays, ring)
    if transformed:
        state = run_transformed(_RING, arrays, ring)
        return state if ring.options.return_lse else state[0]
    if needs_autograd(arrays):
        return record(_RING, arrays, ring)
    return _ring_forward(arrays, ring)[0]


class _Ring(NamedTuple):
    ranks: Ranks
    check: bool
    options: AttentionOptions  # of the whole sequence

    def block(self, arrays: Arrays, source: int) -> Block:
        """The call of attention for this rank's queries and the keys of the rank `source`."""
        rank, count, options = self.ranks.rank, self.ranks.count, self.options
        sides, ahead = options.window_sides(), source - rank  # key i is so far after query i
        if sides[0] < count - 1 and sides[1] > 0:
            raise ValueError(
                f"window is {options.window!r}, but over {count} ranks one that looks ahead must also look "
                f"back by at least {count - 1}."
            )
        arrays, q_origin = dict(arrays), rank
        left, right = (sides[0] + ahead) // count, (sides[1] - ahead) // count
        if left < 0 or right < 0:
            # Key i is hidden from query i. With one key fewer, query i lines up with key i - 1.
            k = arrays["k"]
            length = k.shape[-2 if k.ndim == 2 or options.form.layout == "hsd" else -3]
            arrays["kv_lens"] = k.new_full((), max(length - 1, 0) if left > 0 else 0, dtype=torch.int32)
            left, right, q_origin = max(left - 1, 0), 0, rank + count
        if count > 1 and (options.score_mod or options.mask_mod or arrays["alibi_slopes"] is not None):
            arrays.update(zip(POSITIONS, (count, q_origin, source), strict=True))
        window = None if sides[0] == MAX_LENGTH else left, None if sides[1] == MAX_LENGTH else right
        return arrays, options._replace(causal=False, window=window, return_lse=True)

    def blocks(self, arrays: Arrays) -> Generator[Block, None, None]:
        """One for each rank. While the caller works on one, the next is on its way.

        The first is this rank's own. It keeps the caller's arrays, so that its results are of their kind, and
        it alone has the sinks.
        """
        rank, count = self.ranks.rank, self.ranks.count
        tensors = {
            name: as_tensor(name, x) if name in ("q", "k", "v") or adopt(x)[0] else x
            for name, x in arrays.items()
            if name not in ("sinks", "out")
        }
        for step in range(count):
            transfer = self.ranks.shift((tensors["k"], tensors["v"]), 1) if step + 1 < count else None
            try:
                yield self.block(tensors if step else arrays, (rank - step) % count)
            finally:  # after an error too, so that the group stays usable
                if transfer is not None:
                    tensors["k"], tensors["v"] = transfer.wait()


def _ring_forward(arrays: Arrays, ring: Any, wrt: tuple[str, ...] = ()) -> tuple[Any, tuple[Array, Array]]:
    refuse_eight_bits(arrays, ring.options, wrt)
    if ring.check:
        with ring.ranks.sharing_errors():
            tensors = {name: as_tensor(name, arrays[name]) for name in "qkv"}
        options = ring.options
        ring.ranks.agree(
            **tensors,
            **{
                name: getattr(options, name) for name in ("causal", "window", "scale", "softcap", "invariant")
            },
            layout=options.form.layout,
            alibi_slopes=arrays["alibi_slopes"] is not None,
            score_mod=options.score_mod is not None,
            mask_mod=options.mask_mod is not None,
        )
    with contextlib.closing(ring.blocks(arrays)) as blocks:
        state = run(ATTENTION, *next(blocks))
        total = _widened(state[0]), _widened(state[1])
        for block in blocks:
            out, lse = run(ATTENTION, *block)
            merge_state(*total, _widened(out), lse, out=total)
    write(state, total)
    return state if ring.options.return_lse else state[0], state


def _ring_backward(
    arrays: Arrays, ring: Any, wrt: tuple[str, ...], state: tuple[Array, ...], *incoming: Array
) -> tuple[Array, ...]:
    """Given the state of all the keys, attention's own rule gives each block's share of the gradients."""
    incoming = tuple(sendable("the gradient", x) for x in incoming)
    shared = ("k", "v", "q", *[name for name in wrt if name not in ("q", "k", "v", "sinks")])
    names = (*shared, "sinks") if "sinks" in wrt else shared

    def add(totals: Sequence[torch.Tensor], parts: Sequence[torch.Tensor]) -> None:
        for total, part in zip(totals, parts, strict=True):
            assign(total, part, adds=True)

    with contextlib.closing(ring.blocks(arrays)) as blocks:
        results = run_backward(ATTENTION, *next(blocks), names, state, *incoming)
        totals = [_widened(result) for result in results[: len(shared)]]
        rows = [None if x is None else as_tensor("the gradient", x) for x in (*state, *incoming)]
        homeward = None  # a block's dk and dv go straight to its owner, during the next block
        for step, block in enumerate(blocks, 1):
            parts = run_backward(ATTENTION, *block, shared, rows[:2], *rows[2:])
            add(totals[2:], parts[2:])
            if homeward:
                add(totals[:2], homeward.wait())
            homeward = ring.ranks.shift(parts[:2], -step)
        if homeward:
            add(totals[:2], homeward.wait())
    write(results[: len(shared)], totals)
    return tuple(results[names.index(name)] for name in wrt)


def _widened(array: Array) -> torch.Tensor:
    """Totals are kept in float32, so that the error does not grow with the number of ranks."""
    tensor = as_tensor("a result", array)
    return (
        tensor if tensor.itemsize > 2 else assign(tensor.new_empty(tensor.shape, dtype=torch.float32), tensor)
    )


_PARAMETERS = "q", "k", "v", "alibi_slopes", "score_mod", "sinks"
# It runs other ops, and so has a gradient rule but no planner.
_RING = Op("ring_attention", None, _Ring, Gradient(_PARAMETERS, _ring_backward, _ring_forward))
