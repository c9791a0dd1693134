"""Gradients in plain PyTorch. The step along them is that of an optimizer in `optim`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...._processes import ProcessGroup
from ...._units import BINARY, Weights
from ..interface import Gradient, LayerLearner, MachineLearner, Negatives, Offsets
from .layers import PlainLayer, PlainMachine


class _LayerContrast(NamedTuple):
    statistics: Tensor  # Of the inputs.
    errors: Tensor  # The predictions less the targets, over the number of rows.


class _MachineContrast(NamedTuple):
    data: Tensor
    probabilities: Tensor  # P(h | data).
    negatives: Negatives


def _weight_gradient(weight: Tensor, errors: Tensor, statistics: Tensor, weight_decay: float) -> Tensor:
    # `out` keeps a caller's autocast away.
    return torch.addmm(weight, errors.T, statistics, beta=weight_decay, out=weight.new_empty(weight.shape))


class PlainLayerLearner(LayerLearner):
    layer: PlainLayer

    def __init__(self, read_layer: Callable[[Weights], PlainLayer], weights: Weights, processes: ProcessGroup) -> None:
        self.read_layer = read_layer
        self.processes = processes
        self.refresh(weights)

    def refresh(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.weights = weights
        self.layer = self.read_layer(self.weights)

    def contrast(self, inputs: Tensor, targets: Tensor) -> _LayerContrast:
        errors = (self.layer.expected(inputs) - self.layer.outputs.statistic(targets)) / len(inputs)
        return _LayerContrast(self.layer.inputs.statistic(inputs), errors)

    def gradient(self, contrast: _LayerContrast, weight_decay: float = 0.0) -> Gradient:
        weight = _weight_gradient(self.layer.weight, contrast.errors, contrast.statistics, weight_decay)
        bias = contrast.errors.sum(0)
        input_mean = contrast.statistics.mean(0)
        self.processes.average(weight, bias, input_mean)
        return Gradient(Weights(weight, bias), {}, Offsets(input_mean, torch.zeros_like(bias)))


class PlainMachineLearner(MachineLearner):
    machine: PlainMachine

    def __init__(
        self, read_machine: Callable[[Weights], PlainMachine], weights: Weights, processes: ProcessGroup
    ) -> None:
        self.read_machine = read_machine
        self.processes = processes
        self.refresh(weights)

    def refresh(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.weights = weights
        self.machine = self.read_machine(self.weights)

    def _stirred_fields(self, hidden: Tensor) -> Tensor:
        """Return the visible fields after `Units.stir`."""
        machine = self.machine
        return machine.down.fields(machine.units.stir(hidden, machine.weights, machine.rng.generator))

    def advance(self, hidden: Tensor, sweeps: int) -> Negatives:
        machine = self.machine
        generator = machine.rng.generator
        for _ in range(sweeps):
            visible = machine.units.draw(self._stirred_fields(hidden), generator)
            probabilities = machine.up.expected(visible)
            hidden = BINARY.realize(probabilities, generator)
        return Negatives(visible, hidden, probabilities)

    def contrast(self, data: Tensor, negatives: Negatives) -> _MachineContrast:
        return _MachineContrast(data, self.machine.up.expected(data), negatives)

    def gradient(self, contrast: _MachineContrast, weight_decay: float = 0.0) -> Gradient:
        units = self.machine.units
        data, probabilities, negatives = contrast
        data_statistics = units.statistic(data)
        chain_statistics = units.statistic(negatives.visible)
        errors = torch.cat([probabilities / -len(data), negatives.probabilities / len(chain_statistics)])
        statistics = torch.cat([data_statistics, chain_statistics])
        means = Offsets(data_statistics.mean(0), probabilities.mean(0))
        weight = _weight_gradient(self.machine.up.weight, errors, statistics, weight_decay)
        hidden_bias = errors.sum(0)
        visible_bias = chain_statistics.mean(0) - means.inputs
        # Z does not depend on the units' own parameters, so their gradients need no chains.
        has_tensors = next(units.buffers(), None) is not None
        own = units.gradients(data, self.machine.down.fields(probabilities)) if has_tensors else {}
        self.processes.average(weight, hidden_bias, visible_bias, *means, *own.values())
        return Gradient(Weights(weight, hidden_bias, visible_bias), own, means)
