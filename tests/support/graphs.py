"""CUDA graph capture, and another proof that a function never waits for the device."""

import contextlib
import gc

import torch


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """Run `function` once, then return a graph of it and the results that each replay overwrites."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    # If PyTorch's graph from an earlier test were collected during the capture, it would spoil it.
    gc.collect()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results
