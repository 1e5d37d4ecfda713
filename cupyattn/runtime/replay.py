"""Turns what a planner recorded into one straight-line function, which is all that later calls run.

The function takes the call's arrays by name, their addresses by slot, and their layouts. It checks overlaps,
allocates, and launches. It holds no array, and threads can share it. Its `source` attribute shows its code.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..core.overlap import Separation
from ..core.tracing import Layouts, Trace, spell, varies
from ..core.views import View, contiguous_strides
from ..jit import driver, loading
from ..jit.launch import STREAM_WORD, Launch, Workbench
from .call import Call

Result = View | tuple[View, ...] | None
Replay = Callable[[dict[str, Any], Sequence[int], Layouts], Any]

_compile = functools.lru_cache(256)(compile)  # calls that pass lists are planned each time, to the same code


def build_replay(call: Call, result: Result, trace: Trace | None = None) -> Replay:
    """With a `trace`, the function returns NotImplemented, having done nothing, if the layouts do not fit."""
    program, library, device = call.program, call.library, call.device
    assert program is not None
    rules, launches, local = call.separations(), program.launches, threading.local()
    objects = [f"arrays[{name!r}]" for name in call.slots] + [f"r{v.buffer.slot}" for v in call.allocated]

    switch = f"if not is_current({device}): return switch_to({device}, replay, arrays, addresses, layouts)"
    body = [
        *([] if program.target.only_device else [switch]),
        f"{''.join(f'a{slot}, ' for slot in call.slots.values())}= addresses",
        *(line for i, rule in enumerate(rules) for line in _separation(f"rules[{i}]", rule)),
    ]
    for view in call.allocated:
        slot, layout = view.buffer.slot, f"{spell(view.shape)}, {spell(contiguous_strides(view.shape))}"
        body += f"r{slot} = empty({layout}, dtypes[{slot}])", f"a{slot} = address_of(r{slot})"
    body.append(f"stream = current_stream({device})")
    body += [f"order_streams({other}, stream)" for other in program.foreign_streams]
    starts = [line for i, launch in enumerate(launches) for line in _launch(i, launch)]
    if launches:
        body += "try: benches = local.benches", "except AttributeError: benches = local.benches = prepare()"
    if launches and program.scratch_bytes:
        body.append(f"scratch, held = borrow({spell(program.scratch_bytes)}, stream)")
        if library.give_back is not None:
            starts = ["try:", *(f"    {line}" for line in starts), "finally: give_back(scratch)"]
    body += starts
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
        "order_streams": driver.order_streams,
        "local": local,
        "prepare": functools.partial(_prepare, launches, device),
        "launches": launches,
        "borrow": library.borrow,
        "give_back": library.give_back,
        "note_write": library.note_write,
    }
    exec(_compile(source, "<cupyattn plan>", "exec"), names)
    names["replay"].source = source
    return names["replay"]


def _prepare(launches: Sequence[Launch], device: int) -> list[Workbench]:
    loading.load_all(launches, device)
    return [Workbench(launch, device) for launch in launches]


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


def _launch(index: int, launch: Launch) -> Iterator[str]:
    yield f"bench = benches[{index}]; words = bench.words; words[{STREAM_WORD}] = stream"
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
    base, offset = "scratch" if view.buffer.slot < 0 else f"a{view.buffer.slot}", spell(view.offset)
    return base if offset == "0" else f"{base} + {offset}"
