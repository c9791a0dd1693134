"""Layers, whose weights have padded rows."""

from itertools import accumulate
from typing import Any

import torch
import triton
from torch import Tensor

from ...._transfers import send
from ...._units import Units
from ..interface import Layer
from . import categorical, sampling, tiles
from .launching import Launcher, flat_tile, grid

STATES = torch.float16
_NARROWEST_TILE = 32
# The kernels that sum logarithms hold the most for each unit, and spill their registers beyond these limits.
_WIDEST_SUMMING_TILE = 64
_LARGEST_FOUR_WARP_SUM = 2048


def padded(width: int) -> int:
    """Return the entries in a row of a table of so many units."""
    return triton.cdiv(width, tiles.ALIGNMENT.value) * tiles.ALIGNMENT.value


def check_states(states: Tensor, width: int, rows: int | None = None) -> Tensor:
    """Return `states` as the kernels need them, and refuse any that they would read past the end of."""
    if states.dtype != STATES or states.shape != (len(states) if rows is None else rows, padded(width)):
        raise ValueError(
            f"states of shape {tuple(states.shape)} do not fit a layer of {width} units; "
            "the model's layers must match each other in size"
        )
    return states.contiguous()


class Columns:
    """The categorical columns of a layer."""

    def __init__(self, launch: Launcher, units: Units, width: int) -> None:
        self.launch = launch
        self.units = units
        self.sizes = [size or 0 for size in units.categories(units.columns(width))]
        self.width = sum(self.sizes)
        starts = torch.tensor([0, *accumulate(self.sizes)], dtype=torch.int32, device="cpu")
        self.starts = send(starts, launch.device)

    def choose(self, fields: Tensor, states: Tensor | None, probabilities: Tensor | None = None) -> None:
        """Write draws at these contiguous `fields`, and their probabilities, into tables whose padding is 0."""
        rows, width = fields.shape
        if width != self.width:
            raise ValueError(f"the layer has {width} units, but its columns have {self.width} categories in all")
        tile = flat_tile(rows)
        tensors = (fields, self.starts, states, probabilities, *self.launch.take_ticks())
        sizes = (rows, len(self.sizes), width, max(self.sizes))
        self.launch(categorical.choose, grid(rows, len(self.sizes), tile), *tensors, *sizes, **tile)


class TritonLayer(Layer):
    """Binary outputs. With `downward`, the layer that the transpose of `weight` makes."""

    def __init__(self, launch: Launcher, weight: Tensor, bias: Tensor, inputs: int, downward: bool = False) -> None:
        self.launch = launch
        self.weight = weight
        self.bias = bias
        self.inputs = inputs
        self.downward = downward

    def empty(self, rows: int) -> Tensor:
        """Return a table for `write` to fill."""
        return self.bias.new_empty(rows, padded(len(self.bias)), dtype=STATES)

    def zero_sums(self, rows: int) -> Tensor:
        """Return a table with a row for each tile across the layer, and a column for each of so many rows."""
        return self.bias.new_zeros(triton.cdiv(len(self.bias), _NARROWEST_TILE), rows, dtype=torch.float64)

    def run(self, kernel: Any, inputs: Tensor, *arguments: Any) -> None:
        """Launch a kernel whose arguments begin with the product's tensors and end with its sizes."""
        rows = len(inputs)
        units = len(self.bias)
        tile = self.launch.tile(rows, units)
        if kernel is sampling.anneal or kernel is sampling.score:
            tile["COLUMNS"] = min(tile["COLUMNS"], _WIDEST_SUMMING_TILE)
            if tile["ROWS"] * tile["COLUMNS"] > _LARGEST_FOUR_WARP_SUM:
                tile["num_warps"] = 8
        product = (check_states(inputs, self.inputs), self.weight, self.bias)
        sizes = (rows, self.inputs, units)
        self.launch(kernel, grid(rows, units, tile), *product, *arguments, *sizes, DOWNWARD=self.downward, **tile)

    def write(self, inputs: Tensor, states: Tensor | None, probabilities: Tensor | None = None) -> None:
        self.run(sampling.sample, inputs, states, probabilities, *self.launch.take_ticks())

    def sample(self, inputs: Tensor) -> Tensor:
        self.write(inputs, states := self.empty(len(inputs)))
        return states

    def log_prob(self, inputs: Tensor, outputs: Tensor, alike: int = 1) -> Tensor:
        sums = self.zero_sums(len(inputs))
        self.run(sampling.score, inputs, check_states(outputs, len(self.bias), len(inputs)), sums)
        return sums.sum(0)

    def log_normalizer(self, inputs: Tensor) -> Tensor:
        """Return the sum of the outputs' log-normalizers, which is −log p(no output is on | inputs)."""
        return -self.log_prob(inputs, self.empty(len(inputs)).zero_())

    def dot(self, outputs: Tensor, by_unit: Tensor) -> Tensor:
        """Return for each row the sum of `by_unit` over the outputs that are on, in float64."""
        return (outputs[:, : len(self.bias)] * by_unit).sum(1, dtype=torch.float64)

    def anneal(self, inputs: Tensor, states: Tensor, base: Tensor, betas: Tensor, sums: Tensor) -> None:
        """Do as the kernel `sampling.anneal` does."""
        self.run(sampling.anneal, inputs, states, base, betas, sums, *self.launch.take_ticks())


class CategoricalLayer(TritonLayer):
    def __init__(
        self, launch: Launcher, weight: Tensor, bias: Tensor, inputs: int, columns: Columns, downward: bool
    ) -> None:
        super().__init__(launch, weight, bias, inputs, downward)
        self.columns = columns

    def empty(self, rows: int) -> Tensor:
        return super().empty(rows).zero_()

    def fields(self, inputs: Tensor) -> Tensor:
        self.run(sampling.write_fields, inputs, fields := self.bias.new_empty(len(inputs), len(self.bias)))
        return fields

    def write(self, inputs: Tensor, states: Tensor | None, probabilities: Tensor | None = None) -> None:
        self.columns.choose(self.fields(inputs), states, probabilities)

    def log_prob(self, inputs: Tensor, outputs: Tensor, alike: int = 1) -> Tensor:
        activities = check_states(outputs, len(self.bias), len(inputs))[:, : len(self.bias)].float()
        return self.columns.units.log_prob(self.fields(inputs), activities).sum(1, dtype=torch.float64)

    def log_normalizer(self, inputs: Tensor) -> Tensor:
        return self.columns.units.log_normalizer(self.fields(inputs)).sum(1, dtype=torch.float64)

    def anneal(self, inputs: Tensor, states: Tensor, base: Tensor, betas: Tensor, sums: Tensor) -> None:
        start = base[:, : len(self.bias)]
        _, beta, after = betas
        self.columns.choose(start.lerp(self.fields(inputs), beta).contiguous(), states)
        sums[0].add_((after - beta) * self.dot(states, self.bias - start))


def make_layer(
    launch: Launcher, weight: Tensor, bias: Tensor, inputs: int, columns: Columns | None, downward: bool = False
) -> TritonLayer:
    """Return a layer whose outputs are these categorical `columns`, or with None are binary."""
    if columns is None:
        return TritonLayer(launch, weight, bias, inputs, downward)
    return CategoricalLayer(launch, weight, bias, inputs, columns, downward)
