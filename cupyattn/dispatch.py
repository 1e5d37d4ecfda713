"""Runs a planner once per set of layouts and options, and replays its plan on later calls.

A planner is a function `(call, *options)`. It checks its arguments, hands them to a back end and returns
the views to give the user. On the GPU it sees no address and no array's contents, so its launches can be
repeated for any arrays with the same layouts, at the cost of filling in their addresses.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .arrays import Array, import_cupy, library_of
from .call import Call
from .cuda import driver
from .views import View

Result = View | tuple[View, ...] | None
Planner = Callable[..., Result]

_MAX_PLANS = 4096
_plans: dict[Hashable, Plan] = {}
_checking = contextvars.ContextVar("cupyattn.checked", default=False)


def run(planner: Planner, arrays: dict[str, Any], *options: Any) -> Any:
    """Call `planner` on the named arrays, of which all but the first may be None."""
    key = None
    library = library_of(type(next(iter(arrays.values()))))
    if library is not None and not _checking.get():
        addresses: list[int] = []
        signature = library.signature(arrays, addresses)
        if signature is not None:
            key = (planner, options, *signature)
            try:
                plan = _plans.get(key)
            except TypeError:  # an option that cannot be hashed, such as a list
                key = plan = None
            if plan is not None:
                return plan.run([a for a in arrays.values() if a is not None], addresses)

    call = Call(arrays, download=_checking.get())
    result = planner(call, *options)
    if call.program is None:
        for view in call.written:
            call.library.note_write(call.objects[view.buffer.slot])
        return _picker(result)(call.objects)
    plan = Plan(call, result)
    answer = plan.run(call.objects[: len(call.addresses)], call.addresses)
    if key is not None and call.reusable:
        if len(_plans) >= _MAX_PLANS:
            forget_plans()
        _plans[key] = plan
    return answer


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


class Plan:
    """What a GPU call allocates and launches. It holds no array."""

    def __init__(self, call: Call, result: Result) -> None:
        assert call.program is not None
        self.library, self.device, self.allocators = call.library, call.device, call.allocators
        self.separations = call.separations()
        self.written = [view.buffer.slot for view in call.written]
        self.program = call.program
        self.pick = _picker(result)
        self.runtime = import_cupy().cuda.runtime

    def run(self, objects: list[Array], addresses: list[int]) -> Any:
        library, device, program = self.library, self.device, self.program
        if self.runtime.getDevice() != device:
            with import_cupy().cuda.Device(device):
                return self.run(objects, addresses)
        for rule in self.separations:
            rule.check(addresses)
        for allocate in self.allocators:
            array = allocate()
            objects.append(array)
            addresses.append(library.address(array))
        stream = library.stream(device)
        for other in program.foreign_streams:
            driver.order_streams(other, stream)
        if program.scratch_bytes:
            address, _held_until_launched = library.scratch(program.scratch_bytes, device, stream)
            addresses.append(address)
        for launch in program.launches:
            launch.start(addresses, device, stream)
        for slot in self.written:
            library.note_write(objects[slot])
        return self.pick(objects)


def _picker(result: Result) -> Callable[[list[Array]], Any]:
    """From the call's arrays by slot to what the user gets."""
    if result is None:
        return lambda objects: None
    if isinstance(result, View):
        slot = result.buffer.slot
        return lambda objects: objects[slot]
    slots = [view.buffer.slot for view in result]
    return lambda objects: tuple([objects[slot] for slot in slots])
