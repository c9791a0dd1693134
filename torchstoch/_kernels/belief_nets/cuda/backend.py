"""The Triton back end."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._units import Units, Weights
from ..interface import Backend, Inference, Layer, LayerLearner, Learn, Machine, MachineLearner, Step
from . import sampling
from .launching import Launcher, Replayer, grid, tiling
from .layers import STATES, TritonLayer, TritonMachine
from .learners import DeviceStep, TritonLayerLearner, TritonMachineLearner


class TritonBackend(Backend):
    is_fused = True
    dtype = torch.float32

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        self.device = device
        self.launch = Launcher(device, generator)

    def _ready(self, tensor: Tensor) -> Tensor:
        return self.cast(tensor).contiguous()

    def reseed(self, seed: int) -> None:
        self.launch.reseed(seed)

    def reseed_from(self, generator: torch.Generator | None) -> None:
        self.launch.generator = generator
        self.launch.reseed(None)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            rows = rows.to(probabilities.device, torch.int64, non_blocking=True).contiguous()
            in_place = probabilities.device == self.device and probabilities.dtype == self.dtype
            if not (in_place and probabilities.is_contiguous()):
                probabilities = probabilities[rows]
                rows = None
        shape = len(probabilities if rows is None else rows), probabilities.shape[1]
        states = torch.empty(shape, dtype=STATES, device=self.device)
        tiles = tiling(*shape)
        del tiles["DEPTH"]
        arguments = (self._ready(probabilities), rows, states, *self.launch.take_tick(), *shape)
        self.launch(sampling.draw, grid(*shape, tiles), *arguments, **tiles)
        return states

    def to_tensor(self, states: Tensor, width: int) -> Tensor:
        return states.to(self.dtype)

    def _layer(self, weights: Weights, inputs: Units, outputs: Units) -> Layer:
        return TritonLayer(self.launch, self._ready(weights.weight), self._ready(weights.bias))

    def _machine(self, weights: Weights, visible: Units) -> Machine:
        assert weights.input_bias is not None
        weight = self._ready(weights.weight)
        return TritonMachine(self.launch, weight, self._ready(weights.bias), self._ready(weights.input_bias))

    def _inference(self, weights: Weights, outputs: Units) -> Inference:
        raise ValueError("backend='triton' has no kernels that sample a directed layer's latents; use backend='auto'")

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        return TritonLayerLearner(self.launch, self.processes, weights)

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return TritonMachineLearner(self.launch, self.processes, weights, rounds)

    def replayed(self, learn: Learn) -> Learn:
        if self.processes.size > 1:  # Not every process group's all-reduce can be captured.
            return learn
        replay = Replayer(self.launch)
        device_step = DeviceStep(self.launch)
        fixed: dict[Any, Tensor] = {}

        def learn_by_graph(data: Tensor, sweeps: int, step: Step, *labels: Tensor) -> None:
            if labels:  # Joining them to the batch makes new tensors at each step.
                return learn(data, sweeps, step, *labels)
            batch = fixed.setdefault(data.shape, data).copy_(data)
            device_step.write(step)
            return replay((data.shape, sweeps), partial(learn, batch, sweeps, device_step))

        return learn_by_graph
