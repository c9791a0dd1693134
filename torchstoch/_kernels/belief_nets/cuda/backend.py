"""The Triton back end."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._units import BINARY, Units
from ..interface import Backend, Inference, Layer, LayerLearner, Learn, LearnerState, Machine, MachineLearner, Step
from . import sampling
from .launching import Launcher, Replayer, grid, tiling
from .layers import STATES, TritonLayer, TritonMachine
from .learners import DeviceStep, TritonLayerLearner, TritonMachineLearner


class TritonBackend(Backend):
    dtype = torch.float32

    def __init__(self, device: torch.device, generator: torch.Generator | None) -> None:
        self.device = device
        self.launch = Launcher(device, generator)

    def _ready(self, *tensors: Tensor) -> list[Tensor]:
        return [self.cast(tensor).contiguous() for tensor in tensors]

    def reseed(self, seed: int) -> None:
        self.launch.reseed(seed)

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
        arguments = (*self._ready(probabilities), rows, states, *self.launch.take_tick(), *shape)
        self.launch(sampling.draw, grid(*shape, tiles), *arguments, **tiles)
        return states

    def repeat(self, states: Tensor, times: int) -> Tensor:
        return states.repeat_interleave(times, 0)

    def to_tensor(self, states: Tensor, units: int) -> Tensor:
        return states.to(self.dtype)

    def where(self, mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return chosen.where(mask > 0, otherwise)

    def layer(self, weight: Tensor, bias: Tensor, inputs: Units = BINARY, outputs: Units = BINARY) -> Layer:
        return TritonLayer(self.launch, *self._ready(weight, bias))  # type: ignore[arg-type]

    def machine(self, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, visible: Units = BINARY) -> Machine:
        return TritonMachine(self.launch, *self._ready(weight, hidden_bias, visible_bias))

    def inference(self, weight: Tensor, bias: Tensor, outputs: Units = BINARY) -> Inference:
        raise ValueError("backend='triton' has no kernels that sample a directed layer's causes; use backend='auto'")

    def layer_learner(self, state: LearnerState, inputs: Units = BINARY, outputs: Units = BINARY) -> LayerLearner:
        return TritonLayerLearner(self.launch, self.processes, state)

    def machine_learner(self, state: LearnerState, visible: Units = BINARY) -> MachineLearner:
        return TritonMachineLearner(self.launch, self.processes, state)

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
