"""The Numba back end, whose states are rows of bits."""

import numpy as np
import torch
from torch import Tensor

from ...._units import Units, Weights
from ...simd.philox import PhiloxRNG
from ..interface import Backend, Inference, Layer, LayerLearner, Machine, MachineLearner
from . import sampling
from .inference import NumbaInference
from .layers import NumbaLayer, NumbaMachine
from .layout import tile_count, to_bits
from .learners import NumbaLayerLearner, NumbaMachineLearner
from .packed import PackedWeights, as_array
from .sparse import Words


class NumbaBackend(Backend):
    is_fused = True
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, generator: torch.Generator | None) -> None:
        self.rng = PhiloxRNG(generator)

    def reseed(self, seed: int) -> None:
        self.rng.reseed(seed)

    def reseed_from(self, generator: torch.Generator | None) -> None:
        self.rng.generator = generator
        self.rng.reseed(None)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Words:
        is_ready = probabilities.dtype == self.dtype and probabilities.is_cpu and probabilities.is_contiguous()
        if rows is not None and not is_ready:
            probabilities = probabilities[rows]
            rows = None
        table = as_array(probabilities)
        picks = np.arange(len(table)) if rows is None else np.ascontiguousarray(rows.numpy(), np.int64)
        if rows is not None and picks.view(np.uint64).max(initial=0) >= len(table):  # A negative one is huge.
            raise IndexError(f"rows must lie between 0 and {len(table) - 1}")
        states = np.empty((len(picks), tile_count(table.shape[1])), np.uint32)
        sampling.draw(table, picks, states, self.rng.take(1))
        return states

    def to_tensor(self, states: Words, width: int) -> Tensor:
        return torch.from_numpy(to_bits(states, width)).to(self.dtype)

    def repeat(self, states: Words, times: int) -> Words:
        return states.repeat(times, 0)

    def take(self, states: Words, rows: Tensor) -> Words:
        return states[rows.numpy()]

    def join(self, pieces: list[Words]) -> Words:
        return np.concatenate(pieces)

    def where(self, mask: Words, chosen: Words, otherwise: Words) -> Words:
        return mask & chosen | ~mask & otherwise

    def _layer(self, weights: Weights, inputs: Units, outputs: Units) -> Layer:
        return NumbaLayer(self.rng, PackedWeights(weights, rounds=False))

    def _machine(self, weights: Weights, visible: Units) -> Machine:
        return NumbaMachine(self.rng, PackedWeights(weights, rounds=False))

    def _inference(self, weights: Weights, outputs: Units) -> Inference:
        return NumbaInference(self.rng, self.cast(weights.weight), weights.bias)

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        return NumbaLayerLearner(self.rng, self.processes, weights)

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return NumbaMachineLearner(self.rng, self.processes, weights, rounds)
