"""The plain back end with compiled training. Both draw the same random numbers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...._units import Units, Weights
from ...._units.gaussian import GaussianUnits, draw_flips
from ..cpu.descent import CompiledRule, Sums
from ..cpu.packed import as_array
from ..graphs.learners import GraphLayerLearner, GraphMachineLearner
from ..interface import Gradient, LayerLearner, MachineLearner, RuleState, check_weights
from ..plain.backend import PlainBackend
from ..plain.layers import PlainLayer, PlainMachine
from . import kernels


class _CompiledDescent:
    weights: Weights
    rule: CompiledRule | None = None

    def _descend(self, gradient: Gradient, state: RuleState, step: Any) -> None:
        if self.rule is None or self.rule.state is not state or self.rule.weights is not self.weights:
            self.rule = CompiledRule(self.weights, state)
        weight, bias, input_bias = gradient.weights
        input_bias = torch.zeros_like(gradient.means.inputs) if input_bias is None else input_bias
        self.rule.step(Sums(*map(as_array, (weight, input_bias, bias, *gradient.means))), step)


class _LayerLearner(_CompiledDescent, GraphLayerLearner):
    pass


class _MachineLearner(_CompiledDescent, GraphMachineLearner):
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
