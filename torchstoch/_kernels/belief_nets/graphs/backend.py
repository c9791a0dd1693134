"""The back end that replays plain PyTorch."""

from functools import partial

import torch

from ...._units import Units, Weights
from ..interface import LayerLearner, Machine, MachineLearner
from ..plain.backend import PlainBackend
from ..plain.layers import PlainLayer
from ..replay import Replayer
from .learners import GraphLayerLearner, GraphMachineLearner
from .machines import GraphMachine, GraphRNG


class GraphBackend(PlainBackend):
    is_fused = True
    fuses_units = True
    rng: GraphRNG

    def __init__(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        super().__init__(device, dtype, generator)
        self.rng = GraphRNG(generator)
        self._own_generator: torch.Generator | None = None

    def reseed(self, seed: int) -> None:
        # A graph stays bound to the generator with which it was captured, so that one is seeded again.
        self._own_generator = self._own_generator or torch.Generator(self.device)
        self.rng.generator = self._own_generator.manual_seed(seed)

    def replayer(self) -> Replayer | None:
        return Replayer(self.device, self.rng) if self.processes.size == 1 else None

    def _machine(self, weights: Weights, visible: Units) -> Machine:
        return GraphMachine(self.rng, self.cast, weights, visible)

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        read_layer = partial(PlainLayer, self.rng, self.cast, inputs=inputs, outputs=outputs)
        return GraphLayerLearner(read_layer, weights, self.processes)

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return GraphMachineLearner(partial(GraphMachine, self.rng, self.cast, visible=visible), weights, self.processes)
