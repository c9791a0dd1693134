"""The Numba back end's learners: they own the padded arrays and call the kernels in order."""

import numpy as np
import torch
from torch import Tensor

from ...._processes import ProcessGroup
from ...simd.lanes import WIDTH
from ...simd.philox import Stream
from ..interface import LayerLearner, Learner, LearnerState, MachineLearner, Step
from . import learning, sampling
from .layout import from_panels, tile_count, to_panels, to_vector, zero_panels, zeros
from .rounded import quantum_for
from .sampling import NO_PROBABILITIES
from .sparse import NEVER_ON, Floats, Words


class _Learner(Learner):
    def __init__(self, stream: Stream, processes: ProcessGroup, state: LearnerState) -> None:
        self.stream = stream
        self.processes = processes
        self.shapes = {name: value.shape for name, value in state.items()}
        self.arrays = {
            name: to_panels(value) if value.ndim == 2 else to_vector(value, NEVER_ON * name.endswith("bias"))
            for name, value in state.items()
        }
        self.output_tiles, self.input_tiles = map(tile_count, self.shapes["weight"])
        self.error_sums = zeros(self.output_tiles * WIDTH)
        self.input_gap = zeros(self.input_tiles * WIDTH)
        self.output_shifts = zeros(self.input_tiles, self.output_tiles * WIDTH)
        self.input_shifts = zeros(self.output_tiles, self.input_tiles * WIDTH)
        self.products = zeros(self.output_tiles * (processes.size > 1), self.arrays["weight"].shape[1])
        self.phase_rows = (0, 0)
        self._round_weights(quantum_for(float(self.read("weight").abs().max())))

    def read(self, name: str) -> Tensor:
        array = self.arrays[name]
        shape = self.shapes[name]
        return from_panels(array, *shape) if len(shape) == 2 else torch.from_numpy(array[: shape[0]])

    def sample(self, inputs: Words) -> Words:
        return self._up(inputs, NO_PROBABILITIES)

    def _round_weights(self, quantum: float) -> None:
        whole = (self.read("weight") / quantum).round()
        self.quantum = quantum
        self.rounded = to_panels(whole, torch.int16)
        self.mirror = to_panels(whole.T, torch.int16) if "input_bias" in self.arrays else self.rounded[:0]

    def _reserve(self, data_rows: int, chains: int) -> None:
        """Size the scratch arrays for a batch; allocating them at each step would cost a tenth of it."""
        if self.phase_rows != (data_rows, chains):
            self.phase_rows = (data_rows, chains)
            self.positive, self.negative = (zeros(self.output_tiles, rows * WIDTH) for rows in self.phase_rows)
            self.errors = zero_panels(self.output_tiles * WIDTH, data_rows + chains)

    def _up(self, inputs: Words, probabilities: Floats) -> Words:
        outputs = np.empty((len(inputs), self.output_tiles), np.uint32)
        up = (self.rounded, self.arrays["bias"])
        sampling.alternate(*up, *up, self.quantum, inputs, outputs, probabilities, 1, *self.stream.take(1))
        return outputs

    def _ascend_layer(self, inputs: Words, data_rows: int, step: Step) -> None:
        """Update the weights and the outputs' biases from `self.errors`."""
        arrays = self.arrays
        learning.input_statistics(inputs, data_rows, arrays["input_offset"], step.offset_share, self.input_gap)
        if self.processes.size > 1:
            learning.sum_products(inputs, self.errors, self.products)
            shared = (self.products, self.error_sums, self.input_gap, arrays["input_offset"])
            self.processes.average(*map(torch.from_numpy, shared))
        largest_weight = learning.update_weights(
            *(inputs, self.errors, self.products, self.error_sums, arrays["input_offset"], arrays["output_offset"]),
            *(arrays["weight"], arrays["weight_square"], self.rounded, self.mirror),
            *(self.output_shifts, self.input_shifts),
            *(self.quantum, step.rate, step.square_share, step.weight_decay, step.epsilon),
        )
        self._ascend_bias("bias", self.error_sums, self.output_shifts, step)
        if (quantum := quantum_for(largest_weight)) != self.quantum:
            self._round_weights(quantum)

    def _ascend_bias(self, name: str, gradient: Floats, shifts: Floats, step: Step) -> None:
        bias = self.arrays[name]
        squares = self.arrays[f"{name}_square"]
        learning.update_bias(bias, squares, gradient, shifts, step.rate, step.square_share, step.epsilon)


class NumbaLayerLearner(_Learner, LayerLearner):
    def learn(self, inputs: Words, targets: Words, step: Step) -> None:
        self._reserve(len(inputs), 0)
        self._up(inputs, self.positive)
        learning.prediction_errors(targets, self.positive, self.errors, self.error_sums)
        self._ascend_layer(inputs, len(inputs), step)


class NumbaMachineLearner(_Learner, MachineLearner):
    def sample_inputs(self, hidden: Words) -> Words:
        inputs = np.empty((len(hidden), self.input_tiles), np.uint32)
        down = (self.mirror, self.arrays["input_bias"])
        sampling.alternate(*down, *down, self.quantum, hidden, inputs, NO_PROBABILITIES, 1, *self.stream.take(1))
        return inputs

    def learn(self, data: Words, hidden: Words, sweeps: int, step: Step) -> tuple[Words, Words]:
        self._reserve(len(data), len(hidden))
        inputs = np.empty((len(data) + len(hidden), self.input_tiles), np.uint32)
        inputs[: len(data)] = data
        visible = inputs[len(data) :]
        hidden = hidden.copy()
        sampling.alternate(
            *(self.mirror, self.arrays["input_bias"], self.rounded, self.arrays["bias"], self.quantum),
            *(hidden, visible, self.negative, 2 * sweeps, *self.stream.take(2 * sweeps)),
        )
        self._up(data, self.positive)
        offset = self.arrays["output_offset"]
        share = step.offset_share
        if self.processes.size > 1:  # Errors can be averaged only if all are centered on the same offsets.
            self.processes.average(mean := torch.from_numpy(self.positive).view(-1, len(data), WIDTH).mean(1).flatten())
            torch.from_numpy(offset).lerp_(mean, share)
            share = 0.0
        learning.contrast_errors(self.positive, self.negative, offset, share, self.errors, self.error_sums)
        self._ascend_layer(inputs, len(data), step)
        self._ascend_bias("input_bias", self.input_gap, self.input_shifts, step)
        return visible, hidden
