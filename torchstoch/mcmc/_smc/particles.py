"""The particles of `smc`: their density at each power of the likelihood, and the moves that let copies part."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._precision import precise
from ..._warn import warn
from .._core.angles import mean_resultants, turn_centers
from .._core.batching import first_values, refuse_coupling
from .._core.kernel import Kernel, State, refuse_chains
from .._core.positions import Position, choose, first, flatten, take
from .._core.tails import Tails, bounded_parts
from .._core.target import NUMERICAL_ERRORS, LogProb, Target
from .jumps import Mode, jump

# Kernels tune their step at the full rate, and close no window, in the middle of a warm-up this long.
_ENDLESS_WARMUP = 10**8
_FIRST_STEP = 4 * 10**7
_MOST_CORRELATION = 0.25  # The correlation with the start of a stage at which its moves end.
_LEAST_PROGRESS = 1.1  # Twice the moves that take the particles less than this much further have gained nothing.
_MOST_STANDARD_ERRORS = 6.0
_MOST_TRIED_DRAWS = 100
_MOST_RANKED = 256  # Coordinates.
_FOR_BAD_DRAWS = (
    "draw them from log_prior, and if that is so vague that its draws overflow, as InverseGamma(0.01, 0.01) is, narrow "
    "it; leaving those draws out would change the evidence"
)


class Posterior:
    """A prior and a likelihood, each guarded, with one count of faults."""

    def __init__(self, log_prior: LogProb, log_likelihood: LogProb, draws: Position, constraints: Any) -> None:
        self.prior = Target(log_prior, draws, constraints, "log_prior")
        self.likelihood = Target(log_likelihood, draws, constraints, "log_likelihood")
        self.likelihood.faults = self.prior.faults
        self.tails: Tails | None = None

    def start(self, draws: Position, follows_tails: bool) -> tuple[Position, Tensor]:
        """Check both densities at the prior's `draws`, and return the first particles with their log-likelihoods."""
        outside = ~self.prior.is_inside(draws)
        refuse_chains(outside, "outside their constraints, or at NaN or infinity", "prior_draws", _FOR_BAD_DRAWS)
        is_impossible = first_values(self.prior, draws) == -math.inf
        refuse_chains(is_impossible, "where log_prior is -inf, +inf or NaN", "prior_draws", _FOR_BAD_DRAWS)
        # The tails are the prior's, whose draws have been rounded into them. The likelihood is read at the edges.
        names = bounded_parts(self.prior, draws) if follows_tails else []
        if heavy := Tails(self.prior, draws, names).heavy_parts(draws):
            self.tails = Tails(self.prior, draws, set(heavy))
            draws = self.tails.clamp(draws)
        sound = self._sound_start(draws)
        values = self.likelihood(draws, sound)
        if not (values > -math.inf).any():
            raise ValueError(
                "log_likelihood is -inf or NaN at all of prior_draws; draw more of them, or from a narrower prior"
            )
        refuse_coupling(self.likelihood, choose(values > -math.inf, draws, sound))
        return draws, values

    def _sound_start(self, draws: Position) -> Position:
        """Copies of one draw at which the likelihood does not raise. A wide prior may have many at which it does."""
        count = len(first(draws))
        for index in range(min(count, _MOST_TRIED_DRAWS)):
            copies = take(draws, torch.full((count,), index, device=first(draws).device))
            try:
                self.likelihood.evaluate(copies)
            except NUMERICAL_ERRORS:
                continue
            return copies
        first_values(self.likelihood, draws)  # This raises, with any advice that there is.
        return draws

    def at(self, beta: float, position: Position) -> State:
        """The state of particles at `position`, under the prior times the likelihood to the power `beta`."""
        sound = take(position, slice(1))

        def log_prob(points: Position) -> Tensor:
            log_prior = self.prior.evaluate(points)
            if beta == 0:
                return log_prior
            is_possible = log_prior > -math.inf  # The likelihood need not be defined elsewhere.
            return log_prior + beta * self.likelihood.evaluate(choose(is_possible, points, sound))

        target = Target(log_prob, position, None, "log_prior or log_likelihood")
        target.constraints = self.prior.constraints
        target.faults = self.prior.faults
        target.compiled = None
        target.tails = self.tails
        target.centers = turn_centers(mean_resultants(position, target.constraints))
        target.any_count = self.prior.takes_any_count(position) and (
            beta == 0 or self.likelihood.takes_any_count(position)
        )
        return State(target, position, target(position, position))


