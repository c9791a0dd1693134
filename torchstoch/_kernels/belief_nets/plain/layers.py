"""Layers and machines in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ...._transfers import send
from ...._units import BINARY, Units, Weights, softplus
from ..interface import Layer, Machine, row_sums, widest_float

Cast = Callable[[Tensor], Tensor]


@dataclass
class PlainRNG:
    """Holds the generator that a back end shares with all that it has made, so that reseeding reaches them."""

    generator: torch.Generator | None


class PlainLayer(Layer):
    def __init__(self, rng: PlainRNG, cast: Cast, weights: Weights, inputs: Units, outputs: Units) -> None:
        self.rng = rng
        self.weight = cast(weights.weight)
        self.bias = cast(weights.bias)
        self.inputs = inputs.frozen(cast)
        self.outputs = outputs.frozen(cast)

    def fields(self, inputs: Tensor) -> Tensor:
        # `out` keeps a caller's autocast away; half-precision fields would bias the draws.
        fields = inputs.new_empty(len(inputs), len(self.bias))
        return torch.addmm(self.bias, self.inputs.statistic(inputs), self.weight.T, out=fields)

    def expected(self, inputs: Tensor) -> Tensor:
        """Return the mean statistic of the outputs, which for binary ones is their probability."""
        return self.outputs.expected_statistic(self.fields(inputs))

    def sample(self, inputs: Tensor) -> Tensor:
        return self.outputs.draw(self.fields(inputs), self.rng.generator)

    def log_prob(self, inputs: Tensor, outputs: Tensor, alike: int = 1) -> Tensor:
        return row_sums(self.outputs.log_prob(self.fields(inputs), outputs))


class PlainMachine(Machine):
    up: PlainLayer
    down: PlainLayer

    def __init__(self, rng: PlainRNG, cast: Cast, weights: Weights, visible: Units) -> None:
        assert weights.input_bias is not None
        self.rng = rng
        self.cast = cast
        self.up = PlainLayer(rng, cast, weights, visible, BINARY)
        self.down = PlainLayer(rng, cast, Weights(self.up.weight.T, weights.input_bias), BINARY, visible)
        self.units = self.up.inputs
        self.weights = Weights(self.up.weight, self.up.bias, self.down.bias)

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        for _ in range(sweeps):
            visible = self.down.sample(self.up.sample(visible))
        return visible

    def free_energy(self, visible: Tensor, alike: int = 1) -> Tensor:
        visible_terms = self.units.statistic(visible) * self.down.bias + self.units.log_base(visible)
        hidden_terms = softplus(self.up.fields(visible))
        return -row_sums(visible_terms) - row_sums(hidden_terms)

    def hidden_free_energy(self, hidden: Tensor) -> Tensor:
        visible_terms = self.units.log_normalizer(self.down.fields(hidden))
        return -row_sums(hidden * self.up.bias) - row_sums(visible_terms)

    def anneal(self, visible: Tensor, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        return self._anneal(visible, betas, self.cast(bases)[send(components, visible.device)])

    def _anneal(self, visible: Tensor, betas: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        bias_gap = self.down.bias - base
        log_weights = visible.new_zeros(len(visible), dtype=widest_float(visible.device))
        for before, beta in pairwise(send(betas.to(visible.dtype), visible.device)):
            visible, gains = self._anneal_once(visible, before, beta, base, bias_gap)
            log_weights += gains
        return visible, log_weights

    def _anneal_once(
        self, visible: Tensor, before: Tensor, beta: Tensor, base: Tensor, bias_gap: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the states after a sweep at `beta`, and what the move from `before` adds to each log-weight."""
        fields = self.up.fields(visible)
        tempered = beta * fields
        change = softplus(tempered) - softplus(before * fields)
        gains = change.sum(-1).addcmul_(beta - before, (self.units.statistic(visible) * bias_gap).sum(-1))
        hidden = BINARY.draw(tempered, self.rng.generator)
        return self.units.draw(base.lerp(self.down.fields(hidden), beta), self.rng.generator), gains
