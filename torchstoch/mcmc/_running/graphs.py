"""Replaying a tuned kernel's step as a CUDA graph, which takes one launch from the host in place of hundreds."""

import pickle
import random
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from ..._cuda_graphs import capture
from ..._seeds import private_rng
from ..._warn import warn
from .._core.kernel import Info, Kernel, State
from .._core.positions import Position, flatten, take
from .._core.target import first_line, without_validation

_MOST_GRAPHS = 64
_TOLERANCE = 1e-3  # A gradient that adds atomically rounds in a varying order.


class _Graph(NamedTuple):
    """A graph that makes one step in the buffers, and its report, which a replay of any graph may overwrite."""

    graph: Any
    info: Info


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def _refusing_waits(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls it a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _refusing_draws_on_the_host() -> Iterator[None]:
    """A graph would repeat such a draw for ever, and the chains would have another law."""

    def states() -> tuple[Any, ...]:
        numpy_state = pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002
        return random.getstate(), numpy_state, torch.get_rng_state().tolist()

    before = states()
    yield
    if states() != before:
        raise RuntimeError("it draws random numbers on the CPU")


def _outcome(position: Position, log_prob: Tensor) -> Tensor:
    return torch.cat([flatten(position), log_prob[:, None]], 1)


class Replayer:
    """Steps `kernel` after its warm-up. A state or report that it returns holds only until the next step.

    Steps differ in what they launch, as `HMC`'s do in their number of leapfrog steps, so there is a graph for each of
    the kernel's `_launch_key`s. The first step with a key runs plainly, which warms up the libraries that it calls.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}
        self._buffers: dict[str, Any] = {}
        self._has_failed = False

    def step(self, state: State) -> tuple[State, Info]:
        key = self._kernel._launch_key(state)
        if key in self._seen and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS and not self._has_failed:
            self._capture(key, state)
        self._seen.add(key)
        if key not in self._graphs:
            return self._kernel.step(state)
        _copy(self._buffers, _carried(state))
        self._graphs[key].graph.replay()
        return self._buffered(replace(state, step=state.step + 1)), self._graphs[key].info

    def _capture(self, key: Hashable, state: State) -> None:
        start = tree_map_only(Tensor, Tensor.clone, _carried(state))
        self._buffers = self._buffers or tree_map_only(Tensor, Tensor.clone, start)
        faults = vars(state.target.faults).copy()
        try:
            with without_validation():
                self._graphs[key] = self._proven_graph(state, start)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Whatever waits for the device fails, each in its own way.
            self._has_failed = True
            warn(
                f"a step could not be captured as a CUDA graph ({first_line(error)}), so the run goes on without; "
                "log_prob and proposals must do the same work at every call, draw random numbers on the device, "
                "and read no value from it, as .item(), if and linalg.cholesky do"
            )
        finally:
            _copy(self._buffers, start)  # They may be the tensors of `state`.
            vars(state.target.faults).update(faults)

    def _proven_graph(self, state: State, start: dict[str, Any]) -> _Graph:
        """Return a graph of the step from `state`, which carries `start`, if its replay does what a plain step does."""
        device = state.log_prob.device
        reports = []

        def work() -> None:
            moved, info = self._kernel.step(self._buffered(state))
            _copy(self._buffers, _carried(moved))
            reports.append(info)

        # A capture that fails can leave the generator unusable, so the plain step comes first.
        with private_rng(0, device), _refusing_waits(device), _refusing_draws_on_the_host():
            expected, _ = self._kernel.step(state)
            outcome = _outcome(expected.position, expected.log_prob)
        sibling = next((each.graph for each in self._graphs.values()), None)
        graph = capture(work, device, sibling)
        _copy(self._buffers, start)
        with private_rng(0, device):
            graph.replay()
        replayed = _outcome(self._buffers["position"], self._buffers["log_prob"])
        if not torch.allclose(replayed, outcome, _TOLERANCE, _TOLERANCE, equal_nan=True):
            raise RuntimeError("its replay differs from a plain step with the same random numbers")
        return _Graph(graph, reports[0])

    def _buffered(self, state: State) -> State:
        """`state` with the buffers for its tensors. The count of faults, which the target holds, is set in place."""
        buffers = self._buffers
        state.target.faults.count = buffers["fault_count"]
        state.target.faults.point = buffers["fault_point"]
        return replace(state, **{name: buffers[name] for name in ("position", "log_prob", "tuning", "cache")})


def _carried(state: State) -> dict[str, Any]:
    faults = state.target.faults
    count = faults.count
    return {
        "position": state.position,
        "log_prob": state.log_prob,
        "tuning": state.tuning,
        "cache": state.cache,
        "fault_count": count if isinstance(count, Tensor) else state.log_prob.new_full((), count, dtype=torch.long),
        "fault_point": take(state.position, slice(1)) if faults.point is None else faults.point,
    }


def _copy(buffers: Any, values: Any) -> None:
    targets, form = tree_flatten(buffers)
    for target, value in zip(targets, form.flatten_up_to(values), strict=True):
        if isinstance(target, Tensor) and target is not value:
            target.copy_(value)
        elif not isinstance(target, Tensor) and target != value:
            raise RuntimeError(f"the kernel's tuning changed from {target} to {value} after warm-up")
