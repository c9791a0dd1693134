"""The plain back end with compiled training. Both draw the same random numbers."""

from functools import partial

import torch
from torch import Tensor

from ...._units import Units, Weights
from ...._units.gaussian import GaussianUnits, draw_flips
from ..graphs.learners import DeviceStep, GraphLayerLearner, GraphMachineLearner
from ..interface import LayerLearner, MachineLearner, Offsets, Step, check_in_place, check_weights
from ..plain.backend import PlainBackend
from ..plain.layers import PlainLayer, PlainMachine
from . import kernels


def _descend_weight(weights: Weights, slopes: Weights, squares: Weights, offsets: Offsets, step: DeviceStep) -> Tensor:
    check_in_place(weights, squares, offsets, torch.device("cpu"))
    input_slope = torch.zeros_like(offsets.inputs) if slopes.input_bias is None else slopes.input_bias
    left = torch.stack([slopes.bias, offsets.outputs])
    right = torch.stack([offsets.inputs, input_slope])
    tensors = (weights.weight.detach(), squares.weight, slopes.weight, left, right)
    kernels.descend(*(each.numpy() for each in tensors), Step(*map(float, step)))
    return slopes.weight


class _LayerLearner(GraphLayerLearner):
    descend_weight = staticmethod(_descend_weight)


class _MachineLearner(GraphMachineLearner):
    descend_weight = staticmethod(_descend_weight)

    def _stirred_fields(self, hidden: Tensor) -> Tensor:
        machine = self.machine
        fields = machine.down.fields(hidden)
        if type(machine.units) is GaussianUnits:
            weight, bias, _ = check_weights(machine.weights)
            picks, noise = draw_flips(hidden, machine.rng.generator)
            tensors = (weight, bias, picks[..., 0], noise[..., 0], hidden.clone(), fields)
            kernels.stir(*(each.contiguous().numpy() for each in tensors))
        return fields


class RealBackend(PlainBackend):
    is_fused = True
    fuses_units = True

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        read_layer = partial(PlainLayer, self.rng, self.cast, inputs=inputs, outputs=outputs)
        return _LayerLearner(read_layer, weights, self.processes)

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return _MachineLearner(partial(PlainMachine, self.rng, self.cast, visible=visible), weights, self.processes)
