"""Fitting a linear model to a stream, in bounded memory.

Batches are gathered into chunks, so that a chunk's rows set the scaling before any of them is stepped on. A
sample of all the rows is kept, on which the model is measured and, by default, checked.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._seeds import derive_seed
from ..._warn import warn
from .._fits.epochs import Fit
from .._fits.state import FitState, begin, check_loss, has_solver, history_of, make_solution, warn_if_worse
from .._problems.default_penalty import warn_if_penalty_dominates
from .._problems.moments import Moments
from .._problems.problem import Problem
from .._solutions.solution import Record, Solution
from .._solvers.methods import SGD
from .._solvers.newton import Newton
from .._solvers.stochastic import SgdSolver
from .drift import Drift, sorted_by, target_moments
from .sample import StreamSample, size_of

_LEAST_CHUNK_ROWS = 500
_GROWTH = 0.1  # A chunk, and a record of the history, covers this fraction of the rows so far.
_CHUNK_ENTRIES = 2**21
_LEAST_ROWS_A_COLUMN = 10  # For a model of the sample alone to stand a chance.
_AMPLE_ROWS_A_COLUMN = 100  # For it to be as good as SGD would have been on the shuffled stream.
_TOL = 1e-6


@dataclass
class StreamBuffer:
    """The rows that a stream holds on to, with their weights as given.

    Attributes:
        is_from_start: Whether the model rests on no rows but those of this stream.
        waiting: The batches of the next chunk.
        sample: Of the earlier chunks.
        mass: The total weight of those chunks, which have so many `rows`.
        steepest: The largest weighted squared length of a row in the first chunk.
        drift: Of the targets of those chunks.
        column_drift: Of their columns.
    """

    is_from_start: bool
    waiting: list[Problem] = field(default_factory=list)
    waiting_rows: int = 0
    waiting_size: int = 0
    sample: StreamSample = field(default_factory=StreamSample)
    mass: float = 0.0
    rows: int = 0
    steepest: float = 0.0
    drift: Drift | None = None
    column_drift: Drift | None = None

    def add(self, batch: Problem) -> None:
        self.waiting.append(Problem.joined([batch]))  # A copy, for the stream may use its memory again.
        self.waiting_rows += batch.design.rows
        self.waiting_size += size_of(batch)

    @property
    def has_chunk(self) -> bool:
        if self.waiting_rows < _LEAST_CHUNK_ROWS:
            return False
        # Each chunk costs a few passes over the model.
        is_full = self.waiting_size >= max(_CHUNK_ENTRIES, 4 * self.waiting[0].design.columns)
        return is_full or self.waiting_rows >= _GROWTH * self.rows

    def take_chunk(self, coefficients: Tensor, seed: int) -> tuple[Problem, list[Problem]]:
        """Return the waiting batches as one and apart, and add some of their rows to the sample."""
        batches = self.waiting
        chunk = Problem.joined(batches) if len(batches) > 1 else batches[0]
        self.waiting = []
        self.waiting_rows = 0
        self.waiting_size = 0
        self.mass += chunk.mean_weight() * chunk.design.rows
        self.rows += chunk.design.rows
        moments = Moments.of(chunk)
        self.sample.add(chunk, moments, coefficients, seed)
        unweighted = Moments.of(chunk, torch.ones_like(chunk.row_weights)) if len(chunk.sample_weight) else moments
        self.drift = Drift.after(self.drift, target_moments(chunk))
        self.column_drift = Drift.after(self.column_drift, unweighted)
        return chunk, batches


class StreamFit(Fit):
    """SGD on a stream, whose records count as epochs.

    Args:
        build: Makes a problem from a batch, given the problem of the first batch, if there has been one.
        is_finished: Whether Newton's method finishes the fit on the sample.
    """

    remedy = "raise tol, or give it more batches"

    def __init__(
        self,
        batches: Iterator[Any],
        build: Callable[[Any, Problem | None], Problem],
        method: SGD,
        is_finished: bool,
        seed: int,
        resume: Solution | None,
    ) -> None:
        self.problems = _alike(batches, build)
        self.method = method
        self.is_finished = is_finished
        self.history = history_of(resume)
        pilot = StreamBuffer(is_from_start=resume is None)
        for batch in self.problems:
            pilot.add(batch)
            if has_solver(resume) or (pilot.has_chunk and batch.mean_weight()):
                break
        if not pilot.waiting:
            raise ValueError("X is a stream with no batches")
        first = Problem.joined(pilot.waiting)
        self.state = begin(first if has_solver(resume) else first.normalised(), method, seed, resume)
        if not has_solver(resume):
            self.state.mean_weight = first.mean_weight()
        self.state.stream = self.state.stream or StreamBuffer(is_from_start=resume is None)
        for batch in pilot.waiting:
            self.state.stream.add(batch)
        # Where the stream ends, a copy of the state takes the last rows, so that a resumed fit cuts the same chunks.
        self.ended: FitState | None = None

    def epoch(self, number: int) -> Record | None:
        if self.ended is not None:
            return None
        held = self.state.stream
        rows_before = held.rows
        total = 0.0
        while held.rows <= rows_before or held.rows < (1 + _GROWTH) * rows_before - 1:
            while not held.has_chunk and (batch := next(self.problems, None)) is not None:
                held.add(batch)
            if not held.has_chunk:
                self.ended = copy.deepcopy(self.state)
                held = self.ended.stream
                total += self._step(self.ended) if held.waiting else 0.0
                break
            total += self._step(self.state)
        return {"loss": total / (held.rows - rows_before)} if held.rows > rows_before else None

    def _step(self, state: FitState) -> float:
        """Step through the waiting rows, and return the sum of the losses that they met."""
        held = state.stream
        solver = state.solver
        assert solver is not None
        chunk, batches = held.take_chunk(solver.coefficients(), derive_seed(state.seed, "held", state.batches))
        state.batches += len(batches)
        state.rows += chunk.design.rows
        if chunk.mean_weight() == 0:
            return 0.0
        if not isinstance(solver, SgdSolver):
            make_pass = solver.passes_over(chunk.normalised(held.mass / held.rows))
            loss = make_pass(derive_seed(state.seed, "order", state.batches))
            return check_loss(loss * chunk.design.rows, chunk, state)
        held.steepest = held.steepest or float(_smoothness(chunk.normalised(state.mean_weight), solver).max())
        total = 0.0
        for batch in batches:
            batch = batch.normalised(state.mean_weight)
            if self.method.lr is None:
                batch = _damped(batch, solver, held.steepest)
            total += check_loss(solver.visit(batch, np.arange(batch.design.rows)), batch, state)
        return total

    def _sample(self) -> Problem:
        return (self.ended or self.state).stream.sample.problem()

    def _coefficients(self) -> Tensor:
        solver = (self.ended or self.state).solver
        assert solver is not None
        return solver.coefficients()

    def _measured(self, sample: Problem, coefficients: Tensor) -> Solution:
        if self.state.stream.is_from_start:
            self.state.first_loss = sample.first_objective()
        solution = make_solution(sample, coefficients, self.history, self.state)
        return replace(solution, _state_without_rows=self._state_without_rows())

    def _state_without_rows(self) -> FitState:
        """The rows that wait for a full chunk go too, so this is the state that has taken them.

        A solver that scales its columns holds the moments of the last chunk, which may be one row. Without it, a later
        fit starts from the model, which counts for as many rows as it has seen.
        """
        latest = self.ended or self.state
        return replace(latest, stream=None, solver=latest.solver if isinstance(latest.solver, SgdSolver) else None)

    def solution(self) -> Solution:
        return self._measured(self._sample(), self._coefficients())

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        sample = self._sample()
        coefficients = self._coefficients()
        held = (self.ended or self.state).stream
        is_whole = held.sample.is_whole
        is_solved = self.is_finished and held.is_from_start and (is_whole or _sample_does_better(sample, coefficients))
        if is_solved:
            newton = _solved(sample, coefficients)
            solution = replace(self._measured(sample, newton.coefficients), converged=solution.converged)
            if is_whole:
                solution = replace(solution, converged=newton.converged, gap=newton.gap(solution.objective))
        is_ample = is_whole or sample.design.rows >= _AMPLE_ROWS_A_COLUMN * (sample.design.columns + 1)
        key = sorted_by(held.drift, held.column_drift, sample.design.names)
        if key is not None and not (is_solved and is_ample):
            warn(
                f"the rows of the stream X are not in random order but sorted by {key}, at least in part, so the "
                "model favours the last rows and may be far from the optimum; shuffle the rows of the stream"
            )
        else:
            warn_if_worse(solution, self.state)
        warn_if_penalty_dominates(sample, solution.objective)
        return solution


def _alike(batches: Iterator[Any], build: Callable[[Any, Problem | None], Problem]) -> Iterator[Problem]:
    first = None
    for number, batch in enumerate(batches):
        problem = build(batch, first)
        first = first or problem
        if problem.shape != first.shape:
            raise ValueError(f"batch {number} has {problem.shape} outputs and columns, unlike the first")
        yield problem


def _smoothness(problem: Problem, solver: SgdSolver) -> Tensor:
    return (problem.squared_lengths + solver.bias_rate) * problem.row_weights


def _damped(batch: Problem, solver: SgdSolver, steepest: float) -> Problem:
    """Lighten each row whose step would reach further than that of the steepest row for which the rate was chosen."""
    limit = steepest * solver.lr_at(1) / solver.lr_at(solver.count + 1)
    factors = (limit / _smoothness(batch, solver)).nan_to_num(1).clamp(max=1)
    return replace(batch, sample_weight=batch.row_weights * factors)


def _solved(problem: Problem, start: Tensor) -> Newton:
    newton = Newton(problem, Moments.of(problem), start, _TOL)
    newton.finish()
    return newton


def _sample_does_better(sample: Problem, coefficients: Tensor) -> bool:
    """Say whether the optimum of half the sample beats SGD on the other half, as where the columns are correlated."""
    if sample.design.rows < _LEAST_ROWS_A_COLUMN * (sample.design.columns + 1):
        return False
    rows = torch.arange(sample.design.rows, device=sample.design.device)
    halves = [sample.select(rows[first::2]) for first in (0, 1)]
    if not all(half.mean_weight() for half in halves):
        return False
    fitted, held_out = (half.normalised() for half in halves)
    return held_out.objective(_solved(fitted, coefficients).coefficients) < held_out.objective(coefficients)
