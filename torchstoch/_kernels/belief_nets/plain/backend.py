"""The plain back end, whose states are tensors of activities."""

from functools import partial

import torch
from torch import Tensor

from ...._transfers import send
from ...._units import BINARY, Units, Weights
from ..interface import Backend, Inference, Layer, LayerLearner, Machine, MachineLearner
from .inference import PlainInference
from .layers import PlainLayer, PlainMachine, PlainRNG
from .learners import PlainLayerLearner, PlainMachineLearner


class PlainBackend(Backend):
    def __init__(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        self.device = device
        self.dtype = dtype
        self.rng = PlainRNG(generator)

    def reseed(self, seed: int) -> None:
        self.rng.generator = torch.Generator(self.device).manual_seed(seed)

    def reseed_from(self, generator: torch.Generator | None) -> None:
        self.rng.generator = generator

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            probabilities = probabilities[send(rows, probabilities.device)]
        return self.states_of(probabilities, BINARY)

    def draw_at(self, fields: Tensor, units: Units) -> Tensor:
        return units.frozen(self.cast).draw(self.cast(fields), self.rng.generator)

    def states_of(self, activities: Tensor, units: Units) -> Tensor:
        return units.realize(self.cast(activities), self.rng.generator)

    def to_tensor(self, states: Tensor, width: int) -> Tensor:
        return states

    def _layer(self, weights: Weights, inputs: Units, outputs: Units) -> Layer:
        return PlainLayer(self.rng, self.cast, weights, inputs, outputs)

    def _machine(self, weights: Weights, visible: Units) -> Machine:
        return PlainMachine(self.rng, self.cast, weights, visible)

    def _inference(self, weights: Weights, outputs: Units) -> Inference:
        weight = self.cast(weights.weight)
        return PlainInference(weight, self.cast(weights.bias), outputs.frozen(self.cast), self.rng.generator)

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        return PlainLayerLearner(
            partial(PlainLayer, self.rng, self.cast, inputs=inputs, outputs=outputs), weights, self.processes
        )

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return PlainMachineLearner(partial(PlainMachine, self.rng, self.cast, visible=visible), weights, self.processes)
