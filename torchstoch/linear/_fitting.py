"""Fitting a linear model to a table or to a stream."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from .._seeds import derive_seed
from .._warn import warn
from ._epochs import Epochs
from ._methods import SAGA, SGD, SVRG
from ._problem import Problem
from ._solution import Solution, as_module
from ._solvers import Solver
from ._step_sizes import make_solver, sample_of, warn_if_unscaled

_PILOT_ROWS = 500
_STREAM_GROWTH = 0.1  # A record of a stream covers this share of the batches so far, so its history stays short.


@dataclass
class Progress:
    """What a solution keeps so that a later call can go on from it."""

    solver: Solver
    identity: dict[str, Any]
    seed: int
    first_loss: float
    batches: int = 0
    mean_weight: float = 1.0


def _shape(problem: Problem) -> tuple[int, int]:
    return problem.outputs, problem.design.columns


def _checksum(problem: Problem) -> str:
    """Tells rows apart by their targets, weights and lengths, which takes one quick pass."""
    lengths = problem.all_squared_lengths
    parts = (each.float().numpy(force=True).data for each in (problem.targets, problem.shares, lengths))
    return "-".join(f"{zlib.crc32(part):08x}" for part in parts)


def _begin(problem: Problem, method: SGD | SAGA | SVRG, seed: int, resume: Solution | None) -> Progress:
    design = problem.design
    identity: dict[str, Any] = {
        "loss": problem.loss,
        "l2": problem.l2,
        "bias": problem.bias,
        "method": method,
        "device": design.device,
    }
    identity |= {"shape": _shape(problem), "rows": None if isinstance(method, SGD) else design.rows}
    if isinstance(method, SAGA):  # Its table and their mean belong to these rows, in this order.
        identity["checksum of the rows"] = _checksum(problem)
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


def _warn_if_worse(solution: Solution, problem: Problem, progress: Progress) -> Solution:
    """`first_loss` is of a sample, so the verdict is too."""
    if solution.objective > 2 * progress.first_loss + 1e-9:
        sample = sample_of(problem, derive_seed(progress.seed, "sample"))
        if (reached := problem.objective(*progress.solver.answer(), sample)) > 2 * progress.first_loss + 1e-9:
            warn(
                f"the fit ended at an objective of about {reached:.3g}, worse than the {progress.first_loss:.3g} "
                f"that it began at; lower lr={progress.solver.lr:.3g}, or run more epochs"
            )
    return solution


def fit_table(
    problem: Problem, method: SGD | SAGA | SVRG, epochs: Epochs, seed: int, resume: Solution | None
) -> Solution:
    progress = _begin(problem, method, seed, resume)
    history = [] if resume is None else copy.deepcopy(resume.history)

    def epoch(number: int) -> float:
        progress.solver.begin_epoch(problem)
        total = progress.solver.visit(problem, problem.design.shuffle(derive_seed(progress.seed, "order", number)))
        return _checked(total / problem.design.rows, problem, progress, may_be_large=True)

    return _warn_if_worse(epochs.run(history, epoch, lambda: _solution(problem, progress, history)), problem, progress)


def fit_stream(
    batches: Iterator[Any],
    build: Callable[..., Problem],
    method: SGD,
    epochs: Epochs,
    seed: int,
    resume: Solution | None,
) -> Solution:
    """`build` makes a problem from a batch and the classes so far."""
    waiting: list[Problem] = []
    classes = None if resume is None else resume.classes
    rows = 0
    for batch in batches:
        waiting.append(build(batch, classes))
        classes = waiting[0].classes
        rows = rows + waiting[-1].design.rows
        if rows >= _PILOT_ROWS or resume is not None or _shape(waiting[-1]) != _shape(waiting[0]):
            break
    if not waiting:
        raise ValueError("X is a stream with no batches")
    pilot = Problem.joined([each for each in waiting if _shape(each) == _shape(waiting[0])])
    mean_weight = pilot.mean_weight() if resume is None else getattr(resume._state, "mean_weight", 1.0)
    problem = pilot.normalised(mean_weight)
    progress = _begin(problem, method, seed, resume)
    history = [] if resume is None else copy.deepcopy(resume.history)
    progress.mean_weight = mean_weight
    problems = (each.normalised(mean_weight) for each in chain(waiting, (build(batch, classes) for batch in batches)))

    def epoch(_: int) -> float | None:
        total = 0.0
        rows = 0
        for batch in islice(problems, 1 + int(_STREAM_GROWTH * progress.batches)):
            if (shape := _shape(batch)) != progress.identity["shape"]:
                raise ValueError(f"batch {progress.batches} has {shape} outputs and columns, unlike the first")
            progress.batches = progress.batches + 1
            rows = rows + batch.design.rows
            total += _checked(
                progress.solver.visit(batch, np.arange(batch.design.rows)), batch, progress, may_be_large=True
            )
        return total / rows if rows else None

    solution = epochs.run(history, epoch, lambda: _solution(problem, progress, history, history[-1]["loss"]))
    return solution if resume is not None else _warn_if_worse(solution, problem, progress)
