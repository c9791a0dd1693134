"""Measuring the shares that an RBM gives to the parts of its data, and setting them right."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._kernels.belief_nets.interface import Backend
from .._modes.annealing import Annealer, Base, Particles, evenly
from .._modes.calibration import Tilt, find_tilt
from .._modes.clusters import Clustering
from .._modes.mixture import renumber
from .._units import Units, Weights

EVIDENT_ERROR = 0.25
"""An error of a share that a few chains can tell from their own noise."""

_ROUNDS = 12
_ROUNDS_WITHOUT_GAPS = 4
_NOISE = 4.0  # In nats, times the root of the number of chains. A greater fall in the likelihood is taken as real.
_SMALL_GAIN = 0.5  # In nats. A tilt that gains less is near enough to linear for the fine rounds to finish it.
_EVIDENT_GAIN = 1.0  # Without clusters, a smaller gain may be noise, and is not worth the time.
_FINE_ROUNDS = 4
_FINE_FACTOR = 12  # On the chains.
_CHEAP_WORK = 2**28  # In chains × weights × sweeps. The fine rounds of a small model get more chains, up to this.
_MOST_CHAINS = 8192
_SMALL_ERROR = 0.03


class Effort(NamedTuple):
    """The size of a run of AIS."""

    chains: int
    steps: int


class _Measure(NamedTuple):
    """What a run of AIS shows: the `tilt` to take, its `draws`, and the `error` of the model as it is."""

    tilt: Tilt
    draws: Tensor
    error: float


class Shares:
    """An RBM, whose biases may be changed in place, and `examples` of its visible activities, which are on the CPU."""

    def __init__(
        self, backend: Backend, weights: Weights, units: Units, clustering: Clustering, examples: Tensor
    ) -> None:
        self.backend = backend
        self.weights = weights
        self.units = units
        self.clustering = clustering
        self.examples = examples
        self.cpu_units = units.frozen(self._on_cpu)
        self.labels = self._components(examples)

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.examples)

    @torch.autocast("cpu", enabled=False)
    def _components(self, activities: Tensor) -> Tensor:
        return self.clustering.summary.nearest(activities, self.cpu_units)

    def error(self, draws: Tensor, log_weights: Tensor | None = None) -> float:
        """Return the largest gap between a share of the draws and that of the data.

        The shares are those of the clusters, or if there is only one, those of the summary's components.
        """
        parts = self.clustering.cluster_of
        if not self.clustering.has_gaps:
            parts = torch.arange(len(parts), device="cpu")
        weights = (torch.zeros_like(draws[:, 0]) if log_weights is None else log_weights).softmax(0)
        found = parts[self._components(draws)].bincount(weights, minlength=len(parts))
        wanted = parts[self.labels].bincount(minlength=len(parts)) / len(self.labels)
        return float((found - wanted).abs().max())

    def _anneal(self, effort: Effort, progress: bool = False) -> tuple[Particles, Tensor]:
        annealer = Annealer(self.backend, self.weights, self.units, progress)
        base = Base.of(self.clustering.summary, annealer.units, self.backend)
        particles = annealer.forward(base, *effort, label="weighing the modes")
        return particles, annealer.activities(particles.visible).cpu()

    def annealed_error(self, effort: Effort) -> float:
        """Return the `error` of the model itself, whatever its chains may say."""
        particles, draws = self._anneal(effort)
        return self.error(draws, particles.log_weights)

    def resampled(self, effort: Effort, count: int) -> tuple[Tilt, Tensor]:
        """Return the tilt that would set the shares right, and `count` unweighted draws from the tilted model.

        Each part of the data gets just its share of the draws. In chains that cannot cross between the parts, even
        the noise of resampling would be an error of the gradient that lasts.
        """
        tilt, draws, _ = self._measure(effort)
        summary = self.clustering.summary
        components = self._components(draws)
        clusters = self.clustering.cluster_of[components]
        log_weights = _with_shares(tilt.log_weights, components, summary.shares)
        log_weights = _with_shares(log_weights, clusters, self.clustering.clusters.shares)
        order = (clusters * len(summary.counts) + components).argsort(stable=True)
        return tilt, draws[order[evenly(self.backend, log_weights[order].softmax(0), count)]]

    def _measure(self, effort: Effort, progress: bool = False) -> _Measure:
        particles, draws = self._anneal(effort, progress)
        weights = Weights(*(self._on_cpu(each) for each in self.weights if each is not None))
        tilt = find_tilt(weights, self.cpu_units, self.examples, renumber(self.labels), draws, particles.log_weights)
        return _Measure(tilt, draws, self.error(draws, particles.log_weights))

    @torch.no_grad()
    def apply(self, tilt: Tilt, factor: float = 1.0) -> None:
        assert self.weights.input_bias is not None
        self.weights.input_bias.add_(tilt.visible_bias.to(self.weights.input_bias), alpha=factor)
        self.weights.bias.add_(tilt.hidden_bias.to(self.weights.bias), alpha=factor)

    def calibrate(self, effort: Effort, progress: bool = False) -> float | None:
        """Tilt the biases until the shares are the data's, and return the `error` that is left.

        A model of data without clusters is left alone, and None returned, unless it is evidently wrong. Then it gets
        only the first tilts: its chains wander among the components, and their uneven weights would hide a finer one.
        """
        measure = self._measure(effort)
        if not self.clustering.has_gaps:
            if measure.tilt.gain < _EVIDENT_GAIN:
                return None
            return self._climb(measure, effort, _ROUNDS_WITHOUT_GAPS, _is_near, progress).error
        if not _is_near(measure):
            self._climb(measure, effort, _ROUNDS, _is_near, progress)
        cheap_chains = min(_CHEAP_WORK // (effort.steps * self.weights.weight.numel()), _MOST_CHAINS)
        effort = Effort(max(_FINE_FACTOR * effort.chains, cheap_chains), effort.steps)
        measure = self._measure(effort, progress)
        return self._climb(measure, effort, _FINE_ROUNDS, lambda each: each.error < _SMALL_ERROR, progress).error

    def _climb(
        self, measure: _Measure, effort: Effort, rounds: int, is_done: Callable[[_Measure], bool], progress: bool
    ) -> _Measure:
        """Take tilts, each checked by new draws. One that lowers the likelihood is undone, and later ones are halved.

        A tilt is found from draws that it may leave far behind, so it can raise a mode that none of them has seen.
        """
        factor = 1.0
        for _round in range(rounds):
            self.apply(measure.tilt, factor)
            following = self._measure(effort, progress)
            if following.tilt.log_likelihood < measure.tilt.log_likelihood - _NOISE / math.sqrt(effort.chains):
                self.apply(measure.tilt, -factor)
                factor /= 2
                following = self._measure(effort, progress)  # The first may have been high by luck.
            measure = following
            if is_done(measure):
                break
        return measure


def _is_near(measure: _Measure) -> bool:
    """Say whether few chains can do no more. A negative gain means that the halves of the draws disagree."""
    return measure.tilt.gain < _SMALL_GAIN and measure.error < EVIDENT_ERROR


def _with_shares(log_weights: Tensor, parts: Tensor, shares: Tensor) -> Tensor:
    """Return log-weights under which the draws in each part have its share."""
    log_totals = (log_weights[:, None] + one_hot(parts).double().log()).logsumexp(0)
    return log_weights - log_totals[parts] + shares[parts].log()
