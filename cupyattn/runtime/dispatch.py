"""Runs a planner once per set of layouts and options, and replays its plan on later calls.

A planner is a function `(call, options)`. It checks its arguments, hands them to a back end and returns
the views to give the user. On the GPU it sees no address and no array's contents, so its launches can be
repeated for any arrays with the same layouts, at the cost of filling in their addresses. When layouts start
to change, it is run once more with traced integers for those that do, which gives a plan for a range of them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ..core.arrays import Library
from ..core.tracing import Entry, Layouts, Trace
from ..core.views import View
from .call import Call
from .registry import Arrays, Intercepted, Op, Options, intercepting
from .replay import Replay, build_replay

_MAX_PLANS = 4096
_MAX_VARIANTS = 16  # of a family; beyond that, tracing does not pay, and only one miss in as many is traced
_plans: dict[Hashable, Family] = {}
_checking = contextvars.ContextVar("cupyattn.checked", default=False)
# Set by rehearsal.py, whose arrays have no memory and hence no signature.
rehearsing = contextvars.ContextVar[Any]("cupyattn.rehearsing", default=None)


def execute(op: Op, arrays: Arrays, options: Options, library: Library | None) -> Any:
    """`entry.run`, for arrays that have memory and their final dtypes. `library` is that of the first."""
    options = options.checked()
    signature = library and library.signature(arrays, (op, options))
    if intercepting.get():
        raise Intercepted(op, arrays, options)
    if not signature or _checking.get():  # a tensor that needs a gradient has no signature
        if plan_only := rehearsing.get():
            return plan_only(op, arrays, options)
        if op.gradient and needs_autograd(arrays):
            return _recorder()(op, arrays, options)
        return _plan_and_run(op, arrays, options)[0]
    key, layouts, addresses = signature
    try:
        family = _plans[key]
    except KeyError:
        family = Family()
    except TypeError:  # an option that cannot be hashed, such as a list
        family = None
    if family is None:
        return _plan_and_run(op, arrays, options)[0]

    if replay := family.exact.get(layouts):
        return replay(arrays, addresses, layouts)
    variants = family.variants
    for variant in variants:
        if (answer := variant.replay(arrays, addresses, layouts)) is not NotImplemented:
            if variant is not variants[0]:
                family.variants = (variant, *[other for other in variants if other is not variant])
            return answer

    answer, replay = _plan_and_run(op, arrays, options)
    if replay is not None:
        family.generalize(op, arrays, options, layouts)
        if sum([len(other.exact) for other in list(_plans.values())]) >= _MAX_PLANS:
            forget_plans()
            family.exact = {}
        family.exact[layouts], family.latest, _plans[key] = replay, layouts, family
    return answer


def needs_autograd(arrays: Arrays) -> bool:
    for array in arrays.values():
        if getattr(array, "requires_grad", False):
            return "torch" in sys.modules and sys.modules["torch"].is_grad_enabled()
    return False


@functools.cache
def _recorder() -> Callable[..., Any]:
    from .._torch.autograd import record

    return record


def _plan_and_run(op: Op, arrays: Arrays, options: Options) -> tuple[Any, Replay | None]:
    """The answer, and the plan if it holds for other arrays with these layouts."""
    call = Call(arrays, download=_checking.get())
    result = op.planner(call, options)
    if call.program is not None:
        replay = build_replay(call, result)
        return replay(arrays, call.addresses, ()), replay if call.reusable else None
    for view in call.written:
        call.library.note_write(call.objects[view.buffer.slot])
    if isinstance(result, View):
        return call.objects[result.buffer.slot], None
    return result and tuple([call.objects[view.buffer.slot] for view in result]), None


class Variant(NamedTuple):
    """A plan for a range of layouts: those that it was traced with, but for some entries."""

    replay: Replay
    layouts: Layouts
    varying: frozenset[Entry]


class Family:
    """The plans of calls that differ only in shapes and strides. A race between threads can only lose one."""

    def __init__(self) -> None:
        self.exact: dict[Layouts, Replay] = {}
        self.variants: tuple[Variant, ...] = ()  # the last one used comes first
        self.latest: Layouts = ()  # that were planned

    def generalize(self, op: Op, arrays: Arrays, options: Options, layouts: Layouts) -> None:
        """Add a variant in which those entries vary that set `layouts` apart from the most similar call."""
        if len(self.variants) == _MAX_VARIANTS and len(self.exact) % _MAX_VARIANTS:
            return
        known = [(v.layouts, v.varying) for v in self.variants] + [(self.latest, frozenset())]
        choices = [
            (_differences(layouts, earlier) - varying, varying, earlier)
            for earlier, varying in known
            if list(map(len, earlier)) == list(map(len, layouts)) and earlier != layouts
        ]
        if not choices:
            return
        added, varying, earlier = min(choices, key=lambda choice: len(choice[0]))
        trace = Trace(layouts, earlier, list(added | varying))
        try:
            call = Call(arrays, layouts=trace.layouts)
            replay = build_replay(call, op.planner(call, options), trace)
        except (TypeError, AttributeError, OverflowError):  # the planner needs a true int
            return
        self.variants = (Variant(replay, layouts, added | varying), *self.variants[: _MAX_VARIANTS - 1])


def _differences(a: Layouts, b: Layouts) -> frozenset[Entry]:
    return frozenset((i, j) for i, row in enumerate(a) for j, number in enumerate(row) if number != b[i][j])


def forget_plans() -> None:
    _plans.clear()


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Check index arrays on the host, and raise ``IndexError`` where the GPU would give NaN.

    Calls inside the block copy their pages, lengths, offsets and positions to the host, so they
    synchronise and cannot be captured in a graph. Use it to find which entry is out of range.
    """
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)
