"""The loop over epochs that all fits share: its history, its bar, and when it stops."""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from torch import Tensor

from ..._checks import check_count, check_number
from ..._processes import ProcessGroup
from ..._progress import Bar
from ..._warn import warn
from .._solutions.solution import Record, Solution

Callback = Callable[[Solution], Any]


class ShortFitWarning(UserWarning):
    """A fit ended before it met its tolerance."""


class Fit(ABC):
    """A fit in progress.

    Attributes:
        history: A record for each epoch so far.
        remedy: What to tell a user whose fit stops short.
    """

    history: list[Record]
    remedy = "raise epochs or tol"

    @abstractmethod
    def epoch(self, number: int) -> Record | None:
        """Return the `loss` of one more epoch, with its `objective` if that is at hand, or None if it is over."""

    @abstractmethod
    def solution(self) -> Solution:
        """Return the model so far."""

    def has_converged(self, tol: float) -> bool:
        """Say whether to stop. The latest record has its `objective`."""
        return self.has_settled(tol)

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        """Return the result, given the last solution, which says whether `has_converged` held."""
        return solution

    def has_settled(self, tol: float) -> bool:
        """Say whether two epochs in a row have hardly changed the objective. One alone may stand still by chance."""
        values = [record["objective"] for record in self.history[-3:] if "objective" in record]
        return len(values) == 3 and max(values) - min(values) <= tol * max(values[-1], 1e-9 * self.history[0]["loss"])


@dataclass
class Epochs:
    """The arguments of a fit that say how long it runs and who watches."""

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

    def run(self, fit: Fit) -> Solution:
        """Go on with `fit`, and warn if it ends short of the tolerance without the callback's having asked."""
        history = fit.history
        done = int(history[-1]["epoch"]) if history else 0
        seconds = history[-1]["seconds"] if history else 0.0
        numbers = count(done + 1) if self.limit is None else range(done + 1, done + self.limit + 1)
        # A solution may take all the processes to make, so they do so if any has a callback.
        is_watched = any(self.processes.gather(self.callback is not None))
        latest = None
        converged = False
        is_told_to_stop = False
        for number in Bar(numbers, "epochs", total=self.limit, delay=1, leave=False, disable=not self.progress):
            started = time.perf_counter()
            record = fit.epoch(number)
            if record is None:
                break
            history.append({"epoch": number, **record})
            latest = None
            if is_watched or (self.tol is not None and "objective" not in record):
                latest = fit.solution()
                history[-1]["objective"] = latest.objective
            converged = self.tol is not None and fit.has_converged(self.tol)
            seconds += time.perf_counter() - started
            history[-1]["seconds"] = seconds
            is_told_to_stop = self._asks_to_stop(latest)
            if converged or is_told_to_stop:
                break
        solution = replace(latest or fit.solution(), converged=converged)
        solution = fit.finish(solution, None if is_told_to_stop else self.tol)
        if self.tol is not None and not (solution.converged or is_told_to_stop):
            distance = "" if solution.gap is None else f", which may be {solution.gap:.2g} above the optimum"
            warn(
                f"the fit stopped short of tol={self.tol:g} after {len(history) - done} epochs, at an objective of "
                f"{solution.objective:.6g}{distance}; {fit.remedy}",
                ShortFitWarning,
            )
        return solution

    def _asks_to_stop(self, latest: Solution | None) -> bool:
        """Ask the callbacks of all processes, for one that stopped alone would leave the others waiting."""
        # A copy, so that a solution that the callback keeps can be resumed from.
        answer = self.callback(copy.deepcopy(latest)) if latest and self.callback else None
        answer = answer.tolist() if isinstance(answer, Tensor | np.generic) else answer
        return any(self.processes.gather(answer is True))
