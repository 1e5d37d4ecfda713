"""Turns what a planner recorded into one straight-line function, which is all that later calls run.

The function takes the call's arrays by name, their addresses by slot, and their layouts. It checks overlaps
and host values, allocates, and launches. It holds no argument, and threads can share it. Its `source`
attribute shows its code.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core import devices
from ..core.host_checks import Values, members
from ..core.overlap import Separation
from ..core.tracing import Layouts, Trace, Traced, TracedFloat, spell, varies
from ..core.views import Upload, View, contiguous_strides
from ..jit import loading
from ..jit.launch import STREAM_WORD, Launch, UploadLaunch, Workbench
from .call import Call, index_values

Result = View | tuple[View, ...] | None
Replay = Callable[[dict[str, Any], Sequence[Any], Layouts], Any]

_compile = functools.lru_cache(256)(compile)  # a call that is planned each time gives the same code


def build_replay(call: Call, result: Result, trace: Trace | None = None) -> Replay:
    """With a `trace`, the function returns NotImplemented, having done nothing, if the layouts do not fit."""
    program, library, device = call.program, call.library, call.device
    assert program is not None
    rules, launches, local = call.separations(), program.launches, threading.local()
    objects = [f"arrays[{name!r}]" for name in call.slots] + [f"r{v.buffer.slot}" for v in call.allocated]
    host = _HostValues(call)
    library.several_devices = not program.target.only_device

    switch = f"if not is_current({device}): return switch_to({device}, replay, arrays, addresses, layouts)"
    body = [
        *([] if program.target.only_device else [switch]),
        f"{''.join(f'a{slot}, ' for slot in call.slots.values())}= addresses",
        *host.lines(),
        *(line for i, rule in enumerate(rules) for line in _separation(f"rules[{i}]", rule)),
    ]
    for view in call.allocated:
        slot, layout = view.buffer.slot, f"{spell(view.shape)}, {spell(contiguous_strides(view.shape))}"
        body += f"r{slot} = empty({layout}, dtypes[{slot}])", f"a{slot} = address_of(r{slot})"
    body.append(f"stream = current_stream({device})")
    others = [f"others[{i}].stream({device})" for i in range(len(call.other_libraries))]
    body += [f"hand_over({other}, stream)" for other in others]
    starts = [line for i, launch in enumerate(launches) for line in _launch(i, launch, host)]
    if launches:
        body += "try: benches = local.benches", "except AttributeError: benches = local.benches = prepare()"
    if launches and program.scratch_bytes:
        body.append(f"scratch, held = borrow({spell(program.scratch_bytes)}, stream)")
        if library.give_back is not None:
            starts = ["try:", *(f"    {line}" for line in starts), "finally: give_back(scratch)"]
    body += starts
    body += [f"hand_over(stream, {other})" for other in others]  # which may then overwrite or free its array
    body += [f"note_write({objects[view.buffer.slot]})" for view in call.written if library.counts_writes]
    if isinstance(result, View):
        body.append(f"return {objects[result.buffer.slot]}")
    elif result is not None:
        body.append(f"return ({''.join(objects[view.buffer.slot] + ', ' for view in result)})")

    lines = [*trace.lines(body), *body] if trace else body
    source = "\n    ".join(["def replay(arrays, addresses, layouts):", *lines])
    names: dict[str, Any] = {
        "is_current": library.is_current,
        "switch_to": library.switch_to,
        "rules": rules,
        "empty": library.empty,
        "dtypes": {view.buffer.slot: library.own_dtype(view.dtype) for view in call.allocated},
        "address_of": library.address,
        "current_stream": library.stream,
        "hand_over": devices.hand_over,
        "others": call.other_libraries,
        "local": local,
        "prepare": functools.partial(_prepare, launches, device),
        "launches": launches,
        "borrow": library.borrow,
        "give_back": library.give_back,
        "note_write": library.note_write,
        **host.names,
        **(trace.names if trace else {}),
    }
    exec(_compile(source, "<cupyattn plan>", "exec"), names)
    names["replay"].source = source
    return names["replay"]


def _prepare(launches: Sequence[Launch], device: int) -> list[Workbench]:
    loading.load_all(launches, device)
    return [Workbench(launch, device) for launch in launches]


class _HostValues:
    """The code that takes a call's lists and host arrays, and repeats the planner's checks of them."""

    def __init__(self, call: Call) -> None:
        assert call.program is not None
        self.uploads, self.arguments = call.program.uploads, list(zip(call.slots, call.objects, strict=False))
        self.constants: list[Any] = []
        self.names = {"constants": self.constants, "np": np, "Values": Values, "index_values": index_values}

    def name(self, upload: Upload) -> str:
        return f"h{self.uploads.index(upload)}"

    def lines(self) -> Iterator[str]:
        for upload in self.uploads:
            yield f"{self.name(upload)} = {self._source(upload)}"
        for upload in self.uploads:
            for check, *arguments in upload.checks if upload.slot is not None else ():
                yield f"{self._constant(check)}({', '.join(map(self._spell, arguments))})"

    def _source(self, upload: Upload) -> str:
        if upload.slot is None:
            return self._constant(upload.values)
        name, argument = self.arguments[upload.slot]
        if type(argument) is int:  # whose address has lost its sign
            return f"index_values({name!r}, arrays[{name!r}])"
        return f"np.asarray(a{upload.slot}, {self._constant(upload.values.dtype)}, 'C')"

    def _spell(self, value: Any) -> str:
        if isinstance(value, View):
            return f"Values({value.name!r}, {spell(value.shape)}, {self._window(value)})"
        if (parts := members(value)) is not None:
            listed = "".join(self._spell(part) + ", " for part in parts)
            return f"({listed})" if type(value) is tuple else f"{self._constant(type(value))}({listed})"
        if isinstance(value, Traced | TracedFloat):
            return spell(value)
        return repr(value) if value is None or type(value) in (int, bool) else self._constant(value)

    def _window(self, view: View) -> str:
        if view.buffer.upload is None:
            return "None"
        whole, strides = self.name(view.buffer.upload), tuple(s * view.dtype.itemsize for s in view.strides)
        return f"np.ndarray({spell(view.shape)}, {whole}.dtype, {whole}, *{spell((view.offset, strides))})"

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"


def _separation(name: str, rule: Separation) -> Iterator[str]:
    written, other = rule.written, rule.other
    distance = f"a{other.buffer.slot} - a{written.buffer.slot}"
    tests = [f"{spell(rule.near[0])} < {distance} < {spell(rule.near[1])}"]
    if rule.coincident is not None:
        tests.append(f"{distance} != {spell(rule.coincident)}")
    if rule.gap is not None:
        start, period, slack = map(spell, rule.gap)
        tests.append(f"({distance} - {start}) % {period} > {slack}")
    layouts = spell(tuple((view.shape, view.strides, view.offset) for view in (written, other)))
    yield f"if {' and '.join(tests)}: {name}.search({distance}, *{layouts})"


def _launch(index: int, launch: Launch, host: _HostValues) -> Iterator[str]:
    yield f"bench = benches[{index}]; words = bench.words; words[{STREAM_WORD}] = stream"
    if isinstance(launch, UploadLaunch):
        destination = f"scratch + {spell(launch.upload.start)}"
        yield f"launches[{index}].send(bench, {destination}, {host.name(launch.upload)}.tobytes())"
        return
    for word, view in launch.pointers:
        yield f"words[{word}] = {_address(view)}"
    for code in sorted({code for code, _, _ in launch.numbers}):
        yield f"numbers = bench.numbers[{code!r}]"
        yield from (f"numbers[{at}] = {spell(number)}" for kind, at, number in launch.numbers if kind == code)
    if launch.maps:
        yield f"{''.join(f'map{i}, ' for i in range(len(launch.maps)))}= bench.maps"
    for i, (_, tensor_map) in enumerate(launch.maps):
        address, sizes = _address(tensor_map.view), tensor_map.sizes()
        update = f"map{i}.update({address}, {spell(sizes)})"
        yield update if any(map(varies, sizes)) else f"if map{i}.address != {address}: {update}"
    yield f"launches[{index}].start(bench)"


def _address(view: View) -> str:
    base = "scratch" if view.buffer.slot < 0 else f"a{view.buffer.slot}"
    offset = spell(view.offset + (view.buffer.upload.start if view.buffer.upload else 0))
    return base if offset == "0" else f"{base} + {offset}"
