"""A cheap measure of progress, for the history and for noticing divergence."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import States
from .._seeds import derive_generator
from .._units import Weights
from ..nn._belief_net import JOINT, layer_stage
from ._gaps import Filler, known_pseudo_likelihood
from ._stages import Stage

_ROWS = 256
VALIDATION_ROWS = 1024


class Scores(NamedTuple):
    """In nats a row, over all processes.

    Attributes:
        rbm: An estimate of Σ log P(column | the other columns) under the stage's RBM.
        whole: The same plus, in the joint stage, log p − log q of the directed layers. It is the net's lower bound with
            the pseudo-likelihood in place of the RBM's likelihood. The first part alone may fall as the net improves,
            because the features that it scores change.
    """

    rbm: float
    whole: float


class Probe(NamedTuple):
    """A few rows with their labels, and the `seed` that picks which units are scored."""

    data: States
    labels: Tensor | None
    seed: int
    with_gaps: Rows | None = None  # Held-out rows, of which only the known values are to be scored.

    @classmethod
    def draw(cls, stage: Stage, rows: Rows, seed: int, count: int = _ROWS) -> "Probe":
        """The same seed picks the same rows, bits and units, so a curve of scores is smooth."""
        picks = rows.spread(max(_ROWS, min(count, rows.count)))
        stage.backend.reseed(seed)
        is_trained_on = stage.gap_chains is not None and stage.gap_chains.rows is rows
        if rows.known is not None and not is_trained_on and stage.name == layer_stage(0):
            return cls(None, None, seed, rows)
        return cls(stage.read(rows, picks), stage.labels(rows, picks), seed)

    def scores(self, stage: Stage) -> Scores:
        """Score the rows under the weights that the stage's model holds now."""
        backend = stage.backend
        if self.with_gaps is not None:
            score = backend.processes.mean(self._of_known_values(stage, self.with_gaps))
            return Scores(score, score)
        backend.reseed(self.seed + 1)
        states = self.data
        directed_terms = 0.0
        for pair in stage.stack.directed[: stage.depth]:
            up, down = pair.samplers(backend)
            latents = up.sample(states)
            if stage.name == JOINT:
                directed_terms += float((down.log_prob(latents, states) - up.log_prob(states, latents)).mean())
            states = latents
        if stage.has_labels:
            states = stage.stack.with_labels(backend, states, self.labels)
        weights = Weights(*(backend.cast(each) for each in stage.weights[0] if each is not None))
        activities = backend.to_tensor(states, weights.weight.shape[1])
        with torch.autocast(backend.device.type, enabled=False):
            rbm = stage.units.frozen(backend.cast).pseudo_likelihood(activities, weights, derive_generator(self.seed))
        return Scores(backend.processes.mean(rbm), backend.processes.mean(rbm + directed_terms))

    def _of_known_values(self, stage: Stage, rows: Rows) -> float:
        backend = stage.backend
        weight, hidden_bias, visible_bias = stage.weights[0]
        assert visible_bias is not None
        machine = backend.machine(weight, hidden_bias, visible_bias, stage.units)
        backend.reseed(self.seed)
        filler = Filler(backend, machine.up, machine.down, stage.pool_for(rows))
        sweeps = stage.constants.filling_sweeps
        picks = rows.spread(min(_ROWS, rows.count))
        return known_pseudo_likelihood(stage.model, filler, rows, picks, sweeps, self.seed, folds=1)


def is_sound(stage: Stage, pseudo_likelihood: float) -> bool:
    """Say whether the stage's weights, whose RBM has this score, have not diverged."""
    least = stage.units.frozen(stage.backend.cast).least_pseudo_likelihood(stage.weights[0].weight.shape[1])
    return pseudo_likelihood > least and all(each.detach().sum().isfinite() for each in stage.parameters())
