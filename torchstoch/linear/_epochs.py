"""The loop over epochs that all fits share: its history, its bar, and when it stops."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from .._checks import check_count, check_number
from .._processes import ProcessGroup
from .._warn import warn
from ._solution import Record, Solution

Callback = Callable[[Solution], Any]


@dataclass
class Epochs:
    limit: int | None
    tol: float | None
    callback: Callback | None
    progress: bool
    processes: ProcessGroup = field(default_factory=ProcessGroup)

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_count("epochs", self.limit)
        if self.tol is not None:
            check_number("tol", self.tol, above=0)
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of one solution, got {self.callback!r}")

    def run(
        self, history: list[Record], epoch: Callable[[int], float | None], solution: Callable[[], Solution]
    ) -> Solution:
        """Extend `history`. `epoch` takes its number and returns its loss, or None if there is no more to do."""
        done, spent = (int(history[-1]["epoch"]), history[-1]["seconds"]) if history else (0, 0.0)
        numbers = count(done + 1) if self.limit is None else range(done + 1, done + self.limit + 1)
        latest = None
        for number in tqdm(numbers, "epochs", total=self.limit, delay=1, leave=False, disable=not self.progress):
            started = time.perf_counter()
            if (loss := epoch(number)) is None:
                break
            history.append({"epoch": number, "loss": loss})
            if self.tol is not None or self.callback is not None:
                latest = solution()
                history[-1]["objective"] = latest.objective
            history[-1]["seconds"] = spent = spent + time.perf_counter() - started
            if self._is_told_to_stop(latest) or self._has_settled(history):
                break
        else:
            if self.tol is not None:
                warn(
                    f"the objective was still changing by more than tol={self.tol:g} after {self.limit} epochs; "
                    "raise epochs or l2, or scale the columns of X"
                )
        return latest or solution()

    def _is_told_to_stop(self, latest: Solution | None) -> bool:
        """By the callback of any process, for one that stopped alone would leave the others waiting."""
        # A copy, so that a solution that the callback keeps can be resumed from.
        answer = latest and self.callback and self.callback(copy.deepcopy(latest))
        answer = answer.tolist() if isinstance(answer, Tensor | np.generic) else answer
        return any(self.processes.gather(answer is True))

    def _has_settled(self, history: list[Record]) -> bool:
        """One epoch alone may stand still by chance."""
        values = [record["objective"] for record in history[-3:] if "objective" in record]
        return (
            self.tol is not None
            and len(values) == 3
            and max(values) - min(values) <= self.tol * max(values[-1], 1e-9 * history[0]["loss"])
        )
