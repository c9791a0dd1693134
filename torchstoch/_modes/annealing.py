"""Annealed importance sampling (Neal 2001) from a mixture, and its reverse (Burda, Grosse and Salakhutdinov 2015).

Each chain anneals from one component, and so weighs the modes near that one. Let ρ(k | v) be any probabilities over
the components. Then Z = Σₖ Σᵥ ρ(k | v) P*(v), and a chain from component k, with its weight multiplied by ρ(k | v) at
its end, estimates the kth term without bias. ρ is chosen to resemble the probability that a chain which ends at v
began at k: sharp where chains stay in their modes, and flat where they forget their start.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._kernels.belief_nets.interface import Backend, States
from .._progress import Bar
from .._resampling import effective_sample_size, systematic
from .._units import Units, Weights
from .mixture import Mixture, affinities

_WORK_BETWEEN_UPDATES = 2**32  # In chains × weights × sweeps. It takes a fraction of a second, so Ctrl-C is heard.
_MOST_SWEEPS_BETWEEN_UPDATES = 200
_CUDA_WORK_BETWEEN_UPDATES = 2**38
_MOST_CUDA_SWEEPS_BETWEEN_UPDATES = 1024  # A whole number of the longest graphs.
_EVEN_FRACTION = 0.25  # Of the chains, which are divided evenly so that small components are weighed too.
_SCHEDULE_POWER = 1.5  # Steps shrink toward the model, where chains mix most slowly.
_SHARPNESSES = [2 ** (-index / 2) for index in range(25)]


def sweep_counts(sweeps: int, chains: int, weights: int, device: torch.device) -> Iterator[int]:
    """Cut `sweeps` into calls that are short enough for a bar to move and for an interruption to be heard."""
    is_cuda = device.type == "cuda"
    work = _CUDA_WORK_BETWEEN_UPDATES if is_cuda else _WORK_BETWEEN_UPDATES
    limit = _MOST_CUDA_SWEEPS_BETWEEN_UPDATES if is_cuda else _MOST_SWEEPS_BETWEEN_UPDATES
    most = min(max(1, work // max(1, chains * weights)), limit)
    for done in range(0, sweeps, most):
        yield min(most, sweeps - done)


def resample(backend: Backend, shares: Tensor, count: int) -> Tensor:
    """Return `count` indices on the CPU, in order, each as often as its share says on average and within one."""
    return systematic(shares.cpu().double(), count, backend.uniform(1).cpu().double())


class Base(NamedTuple):
    """Where annealing starts.

    Attributes:
        fields: Those of each component, of shape (components, width).
        shares: The fraction of the chains that each gets, of shape (components,).
    """

    fields: Tensor
    shares: Tensor

    @classmethod
    def of(cls, mixture: Mixture, units: Units, backend: Backend) -> "Base":
        mixture = Mixture(*map(backend.cast, mixture))
        return cls(mixture.fields(units), (1 - _EVEN_FRACTION) * mixture.shares + _EVEN_FRACTION / len(mixture.counts))


class Particles(NamedTuple):
    """Weighted draws from an RBM.

    Attributes:
        visible: The states at which the chains ended.
        components: Those at which they began, of shape (chains,), on the CPU.
        log_weights: Of shape (chains,), on the CPU in float64. The mean of the weights estimates Z.
        log_shares: The log of the model's mass that falls to each component, likewise.
        sharpness: The power to which ρ raises the components' likelihoods.
    """

    visible: States
    components: Tensor
    log_weights: Tensor
    log_shares: Tensor
    sharpness: float

    @property
    def effective_size(self) -> float:
        """The number of independent draws that these are worth."""
        return effective_sample_size(self.log_weights)

    def variance_of_log_shares(self, fractions: Tensor) -> float:
        """Return the variance of `fractions @ log_shares`, by the delta method."""
        own = self.components
        within = (self.log_weights - self.log_weights.logsumexp(0) - self.log_shares[own]).exp()
        slopes = (fractions - self.log_shares.exp())[own]
        return float(((within - 1 / own.bincount()[own]) * slopes).square().sum())


class Annealer:
    """Runs chains between an RBM and a `Base`, whose hidden units are fair coins."""

    def __init__(self, backend: Backend, weights: Weights, units: Units, progress: bool = False) -> None:
        assert weights.input_bias is not None
        self.backend = backend
        self.weights = Weights(*map(backend.cast, (weights.weight, weights.bias, weights.input_bias)))
        self.units = units.frozen(backend.cast)
        self.machine = backend.machine(weights.weight, weights.bias, weights.input_bias, self.units)
        self.hidden_units, self.width = weights.weight.shape
        self.progress = progress

    def activities(self, visible: States) -> Tensor:
        return self.backend.to_tensor(visible, self.width)

    def bar(self, label: str, sweeps: int) -> Bar:
        return Bar(desc=label, total=sweeps, unit="sweep", delay=1, leave=False, disable=not self.progress)

    def gibbs(self, visible: States, sweeps: int) -> States:
        for count in sweep_counts(sweeps, len(visible), self.weights.weight.numel(), self.backend.device):
            visible = self.machine.gibbs(visible, count)
        return visible

    def draw_from(self, base: Base, count: int) -> tuple[States, Tensor]:
        """Return draws from the base, and the component of each."""
        components = resample(self.backend, base.shares, count)
        return self.backend.draw_at(base.fields[components.to(base.fields.device)], self.units), components

    def affinities(self, visible: States, base: Base) -> Tensor:
        """Return `mixture.affinities` of these states, on the CPU in float64."""
        with torch.autocast(self.backend.device.type, enabled=False):
            return affinities(self.units.statistic(self.activities(visible)), base.fields, self.units).cpu().double()

    def forward(self, base: Base, chains: int, steps: int, label: str = "AIS") -> Particles:
        """Anneal from the base to the model, with one sweep at each of `steps` temperatures."""
        visible, components = self.draw_from(base, chains)
        visible, log_weights = self._run(visible, base, components, _betas(steps), label)
        scores = self.affinities(visible, base)
        log_prior = base.shares.cpu().double().log()

        def log_own(sharpness: float) -> Tensor:
            return _log_origins(scores, log_prior, sharpness).gather(1, components[:, None])[:, 0]

        sharpness = max(_SHARPNESSES, key=lambda each: float(log_own(each).mean()))
        log_weights += (self._log_partitions(base) - log_prior)[components] + log_own(sharpness)
        # A component is weighed by its own chains, or if it has none, by the others' ends.
        is_own = one_hot(components, len(log_prior)).double()
        log_fractions = torch.where(is_own.any(0), is_own.log(), _log_origins(scores, log_prior, sharpness))
        log_shares = (log_weights[:, None] + log_fractions).logsumexp(0).log_softmax(0)
        return Particles(visible, components, log_weights, log_shares, sharpness)

    def reverse(self, starts: States, base: Base, found: Particles, steps: int) -> tuple[Tensor, float]:
        """Anneal from `starts` to the base, and return log-weights whose exponentials estimate P(v) / P*(v) = 1 / Z.

        P is the law of a forward run that chooses its component by the shares that `found` gave them. The variance
        that their noise adds to the mean log-weight is returned too.
        """
        log_origins = _log_origins(self.affinities(starts, base), base.shares.cpu().double().log(), found.sharpness)
        choices = self.backend.uniform(len(starts)).cpu().double()
        components = (log_origins.exp().cumsum(1)[:, :-1] < choices[:, None]).sum(1)
        # A forward run ends with a sweep at the model, so its reversal begins with one.
        _, log_weights = self._run(
            self.machine.gibbs(starts, 1), base, components, _betas(steps).flip(0), "reverse AIS"
        )
        log_own = log_origins.gather(1, components[:, None])[:, 0]
        log_weights += (found.log_shares - self._log_partitions(base))[components] - log_own
        return log_weights, found.variance_of_log_shares(log_origins.exp().mean(0))

    def _log_partitions(self, base: Base) -> Tensor:
        visible_terms = self.units.log_normalizer(base.fields).cpu().double().sum(1)
        return visible_terms + self.hidden_units * math.log(2)

    def _run(self, visible: States, base: Base, components: Tensor, betas: Tensor, label: str) -> tuple[States, Tensor]:
        log_weights = torch.zeros(len(visible), dtype=torch.float64, device="cpu")
        done = 0
        with self.bar(label, len(betas) - 1) as bar:
            for count in sweep_counts(len(betas) - 1, len(visible), self.weights.weight.numel(), self.backend.device):
                visible, gains = self.machine.anneal(visible, betas[done : done + count + 1], base.fields, components)
                log_weights += gains.cpu()
                done += count
                bar.update(count)
        return visible, log_weights


def _betas(steps: int) -> Tensor:
    return 1 - torch.linspace(1, 0, steps + 1, dtype=torch.float64, device="cpu") ** _SCHEDULE_POWER


def _log_origins(scores: Tensor, log_prior: Tensor, sharpness: float) -> Tensor:
    """Return log ρ, of shape (rows, components)."""
    return (log_prior + sharpness * scores).log_softmax(1)
