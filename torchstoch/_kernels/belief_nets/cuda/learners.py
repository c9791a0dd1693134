"""Learners that launch kernels and nothing else, so that a whole step can be one graph.

Chains and gradients see the weights rounded to float16; the weights themselves stay in float32.
"""

import torch
import triton
from torch import Tensor

from ...._processes import ProcessGroup
from ..interface import LayerLearner, Learner, LearnerState, MachineLearner, Step
from . import learning
from .launching import INTERPRETED, Launcher, grid, tiling
from .layers import STATES, TritonLayer

_STRIP = {"ROWS": 2**12 if INTERPRETED else 128, "COLUMNS": 32}
_PATCH = {"ROWS": 32, "COLUMNS": 64}


class DeviceStep:
    """A `Step` in device memory."""

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch
        self.numbers = torch.empty(len(Step._fields), dtype=torch.float32, device=launch.device)

    def write(self, step: "Step | DeviceStep") -> Tensor:
        """The numbers of `step`, which stay where they are if they are on the device already."""
        if isinstance(step, DeviceStep):
            return step.numbers
        self.launch(learning.write_step, (1,), self.numbers, *map(float, step))
        return self.numbers


class _Learner(Learner):
    def __init__(self, launch: Launcher, processes: ProcessGroup, state: LearnerState) -> None:
        self.launch = launch
        self.processes = processes
        self.step = DeviceStep(launch)
        self.state = {
            name: value.detach().to(launch.device, torch.float32).clone(memory_format=torch.contiguous_format)
            for name, value in state.items()
        }
        weight = self.state["weight"]
        self.units, self.inputs = weight.shape
        self.up = TritonLayer(launch, weight.to(STATES), self.state["bias"])
        self.products = torch.empty_like(weight)
        self.input_gap = weight.new_empty(self.inputs)
        self.output_gap = weight.new_empty(self.units)
        down, across = grid(self.units, self.inputs, _PATCH)
        self.input_shifts = weight.new_empty(down, self.inputs)
        self.output_shifts = weight.new_empty(across, self.units)

    def sample(self, inputs: Tensor) -> Tensor:
        return self.up.sample(inputs)

    def read(self, name: str) -> Tensor:
        return self.state[name]

    def _ascend_layer(self, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor], step: Tensor) -> None:
        """Update the weights and the outputs' biases from the inputs and outputs of two phases."""
        state = self.state
        counts = (len(first[0]), len(second[0]))
        shape = (self.units, self.inputs)
        gaps = (self.input_gap, self.output_gap)
        offsets = (state["input_offset"], state["output_offset"])
        for *tables, gap in zip(first, second, offsets, gaps, strict=True):
            self.launch(learning.statistics, _strips(gap), *tables, gap, step, *counts, len(gap), **_STRIP)
        tiles = tiling(*shape) | ({"DEPTH": _STRIP["ROWS"]} if INTERPRETED else {})
        self.launch(learning.contrast, grid(*shape, tiles), *first, *second, self.products, *counts, *shape, **tiles)
        self.processes.average(self.products, *gaps, *offsets)
        self.launch(
            learning.update_weights,
            grid(*shape, _PATCH),
            *(self.products, *gaps, *offsets, state["weight"], state["weight_square"], self.up.weight),
            *(self.input_shifts, self.output_shifts, step, *shape),
            **_PATCH,
        )
        self._ascend_bias("bias", self.output_gap, self.output_shifts, step)

    def _ascend_bias(self, name: str, gap: Tensor, shifts: Tensor, step: Tensor) -> None:
        tensors = (self.state[name], self.state[f"{name}_square"], gap, shifts, step)
        self.launch(learning.update_bias, _strips(gap), *tensors, *shifts.shape, **_STRIP)


def _strips(vector: Tensor) -> tuple[int]:
    return (triton.cdiv(len(vector), _STRIP["COLUMNS"]),)


class TritonLayerLearner(_Learner, LayerLearner):
    def learn(self, inputs: Tensor, targets: Tensor, step: Step) -> None:
        self.up.write(inputs, None, predictions := torch.empty_like(targets))
        self._ascend_layer((inputs, targets), (inputs, predictions), self.step.write(step))


class TritonMachineLearner(_Learner, MachineLearner):
    def __init__(self, launch: Launcher, processes: ProcessGroup, state: LearnerState) -> None:
        super().__init__(launch, processes, state)
        self.down = TritonLayer(launch, self.up.weight, self.state["input_bias"], downward=True)

    def sample_inputs(self, hidden: Tensor) -> Tensor:
        return self.down.sample(hidden)

    def learn(self, data: Tensor, hidden: Tensor, sweeps: int, step: Step) -> tuple[Tensor, Tensor]:
        visible = self.down.empty(len(hidden))
        positive = self.up.empty(len(data))
        negative = torch.empty_like(hidden)
        for sweep in range(1, sweeps + 1):
            self.down.write(hidden, visible)
            self.up.write(visible, hidden, negative if sweep == sweeps else None)
        self.up.write(data, None, positive)
        numbers = self.step.write(step)
        self._ascend_layer((data, positive), (visible, negative), numbers)
        self._ascend_bias("input_bias", self.input_gap, self.input_shifts, numbers)
        return visible, hidden
