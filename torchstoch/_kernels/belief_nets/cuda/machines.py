"""Machines, whose long runs of sweeps are replayed."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...._transfers import send
from ..interface import Machine, check_bases
from ..replay import Replayer, Tape
from . import sampling
from .launching import Launcher, looped_tile
from .layers import Columns, TritonLayer, check_states, make_layer

_TAPE_STEPS = 1024
_MOST_LOOPED_ROWS = 2048  # With more, a program's few rows would read the weights too often.


class _Chains:
    """The fixed tensors of a batch of chains, and the graphs that work on them."""

    def __init__(self, machine: "TritonMachine", rows: int) -> None:
        self.visible = machine.down.empty(rows)
        self.hidden = machine.up.empty(rows)
        self.replayer = Replayer(machine.launch.device, machine.launch)


class _AnnealedChains(_Chains):
    def __init__(self, machine: "TritonMachine", rows: int) -> None:
        super().__init__(machine, rows)
        self.visible_sums = machine.down.zero_sums(rows)
        self.hidden_sums = machine.up.zero_sums(rows)
        self.base = torch.zeros_like(self.visible, dtype=torch.float32)
        self.betas = Tape((_TAPE_STEPS, 3), torch.float32, machine.launch.device)


class TritonMachine(Machine):
    """The chains of the latest call keep their graphs, so a run may be cut into calls at little cost."""

    up: TritonLayer
    down: TritonLayer

    def __init__(
        self, launch: Launcher, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor, columns: Columns | None
    ) -> None:
        self.launch = launch
        self.up = TritonLayer(launch, weight, hidden_bias, len(visible_bias))
        self.down = make_layer(launch, weight, visible_bias, len(hidden_bias), columns, downward=True)
        self._can_loop = columns is None and len(hidden_bias) * len(visible_bias) <= launch.tuning.most_looped_weights
        self._chains: _Chains | None = None
        self._annealed: _AnnealedChains | None = None

    def _loops(self, visible: Tensor) -> bool:
        return self._can_loop and len(visible) <= _MOST_LOOPED_ROWS

    def _loop(self, kernel: Any, visible: Tensor, hidden: Tensor, count: int, *arguments: Tensor) -> None:
        """Launch a kernel that makes `count` sweeps."""
        rows = len(visible)
        tile = looped_tile(rows)
        rbm = (visible, hidden, self.up.weight, self.up.bias, self.down.bias)
        sizes = (count, rows, len(self.down.bias), len(self.up.bias))
        ticks = self.launch.take_ticks(2 * count)
        self.launch(kernel, (triton.cdiv(rows, tile["ROWS"]),), *rbm, *arguments, *ticks, *sizes, **tile)

    def sweep(self, visible: Tensor, hidden: Tensor, sweeps: int) -> None:
        """Draw the hidden and then the visible states, so many times and in place."""
        if sweeps and self._loops(visible):
            self._loop(sampling.sweeps, visible, hidden, sweeps)
            return
        for _ in range(sweeps):
            self.up.write(visible, hidden)
            self.down.write(hidden, visible)

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        if self._chains is None or len(self._chains.visible) != len(visible):
            self._chains = _Chains(self, len(visible))
        chains = self._chains
        chains.visible.copy_(check_states(visible, len(self.down.bias)))
        chains.replayer.repeat(lambda count: self.sweep(chains.visible, chains.hidden, count), sweeps)
        return chains.visible.clone()

    def free_energy(self, visible: Tensor, alike: int = 1) -> Tensor:
        return -self.up.log_normalizer(visible) - self.down.dot(visible, self.down.bias)

    def hidden_free_energy(self, hidden: Tensor) -> Tensor:
        return -self.down.log_normalizer(hidden) - self.up.dot(hidden, self.up.bias)

    def anneal(self, visible: Tensor, betas: Tensor, bases: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        check_bases(bases, components, len(self.down.bias), len(visible))
        base = bases.detach().to(self.down.bias)[send(components, visible.device)]
        if self._annealed is None or len(self._annealed.visible) != len(visible):
            self._annealed = _AnnealedChains(self, len(visible))
        chains = self._annealed
        chains.visible.copy_(check_states(visible, len(self.down.bias)))
        chains.base[:, : len(self.down.bias)] = base
        chains.visible_sums.zero_()
        chains.hidden_sums.zero_()
        betas = torch.cat([betas, betas[-1:]]).float()  # The last states weigh a move of length 0.
        first_move = self.down.dot(visible, self.down.bias - base) * (betas[1] - betas[0])
        for triples in torch.stack([betas[:-2], betas[1:-1], betas[2:]], 1).split(_TAPE_STEPS):
            chains.betas.load(triples)
            chains.replayer.repeat(lambda count: self._anneal_from_tape(chains, count), len(triples))
        return chains.visible.clone(), first_move + chains.visible_sums.sum(0) + chains.hidden_sums.sum(0)

    def _anneal_from_tape(self, chains: _AnnealedChains, count: int) -> None:
        triples = chains.betas.take(count)
        if self._loops(chains.visible):
            path = (chains.base, triples, chains.visible_sums, chains.hidden_sums)
            self._loop(sampling.annealing_sweeps, chains.visible, chains.hidden, count, *path)
            return
        for betas in triples:
            self.up.anneal(chains.visible, chains.hidden, chains.base, betas, chains.hidden_sums)
            self.down.anneal(chains.hidden, chains.visible, chains.base, betas, chains.visible_sums)
