"""The Numba back end's layers and machines, which check their states and call the kernels."""

import numpy as np
import torch
from torch import Tensor

from ...simd.rng import CounterRNG, Key
from ..interface import Layer, Machine, check_bases
from . import sampling
from .layout import check_states, tile_count, to_vector
from .packed import PackedWeights
from .sampling import NO_PROBABILITIES
from .sparse import NEVER_ON, Floats, Projection, Words

_NO_KEY = Key(0, 0)


class NumbaLayer(Layer):
    """With `downward`, the layer that the transpose of the weights makes."""

    def __init__(self, rng: CounterRNG, packed: PackedWeights, downward: bool = False) -> None:
        self.rng = rng
        self.packed = packed
        self.downward = downward
        self.output_tiles, self.input_tiles = map(tile_count, packed.shape[::-1] if downward else packed.shape)

    @property
    def projection(self) -> Projection:
        return self.packed.down if self.downward else self.packed.up

    def all_off(self, rows: int) -> Words:
        return np.zeros((rows, self.output_tiles), np.uint32)

    def sample(self, inputs: Words) -> Words:
        inputs = check_states(inputs, self.input_tiles)
        outputs = self.all_off(len(inputs))
        sampling.alternate(self.projection, self.projection, inputs, outputs, NO_PROBABILITIES, 1, self.rng.take(1))
        return outputs

    def log_prob(self, inputs: Words, outputs: Words, alike: int = 1) -> Tensor:
        inputs = check_states(inputs, self.input_tiles)
        result = np.zeros(len(inputs))
        outputs = check_states(outputs, self.output_tiles, len(inputs))
        sampling.score(self.projection, inputs, alike, outputs, NO_PROBABILITIES, False, _NO_KEY, result)
        return torch.from_numpy(result)

    def propose(self, inputs: Words, alike: int = 1) -> tuple[Words, Tensor]:
        inputs = check_states(inputs, self.input_tiles)
        outputs = self.all_off(len(inputs))
        result = np.zeros(len(inputs))
        sampling.score(self.projection, inputs, alike, outputs, NO_PROBABILITIES, True, self.rng.take(1), result)
        return outputs, torch.from_numpy(result)


class NumbaMachine(Machine):
    up: NumbaLayer
    down: NumbaLayer

    def __init__(self, rng: CounterRNG, packed: PackedWeights) -> None:
        self.rng = rng
        self.packed = packed
        self.up = NumbaLayer(rng, packed)
        self.down = NumbaLayer(rng, packed, downward=True)

    def gibbs(self, visible: Words, sweeps: int) -> Words:
        visible = check_states(visible, self.up.input_tiles).copy()
        hidden = self.up.all_off(len(visible))
        draws = 2 * sweeps
        key = self.rng.take(draws)
        sampling.alternate(self.packed.up, self.packed.down, visible, hidden, NO_PROBABILITIES, draws, key)
        return visible

    def sweep_from_hidden(self, hidden: Words, sweeps: int, probabilities: Floats) -> Words:
        """Advance `hidden` in place, write its last probabilities as panels, and return the visible states."""
        visible = self.down.all_off(len(hidden))
        draws = 2 * sweeps
        key = self.rng.take(draws)
        sampling.alternate(self.packed.down, self.packed.up, hidden, visible, probabilities, draws, key)
        return visible

    def free_energy(self, visible: Words, alike: int = 1, probabilities: Floats = NO_PROBABILITIES) -> Tensor:
        """Any `probabilities` receive P(h | visible), as panels."""
        visible = check_states(visible, self.up.input_tiles)
        result = np.zeros(len(visible))
        all_off = self.up.all_off(len(visible))
        # log p(no hidden unit is on | v) is minus the sum of the softplus terms.
        sampling.score(self.packed.up, visible, alike, all_off, probabilities, False, _NO_KEY, result)
        sampling.subtract_dot(visible, self.packed.down.bias, result)
        return torch.from_numpy(result)

    def hidden_free_energy(self, hidden: Words) -> Tensor:
        hidden = check_states(hidden, self.down.input_tiles)
        result = self.down.log_prob(hidden, self.down.all_off(len(hidden)))
        sampling.subtract_dot(hidden, self.packed.up.bias, result.numpy())
        return result

    def anneal(self, visible: Words, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[Words, Tensor]:
        visible = check_states(visible, self.up.input_tiles).copy()
        path = self._path(betas, bases, components, len(visible))
        hidden = self.up.all_off(len(visible))
        log_weights = np.zeros(len(visible))
        key = self.rng.take(2 * len(betas))
        sampling.anneal(self.packed.up, self.packed.down, path, visible, hidden, log_weights, key)
        return visible, torch.from_numpy(log_weights)

    def _path(self, betas: Tensor, bases: Tensor, components: Tensor, chains: int) -> sampling.Path:
        check_bases(bases, components, self.packed.shape[1], chains)
        padded_bases = np.stack([to_vector(base, NEVER_ON) for base in bases])
        return sampling.Path(betas.float().contiguous().numpy(), padded_bases, components.long().contiguous().numpy())
