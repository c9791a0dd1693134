"""The Numba back end's learners, which own the scratch arrays and call the kernels in order."""

import numpy as np
import torch
from torch import Tensor

from ...._processes import ProcessGroup
from ...._units import Weights
from ...simd.lanes import WIDTH
from ...simd.philox import PhiloxRNG
from ..interface import (
    Gradient,
    LayerLearner,
    Learner,
    MachineLearner,
    Negatives,
    Offsets,
    Step,
    check_in_place,
    check_weights,
)
from . import categorical, descent, gradients
from .categorical_layers import CategoricalLayer
from .gradients import STRIP_TILES, Batch
from .layers import NumbaLayer, NumbaMachine
from .layout import check_states, tile_count, zero_panels, zeros
from .packed import PackedWeights, as_array
from .rounded import LARGEST
from .sampling import NO_PROBABILITIES
from .sparse import Floats, Words

_MOST_EXACT_ROWS = 128  # The errors of so many rows fit the first cache as they are.
_NO_TARGETS = np.empty((0, 0), np.uint32)
_NO_PRODUCTS = np.empty((0, 0), np.float32)


class _Learner(Learner):
    def __init__(self, rng: PhiloxRNG, processes: ProcessGroup, packed: PackedWeights) -> None:
        self.rng = rng
        self.processes = processes
        self.packed = packed
        self.output_tiles, self.input_tiles = map(tile_count, packed.shape)
        self.data_rows = 1
        self.batch = self._empty_batch(1, 0)
        self.bound: tuple[Weights, Offsets] | None = None

    def refresh(self, weights: Weights | None = None) -> None:
        if weights is not None:
            self.packed.weights = check_weights(weights)
            self.bound = None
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
        self.rng.take(1)  # Runs of format 1 spent a tick here, and so resume with the random numbers that they had.
        gradients.compare(self.packed.up, targets, negatives, self.data_rows, is_predicted, self.batch)
        return self.batch

    def _averaged_gradient(self, batch: Batch, weight_decay: float) -> Tensor:
        """Return the gradient of the weights. It and the vectors of `batch` are averaged over the processes."""
        gradient = torch.empty(self.packed.shape, dtype=torch.float32, device="cpu")
        gradients.weight_gradient(batch, self.packed.read_weight(), float(weight_decay), gradient.numpy())
        if self.processes.size > 1:
            vectors = (batch.input_means, batch.output_means, batch.input_gradient, batch.output_gradient)
            self.processes.average(gradient, *map(torch.from_numpy, vectors))
        return gradient

    def gradient(self, contrast: Batch, weight_decay: float = 0.0) -> Gradient:
        def unpadded(vector: Floats, units: int) -> Tensor:
            return torch.from_numpy(vector[:units].copy())

        outputs, inputs = self.packed.shape
        weight = self._averaged_gradient(contrast, weight_decay)
        input_bias = None if self.packed.weights.input_bias is None else unpadded(contrast.input_gradient, inputs)
        means = Offsets(unpadded(contrast.input_means, inputs), unpadded(contrast.output_means, outputs))
        return Gradient(Weights(weight, unpadded(contrast.output_gradient, outputs), input_bias), {}, means)

    def descend(self, contrast: Batch, squares: Weights, offsets: Offsets, step: Step) -> None:
        if self.bound is None or self.bound[0] is not squares or self.bound[1] is not offsets:
            self._bind(squares, offsets)
        matrix = self.matrix
        if self.processes.size > 1:
            matrix = matrix._replace(products=self._averaged_gradient(contrast, 0.0).numpy())
        largest_weight = descent.descend(contrast, matrix, self.inputs, self.outputs, self.packed.rounded, step)
        self.packed.suit_to(largest_weight)

    def _bind(self, squares: Weights, offsets: Offsets) -> None:
        """Check the tensors that `descend` changes, and keep them as arrays for as long as it is given the same."""

        def side(
            bias: Tensor | None, squares: Tensor | None, offset: Tensor, padded_bias: Floats, parts: int
        ) -> descent.Side:
            center = zeros(tile_count(len(offset)) * WIDTH)
            return descent.Side(
                bias=center[:0] if bias is None else as_array(bias),
                squares=center[:0] if squares is None else as_array(squares),
                offset=as_array(offset),
                padded_bias=padded_bias,
                center=center,
                shifts=zeros(parts, len(center)),
            )

        weights = self.packed.weights
        check_in_place(weights, squares, offsets, torch.device("cpu"))
        strips_across = -(-self.input_tiles // STRIP_TILES)
        peaks = zeros(strips_across * self.output_tiles, WIDTH)
        self.matrix = descent.Matrix(self.packed.read_weight(), as_array(squares.weight), _NO_PRODUCTS, peaks)
        self.inputs = side(
            weights.input_bias, squares.input_bias, offsets.inputs, self.packed.input_bias, self.output_tiles
        )
        self.outputs = side(weights.bias, squares.bias, offsets.outputs, self.packed.bias, strips_across)
        self.bound = (squares, offsets)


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
        energies = self.machine.free_energy(self.batch.inputs, self.batch.predictions).tolist()
        value = sum(energies[: len(data)]) / len(data) - sum(energies[len(data) :]) / len(ends)
        contrast = self._compare(_NO_TARGETS, self.batch.predictions, is_predicted=True)
        return torch.from_numpy(np.array(value, np.float32)), ends, contrast
