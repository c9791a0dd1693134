"""The Triton back end."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...._transfers import send
from ...._units import BINARY, Units, Weights
from ..interface import Backend, Inference, Layer, LayerLearner, Machine, MachineLearner
from ..replay import Replayer
from . import Tuning, sampling
from .launching import Launcher, flat_tile, grid
from .layers import STATES, Columns, make_layer, padded
from .learners import TritonLayerLearner, TritonMachineLearner
from .machines import TritonMachine


class TritonBackend(Backend):
    is_fused = True
    dtype = torch.float32

    def __init__(self, device: torch.device, generator: torch.Generator | None, tuning: Tuning) -> None:
        self.device = device
        self.launch = Launcher(device, generator, tuning)
        self._known_columns: dict[Units, Columns] = {}

    def _ready(self, tensor: Tensor) -> Tensor:
        return self.cast(tensor).contiguous()

    def reseed(self, seed: int) -> None:
        self.launch.reseed(seed)

    def reseed_from(self, generator: torch.Generator | None) -> None:
        self.launch.generator = generator
        self.launch.reseed(None)

    def draw(self, probabilities: Tensor, rows: Tensor | None = None) -> Tensor:
        if rows is not None:
            rows = send(rows, probabilities.device).long().contiguous()
            in_place = probabilities.device == self.device and probabilities.dtype == self.dtype
            if not (in_place and probabilities.is_contiguous()):
                probabilities = probabilities[rows]
                rows = None
        shape = len(probabilities if rows is None else rows), probabilities.shape[1]
        states = torch.empty(shape[0], padded(shape[1]), dtype=STATES, device=self.device)
        tiles = flat_tile(shape[0])
        arguments = (self._ready(probabilities), rows, states, *self.launch.take_ticks(), *shape)
        self.launch(sampling.draw, grid(*shape, tiles), *arguments, **tiles)
        return states

    def draw_at(self, fields: Tensor, units: Units) -> Tensor:
        if _is_binary(units):
            return super().draw_at(fields, units)
        columns = self._columns(units, fields.shape[1])
        states = torch.zeros(len(fields), padded(columns.width), dtype=STATES, device=self.device)
        columns.choose(self._ready(fields), states)
        return states

    def states_of(self, activities: Tensor, units: Units) -> Tensor:
        return self.draw(activities) if _is_binary(units) else self.draw_at(self.cast(activities).log(), units)

    def to_tensor(self, states: Tensor, width: int) -> Tensor:
        return states[:, :width].to(self.dtype, memory_format=torch.contiguous_format)

    def replayer(self) -> Replayer | None:
        # Not every process group's all-reduce can be captured.
        return Replayer(self.device, self.launch) if self.processes.size == 1 else None

    def _columns(self, units: Units, width: int) -> Columns:
        if units not in self._known_columns:
            self._known_columns[units] = Columns(self.launch, units, width)
        return self._known_columns[units]

    def _columns_if_any(self, units: Units, width: int) -> Columns | None:
        return None if _is_binary(units) else self._columns(units, width)

    def _padded(self, weight: Tensor) -> Tensor:
        return pad(self.cast(weight), (0, padded(weight.shape[1]) - weight.shape[1])).contiguous()

    def _layer(self, weights: Weights, inputs: Units, outputs: Units) -> Layer:
        weight, bias, _ = weights
        columns = self._columns_if_any(outputs, len(bias))
        return make_layer(self.launch, self._padded(weight), self._ready(bias), weight.shape[1], columns)

    def _machine(self, weights: Weights, visible: Units) -> Machine:
        weight, bias, input_bias = weights
        assert input_bias is not None
        columns = self._columns_if_any(visible, len(input_bias))
        return TritonMachine(self.launch, self._padded(weight), self._ready(bias), self._ready(input_bias), columns)

    def _inference(self, weights: Weights, outputs: Units) -> Inference:
        raise ValueError("backend='triton' has no kernels that sample a directed layer's latents; use backend='auto'")

    def _layer_learner(self, weights: Weights, inputs: Units, outputs: Units) -> LayerLearner:
        columns = self._columns_if_any(outputs, len(weights.bias))
        return TritonLayerLearner(self.launch, self.processes, weights, columns)

    def _machine_learner(self, weights: Weights, visible: Units, rounds: bool) -> MachineLearner:
        columns = self._columns_if_any(visible, weights.weight.shape[1])
        return TritonMachineLearner(self.launch, self.processes, weights, columns, rounds)


def _is_binary(units: Units) -> bool:
    return isinstance(units, type(BINARY))
