"""Fitting a linear model to a table or to a stream."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from .._seeds import derive_seed
from ._epochs import Epochs
from ._methods import SAGA, SGD, SVRG
from ._problem import Problem
from ._solution import Solution, as_module
from ._solvers import Solver
from ._step_sizes import make_solver, sample_of, warn_if_unscaled

_STREAM_GROWTH = 0.1  # An epoch of a stream is this share of the batches so far, so its history stays short.


@dataclass
class Progress:
    """What a solution keeps so that a later call can go on from it."""

    solver: Solver
    identity: dict[str, Any]
    seed: int
    first_loss: float
    batches: int = 0


def _begin(problem: Problem, method: SGD | SAGA | SVRG, seed: int, resume: Solution | None) -> Progress:
    design = problem.design
    identity: dict[str, Any] = {
        "loss": problem.loss,
        "l2": problem.l2,
        "bias": problem.bias,
        "method": method,
        "device": design.device,
    }
    identity |= {"shape": (problem.outputs, design.columns), "rows": None if isinstance(method, SGD) else design.rows}
    if resume is not None:
        return resumed(resume, identity)
    sample = sample_of(problem, derive_seed(seed, "sample"))
    solver = make_solver(problem, method, derive_seed(seed, "sample"))
    warn_if_unscaled(problem, sample)
    return Progress(solver, identity, seed, problem.objective(*solver.answer(), sample))


def resumed(resume: Solution, identity: dict[str, Any]) -> Any:
    if not isinstance(resume, Solution) or resume._state is None:
        raise ValueError(f"resume must be the Solution of an earlier call with the same method, got {resume!r}")
    for name, ours in identity.items():
        if (theirs := resume._state.identity.get(name)) != ours:
            raise ValueError(
                f"resume is from another problem: its {name} is {theirs}, not {ours}; repeat its arguments"
            )
    return copy.deepcopy(resume._state)


def _checked(value: float, problem: Problem, progress: Progress, may_be_large: bool = False) -> float:
    """Early steps of Pegasos are huge and harmless, so only a fit's result must beat the zero model by any margin."""
    if math.isfinite(value) and (
        may_be_large or value <= 1e6 * progress.first_loss + 1e-9 or problem.classes is not None
    ):
        return value
    problem.design.check_finite()
    raise FloatingPointError(
        f"the fit diverged, to a loss of {value:.3g}; lower lr={progress.solver.lr:.3g}, or scale X"
    )


def _solution(problem: Problem, progress: Progress, history: list[Any], mean_loss: float | None = None) -> Solution:
    weights, biases = progress.solver.answer()
    objective = problem.objective(weights, biases) if mean_loss is None else mean_loss + problem.penalty(weights)
    model = as_module(weights, biases if problem.bias else None, problem.design.dtype)
    return Solution(model, _checked(objective, problem, progress), history, problem.classes, progress)


def fit_table(
    problem: Problem, method: SGD | SAGA | SVRG, epochs: Epochs, seed: int, resume: Solution | None
) -> Solution:
    progress, history = _begin(problem, method, seed, resume), [] if resume is None else copy.deepcopy(resume.history)

    def epoch(number: int) -> float:
        progress.solver.begin_epoch(problem)
        total = progress.solver.visit(problem, problem.design.shuffle(derive_seed(progress.seed, "order", number)))
        return _checked(total / problem.design.rows, problem, progress, may_be_large=True)

    return epochs.run(history, epoch, lambda: _solution(problem, progress, history))


def fit_stream(
    batches: Iterator[Any],
    build: Callable[..., Problem],
    method: SGD,
    epochs: Epochs,
    seed: int,
    resume: Solution | None,
) -> Solution:
    """`build` makes a problem from a batch and the classes so far. The limit of `epochs` counts batches."""
    batches, epochs.limit = islice(batches, epochs.limit), None
    if (first := next(batches, None)) is None:
        raise ValueError("X is a stream with no batches")
    problem = build(first, None if resume is None else resume.classes)
    progress, history = _begin(problem, method, seed, resume), [] if resume is None else copy.deepcopy(resume.history)
    waiting = [problem]

    def problems(count: int) -> Iterator[Problem]:
        if waiting:
            yield waiting.pop()
            count -= 1
        yield from (build(batch, problem.classes) for batch in islice(batches, count))

    def epoch(_: int) -> float | None:
        total, rows = 0.0, 0
        for batch in problems(1 + int(_STREAM_GROWTH * progress.batches)):
            if (shape := (batch.outputs, batch.design.columns)) != progress.identity["shape"]:
                raise ValueError(f"batch {progress.batches} has {shape} outputs and columns, unlike the first")
            progress.batches, rows = progress.batches + 1, rows + batch.design.rows
            total += _checked(
                progress.solver.visit(batch, np.arange(batch.design.rows)), batch, progress, may_be_large=True
            )
        return total / rows if rows else None

    return epochs.run(history, epoch, lambda: _solution(problem, progress, history, history[-1]["loss"]))
