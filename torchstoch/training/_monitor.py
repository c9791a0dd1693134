"""A cheap measure of progress, for the history and for noticing divergence."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._seeds import derive_generator
from .._units import Weights
from ._stages import Stage

_ROWS = 256


class Probe(NamedTuple):
    """A few rows, as the visible activities of a stage's RBM, and the `seed` that picks which units are scored."""

    activities: Tensor
    seed: int

    @classmethod
    def draw(cls, stage: Stage, rows: Rows, seed: int) -> "Probe":
        """The same seed picks the same rows, bits and units, so a curve of scores is smooth."""
        picks = rows.spread(_ROWS)
        stage.backend.reseed(seed)
        states = stage.lift(stage.read(rows, picks), stage.labels(rows, picks))
        return cls(stage.backend.to_tensor(states, stage.weights[0].weight.shape[1]), seed)

    def pseudo_likelihood(self, stage: Stage) -> float:
        """Estimate Σ log P(column | the other columns) under the stage's RBM, in nats a row, over all processes."""
        backend = stage.backend
        weights = Weights(*(backend.cast(each) for each in stage.weights[0] if each is not None))
        units = stage.units.frozen(backend.cast)
        with torch.autocast(backend.device.type, enabled=False):
            return backend.processes.mean(
                units.pseudo_likelihood(self.activities, weights, derive_generator(self.seed))
            )


def is_sound(stage: Stage, pseudo_likelihood: float) -> bool:
    """Say whether the stage's weights, which have this score, have not diverged."""
    least = stage.units.frozen(stage.backend.cast).least_pseudo_likelihood(stage.weights[0].weight.shape[1])
    return pseudo_likelihood > least and all(each.detach().sum().isfinite() for each in stage.parameters())
