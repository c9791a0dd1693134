"""Sequential Monte Carlo, by adaptive tempering from the prior."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_count, memory_advice
from ..._progress import Bar
from ..._seeds import private_rng, resolve_seed
from ..._warn import warn
from .._core.batching import batch
from .._core.kernel import Kernel, State, check_kernel
from .._core.positions import Position, checked_copy, choose, first, take
from .._core.space import Space, has_free_coordinates
from .._core.target import Faults, LogProb
from .._dynamics.integrator import has_gradient
from .._interop.pyro import constraints_of
from .._kernels.flip import SingleFlip
from .._kernels.hmc import HMC
from .._kernels.metropolis import Metropolis
from .._running.warnings import WarmupMonitor, bound_problems, warn_of_faults
from .islands import ISLANDS, Islands, next_beta
from .jumps import find_modes
from .modes import label_modes
from .particles import Mutation, Posterior

_FEWEST_PARTICLES = 4 * ISLANDS
_MOST_STAGES = 5000


@dataclass(frozen=True)
class Evidence:
    """What `smc` returns.

    Attributes:
        log_evidence: The log of the mean of the likelihood under the prior.
        stderr: Its standard error. The truth is within 1.96 of them 95% of the time.
        draws: From the posterior, all of one weight, in the form of `prior_draws`.
        modes: The mode of each draw, counted from 0 for the heaviest. Modes are parted by valleys of the density, and
            are told apart for continuous states only. Past 16 of them, the draws of the rest have -1.
        mode_weights: The posterior probability of each mode.
        mode_stderrs: Their standard errors.
        betas: The power of the likelihood at each stage.
        moves: The number of the kernel's steps at each stage.
    """

    log_evidence: float
    stderr: float
    draws: Position = field(repr=False)
    modes: Tensor = field(repr=False)
    mode_weights: list[float]
    mode_stderrs: list[float] = field(repr=False)
    betas: list[float] = field(repr=False)
    moves: list[int] = field(repr=False)


@torch.no_grad()
@memory_advice("the number of prior_draws")
def smc(
    log_prior: LogProb,
    log_likelihood: LogProb,
    prior_draws: Position,
    *,
    kernel: Kernel | None = None,
    constraints: Any = None,
    batched: bool = True,
    jumps: bool = True,
    most_moves: int = 1000,
    seed: int | None = None,
    progress: bool = True,
) -> Evidence:
    """Estimate a model's evidence, and draw from its posterior with the right weight for each mode.

    The likelihood is raised to a power that rises from 0 to 1, as fast as the particles can follow. At each stage they
    are resampled, and then moved until they have forgotten where they were (Del Moral, Doucet and Jasra 2006). The
    error comes from the spread of 16 groups that resample apart. It cannot allow for a mode that no particle found.

    Args:
        log_prior: Maps positions to a tensor of shape (particles,). Its constant does not matter.
        log_likelihood: Likewise, but with every constant that differs between the models to be compared.
        prior_draws: Independent draws from the prior, in the form of `sample`'s `initial`. A few thousand are usual.
        kernel: Any kernel but `ParallelTempering`. By default `HMC` if there is a gradient, `SingleFlip` for bools,
            and otherwise `Metropolis`.
        constraints: As for `sample`.
        batched: If false, both densities take one point, as for `sample`.
        jumps: Whether to search for modes first, by letting every draw climb the posterior, and to offer jumps between
            them. That keeps a narrow mode which tempering alone would lose. It needs a gradient.
        most_moves: The most steps of the kernel at one stage. If that is too few, a warning says so.
        seed: Of a private stream; by default one drawn from PyTorch's global generator.
        progress: Show a bar for a run that takes over a second.

    Example:
        >>> prior, noise = torch.distributions.Normal(0.0, 1.0), torch.distributions.Normal(0.0, 0.1)
        >>> result = smc(prior.log_prob, lambda mean: noise.log_prob(0.5 - mean), prior.sample((4000,)), seed=0)
        >>> abs(result.log_evidence + 1.048) < 4 * result.stderr
        True
    """
    draws = checked_copy(prior_draws, "prior_draws")
    if len(first(draws)) < _FEWEST_PARTICLES:
        raise ValueError(
            f"prior_draws must hold at least {_FEWEST_PARTICLES} draws along its first dimension, got "
            f"{len(first(draws))}; a few thousand are usual"
        )
    most_moves = check_count("most_moves", most_moves)
    constraints = constraints_of(log_prior, constraints)
    with private_rng(resolve_seed(seed), first(draws).device):
        if not batched:
            log_prior = batch(log_prior, draws, "log_prior")
            log_likelihood = batch(log_likelihood, draws, "log_likelihood")
        posterior = Posterior(log_prior, log_likelihood, draws, constraints)
        draws, values = posterior.start(draws, follows_tails=kernel is None or check_kernel(kernel)._moves_freely)
        warn_of_faults(posterior.prior.faults, "log_likelihood", "prior draws")
        best = take(draws, values.argmax().expand(len(values)))
        climbers = posterior.at(1, choose(values > -math.inf, draws, best))
        mutation = Mutation(posterior, _chosen_kernel(kernel, posterior, climbers), draws, most_moves)
        mutation.try_prior()
        if jumps and _has_modes(climbers):
            mutation.modes = find_modes(climbers)
        return _temper(posterior, mutation, values, progress)


def _chosen_kernel(kernel: Kernel | None, posterior: Posterior, state: State) -> Kernel:
    if kernel is not None:
        if getattr(kernel, "compile", False) is True:
            raise ValueError("kernel has compile=True, but the density of smc changes at every stage; leave it out")
        return check_kernel(kernel)
    if isinstance(state.position, Tensor) and state.position.dtype == torch.bool:
        return SingleFlip()
    is_smooth = has_gradient(State(posterior.likelihood, state.position, state.log_prob))
    return HMC(target_acceptance=0.85, max_steps=32) if is_smooth else Metropolis()


def _has_modes(state: State) -> bool:
    """Whether the density can be read along lines, for any number of points."""
    return has_free_coordinates(state) and state.target.takes_any_count(state.position)


def _temper(posterior: Posterior, mutation: Mutation, log_likelihood: Tensor, progress: bool) -> Evidence:
    islands = Islands(len(log_likelihood))
    betas = [0.0]
    with Bar(desc="tempering", unit=" stages", delay=1, leave=False, disable=not progress) as bar:
        while betas[-1] < 1:
            if len(betas) > _MOST_STAGES:
                raise ValueError(
                    f"after {_MOST_STAGES} stages the power of log_likelihood is only {betas[-1]:.1e}; it may have no "
                    "upper bound, or be noisy, or the prior may be far too wide"
                )
            beta = next_beta(log_likelihood, betas[-1])
            sources = islands.resample(log_likelihood.cpu().double() * (beta - betas[-1]), together=beta == 1)
            # Faults count at the last stage alone, as those of a warm-up do not.
            posterior.prior.faults = posterior.likelihood.faults = Faults()
            log_likelihood = mutation.advance(beta, sources.to(log_likelihood.device))
            betas.append(beta)
            bar.set_postfix_str(f"power {beta:.2g}", refresh=False)
            bar.update()
    _warn_of_problems(mutation, islands)
    modes = _modes_by_weight(mutation.state)
    members = [modes == mode for mode in range(int(modes.max()) + 1)]
    log_evidence, stderr = islands.log_evidence()
    return Evidence(
        log_evidence=log_evidence,
        stderr=stderr,
        draws=mutation.state.position,
        modes=modes,
        mode_weights=[int(is_member.sum()) / len(modes) for is_member in members],
        mode_stderrs=[islands.fraction_error(is_member, sources) for is_member in members],
        betas=betas[1:],
        moves=mutation.moves,
    )


def _modes_by_weight(state: State) -> Tensor:
    if not _has_modes(state):
        return torch.zeros_like(state.log_prob, dtype=torch.long)
    labels = label_modes(state, Space(state).free(state.position), state.log_prob)
    places = labels[labels >= 0].bincount().argsort(descending=True).argsort()
    return places[labels].where(labels >= 0, -1)


def _warn_of_problems(mutation: Mutation, islands: Islands) -> None:
    """Divergences are not among them: particles reach a sharp region by their weights, and need no move into it."""
    state = mutation.state
    warn_of_faults(state.target.faults, state.target.name)
    WarmupMonitor(state).check_resolution(state)
    for problem in bound_problems(state, mutation.kernel):
        warn(problem)
    if mutation.cut_short:
        warn(
            f"at {mutation.cut_short} of {len(mutation.moves)} stages the particles had not mixed after "
            f"{max(mutation.moves)} moves, so the evidence may be off by more than its stderr; raise most_moves, or "
            "use another kernel"
        )
    if islands.effective_count() < ISLANDS / 3:
        warn(
            f"the evidence rests on {islands.effective_count():.1f} of the {ISLANDS} groups of particles, so it may be "
            "off by more than its stderr; use more prior_draws"
        )
