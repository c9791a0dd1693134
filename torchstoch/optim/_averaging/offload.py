"""Averages on the CPU of parameters on a CUDA device, updated while the next forward and backward passes run.

After a step, a second stream copies the weights into pinned memory, and a thread blends them from there. The device
waits for the copy only before the next step writes to the weights. This has been simulated, and has not run on a card.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import Closure
from .._chunks import by_kind, is_plain
from .blending import blend_plainly

Batches = Mapping[tuple[float, ...], list[list[Tensor]]]  # Rows, by their fractions.

_in_flight: "WeakSet[Future[None]]" = WeakSet()


def wait_for_copies() -> None:
    """Call this before a swap writes to the parameters, which any other wrapper of them may still be copying."""
    wait(list(_in_flight))


class Offload:
    def __init__(self) -> None:
        self._pinned: dict[Tensor, Tensor] = {}  # For each row's first average, room for its weights.
        self._can_pin = True
        self._stream: Any = None
        self._worker: ThreadPoolExecutor | None = None
        self._copied: Any = None  # The event that follows the last copy, until the device has been told to wait for it.
        self._blended: Future[None] | None = None

    def start(self, batches: Batches, step: int) -> bool:
        """Begin to blend the rows and return True, or return False if they must be blended at once."""
        rows = [row for each in batches.values() for row in each]
        device = rows[0][-1].device
        is_suited = all(row[0].is_cpu and row[-1].device == device and is_plain(row[-1]) for row in rows)
        self.wait()
        if not (device.type == "cuda" and is_suited and self._pin(rows)):
            return False
        if self._worker is None:
            self._worker = ThreadPoolExecutor(1, "torchstoch-average")
            self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self._stream), torch.no_grad():
            staged = {
                fractions: [[*row[:-1], self._pinned[row[0]].copy_(row[-1], non_blocking=True)] for row in each]
                for fractions, each in batches.items()
            }
        self._copied = self._stream.record_event()
        # If a parameter gave up its memory meanwhile, as by `weight.data = ...`, the first stream would reuse it.
        sources = [row[-1].detach() for row in rows]
        self._blended = self._worker.submit(_blend_when_copied, self._copied, sources, staged, step)
        _in_flight.add(self._blended)
        return True

    def _pin(self, rows: Sequence[Sequence[Tensor]]) -> bool:
        """Make room for one copy of the weights. A system may have no memory to pin."""
        try:
            for average, *_, weight in rows if self._can_pin else ():
                if average not in self._pinned:
                    self._pinned[average] = torch.empty_like(weight, device="cpu", pin_memory=True)
        except RuntimeError:
            self._can_pin = False
            self._pinned.clear()
        return self._can_pin

    def before_step(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        """Keep the step from writing to the weights while they are being copied, and return the closure to give it."""
        if self._copied is None:
            return closure
        # PyTorch's optimizers call a closure before they write. Others, such as SAM, do not.
        if closure is None or not type(optimizer).__module__.startswith("torch.optim"):
            self._hold_device()
            return closure

        def then_hold() -> Any:
            loss = closure()
            self._hold_device()
            return loss

        return then_hold

    def _hold_device(self) -> None:
        if self._copied is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._copied)
            self._copied = None

    def wait(self) -> None:
        """Return once the averages are up to date."""
        if self._blended is not None:
            self._blended.result()
            self._blended = self._copied = None


@torch.no_grad()
def _blend_when_copied(copied: Any, sources: list[Tensor], batches: Batches, step: int) -> None:
    copied.synchronize()
    sources.clear()
    for fractions, rows in batches.items():
        for _, part, _ in by_kind(rows, fractions):
            blend_plainly(part, fractions, step)  # Numba's pool of threads belongs to the main one.
