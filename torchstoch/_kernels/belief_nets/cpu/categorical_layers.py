"""The Numba back end's layers and machines whose visible units are categorical.

Only the downward draw differs from the binary ones': going up, an indicator is a bit like any other.
"""

import numpy as np
import torch
from torch import Tensor

from ...simd.rng import CounterRNG
from ..interface import Layer
from . import categorical, sampling
from .categorical import UNTEMPERED, Columns, Tempering
from .layers import NumbaLayer, NumbaMachine
from .layout import check_states
from .packed import PackedWeights
from .sparse import Floats, Words


class CategoricalLayer(NumbaLayer):
    def __init__(self, rng: CounterRNG, packed: PackedWeights, columns: Columns, downward: bool = False) -> None:
        super().__init__(rng, packed, downward)
        width = packed.shape[1 if downward else 0]
        if columns.starts[-1] != width:
            raise ValueError(f"the columns' categories take {columns.starts[-1]} units, but the weights have {width}")
        self.columns = columns

    def sample(self, inputs: Words, tempering: Tempering = UNTEMPERED) -> Words:
        inputs = check_states(inputs, self.input_tiles)
        outputs = self.all_off(len(inputs))
        categorical.sample(self.projection, self.columns, tempering, inputs, outputs, self.rng.take(1))
        return outputs

    def log_prob(self, inputs: Words, outputs: Words, alike: int = 1) -> Tensor:
        inputs = check_states(inputs, self.input_tiles)
        outputs = check_states(outputs, self.output_tiles, len(inputs))
        result = np.zeros(len(inputs))
        categorical.score(self.projection, self.columns, inputs, outputs, result)
        return torch.from_numpy(result)

    propose = Layer.propose


class CategoricalMachine(NumbaMachine):
    down: CategoricalLayer

    def __init__(self, rng: CounterRNG, packed: PackedWeights, columns: Columns) -> None:
        super().__init__(rng, packed)
        self.down = CategoricalLayer(rng, packed, columns, downward=True)

    def gibbs(self, visible: Words, sweeps: int) -> Words:
        visible = check_states(visible, self.up.input_tiles).copy()
        for _ in range(sweeps):
            visible = self.down.sample(self.up.sample(visible))
        return visible

    def sweep_from_hidden(self, hidden: Words, sweeps: int, probabilities: Floats) -> Words:
        up = self.packed.up
        for _ in range(sweeps):
            visible = self.down.sample(hidden)
            sampling.alternate(up, up, visible, hidden, probabilities, 1, self.rng.take(1))
        return visible

    def anneal(self, visible: Words, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[Words, Tensor]:
        visible = check_states(visible, self.up.input_tiles).copy()
        hidden = self.up.all_off(len(visible))
        log_weights = np.zeros(len(visible))
        path = self._path(betas, bases, components, len(visible))
        # Given no downward panels, the binary kernel weighs the move and draws only the hidden units.
        biases_only = self.packed.down._replace(panels=self.packed.down.panels[:0])
        for step in range(len(betas) - 1):
            move = path._replace(betas=path.betas[step : step + 2])
            sampling.anneal(self.packed.up, biases_only, move, visible, hidden, log_weights, self.rng.take(1))
            visible = self.down.sample(hidden, Tempering(path.bases, path.components, float(path.betas[step + 1])))
        return visible, torch.from_numpy(log_weights)
