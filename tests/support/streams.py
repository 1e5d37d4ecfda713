"""Streams and graphs, by the library that a kind of array belongs to."""

import torch


def new_stream(kind):
    """A context manager that makes a new stream current, one that does not wait for the default stream."""
    if kind.name == "cupy":
        import cupy

        return cupy.cuda.Stream(non_blocking=True)
    return torch.cuda.stream(torch.cuda.Stream())


def capture(kind, call):
    """After a warm-up, returns the captured call's results as tensors, and a function that replays it."""
    torch.cuda.synchronize()
    with new_stream(kind) as stream:
        call()
        torch.cuda.synchronize()
        if kind.name == "cupy":
            stream.begin_capture()
            try:
                result = call()
            finally:
                graph = stream.end_capture()
        else:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = call()

    def replay():
        torch.cuda.synchronize()
        graph.launch(stream) if kind.name == "cupy" else graph.replay()
        torch.cuda.synchronize()

    return tuple(map(kind.tensor, result)), replay
