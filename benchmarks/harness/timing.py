"""Timing: graph replay over rotating inputs, with the contenders interleaved."""

from __future__ import annotations

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

Call = Callable[[], Any]
# A builder gives one call for each set of inputs, having made the first; or else a graph of them.
Builders = Mapping[str, Callable[[], "list[Call] | Graph"]]
Turn = Callable[[bool], float]  # is told whether the turn before it was its own
Results = dict[str, float | str]  # a figure, or why there is none

L2_BYTES = 50 << 20
HOST_TURNS = 20  # to a round; short turns let every contender meet the same states of the host


class Method(NamedTuple):
    rounds: int
    heat_ms: float
    timed_ms: float


FULL, QUICK = Method(3, 150, 100), Method(2, 50, 30)


class Graph:
    """Calls, captured. The first has been made before, so nothing is left to compile."""

    def __init__(self, calls: list[Call]) -> None:
        if _elapsed_ms(calls[0]) < 2:  # spread the cost of launching the graph
            calls = calls * max(1, 4 // len(calls))
        self.calls = calls  # they own memory that the graph reads
        self.replay = _capture(calls).replay


def copies_for(nbytes: int) -> int:
    """How many sets of inputs it takes for a round of calls to miss L2."""
    return max(1, min(48, -(-6 * L2_BYTES // nbytes)))


def race(builders: Builders, method: Method = FULL) -> Results:
    """Median microseconds of GPU time a call.

    The card throttles on power, so a short burst inherits the clock that the contender before it left.
    Each turn therefore heats the card with its own kernel first, unless that has just been running, and the
    order is shuffled.
    """
    return _take_turns(builders, lambda calls: _graph_turn(calls, method), method.rounds)


def race_on_host(builders: Builders, method: Method, per_turn: int) -> Results:
    """Median microseconds of Python time a call. A turn is too short to fill the launch queue.

    Each turn makes the next `per_turn` of a contender's calls, so none is made twice. The first warms up.
    """

    def turn(calls: list[Call]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    def warm_turn(calls: list[Call]) -> Turn:
        turns = (calls[start : start + per_turn] for start in range(0, len(calls), per_turn))
        turn(next(turns))
        return lambda hot: turn(next(turns))

    return _take_turns(builders, warm_turn, HOST_TURNS * method.rounds)


def attempt(actions: Mapping[str, Call]) -> dict[str, Any]:
    """Each action's result, or a line that says why it has none."""
    results = {}
    for name, action in actions.items():
        try:
            results[name] = action()
        except Exception as error:
            results[name] = describe(error)
    return results


def describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"missing: {error.name}"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _take_turns(builders: Builders, turn_for: Callable[[Any], Turn], rounds: int) -> Results:
    turns = attempt({name: lambda build=build: turn_for(build()) for name, build in builders.items()})
    times: dict[str, list[float]] = {name: [] for name, turn in turns.items() if callable(turn)}
    latest = None
    for _ in range(rounds):
        order = random.sample(list(times), len(times))
        order.sort(key=lambda name: name != latest)  # who ended a round starts the next, still hot
        for name in order:
            times[name].append(turns[name](name == latest))
            latest = name
    return {name: statistics.median(times[name]) if name in times else turns[name] for name in builders}


def _graph_turn(calls: list[Call] | Graph, method: Method) -> Turn:
    graph = Graph(calls) if isinstance(calls, list) else calls
    replay_ms = _elapsed_ms(graph.replay)
    if replay_ms < 10:  # the first replay also uploads the graph
        replay_ms = _elapsed_ms(graph.replay)

    def turn(hot: bool) -> float:
        for _ in range(1 if hot else 1 + int(method.heat_ms / replay_ms)):  # one keeps the queue ahead
            graph.replay()
        repeats = 1 + int(method.timed_ms / replay_ms)
        return _elapsed_ms(graph.replay, repeats) * 1e3 / (repeats * len(graph.calls))

    return turn


def _capture(calls: list[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        calls[0]()  # some peers set themselves up once for each stream
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _elapsed_ms(call: Call, repeats: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
