"""The correction of the weights of an RBM's modes, which Gibbs chains can neither see nor set.

Annealed importance sampling weighs the modes. If their shares are evidently not the data's, the biases are tilted.
During training the annealed draws also join the persistent chains, so that the gradient lowers any mode that has grown
where no chain was.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._kernels.belief_nets.interface import Backend
from .._resampling import effective_sample_size
from .._units import Units, Weights
from .annealing import Annealer, resample
from .clusters import Clustering
from .mixture import renumber
from .survey import survey
from .tilt import Tilt, find_tilt, mean_log_weight

_STANDARD_ERRORS = 3.0
_MOST_TILTS = 12
# A mode that outweighs all others takes all the weight of the draws, and needs chains the most.
_LEAST_RENEWED = 1 / 16


class Effort(NamedTuple):
    """The size of a run of AIS."""

    chains: int
    sweeps: int


class Weighing(NamedTuple):
    """What a run of AIS shows of a model.

    Attributes:
        draws: Visible activities, on the CPU, with their `log_weights`.
        share_error: The largest difference between a share in the model and in the data.
        is_off: Whether any share differs by more than the noise of the draws can explain.
        is_astray: Whether most of the mass lies far from the data.
    """

    draws: Tensor
    log_weights: Tensor
    share_error: float
    is_off: bool
    is_astray: bool

    @property
    def effective_size(self) -> float:
        return effective_sample_size(self.log_weights)

    @property
    def least_share_error(self) -> float:
        """The part of `share_error` that cannot be the noise of the draws."""
        return self.share_error - _STANDARD_ERRORS * 0.5 / math.sqrt(self.effective_size)

    @property
    def log_z(self) -> float:
        return float(self.log_weights.logsumexp(0)) - math.log(len(self.log_weights))

    @property
    def stderr(self) -> float:
        """That of `log_z`, by the delta method."""
        return math.sqrt(max(1 / self.effective_size - 1 / len(self.log_weights), 0))


class Correction:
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
        self.has_tilted = False

    def _on_cpu(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.examples)

    def _cpu_weights(self) -> Weights:
        return Weights(*(self._on_cpu(each) for each in self.weights if each is not None))

    @torch.autocast("cpu", enabled=False)
    def _components(self, activities: Tensor) -> Tensor:
        return self.clustering.summary.nearest(activities, self.cpu_units)

    def _shares(self, components: Tensor, log_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the share that some rows give to each component of the summary, and to each cluster."""
        cluster_of = self.clustering.cluster_of
        weights = (torch.zeros_like(components).double() if log_weights is None else log_weights).softmax(0)
        shares = components.bincount(weights, minlength=len(cluster_of))
        return shares, cluster_of.bincount(shares)

    def share_error(self, draws: Tensor, log_weights: Tensor | None = None) -> float:
        """Compare the shares of the clusters, or if there is only one, those of the summary's components."""
        found, wanted = self._shares(self._components(draws), log_weights), self._shares(self.labels)
        level = int(self.clustering.is_multimodal)
        return float((found[level] - wanted[level]).abs().max())

    def weigh(self, effort: Effort, progress: bool = False) -> Weighing:
        """Anneal from the summary of the data, and from any other modes that a search finds."""
        annealer = Annealer(self.backend, self.weights, self.units, progress)
        modes = survey(annealer, self.clustering.summary, -(-effort.sweeps // 2))
        particles = annealer.forward(modes.base, *effort, label="weighing the modes")
        draws = annealer.activities(particles.visible).cpu()
        components = self._components(draws)
        found, wanted = self._shares(components, particles.log_weights), self._shares(self.labels)
        # Whatever a share is, this angle has a variance of about 1 / 4n in n independent draws (Anscombe 1948).
        size = particles.effective_size
        angles = [((size * torch.cat(each) + 3 / 8) / (size + 3 / 4)).sqrt().asin() for each in (found, wanted)]
        score = 2 * math.sqrt(size) * float((angles[0] - angles[1]).abs().max())
        # With an effective size near 1, no shares fail that test. Yet the log of a share has a standard error of at
        # most 1, by the delta method, so the draws can still show that clusters which they reached are nats too light.
        reached = self.clustering.cluster_of[components].unique()
        shortfall = float((wanted[1] * (wanted[1] / found[1]).log())[reached].nansum())
        return Weighing(
            draws,
            particles.log_weights,
            self.share_error(draws, particles.log_weights),
            is_off=max(score, shortfall) > _STANDARD_ERRORS,
            is_astray=modes.is_mostly_astray(particles),
        )

    def _tilt(self, weighing: Weighing) -> Tilt:
        labels = renumber(self.labels)
        return find_tilt(self._cpu_weights(), self.cpu_units, self.examples, labels, *weighing[:2])

    @torch.no_grad()
    def _apply(self, tilt: Tilt, factor: float = 1.0) -> None:
        assert self.weights.input_bias is not None
        self.has_tilted = True
        self.weights.input_bias.add_(tilt.visible_bias.to(self.weights.input_bias), alpha=factor)
        self.weights.bias.add_(tilt.hidden_bias.to(self.weights.bias), alpha=factor)

    def _log_likelihood(self, weighing: Weighing) -> float:
        """Return that of the examples, up to a constant that does not depend on the biases."""
        return mean_log_weight(self._cpu_weights(), self.cpu_units, self.examples) - weighing.log_z

    def renew(self, chains: Tensor, effort: Effort) -> tuple[Tensor, Weighing]:
        """Tilt once if need be, and return new visible activities for these `chains`, and the weighing before that.

        They are resampled from the chains, which count as one draw each, and the annealed draws, which count as their
        effective number. Each cluster gets just its share: among chains that cannot cross between clusters, even the
        noise of resampling would be an error of the gradient that lasts.
        """
        weighing = self.weigh(effort)
        log_weights = weighing.log_weights
        if weighing.is_off and not weighing.is_astray:  # Draws from a far mode say nothing of the others' shares.
            tilt = self._tilt(weighing)
            self._apply(tilt)
            log_weights = tilt.log_weights
        worth = max(effective_sample_size(log_weights), _LEAST_RENEWED * len(chains))
        log_weights = log_weights.log_softmax(0) + math.log(worth)
        log_weights = torch.cat([log_weights, log_weights.new_zeros(len(chains))])
        pool = torch.cat([weighing.draws, chains])
        clusters = self.clustering.cluster_of[self._components(pool)]
        log_totals = (log_weights[:, None] + one_hot(clusters).double().log()).logsumexp(0)
        log_weights += self.clustering.clusters.shares[clusters].log() - log_totals[clusters]
        order = clusters.argsort(stable=True)
        return pool[order[resample(self.backend, log_weights[order].softmax(0), len(chains))]], weighing

    def refine(self, effort: Effort, progress: bool = False) -> None:
        """Tilt once more, by draws so many that their noise is less than any error that `balance` leaves."""
        self._apply(self._tilt(self.weigh(effort, progress)))

    def balance(self, effort: Effort, progress: bool = False) -> Weighing:
        """Tilt until no share is evidently off or no tilt helps, and return a weighing of the model as it is left.

        A tilt is found from draws that it may leave far behind, so it can raise a mode that none of them has seen.
        If new draws show that it has lowered the likelihood, it is undone, and later ones are halved.
        """
        weighing = self.weigh(effort, progress)
        factor = 1.0
        for _ in range(_MOST_TILTS):
            if not weighing.is_off:
                break
            tilt = self._tilt(weighing)
            if tilt.gain < 1 / effort.chains:  # No more than the draws' noise would cost.
                break
            before = self._log_likelihood(weighing)
            self._apply(tilt, factor)
            after = self.weigh(effort, progress)
            if self._log_likelihood(after) < before - _STANDARD_ERRORS * math.hypot(weighing.stderr, after.stderr):
                self._apply(tilt, -factor)
                factor /= 2
                after = self.weigh(effort, progress)  # The first may have been high by luck.
            weighing = after
        return weighing
