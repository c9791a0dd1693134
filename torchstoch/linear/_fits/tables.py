"""Fitting a linear model to a table: by a stochastic method alone, or by a little SGD and then Newton's method."""

from dataclasses import replace

from torch import Tensor

from ..._kernels.linear.losses import HINGE, SQUARED
from ..._processes import ProcessGroup
from ..._seeds import derive_seed
from ..._warn import warn
from .._problems.moments import Moments
from .._problems.problem import Problem
from .._solutions.solution import Record, Solution
from .._solvers.newton import Newton
from .._solvers.scaled import ScaledSgd
from .epochs import Fit, ShortFitWarning
from .state import (
    FitState,
    Stochastic,
    begin,
    check_loss,
    history_of,
    identity_of,
    make_solution,
    starting_point,
    warn_if_worse,
)

_LEAST_WARMED_ENTRIES = 2**20  # On a smaller table, Newton's first iterations cost next to nothing.
_WARM_EPOCHS = {HINGE: 4, SQUARED: 0}
_MOST_ROUNDING = 1e-3  # The fraction of the objective that rounding the model may cost without a warning.
_MOST_EXCESS = 0.1  # The fraction by which a fixed number of epochs may miss the optimum without a warning.
_MOST_CHECKS = 30
_BOUND_ACCURACY = 0.25  # The optimum is bounded to within this fraction of the tolerance.


class OptimalityCheck:
    """Says whether another method is within a tolerance of the optimum, which it bounds by Newton's method, once.

    An objective that has stopped changing proves nothing: on ill-conditioned data, it crawls long before the end.
    """

    def __init__(self, problem: Problem, processes: ProcessGroup) -> None:
        self.problem = problem
        self.processes = processes
        self.newton: Newton | None = None

    def accepts(self, coefficients: Tensor, objective: float, tol: float) -> bool:
        if self.newton is None:
            moments = Moments.of_all(self.problem, self.processes)
            self.newton = Newton(self.problem, moments, coefficients, _BOUND_ACCURACY * tol, self.processes)
            self.newton.finish()
        return self.newton.accepts(objective, tol) and self.newton.accepts_each_output(coefficients, tol)

    def with_gap(self, solution: Solution, coefficients: Tensor, tol: float | None) -> Solution:
        """Return `solution` with its gap, if that is known or there is a tolerance to meet."""
        converged = solution.converged or (tol is not None and self.accepts(coefficients, solution.objective, tol))
        return replace(solution, converged=converged, gap=self.newton.gap(solution.objective) if self.newton else None)


class StochasticFit(Fit):
    """Passes of SGD, SAGA or SVRG."""

    remedy = "raise epochs or tol, or use method='auto'"

    def __init__(self, problem: Problem, method: Stochastic, seed: int, resume: Solution | None) -> None:
        self.problem = problem
        self.history = history_of(resume)
        self.state = begin(problem, method, seed, resume)
        self.state.rows = max(self.state.rows, problem.design.rows)
        self.state.stream = None
        assert self.state.solver is not None
        self.solver = self.state.solver
        self.make_pass = self.solver.passes_over(problem)
        self.optimality = OptimalityCheck(problem, ProcessGroup())

    def epoch(self, number: int) -> Record:
        loss = self.make_pass(derive_seed(self.state.seed, "order", number))
        return {"loss": check_loss(loss, self.problem, self.state)}

    def solution(self) -> Solution:
        return make_solution(self.problem, self.solver.coefficients(), self.history, self.state)

    def has_converged(self, tol: float) -> bool:
        objective = self.history[-1]["objective"]
        return self.has_settled(tol) and self.optimality.accepts(self.solver.coefficients(), objective, tol)

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        warn_if_worse(solution, self.state)
        return self.optimality.with_gap(solution, self.solver.coefficients(), tol)


class CheckedFit(StochasticFit):
    """A fixed number of passes, after which Newton's method looks for a far better model, if that is cheap."""

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        problem = self.problem
        if problem.design.stored * problem.outputs > 2 * _LEAST_WARMED_ENTRIES or problem.design.columns > 10_000:
            return super().finish(solution, tol)
        newton = Newton(problem, Moments.of(problem), self.solver.coefficients(), _BOUND_ACCURACY * _MOST_EXCESS)
        negligible = _MOST_ROUNDING * self.state.first_loss
        for _ in range(_MOST_CHECKS):
            newton.iterate()
            if solution.objective > (1 + _MOST_EXCESS) * newton.objective + negligible:
                warn(
                    f"after {len(self.history)} epochs the objective is {solution.objective:.3g}, and the optimum is "
                    f"{newton.objective:.3g} or less; leave out epochs to reach it, or name a method to stop here",
                    ShortFitWarning,
                )
                break
            if newton.is_over:
                break
        return replace(solution, gap=newton.gap(solution.objective))


class NewtonFit(Fit):
    """Newton's method, whose iterations count as epochs. On a large table, a few epochs of SGD come first."""

    remedy = "raise epochs, tol or l2"

    def __init__(self, problem: Problem, tol: float, seed: int, resume: Solution | None) -> None:
        Newton.check_memory(problem)
        self.problem = problem
        self.tol = tol
        self.history = history_of(resume)
        identity = identity_of(problem, None)
        self.state = FitState(None, identity, seed, problem.first_objective(), rows=problem.design.rows)
        self.coefficients = starting_point(problem, resume)
        self.newton: Newton | None = None
        is_warmed = resume is None and problem.is_compiled and problem.design.stored >= _LEAST_WARMED_ENTRIES
        self.warm_epochs = _WARM_EPOCHS.get(problem.loss, 2) if is_warmed else 0
        if self.warm_epochs:
            self.sgd = ScaledSgd(problem, 4, self.coefficients, 0, derive_seed(seed, "sample"))
            self.make_pass = self.sgd.passes_over(problem)
        self.moments = self.sgd.moments if self.warm_epochs else Moments.of(problem)

    def epoch(self, number: int) -> Record | None:
        if number <= self.warm_epochs:
            loss = self.make_pass(derive_seed(self.state.seed, "order", number))
            self.coefficients = self.sgd.coefficients()
            return {"loss": check_loss(loss, self.problem, self.state)}
        if self.newton is None:
            self.newton = Newton(self.problem, self.moments, self.coefficients, self.tol)
        elif self.newton.is_over:
            return None
        self.newton.iterate()
        self.coefficients = self.newton.coefficients
        objective = self.newton.objective
        return {"loss": objective - self.problem.penalty(self.coefficients), "objective": objective}

    def solution(self) -> Solution:
        solution = make_solution(self.problem, self.coefficients, self.history, self.state)
        return replace(solution, gap=self.newton.gap(solution.objective) if self.newton else None)

    def has_converged(self, tol: float) -> bool:
        return self.newton is not None and self.newton.converged

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        converged = self.newton is not None and self.newton.converged
        if (
            self.newton is not None
            and converged
            and not self.newton.accepts(solution.objective, self.tol + _MOST_ROUNDING)
        ):
            converged = False
            self.remedy = f"the model was rounded to {self.problem.design.dtype}, so center X, or pass it as float64"
        return replace(solution, converged=converged)
