"""Learners whose fused step launches kernels and nothing else, so that a whole step can be one graph.

Chains and gradients see the weights rounded to float16; the weights themselves stay in float32.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ...._processes import ProcessGroup
from ...._transfers import send
from ...._units import Weights
from ..interface import (
    Gradient,
    LayerLearner,
    Learner,
    MachineLearner,
    Negatives,
    Offsets,
    RuleState,
    Step,
    check_in_place,
    check_weights,
)
from . import learning
from .launching import INTERPRETED, Launcher, grid
from .layers import STATES, Columns, TritonLayer, check_states, make_layer, padded
from .machines import TritonMachine

_STRIP = {"ROWS": 2**12 if INTERPRETED else 128, "COLUMNS": 32}
# Damping sums along a whole row or column, so a program walks along one in tiles of these shapes.
_WHOLE_ROWS = {"ROWS": 16, "COLUMNS": 64}
_WHOLE_COLUMNS = {"ROWS": 64, "COLUMNS": 16}


class _Phase(NamedTuple):
    inputs: Tensor
    outputs: Tensor


class _Sums(NamedTuple):
    """The gradient of the weights and of each side's biases, and each side's mean over the data."""

    products: Tensor
    input_gradient: Tensor
    output_gradient: Tensor
    input_means: Tensor
    output_means: Tensor


class _Learner(Learner):
    def __init__(self, launch: Launcher, processes: ProcessGroup, weights: Weights, dtype: torch.dtype) -> None:
        self.launch = launch
        self.processes = processes
        self.weights = weights
        self.shape = outputs, inputs = weights.weight.shape
        self.rounded = torch.zeros(outputs, padded(inputs), dtype=dtype, device=launch.device)
        # The kernels sample with a bias itself if they can, so that a fused step needs no copy.
        self.bias = self._ready(weights.bias)
        self.input_bias = None if weights.input_bias is None else self._ready(weights.input_bias)
        if dtype != STATES:  # Such a learner may be given other tensors to follow, and must not write to these.
            self.bias = self.bias.clone()
            self.input_bias = None if self.input_bias is None else self.input_bias.clone()
        empty = self.bias.new_empty
        self.sums = _Sums(empty(self.shape), empty(inputs), empty(outputs), empty(inputs), self.bias.new_zeros(outputs))
        self.input_shifts = empty(1, inputs)
        self.output_shifts = empty(triton.cdiv(inputs, _WHOLE_COLUMNS["COLUMNS"]), outputs)
        self.refresh()

    def _ready(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.launch.device, torch.float32).contiguous()

    def refresh(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.weights = check_weights(weights)
        copies = (self.rounded[:, : self.shape[1]], self.bias, self.input_bias)
        for copy, source in zip(copies, self.weights, strict=True):
            if copy is not None and source is not None and copy.data_ptr() != source.data_ptr():
                copy.copy_(source.detach())

    def _compare(self, data: _Phase, model: _Phase) -> _Sums:
        outputs, inputs = self.shape
        sums = self.sums
        counts = (len(data.inputs), len(model.inputs))
        output_means = None if self.input_bias is None else sums.output_means
        for *tables, gradient, means in [
            (data.inputs, model.inputs, sums.input_gradient, sums.input_means),
            (data.outputs, model.outputs, sums.output_gradient, output_means),
        ]:
            arguments = (*tables, gradient, means, *counts, len(gradient))
            self.launch(learning.statistics, _strips(gradient), *arguments, **_STRIP)
        tiles = self.launch.tile(outputs, inputs) | ({"DEPTH": _STRIP["ROWS"]} if INTERPRETED else {})
        arguments = (*data, *model, sums.products, *counts, outputs, inputs)
        self.launch(learning.contrast, grid(outputs, inputs, tiles), *arguments, **tiles)
        self.processes.average(*sums)
        return sums

    def gradient(self, contrast: _Sums, weight_decay: float = 0.0) -> Gradient:
        weight = contrast.products.add(self._ready(self.weights.weight), alpha=weight_decay)
        input_bias = None if self.input_bias is None else contrast.input_gradient.clone()
        means = Offsets(contrast.input_means.clone(), contrast.output_means.clone())
        return Gradient(Weights(weight, contrast.output_gradient.clone(), input_bias), {}, means)

    def descend(self, contrast: _Sums, state: RuleState, step: Step | Tensor) -> None:
        check_in_place(self.weights, state, self.rounded.device)
        if isinstance(step, Step):
            step = send(torch.tensor(step, dtype=torch.float32, device="cpu"), self.launch.device)
        squares, offsets = state[:2]
        for offset, means in zip(offsets, (contrast.input_means, contrast.output_means), strict=True):
            self.launch(learning.move_offset, _strips(offset), offset, means, step, len(offset), _STRIP["COLUMNS"])
        outputs, inputs = self.shape
        centers = {"input_offset": offsets.inputs, "output_offset": offsets.outputs}
        common = {**centers, "weights": self.weights.weight, "step": step, "n_units": outputs, "n_inputs": inputs}
        self.launch(
            learning.find_direction,
            (triton.cdiv(outputs, _WHOLE_ROWS["ROWS"]),),
            products=contrast.products,
            input_gradient=contrast.input_gradient,
            output_gradient=contrast.output_gradient,
            anchor=state.anchor,
            squares=squares.weight,
            axes=state.inputs.axes,
            cuts=state.inputs.cuts,
            **common,
            **_WHOLE_ROWS,
        )
        self.launch(
            learning.update_weights,
            (len(self.output_shifts),),
            directions=contrast.products,
            axes=state.outputs.axes,
            cuts=state.outputs.cuts,
            input_scale=state.inputs.scale,
            output_scale=state.outputs.scale,
            rounded=self.rounded,
            input_shifts=self.input_shifts,
            output_shifts=self.output_shifts,
            **common,
            **_WHOLE_COLUMNS,
        )
        for bias, bias_squares, gradient, damping, shifts in [
            (self.bias, squares.bias, contrast.output_gradient, state.outputs, self.output_shifts),
            (self.input_bias, squares.input_bias, contrast.input_gradient, state.inputs, self.input_shifts),
        ]:
            if bias is not None:
                arguments = (bias, bias_squares, gradient, *damping, shifts, step, *shifts.shape)
                self.launch(learning.update_bias, (1,), *arguments, **_WHOLE_ROWS)


def _strips(vector: Tensor) -> tuple[int]:
    return (triton.cdiv(len(vector), _STRIP["COLUMNS"]),)


class TritonLayerLearner(_Learner, LayerLearner):
    layer: TritonLayer

    def __init__(self, launch: Launcher, processes: ProcessGroup, weights: Weights, columns: Columns | None) -> None:
        super().__init__(launch, processes, weights, STATES)
        self.layer = make_layer(launch, self.rounded, self.bias, self.shape[1], columns)

    def contrast(self, inputs: Tensor, targets: Tensor) -> _Sums:
        targets = check_states(targets, len(self.bias), len(inputs))
        predictions = self.layer.empty(len(inputs))
        self.layer.write(inputs, None, predictions)
        return self._compare(_Phase(inputs.contiguous(), targets), _Phase(inputs.contiguous(), predictions))


class TritonMachineLearner(_Learner, MachineLearner):
    machine: TritonMachine

    def __init__(
        self, launch: Launcher, processes: ProcessGroup, weights: Weights, columns: Columns | None, rounds: bool
    ) -> None:
        super().__init__(launch, processes, weights, STATES if rounds else torch.float32)
        assert self.input_bias is not None
        self.machine = TritonMachine(launch, self.rounded, self.bias, self.input_bias, columns)

    def advance(self, hidden: Tensor, sweeps: int) -> Negatives:
        hidden = check_states(hidden, len(self.bias))
        visible = self.machine.down.empty(len(hidden))
        probabilities = torch.empty_like(hidden)
        self.machine.down.write(hidden, visible)
        self.machine.sweep(visible, hidden, sweeps - 1)
        self.machine.up.write(visible, hidden, probabilities)
        return Negatives(visible, hidden, probabilities)

    def contrast(self, data: Tensor, negatives: Negatives) -> _Sums:
        probabilities = self.machine.up.empty(len(data))
        self.machine.up.write(data, None, probabilities)
        visible = check_states(negatives.visible, self.shape[1], len(negatives.probabilities))
        return self._compare(_Phase(data.contiguous(), probabilities), _Phase(visible, negatives.probabilities))