class Mutation:
    """Moves the particles with `kernel`, and between any `modes`, until they have forgotten where the stage began.

    Attributes:
        kernel: What moves them.
        state: The particles, with the kernel's tuning.
        modes: Those to jump between.
        moves: The number of moves that each stage has made.
        cut_short: The number of stages that reached `most_moves` first.
    """

    def __init__(self, posterior: Posterior, kernel: Kernel, draws: Position, most_moves: int) -> None:
        self._posterior = posterior
        self.kernel = kernel
        self._most_moves = most_moves
        state = posterior.at(0, draws)
        tuning = kernel._for_likelihood_power(0).start_tuning(state)
        self.state = replace(state, tuning=tuning, warmup=_ENDLESS_WARMUP, step=_FIRST_STEP)
        self.modes: list[Mode] = []
        self.moves: list[int] = []
        self.cut_short = 0

    def try_prior(self) -> None:
        """Tune the kernel on the prior, and warn if that shifts the draws, which are then put back."""
        start = self.state
        self._move(0, start)
        before = _columns(start, start.log_prob)[:, -_MOST_RANKED:]
        after = _columns(self.state, self.state.log_prob)[:, -_MOST_RANKED:]
        shifts = torch.sub(*_ranks(torch.cat([before, after])).chunk(2))
        scores = (shifts.mean(0) / shifts.std(0)).nan_to_num(0).abs() * math.sqrt(len(shifts))
        if scores.max() > _MOST_STANDARD_ERRORS:
            warn(
                f"prior_draws do not follow log_prior: moves that keep log_prior shift them by {scores.max():.0f} "
                "standard errors, so the evidence will be wrong; draw them from the same prior, in the same "
                "coordinates, and declare its bounds in constraints="
            )
        self.state = replace(start, tuning=self.state.tuning, step=self.state.step)
        self.moves = []
        self.cut_short = 0

    def advance(self, beta: float, sources: Tensor) -> Tensor:
        """Copy the particles `sources`, move them at the power `beta`, and return their log-likelihoods."""
        state = self._posterior.at(beta, take(self.state.position, sources))
        tuning = self.kernel._take_chains(self.state.tuning, sources)
        return self._move(beta, replace(state, tuning=tuning, warmup=_ENDLESS_WARMUP, step=self.state.step))

    def _move(self, beta: float, state: State) -> Tensor:
        kernel = self.kernel._for_likelihood_power(beta)
        state = replace(state, tuning=kernel._fit_to_population(state))
        start = _columns(state, self._watched(state, beta))
        distances: dict[int, Tensor] = {}
        for move in range(1, self._most_moves + 1):
            if self.modes and beta > 0 and _is_checked(move):
                state = jump(state, self.modes)
            state, _ = kernel.step(state)
            if not _is_checked(move) and move < self._most_moves:
                continue
            watched = self._watched(state, beta)
            distances[move] = 1 - _correlations(start, _columns(state, watched))
            # A coordinate that parts modes never forgets, and is done with when it has stopped getting further.
            has_stalled = move >= 8 and distances[move] <= _LEAST_PROGRESS * distances.get(move // 2, 0)
            if ((distances[move] >= 1 - _MOST_CORRELATION) | has_stalled).all():
                break
        else:
            self.cut_short += 1
        self.moves.append(move)
        self.state = state
        return watched

    def _watched(self, state: State, beta: float) -> Tensor:
        """The log-likelihood, which is what the next weights depend on, or before any weights the log prior."""
        return self._posterior.likelihood(state.position, state.position) if beta > 0 else state.log_prob


def _is_checked(move: int) -> bool:
    """Whether `move` is one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return move // (move & -move) in (1, 3)


def _columns(state: State, log_density: Tensor) -> Tensor:
    return torch.cat([precise(flatten(state.position)), precise(log_density)[:, None]], 1)


def _ranks(columns: Tensor) -> Tensor:
    """The rank of each value in its column, of which ties share the mean."""
    rows = columns.T.contiguous()
    ordered = rows.sort().values
    return (torch.searchsorted(ordered, rows) + torch.searchsorted(ordered, rows, right=True)).T.double() / 2


def _correlations(before: Tensor, after: Tensor) -> Tensor:
    """That of each column, or 0 for a constant. Values are squashed, so that a heavy tail does not decide alone."""
    center = before[:: -(-len(before) // 256)].median(0).values
    spread = (before - center).abs().mean(0)
    before, after = (((columns - center) / spread).asinh() for columns in (before, after))
    before = before - before.mean(0)
    after = after - after.mean(0)
    return ((before * after).sum(0) / (before.square().sum(0) * after.square().sum(0)).sqrt()).nan_to_num(0, 0, 0)
