"""Layers and machines with fixed weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..interface import Layer, Machine, check_bases
from . import sampling
from .launching import Launcher, Replayer, grid, tiling

STATES = torch.float16
_GRAPH_SWEEPS = 50


def check_states(states: Tensor, width: int, rows: int | None = None) -> Tensor:
    """Return `states` as the kernels need them, and refuse any that they would read past the end of."""
    if states.dtype != STATES or states.shape != (len(states) if rows is None else rows, width):
        raise ValueError(
            f"states of shape {tuple(states.shape)} do not fit a layer of {width} units; "
            "the model's layers must match each other in size"
        )
    return states.contiguous()


class TritonLayer(Layer):
    """With `downward`, the layer that the transpose of `weight` makes."""

    def __init__(self, launch: Launcher, weight: Tensor, bias: Tensor, downward: bool = False) -> None:
        self.launch = launch
        self.weight = weight
        self.bias = bias
        self.downward = downward

    def empty(self, rows: int) -> Tensor:
        return self.bias.new_empty(rows, len(self.bias), dtype=STATES)

    def zero_sums(self, rows: int) -> Tensor:
        tiles = grid(rows, len(self.bias), tiling(rows, len(self.bias)))[1]
        return self.bias.new_zeros(tiles, rows, dtype=torch.float64)

    def run(self, kernel: Any, inputs: Tensor, *arguments: Any) -> None:
        """Launch a kernel whose arguments begin with the product's tensors and end with its sizes."""
        inputs = check_states(inputs, self.weight.shape[0 if self.downward else 1])
        rows, width = inputs.shape
        units = len(self.bias)
        tiles = tiling(rows, units)
        product = (inputs, self.weight, self.bias)
        sizes = (rows, width, units)
        self.launch(kernel, grid(rows, units, tiles), *product, *arguments, *sizes, DOWNWARD=self.downward, **tiles)

    def write(self, inputs: Tensor, states: Tensor | None, probabilities: Tensor | None = None) -> None:
        self.run(sampling.sample, inputs, states, probabilities, *self.launch.take_tick())

    def sample(self, inputs: Tensor) -> Tensor:
        self.write(inputs, states := self.empty(len(inputs)))
        return states

    def log_prob(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        sums = self.zero_sums(len(inputs))
        self.run(sampling.score, inputs, check_states(outputs, len(self.bias), len(inputs)), sums)
        return sums.sum(0)


class TritonMachine(Machine):
    up: TritonLayer
    down: TritonLayer

    def __init__(self, launch: Launcher, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> None:
        self.launch = launch
        self.up = TritonLayer(launch, weight, hidden_bias)
        self.down = TritonLayer(launch, weight, visible_bias, downward=True)
        self.annealing: _Annealing | None = None

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        visible = check_states(visible, len(self.down.bias)).clone()
        hidden = self.up.empty(len(visible))
        replay = Replayer(self.launch)

        def sweep(times: int) -> None:
            for _ in range(times):
                self.up.write(visible, hidden)
                self.down.write(hidden, visible)

        for done in range(0, sweeps, _GRAPH_SWEEPS):
            times = min(_GRAPH_SWEEPS, sweeps - done)
            replay(times, partial(sweep, times))
        return visible

    def free_energy(self, visible: Tensor) -> Tensor:
        # log p(no hidden unit is on | v) is minus the sum of the softplus terms.
        softplus_terms = self.up.log_prob(visible, self.up.empty(len(visible)).zero_())
        return softplus_terms - (visible * self.down.bias).sum(1, dtype=torch.float64)

    def hidden_free_energy(self, hidden: Tensor) -> Tensor:
        softplus_terms = self.down.log_prob(hidden, self.down.empty(len(hidden)).zero_())
        return softplus_terms - (hidden * self.up.bias).sum(1, dtype=torch.float64)

    def anneal(self, visible: Tensor, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        check_bases(bases, components, len(self.down.bias), len(visible))
        base = bases.detach()[components.to(bases.device, non_blocking=True)]
        if self.annealing is None or len(self.annealing.visible) != len(visible):
            self.annealing = _Annealing(self.up, self.down, len(visible))
        return self.annealing.run(visible, betas.to(self.down.bias, non_blocking=True), base)


class _Annealing:
    """The tensors on which blocks of AIS steps are replayed."""

    def __init__(self, up: TritonLayer, down: TritonLayer, chains: int) -> None:
        self.up = up
        self.down = down
        self.replay = Replayer(up.launch)
        self.visible = down.empty(chains)
        self.hidden = up.empty(chains)
        self.visible_sums = down.zero_sums(chains)
        self.hidden_sums = up.zero_sums(chains)
        self.base = down.bias.new_empty(chains, len(down.bias))
        self.betas = down.bias.new_empty(_GRAPH_SWEEPS + 2)

    def run(self, visible: Tensor, betas: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        self.visible.copy_(visible)
        self.base.copy_(base)
        self.visible_sums.zero_()
        self.hidden_sums.zero_()
        betas = torch.cat([betas, betas[-1:]])  # The last states weigh a move of length 0.
        first_move = (visible * (self.down.bias - self.base)).sum(1, dtype=torch.float64) * (betas[1] - betas[0])
        for block in (betas[done : done + len(self.betas)] for done in range(0, len(betas) - 2, _GRAPH_SWEEPS)):
            self.betas[: len(block)] = block
            self.replay(len(block), partial(self._sweep, len(block) - 2))
        return self.visible.clone(), first_move + self.visible_sums.sum(0) + self.hidden_sums.sum(0)

    def _sweep(self, times: int) -> None:
        path = (self.base, self.betas)
        take_tick = self.up.launch.take_tick
        for step in range(1, times + 1):
            self.up.run(sampling.anneal, self.visible, self.hidden, *path, self.hidden_sums, *take_tick(), step)
            self.down.run(sampling.anneal, self.hidden, self.visible, *path, self.visible_sums, *take_tick(), step)
