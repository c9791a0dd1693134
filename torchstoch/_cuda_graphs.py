"""Recording launches as a CUDA graph, safely beside other graphs."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_capturing = threading.Lock()


def capture(
    work: Callable[[], None], device: torch.device, sibling: Any = None, generator: torch.Generator | None = None
) -> Any:
    """Record the launches of `work` without running them, and return the graph.

    The graph shares scratch memory with the graph `sibling`, so a replay of either may overwrite what the other made.
    `generator` is the one that `work` draws from, unless that is the global one.
    """
    stream = _capture_stream(device)
    # If a capture fails, `torch.cuda.graph` leaves its stream as the current one.
    with _capturing, _without_collection(), torch.cuda.device(device), torch.cuda.stream(stream):
        _drop_workspace(stream, device)
        graph = torch.cuda.CUDAGraph()
        _register(graph, generator)
        with _recording(graph, None if sibling is None else sibling.pool(), stream):
            work()
    return graph


def _recording(graph: Any, pool: Any, stream: Any) -> Any:
    # "thread_local" leaves a DataLoader's threads free to use CUDA.
    return torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")


@cache
def _capture_stream(device: torch.device) -> Any:
    """PyTorch's default one belongs to whichever device captured first, and would record nothing on another."""
    return torch.cuda.Stream(device)


def _drop_workspace(stream: Any, device: torch.device) -> None:
    """Make the next graph allocate a cuBLAS workspace in its own memory.

    A stream's workspace lies in the memory of the first graph that needed one, and the end of any graph of that stream
    frees it, though later graphs still write there (pytorch/pytorch#193402). So a graph is ended before each capture.
    """
    graph = torch.cuda.CUDAGraph()
    with _recording(graph, None, stream):
        torch.zeros(1, device=device)  # An empty graph would get a warning.
    graph.reset()


def _register(graph: Any, generator: torch.Generator | None) -> None:
    """Later versions of PyTorch find a graph's generators themselves."""
    if generator is not None and torch.__version__ < "2.14":
        with warnings.catch_warnings(action="ignore"):
            graph.register_generator_state(generator)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector might destroy another graph, and that spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
