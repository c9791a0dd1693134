"""What the fits of a linear model share: the state that they resume from, their solvers, and their solutions."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._seeds import derive_seed
from ..._storage.identities import checksum, difference
from ..._warn import warn
from .._problems.problem import Problem
from .._solutions.modules import as_module
from .._solutions.solution import Record, Solution
from .._solvers.methods import SAGA, SGD, SVRG
from .._solvers.scaled import ScaledCorrection, ScaledSgd
from .._solvers.step_sizes import complete_schedule
from .._solvers.stochastic import CorrectedSolver, LazySolver, SgdSolver, Solver

_LAZY_COPIES = 8  # About as many sets of coefficients are held at once,
_SCALED_COPIES = 32  # or where the columns are measured.
_MOST_GROWTH = 1e6  # A regression whose objective is this many times the first has diverged.

Stochastic = SGD | SAGA | SVRG


@dataclass
class FitState:
    """What a solution keeps so that a later call can go on from it.

    Attributes:
        solver: None if Newton's method found the model, which is then all there is to go on from.
        identity: What a later call must repeat.
        first_loss: The objective of the model that knows nothing.
        batches: How many a stream has had.
        mean_weight: What a stream's sample weights are divided by.
        rows: How many examples the model rests on.
        stream: The rows that a stream holds on to.
    """

    solver: Solver | None
    identity: dict[str, Any]
    seed: int
    first_loss: float
    batches: int = 0
    mean_weight: float = 1.0
    rows: int = 0
    stream: Any = None


def identity_of(problem: Problem, method: Stochastic | None) -> dict[str, Any]:
    """Return what the objective depends on and, given a `method`, what its state does."""
    identity: dict[str, Any] = {"loss": problem.loss, "l2": problem.l2, "bias": problem.bias, "shape": problem.shape}
    if method is not None:
        identity["method"] = method
        identity["device"] = problem.design.home
        identity["rows"] = None if isinstance(method, SGD) else problem.design.rows
    if isinstance(method, SAGA):  # Its table and their mean belong to these rows, in this order.
        parts = (problem.targets, problem.sample_weight, problem.squared_lengths)
        identity["checksum of the rows"] = "-".join(checksum([part]) for part in parts)
    return identity


def check_resumable(resume: Any) -> None:
    if not isinstance(resume, Solution):
        raise ValueError(f"resume must be the Solution of an earlier call, got {resume!r}")


def check_identity(resume: Solution, identity: dict[str, Any]) -> None:
    if (found := difference(resume._state.identity, identity)) is not None:
        raise ValueError(f"resume is from another problem: {found}; repeat its arguments")


def has_solver(resume: Solution | None) -> bool:
    return resume is not None and getattr(resume._state, "solver", None) is not None


def history_of(resume: Solution | None) -> list[Record]:
    return [] if resume is None else copy.deepcopy(resume.history)


def starting_point(problem: Problem, resume: Solution | None) -> Tensor:
    """Return the coefficients of the model in `resume`, or those of a new fit."""
    start = problem.start()
    if resume is None:
        return start
    if resume._state is not None:
        check_identity(resume, identity_of(problem, None))
    weight = getattr(resume.model, "weight", None)
    if weight is None or weight.shape != problem.shape:
        raise ValueError(f"resume is from another problem: {resume.model} does not have the shape {problem.shape}")
    start[:, :-1] = weight.detach()
    if problem.bias and resume.model.bias is not None:
        start[:, -1] = resume.model.bias.detach()
    return start


def steps_on_cpu(method: Stochastic) -> bool:
    """One example a step cannot keep a GPU busy, and batches in its place would get less far in an epoch."""
    return method.batch_size is None


def _scales_its_columns(method: Stochastic) -> bool:
    return method == SGD(eta=method.eta) if isinstance(method, SGD) else method.lr is None


def begin(problem: Problem, method: Stochastic, seed: int, resume: Solution | None) -> FitState:
    """Return a copy of the state of `resume`, or if it has no solver, a new one that starts from its model."""
    problem.check_memory(_LAZY_COPIES if method.lr is not None else _SCALED_COPIES, scores=not isinstance(method, SGD))
    identity = identity_of(problem, method)
    if resume is not None and has_solver(resume):
        check_identity(resume, identity)
        return copy.deepcopy(resume._state)
    start = starting_point(problem, resume)
    if resume is None and problem.bias and problem.classes is None and not _scales_its_columns(method):
        start[:, -1] = problem.targets.mean(0)  # The documented start of the steps that match those of `optim`.
    rows = 0 if resume is None else getattr(resume._state, "rows", 0)
    solver = make_solver(problem, method, start, rows, derive_seed(seed, "sample"))
    return FitState(solver, identity, seed, problem.first_objective(), rows=rows)


def make_solver(problem: Problem, method: Stochastic, start: Tensor, rows: int, seed: int) -> Solver:
    """`start` rests on so many `rows`."""
    if not isinstance(method, SGD):
        if _scales_its_columns(method):
            return ScaledCorrection(problem, method, start, seed)
        return CorrectedSolver(problem, method, 1.0, start)
    if _scales_its_columns(method):
        return ScaledSgd(problem, method.eta, start, rows, seed)
    method, bias_rate = (method, 1.0) if method.lr is not None else complete_schedule(problem, method, seed)
    return SgdSolver(problem, method, bias_rate, start)


def _remedy(state: FitState) -> str:
    if isinstance(state.solver, LazySolver):
        return f"lower lr={state.solver.lr:.3g}, or use method='auto'"
    if state.stream is not None:
        return "shuffle the rows of the stream, which must not be sorted by their targets"
    return "pass X as float64, or use method='auto' without epochs"


def check_loss(value: float, problem: Problem, state: FitState) -> float:
    """Return `value` if it is finite. Early steps of Pegasos are huge and harmless, so that is all that is asked."""
    if not math.isfinite(value):
        problem.design.check_finite()
        raise FloatingPointError(f"the fit diverged, to a loss of {value:.3g}; {_remedy(state)}")
    return value


def make_solution(problem: Problem, coefficients: Tensor, history: list[Record], state: FitState) -> Solution:
    """Round the coefficients to the type of the table, and measure the model that this gives on `problem`."""
    design = problem.design
    rounded = coefficients.to(design.dtype)
    objective = check_loss(problem.objective(rounded.double()), problem, state)
    if problem.classes is None and objective > _MOST_GROWTH * state.first_loss + 1e-9:
        raise FloatingPointError(f"the fit diverged, to a loss of {objective:.3g}; {_remedy(state)}")
    model = as_module(rounded.to(design.home), problem.bias)
    return Solution(model, objective, history, problem.classes, state, columns=design.names)


def warn_if_worse(solution: Solution, state: FitState) -> None:
    if solution.objective > 2 * state.first_loss + 1e-9:
        warn(
            f"the fit ended at an objective of {solution.objective:.3g}, worse than the {state.first_loss:.3g} "
            f"that it began at; {_remedy(state)}"
        )
