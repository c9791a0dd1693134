"""The Numba back end, whose states are rows of bits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._seeds import derive_seed
from ...._units import BINARY, Units, Weights
from ...simd.rng import CounterRNG
from ..interface import Backend, Inference, LayerLearner, MachineLearner
from ..plain.inference import ConvertedInference, PlainInference
from . import categorical, sampling
from .categorical import Columns
from .categorical_layers import CategoricalLayer, CategoricalMachine
from .inference import NumbaInference
from .layers import NumbaLayer, NumbaMachine
from .layout import tile_count, to_bits
from .learners import NumbaLayerLearner, NumbaMachineLearner
from .packed import PackedWeights, as_array
from .sparse import Floats, Words


class NumbaBackend(Backend):
    is_fused = True
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, generator: torch.Generator | None) -> None:
        self.rng = CounterRNG(generator)
        self._known_columns: dict[Units, Columns] = {}

    def reseed(self, seed: int) -> None:
        self.rng.reseed(seed)

    def reseed_from(self, generator: torch.Generator | None) -> None:
        self.rng.generator = generator
        self.rng.reseed(None)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Words:
        is_ready = probabilities.dtype == self.dtype and probabilities.is_cpu and probabilities.is_contiguous()
        if rows is not None and not is_ready:
            probabilities = probabilities[rows]
            rows = None
        table = as_array(probabilities)
        picks = np.arange(len(table)) if rows is None else np.ascontiguousarray(rows.numpy(), np.int64)
        if rows is not None and picks.view(np.uint64).max(initial=0) >= len(table):  # A negative one is huge.
            raise IndexError(f"rows must lie between 0 and {len(table) - 1}")
        return self._draw(table, picks)[0]

    def _draw(self, table: Floats, picks: NDArray[np.int64]) -> tuple[Words, Words]:
        states = np.empty((len(picks), tile_count(table.shape[1])), np.uint32)
        faults = np.empty(len(picks), np.uint32)
        sampling.draw(table, picks, states, faults, self.rng.take(1))
        return states, faults

    def read_if_sound(self, batch: Any, width: int, units: Units) -> Words | None:
        is_plain = type(batch) is Tensor and batch.is_cpu and batch.layout == torch.strided and not batch.is_nested
        if not (is_plain and type(units) is type(BINARY) and (batch.dtype, batch.shape[1:]) == (self.dtype, (width,))):
            return None
        states, faults = self._draw(as_array(batch), np.arange(len(batch)))
        return states if len(states) and not np.count_nonzero(faults) else None

    def to_tensor(self, states: Words, width: int) -> Tensor:
        return torch.from_numpy(to_bits(states, width)).float()

    def repeat(self, states: Words, times: int) -> Words:
        return states.repeat(times, 0)

    def take(self, states: Words, rows: Tensor) -> Words:
        return states[rows.numpy()]

    def put(self, states: Words, rows: Tensor, new: Words) -> None:
        states[rows.numpy()] = new

    def join(self, pieces: list[Words]) -> Words:
        return np.concatenate(pieces)

    def where(self, mask: Words, chosen: Words, otherwise: Words) -> Words:
        return mask & chosen | ~mask & otherwise

    def _generator(self) -> torch.Generator:
        """Return a generator for what has no kernel, which follows from this back end's RNG."""
        return torch.Generator().manual_seed(derive_seed(*self.rng.take(1)))

    def draw_at(self, fields: Tensor, units: Units) -> Words:
        return self.states_of(units.expected_statistic(self.cast(fields)), units)

    def states_of(self, activities: Tensor, units: Units) -> Words:
        return self.draw(activities if _is_binary(units) else units.realize(self.cast(activities), self._generator()))

    def read(self, table: Tensor, rows: Tensor, units: Units) -> Words:
        if _is_binary(units):
            return self.draw(table, rows)  # A spin of −1, read as a probability, is never on.
        columns = self._columns(units, table.shape[1])
        if len(columns.off_fields) != table.shape[1]:
            raise ValueError(f"the table has {table.shape[1]} columns, but the units have {len(columns.off_fields)}")
        states = np.zeros((len(rows), tile_count(int(columns.starts[-1]))), np.uint32)
        categorical.encode(as_array(table.index_select(0, rows)), columns, states, self.rng.take(1))
        return states

    def _columns(self, units: Units, count: int) -> Columns:
        if units not in self._known_columns:
            self._known_columns[units] = categorical.columns_of(units.categories(count))
        return self._known_columns[units]

    def _layer(self, weights: Weights, inputs: Units, outputs: Units, rounds: bool = False) -> NumbaLayer:
        packed = PackedWeights(weights, rounds)
        if _is_binary(outputs):
            return NumbaLayer(self.rng, packed)
        return CategoricalLayer(self.rng, packed, self._columns(outputs, outputs.columns(packed.shape[0])))

    def _machine(self, weights: Weights, visible: Units, rounds: bool = False) -> NumbaMachine:
        packed = PackedWeights(weights, rounds)
        if _is_binary(visible):
            return NumbaMachine(self.rng, packed)
        return CategoricalMachine(self.rng, packed, self._columns(visible, visible.columns(packed.shape[1])))

    def _inference(self, weights: Weights, outputs: Units) -> Inference:
        weight = self.cast(weights.weight)
        if _is_binary(outputs):
            return NumbaInference(self.rng, weight, weights.bias)
        return ConvertedInference(self, PlainInference(weight, self.cast(weights.bias), outputs, self._generator()))

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        return NumbaLayerLearner(self.processes, self._layer(weights, inputs, outputs, rounds=True))

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        return NumbaMachineLearner(self.processes, self._machine(weights, visible, rounds))


def _is_binary(units: Units) -> bool:
    return isinstance(units, type(BINARY))
