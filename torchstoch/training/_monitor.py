"""A cheap measure of progress, for the history and for noticing divergence."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._data.rows import Rows
from .._seeds import derive_generator
from .._units import Weights
from ..nn._belief_net import layer_stage
from ._gaps import Filler, known_pseudo_likelihood
from ._stages import Stage

_ROWS = 256


class Probe(NamedTuple):
    """A few rows, as the visible activities of a stage's RBM, and the `seed` that picks which units are scored."""

    activities: Tensor
    seed: int
    with_gaps: Rows | None = None  # Held-out rows, of which only the known values are to be scored.

    @classmethod
    def draw(cls, stage: Stage, rows: Rows, seed: int) -> "Probe":
        """The same seed picks the same rows, bits and units, so a curve of scores is smooth."""
        picks = rows.spread(_ROWS)
        stage.backend.reseed(seed)
        is_trained_on = stage.gap_chains is not None and stage.gap_chains.rows is rows
        if rows.known is not None and not is_trained_on and stage.name == layer_stage(0):
            return cls(torch.empty(0), seed, rows)
        states = stage.lift(stage.read(rows, picks), stage.labels(rows, picks))
        return cls(stage.backend.to_tensor(states, stage.weights[0].weight.shape[1]), seed)

    def pseudo_likelihood(self, stage: Stage) -> float:
        """Estimate Σ log P(column | the other columns) under the stage's RBM, in nats a row, over all processes."""
        backend = stage.backend
        if self.with_gaps is not None:
            return backend.processes.mean(self._of_known_values(stage, self.with_gaps))
        weights = Weights(*(backend.cast(each) for each in stage.weights[0] if each is not None))
        units = stage.units.frozen(backend.cast)
        with torch.autocast(backend.device.type, enabled=False):
            return backend.processes.mean(
                units.pseudo_likelihood(self.activities, weights, derive_generator(self.seed))
            )

    def _of_known_values(self, stage: Stage, rows: Rows) -> float:
        backend = stage.backend
        weight, hidden_bias, visible_bias = stage.weights[0]
        assert visible_bias is not None
        machine = backend.machine(weight, hidden_bias, visible_bias, stage.units)
        backend.reseed(self.seed)
        filler = Filler(backend, machine.up, machine.down)
        sweeps = stage.constants.filling_sweeps
        return known_pseudo_likelihood(stage.model, filler, rows, rows.spread(_ROWS), sweeps, self.seed)


def is_sound(stage: Stage, pseudo_likelihood: float) -> bool:
    """Say whether the stage's weights, which have this score, have not diverged."""
    least = stage.units.frozen(stage.backend.cast).least_pseudo_likelihood(stage.weights[0].weight.shape[1])
    return pseudo_likelihood > least and all(each.detach().sum().isfinite() for each in stage.parameters())
