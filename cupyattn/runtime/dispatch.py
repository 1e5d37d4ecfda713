"""Runs a planner once per set of layouts and options, and replays its plan on later calls.

A planner is a function `(call, options)`. It checks its arguments, hands them to a back end and returns
the views to give the user. On the GPU it sees no address and no array's contents, so its launches can be
repeated for any arrays with the same layouts, at the cost of filling in their addresses. When layouts or the
numbers among the options start to change, variants.py gets a plan for a range of them.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from ..core.arrays import Library, adopt, library_of
from ..core.environment import loaded
from ..core.foreign import end_loans, loans
from ..core.signature import read_anew
from ..core.tracing import Layouts
from ..core.views import View
from .call import Call
from .registry import Arrays, Intercepted, Op, Options, intercepting
from .replay import Replay, build_replay
from .snapshot import snapshot
from .variants import Family, split_numbers

_MAX_PLANS = 4096
_MAX_PASSING = 1024  # routes of one family that have no plan of their own
# A Route for each key, a Family for each key without its numbers, and the latest call of each op.
_plans: dict[Hashable, Any] = {}
_NO_CALL: Any = (None, None), None, None, None
_misses = 0
_checking = contextvars.ContextVar("cupyattn.checked", default=False)
# Set by rehearsal.py, whose arrays have no memory and hence no signature.
rehearsing = contextvars.ContextVar[Any]("cupyattn.rehearsing", default=None)
_log = logging.getLogger("cupyattn")


class Route(NamedTuple):
    """Where the calls with one key go: to the plan for their very layouts, or else to a variant."""

    exact: dict[Layouts, Replay]
    family: Family
    numbers: tuple[tuple[float, ...]]  # the options' numbers, as the last row of the layouts


def execute(op: Op, arrays: Arrays, options: Options, library: Library | None) -> Any:
    """`entry.run`, for arrays that have memory and their final dtypes. `library` is that of the first."""
    known, known_layouts, route, replay = _plans.get(op, _NO_CALL)
    if options is not known[1]:  # that very record has passed, and cannot have changed
        options = options.checked()
    if intercepting.get():
        raise Intercepted(op, arrays, options)
    if loans:
        end_loans()
    if library is None:
        return _run_without_plans(op, arrays, options)
    read = library.readers.get(tuple(arrays))
    signature = read(arrays, op, options) if read else read_anew(library, arrays, op, options)
    if not signature or _checking.get():
        return _run_without_plans(op, arrays, options)
    key, layouts, addresses = signature
    # The layers of a model repeat one call, and comparing with it is quicker than hashing.
    if key != known:
        try:
            route = _plans.get(key) or _find_route(key)
        except TypeError:  # an option that cannot be hashed, such as a dict
            route = None
        if route is None:
            return _plan_and_run(op, arrays, options)[0]
    elif replay and layouts == known_layouts:
        return replay(arrays, addresses, layouts)

    replay = route.exact.get(layouts)
    _plans[op] = key, layouts, route, replay
    if replay:
        return replay(arrays, addresses, layouts)
    family = route.family
    variants, everything = family.variants, layouts + route.numbers
    for variant in variants:
        if (answer := variant.replay(arrays, addresses, everything)) is not NotImplemented:
            if variant is not variants[0]:
                family.variants = (variant, *[other for other in variants if other is not variant])
            return answer

    answer, call, replay = _plan_and_run(op, arrays, options)
    if replay is not None:
        family.generalize(op, lambda traced: Call(arrays, layouts=traced), options, everything, call)
        _store(key, route, layouts, replay)
    return answer


def _find_route(key: tuple[Any, ...]) -> Route:
    skeleton, numbers = split_numbers(key[1])
    family = _plans.get(family_key := (Family, key[0], skeleton, *key[2:]))
    route = Route({}, family or Family(family_key), (numbers,))
    if family is not None:  # so that a scale which stays is split off only once
        if len(family.passing) >= _MAX_PASSING:
            passing, family.passing = family.passing, []
            for other in passing:
                if not _plans.get(other, route).exact:
                    _plans.pop(other, None)
        family.passing.append(key)
        _plans[key] = route
    return route


def _store(key: Hashable, route: Route, layouts: Layouts, replay: Replay) -> None:
    if sum([len(other.exact) for other in list(_plans.values()) if type(other) is Route]) >= _MAX_PLANS:
        forget_plans()
        route.exact.clear()
    route.exact[layouts], _plans[key], _plans[route.family.key] = replay, route, route.family


def _run_without_plans(op: Op, arrays: Arrays, options: Options) -> Any:
    """On the host, for autograd, inside `checked()`, and with arrays that have to be imported."""
    if plan_only := rehearsing.get():
        return plan_only(op, arrays, options)
    if op.gradient and needs_autograd(arrays):
        return _recorder()(op, snapshot(arrays), options)
    adopted = {name: x if x is None else adopt(x)[1] for name, x in arrays.items()}
    given = {id(adopted[name]): x for name, x in arrays.items() if adopted[name] is not x}
    if not given:
        return _plan_and_run(op, arrays, options)[0]
    answer = execute(op, adopted, options, library_of(type(next(iter(adopted.values())))))
    if isinstance(answer, tuple):
        return tuple([given.get(id(member), member) for member in answer])
    return given.get(id(answer), answer)


def needs_autograd(arrays: Arrays) -> bool:
    for array in arrays.values():
        if getattr(array, "requires_grad", False):
            return loaded.torch is not None and loaded.torch.is_grad_enabled()
    return False


@functools.cache
def _recorder() -> Callable[..., Any]:
    from .._torch.autograd import record

    return record


def _plan_and_run(op: Op, arrays: Arrays, options: Options) -> tuple[Any, Call, Replay | None]:
    """The answer, the call, and its plan if that holds for other arrays with these layouts."""
    global _misses
    call = Call(arrays, download=_checking.get())
    result = op.planner(call, options)
    if call.program is not None:
        _misses += 1
        _log.debug("Planned %s (miss %d)", op.name, _misses)
        replay = build_replay(call, result)
        return replay(arrays, call.addresses, ()), call, replay if call.reusable else None
    for view in call.written:
        call.library.note_write(call.objects[view.buffer.slot])
    if isinstance(result, View):
        return call.objects[result.buffer.slot], call, None
    return result and tuple([call.objects[view.buffer.slot] for view in result]), call, None


def count_misses() -> int:
    """The GPU calls of this process that found no plan, and ran their planner."""
    return _misses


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
