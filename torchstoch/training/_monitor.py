"""A cheap measure of progress, for the history and for noticing divergence."""

from typing import NamedTuple

import torch

from .._seeds import derive_generator
from .._units import Weights
from ..nn._belief_net import JOINT, layer_stage
from ._chains import Chains
from ._missing import Filler, known_pseudo_likelihood, needs_pool
from ._source import Source
from ._stages import Batch, Stage
from ._trainer import Trainer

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
    """A few rows, and the `seed` that picks which units are scored.

    Attributes:
        unfilled: In place of `batch`, held-out rows of which only the known values are to be scored.
        chains: The persistent ones, which help to predict those values.
    """

    batch: Batch
    seed: int
    unfilled: Source | None = None
    chains: Chains | None = None

    @classmethod
    def draw(cls, trainer: Trainer, source: Source, seed: int, count: int = _ROWS) -> "Probe":
        """The same seed picks the same rows, bits and units, so a curve of scores is smooth."""
        stage = trainer.stage
        rows = source.rows
        stage.backend.reseed(seed)
        if rows.known is not None and source.clamped is None and stage.name == layer_stage(0):
            return cls(Batch(None), seed, source, trainer.chains)
        return cls(source.read(stage, rows.spread(max(_ROWS, min(count, rows.count))), trainer.chains), seed)

    def scores(self, stage: Stage) -> Scores:
        """Score the rows under the weights that the stage's model holds now."""
        backend = stage.backend
        if self.unfilled is not None:
            score = backend.processes.mean(self._of_known_values(stage, self.unfilled))
            return Scores(score, score)
        backend.reseed(self.seed + 1)
        states, labels = self.batch
        directed_terms = 0.0
        for pair in stage.stack.directed[: stage.depth]:
            up, down = pair.samplers(backend)
            latents = up.sample(states)
            if stage.name == JOINT:
                directed_terms += float((down.log_prob(latents, states) - up.log_prob(states, latents)).mean())
            states = latents
        if stage.has_labels:
            states = stage.stack.with_labels(backend, states, labels)
        weights = Weights(*(backend.cast(each) for each in stage.weights[0] if each is not None))
        activities = backend.to_tensor(states, weights.weight.shape[1])
        with torch.autocast(backend.device.type, enabled=False):
            rbm = stage.units.frozen(backend.cast).pseudo_likelihood(activities, weights, derive_generator(self.seed))
        return Scores(backend.processes.mean(rbm), backend.processes.mean(rbm + directed_terms))

    def _of_known_values(self, stage: Stage, source: Source) -> float:
        backend = stage.backend
        rows = source.rows
        weight, hidden_bias, visible_bias = stage.weights[0]
        assert visible_bias is not None
        machine = backend.machine(weight, hidden_bias, visible_bias, stage.units)
        backend.reseed(self.seed)
        pool = stage.pool(self.chains.hidden) if self.chains is not None and needs_pool(rows) else None
        picks = rows.spread(min(_ROWS, rows.count))
        filler = Filler(backend, machine.up, machine.down, pool)
        return known_pseudo_likelihood(stage.model, filler, rows, picks, self.seed, folds=1)
