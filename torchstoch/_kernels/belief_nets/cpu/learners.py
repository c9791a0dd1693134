"""The Numba back end's learners, which own the scratch arrays and call the kernels in order."""

import numpy as np
import torch
from torch import Tensor

from ...._processes import ProcessGroup
from ...._units import Weights
from ...simd.lanes import WIDTH
from ...simd.rng import CounterRNG
from ..interface import (
    Gradient,
    LayerLearner,
    Learner,
    MachineLearner,
    Negatives,
    Offsets,
    RuleState,
    Step,
    check_weights,
)
from . import categorical, gradients
from .categorical_layers import CategoricalLayer
from .descent import CompiledRule, Sums
from .gradients import Batch
from .layers import NumbaLayer, NumbaMachine
from .layout import check_states, tile_count, zero_panels, zeros
from .packed import PackedWeights
from .rounded import LARGEST
from .sampling import NO_PROBABILITIES
from .sparse import Floats, Words

_MOST_EXACT_ROWS = 128  # The errors of so many rows fit the first cache as they are.
_NO_TARGETS = np.empty((0, 0), np.uint32)


class _Learner(Learner):
    def __init__(self, rng: CounterRNG, processes: ProcessGroup, packed: PackedWeights) -> None:
        self.rng = rng
        self.processes = processes
        self.packed = packed
        self.output_tiles, self.input_tiles = map(tile_count, packed.shape)
        self.data_rows = 1
        self.batch = self._empty_batch(1, 0)
        self.rule: CompiledRule | None = None

    def refresh(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.packed.weights = check_weights(weights)
        self.packed.refresh()

    def _empty_batch(self, data_rows: int, chains: int) -> Batch:
        rows = data_rows + chains
        # With one tile of inputs, each error is added too few times to pay for its rounding.
        rounds = self.packed.rounds and rows > _MOST_EXACT_ROWS and self.input_tiles > 1
        return Batch(
            inputs=np.empty((rows, self.input_tiles), np.uint32),
            predictions=zeros(self.output_tiles, rows * WIDTH),
            errors=zero_panels(self.output_tiles * WIDTH, rows, torch.int16 if rounds else torch.float32),
            scale=1 / ((LARGEST - 1) * min(data_rows, chains or data_rows)) if rounds else 1.0,  # 1 is for the carry.
            input_means=zeros(self.input_tiles * WIDTH),
            output_means=zeros(self.output_tiles * WIDTH),
            input_gradient=zeros(self.input_tiles * WIDTH),
            output_gradient=zeros(self.output_tiles * WIDTH),
        )

    def _gather(self, *inputs: Words) -> None:
        """Make the batch hold the rows of data, and any of chains."""
        rows = sum(map(len, inputs))
        data_rows = len(inputs[0])
        # Allocating at each step would cost a tenth of it.
        if len(self.batch.inputs) != rows or self.data_rows != data_rows:
            self.data_rows = data_rows
            self.batch = self._empty_batch(data_rows, rows - data_rows)
        np.concatenate(inputs, out=self.batch.inputs, casting="no")

    def _compare(self, targets: Words, negatives: Floats, is_predicted: bool = False) -> Batch:
        gradients.compare(self.packed.up, targets, negatives, self.data_rows, is_predicted, self.batch)
        return self.batch

    def _average_gradient(self, batch: Batch, weight_decay: float, gradient: Floats) -> None:
        """Write the gradient of the weights. It and the vectors of `batch` are averaged over the processes."""
        gradients.weight_gradient(batch, self.packed.read_weight(), float(weight_decay), gradient)
        if self.processes.size > 1:
            vectors = (batch.input_means, batch.output_means, batch.input_gradient, batch.output_gradient)
            self.processes.average(*map(torch.from_numpy, (gradient, *vectors)))

    def gradient(self, contrast: Batch, weight_decay: float = 0.0) -> Gradient:
        def unpadded(vector: Floats, units: int) -> Tensor:
            return torch.from_numpy(vector[:units].copy())

        outputs, inputs = self.packed.shape
        weight = torch.empty(self.packed.shape, dtype=torch.float32, device="cpu")
        self._average_gradient(contrast, weight_decay, weight.numpy())
        input_bias = None if self.packed.weights.input_bias is None else unpadded(contrast.input_gradient, inputs)
        means = Offsets(unpadded(contrast.input_means, inputs), unpadded(contrast.output_means, outputs))
        return Gradient(Weights(weight, unpadded(contrast.output_gradient, outputs), input_bias), {}, means)

    def descend(self, contrast: Batch, state: RuleState, step: Step) -> None:
        if self.rule is None or self.rule.state is not state or self.rule.weights is not self.packed.weights:
            self.rule = CompiledRule(self.packed.weights, state)
            self.products = zeros(*self.packed.shape)
        self._average_gradient(contrast, 0.0, self.products)
        vectors = (contrast.input_gradient, contrast.output_gradient, contrast.input_means, contrast.output_means)
        self.packed.refresh(self.rule.step(Sums(self.products, *vectors), step, self.packed.rounded))


class NumbaLayerLearner(_Learner, LayerLearner):
    layer: NumbaLayer

    def __init__(self, processes: ProcessGroup, layer: NumbaLayer) -> None:
        super().__init__(layer.rng, processes, layer.packed)
        self.layer = layer

    def contrast(self, inputs: Words, targets: Words) -> Batch:
        targets = check_states(targets, self.output_tiles, len(inputs))
        self._gather(inputs)
        if isinstance(self.layer, CategoricalLayer):
            categorical.predict(self.packed.up, self.layer.columns, self.batch.inputs, self.batch.predictions)
        return self._compare(targets, NO_PROBABILITIES, is_predicted=isinstance(self.layer, CategoricalLayer))


class NumbaMachineLearner(_Learner, MachineLearner):
    machine: NumbaMachine

    def __init__(self, processes: ProcessGroup, machine: NumbaMachine) -> None:
        super().__init__(machine.rng, processes, machine.packed)
        self.machine = machine
        self.probabilities = NO_PROBABILITIES

    def advance(self, hidden: Words, sweeps: int) -> Negatives:
        hidden = check_states(hidden, self.output_tiles)
        if self.probabilities.shape[1] != len(hidden) * WIDTH:
            self.probabilities = zeros(self.output_tiles, len(hidden) * WIDTH)
        return Negatives(self.machine.sweep_from_hidden(hidden, sweeps, self.probabilities), hidden, self.probabilities)

    def contrast(self, data: Words, negatives: Negatives) -> Batch:
        if negatives.probabilities.shape != (self.output_tiles, len(negatives.visible) * WIDTH):
            raise ValueError("the negative samples are not from this learner's last sweep")
        self._gather(data, negatives.visible)
        return self._compare(_NO_TARGETS, negatives.probabilities)

    def divergence(self, data: Words, starts: Words, sweeps: int) -> tuple[Tensor, Words, Batch]:
        """The free energies and the gradient share one upward pass."""
        ends = self.machine.gibbs(starts, sweeps)
        self._gather(data, ends)
        energies = self.machine.free_energy(self.batch.inputs, probabilities=self.batch.predictions).tolist()
        value = sum(energies[: len(data)]) / len(data) - sum(energies[len(data) :]) / len(ends)
        contrast = self._compare(_NO_TARGETS, self.batch.predictions, is_predicted=True)
        return torch.from_numpy(np.array(value, np.float32)), ends, contrast
