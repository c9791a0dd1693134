"""Measuring the shares that an RBM gives to the parts of its data, and setting them right."""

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

_ROUNDS = 10
_EVIDENT_LOSS = 2.0  # In nats, beyond the noise of a short annealing.
_SMALL_GAIN = 0.5  # In nats. A tilt that gains less is near enough to linear for the last round to finish it.
_EVIDENT_GAIN = 1.0  # Without clusters, a smaller gain may be noise, and is not worth the time.
_LAST_ROUND_FACTOR = 12


class Effort(NamedTuple):
    """The size of a run of AIS."""

    chains: int
    steps: int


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
        tilt, draws = self._measure(effort)
        summary = self.clustering.summary
        components = self._components(draws)
        clusters = self.clustering.cluster_of[components]
        log_weights = _with_shares(tilt.log_weights, components, summary.shares)
        log_weights = _with_shares(log_weights, clusters, self.clustering.clusters.shares)
        order = (clusters * len(summary.counts) + components).argsort(stable=True)
        return tilt, draws[order[evenly(self.backend, log_weights[order].softmax(0), count)]]

    def _measure(self, effort: Effort, progress: bool = False) -> tuple[Tilt, Tensor]:
        particles, draws = self._anneal(effort, progress)
        weights = Weights(*(self._on_cpu(each) for each in self.weights if each is not None))
        labels = renumber(self.labels)
        return find_tilt(weights, self.cpu_units, self.examples, labels, draws, particles.log_weights), draws

    @torch.no_grad()
    def apply(self, tilt: Tilt, factor: float = 1.0) -> None:
        assert self.weights.input_bias is not None
        self.weights.input_bias.add_(tilt.visible_bias.to(self.weights.input_bias), alpha=factor)
        self.weights.bias.add_(tilt.hidden_bias.to(self.weights.bias), alpha=factor)

    def calibrate(self, effort: Effort, progress: bool = False) -> float | None:
        """Tilt the biases until the shares are the data's, and return the `error` that is left.

        A model of data without clusters is left alone, and None returned, unless it is evidently wrong.
        """
        tilt, _ = self._measure(effort)
        if not self.clustering.has_gaps and tilt.gain < _EVIDENT_GAIN:
            return None
        self._approach(tilt, effort)
        last_effort = Effort(_LAST_ROUND_FACTOR * effort.chains, effort.steps)
        tilt, draws = self._measure(last_effort, progress)
        if abs(tilt.gain) >= _EVIDENT_GAIN:  # The draws cannot vouch for what so large a tilt does.
            self._approach(tilt, effort)
            return self.annealed_error(last_effort)
        self.apply(tilt)
        return self.error(draws, tilt.log_weights)

    def _approach(self, tilt: Tilt, effort: Effort) -> None:
        """Take this tilt and further ones until they are small. One that has lowered the likelihood is halved.

        A tilt is found from draws that it may leave far behind, so it can raise a mode that none of them has seen.
        """
        self.apply(tilt)
        applied = 1.0
        for _round in range(_ROUNDS):
            if abs(tilt.gain) < _SMALL_GAIN:  # A large negative gain means that the halves of the draws disagree.
                return
            following, _ = self._measure(effort)
            if following.log_likelihood < tilt.log_likelihood - _EVIDENT_LOSS:
                applied /= 2
                self.apply(tilt, -applied)
            else:
                tilt = following
                applied = 1.0
                self.apply(tilt)
        self.apply(tilt, -applied)  # This step was never checked.


def _with_shares(log_weights: Tensor, parts: Tensor, shares: Tensor) -> Tensor:
    """Return log-weights under which the draws in each part have its share."""
    log_totals = (log_weights[:, None] + one_hot(parts).double().log()).logsumexp(0)
    return log_weights - log_totals[parts] + shares[parts].log()
