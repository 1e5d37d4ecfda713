"""CUDA graphs of CuPy code, with memory of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..core.arrays import GRAPH_OWNS_POOL
from ..core.environment import import_cupy

Result = TypeVar("Result")


def capture(function: Callable[[], Result]) -> Callable[[], Result]:
    """Record the GPU work of a function of CuPy arrays as a CUDA graph, without running it.

    CuPy's own capture lets its pool hand out again, or release, the temporary arrays that a graph still
    writes to. Here they come from a pool that lives as long as the graph. For tensors, use
    ``torch.cuda.graph``, which does the same.

    Parameters
    ----------
    function : callable
        It takes no arguments, does not synchronise, and has been run once, so that its kernels are compiled.
        Keep the arrays that it reads alive, and change them in place between replays.

    Returns
    -------
    callable
        Launches the graph on CuPy's current stream, and returns what `function` returned: each time the same
        arrays, with new contents.

    Examples
    --------
    >>> replay = ca.capture(lambda: ca.attention(q, k, v, kv_lens=lens))  # doctest: +SKIP
    >>> lens += 1  # doctest: +SKIP
    >>> out = replay()  # doctest: +SKIP
    """
    if not callable(function):
        raise TypeError(f"function must be callable, but is {type(function).__name__}.")
    cuda = import_cupy().cuda
    pool = cuda.MemoryPool()
    with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        token = GRAPH_OWNS_POOL.set(True)
        try:
            result = function()
        finally:
            GRAPH_OWNS_POOL.reset(token)
            graph = stream.end_capture()

    def replay(_pool: object = pool) -> Result:  # the default keeps the pool alive
        graph.launch()
        return result

    return replay
