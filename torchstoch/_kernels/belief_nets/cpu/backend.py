"""The Numba back end's random stream, layers and machines."""

import numpy as np
import torch
from torch import Tensor

from ...._units import BINARY, Units
from ...simd.philox import Stream
from ..interface import Backend, Inference, Layer, LayerLearner, LearnerState, Machine, MachineLearner
from . import sampling
from .inference import NumbaInference
from .layout import tile_count, to_bits, to_panels, to_vector
from .learners import NumbaLayerLearner, NumbaMachineLearner
from .sparse import NEVER_ON, Words


class NumbaBackend(Backend):
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, generator: torch.Generator | None) -> None:
        self.stream = Stream(generator)

    def reseed(self, seed: int) -> None:
        self.stream.restart(seed)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Words:
        ready = probabilities.dtype == self.dtype and probabilities.is_cpu and probabilities.is_contiguous()
        if rows is not None and not ready:
            probabilities = probabilities[rows]
            rows = None
        picks = np.arange(len(probabilities)) if rows is None else rows.numpy()
        states = np.empty((len(picks), tile_count(probabilities.shape[1])), np.uint32)
        sampling.draw(self.cast(probabilities).contiguous().numpy(), picks, states, *self.stream.take(1))
        return states

    def repeat(self, states: Words, times: int) -> Words:
        return states.repeat(times, 0)

    def to_tensor(self, states: Words, units: int) -> Tensor:
        return torch.from_numpy(to_bits(states, units)).to(self.dtype)

    def join(self, pieces: list[Words]) -> Words:
        return np.concatenate(pieces)

    def where(self, mask: Words, chosen: Words, otherwise: Words) -> Words:
        return mask & chosen | ~mask & otherwise

    def layer(self, weight: Tensor, bias: Tensor, inputs: Units = BINARY, outputs: Units = BINARY) -> Layer:
        return _Layer(self.stream, weight, bias)

    def machine(self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units = BINARY) -> Machine:
        return _Machine(self.stream, weight, hidden_bias, visible_bias)

    def inference(self, weight: Tensor, bias: Tensor, outputs: Units = BINARY) -> Inference:
        return NumbaInference(self.stream, self.cast(weight), bias)

    def layer_learner(self, state: LearnerState, inputs: Units = BINARY, outputs: Units = BINARY) -> LayerLearner:
        return NumbaLayerLearner(self.stream, self.processes, state)

    def machine_learner(self, state: LearnerState, visible: Units = BINARY) -> MachineLearner:
        return NumbaMachineLearner(self.stream, self.processes, state)


class _Layer(Layer):
    def __init__(self, stream: Stream, weight: Tensor, bias: Tensor) -> None:
        self.stream = stream
        self.panels = to_panels(weight)
        self.bias = to_vector(bias, NEVER_ON)

    def all_off(self, rows: int) -> Words:
        return np.zeros((rows, len(self.panels)), np.uint32)

    def alternate(self, back: "_Layer", inputs: Words, draws: int) -> Words:
        outputs = self.all_off(len(inputs))
        weights = (self.panels, self.bias, back.panels, back.bias, 1.0)
        sampling.alternate(*weights, inputs, outputs, sampling.NO_PROBABILITIES, draws, *self.stream.take(draws))
        return outputs

    def sample(self, inputs: Words) -> Words:
        return self.alternate(self, inputs, 1)

    def log_prob(self, inputs: Words, outputs: Words) -> Tensor:
        result = np.zeros(len(inputs))
        sampling.score(self.panels, self.bias, inputs, outputs, result)
        return torch.from_numpy(result)


class _Machine(Machine):
    up: _Layer
    down: _Layer

    def __init__(self, stream: Stream, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> None:
        self.stream = stream
        self.up = _Layer(stream, weight, hidden_bias)
        self.down = _Layer(stream, weight.T, visible_bias)

    def gibbs(self, visible: Words, sweeps: int) -> Words:
        visible = visible.copy()
        self.up.alternate(self.down, visible, 2 * sweeps)
        return visible

    def free_energy(self, visible: Words) -> Tensor:
        # log p(no hidden unit is on | v) is minus the sum of the softplus terms.
        result = self.up.log_prob(visible, self.up.all_off(len(visible)))
        sampling.subtract_dot(visible, self.down.bias, result.numpy())
        return result

    def anneal(self, visible: Words, betas: Tensor, base: Tensor) -> tuple[Words, Tensor]:
        visible, log_weights = visible.copy(), np.zeros(len(visible))
        sampling.anneal(
            *(self.up.panels, self.up.bias, self.down.panels, self.down.bias, to_vector(base, NEVER_ON)),
            *(visible, self.up.all_off(len(visible)), betas.float().contiguous().numpy(), log_weights),
            *self.stream.take(2 * len(betas)),
        )
        return visible, torch.from_numpy(log_weights)
