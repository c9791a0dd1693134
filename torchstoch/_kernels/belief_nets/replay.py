"""CUDA graphs, which repeat a recorded series of launches at the cost of one.

A graph keeps the addresses of its tensors and the value of every Python number. So work that is replayed changes its
state in place, and reads whatever differs from step to step from a `Tape` in device memory.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._cuda_graphs import capture

LONGEST = 32

# A capture costs the host more than running the steps would. So a graph of so many steps is made only for work that
# comes to at least so many.
_LEAST_USE = MappingProxyType({LONGEST: 256, 8: 32, 1: 16})

_least_use: ContextVar[Mapping[int, int]] = ContextVar("least use", default=_LEAST_USE)

Work = Callable[[Sequence[Any]], None]
"""Launches a step of each of these kinds, on the same tensors at each call, and never waits for the device."""


class ReplayableRNG(Protocol):
    """Random numbers that are the same with and without graphs."""

    @property
    def captured_generator(self) -> torch.Generator | None:
        """The generator that the work draws from, unless that is the global one or none."""

    def commit(self) -> None:
        """Move any count of draws from the host to the device."""


@contextmanager
def capturing_after(least_use: Mapping[int, int]) -> Iterator[None]:
    """Within this block, make graphs of these lengths after so many steps. With none, all work is launched plainly."""
    token = _least_use.set(least_use)
    try:
        yield
    finally:
        _least_use.reset(token)


class Tape:
    """A table in device memory, whose rows successive steps read in turn."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.table = torch.zeros(shape, dtype=dtype, device=device)

    def load(self, rows: Tensor) -> None:
        """Put `rows` at the start."""
        self.table[: len(rows)].copy_(rows, non_blocking=True)

    def take(self, count: int) -> Tensor:
        """Return the first rows, and move the others up."""
        rows = self.table[:count].clone()  # Always aligned alike, or Triton would compile again within a capture.
        self.table.copy_(self.table.roll(-count, 0))
        return rows


class Replayer:
    """Repeats steps of work, as graphs once that pays. Only the graphs of the latest key are kept."""

    def __init__(self, device: torch.device, rng: ReplayableRNG) -> None:
        self.device = device
        self.rng = rng
        self._forget(None)

    def _forget(self, key: Hashable) -> None:
        self._key = key
        self._steps = 0
        self._warm_kinds: set[Hashable] = set()
        self._graphs: dict[tuple[Hashable, ...], Any] = {}

    def repeat(self, work: Callable[[int], None], steps: int) -> None:
        """Launch so many steps that are all alike. `work` is given their number."""
        self.run(lambda kinds: work(len(kinds)), [None] * steps)

    def run(self, work: Work, kinds: Sequence[Hashable], key: Hashable = None) -> None:
        """Launch a step of each kind. What `work` launches may depend only on the kinds and the `key`."""
        self.rng.commit()
        if (key, self.rng.captured_generator) != self._key:
            self._forget((key, self.rng.captured_generator))
        self._steps += len(kinds)
        can_capture = self.device.type == "cuda" and not _is_capturing(self.device)
        lengths = [length for length, least in _least_use.get().items() if can_capture and self._steps >= least]
        done = 0
        while done < len(kinds):
            pieces = (tuple(kinds[done : done + length]) for length in lengths if done + length <= len(kinds))
            # The first step of a kind compiles kernels and starts libraries, which a capture must not do.
            piece = next(filter(self._warm_kinds.issuperset, pieces), None)
            if piece is None:
                piece = tuple(kinds[done : done + (1 if lengths else LONGEST)])
                self._launch(work, piece)
                self._warm_kinds.update(piece)
            else:
                if piece not in self._graphs:
                    self._graphs[piece] = self._capture(partial(self._launch, work, piece))
                self._graphs[piece].replay()
            done += len(piece)

    def _launch(self, work: Work, kinds: Sequence[Hashable]) -> None:
        work(kinds)
        self.rng.commit()

    def _capture(self, launch: Callable[[], None]) -> Any:
        # These graphs never overlap and leave no result in their scratch memory, so they can share it.
        sibling = next(iter(self._graphs.values()), None)
        return capture(launch, self.device, sibling, self.rng.captured_generator)


def _is_capturing(device: torch.device) -> bool:
    """Say whether the caller is making a graph of its own, within which no other can be made or replayed."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
