"""A machine whose long runs of sweeps are replayed."""

from functools import partial

import torch
from torch import Tensor

from ...._units import Units, Weights
from ..plain.layers import Cast, PlainMachine, PlainRNG
from ..replay import Replayer, Tape

_TAPE_STEPS = 1024


class GraphRNG(PlainRNG):
    """PyTorch itself moves a generator on at each replay."""

    @property
    def captured_generator(self) -> torch.Generator | None:
        return self.generator

    def commit(self) -> None:
        pass


class _Chains:
    """The fixed tensors of a batch of chains, and the graphs that work on them."""

    def __init__(self, visible: Tensor, rng: GraphRNG) -> None:
        self.visible = visible.new_empty(visible.shape)
        self.replayer = Replayer(visible.device, rng)


class _AnnealedChains(_Chains):
    def __init__(self, visible: Tensor, rng: GraphRNG) -> None:
        super().__init__(visible, rng)
        self.base = torch.empty_like(self.visible)
        self.bias_gap = torch.empty_like(self.visible)
        self.log_weights = visible.new_empty(len(visible), dtype=torch.float64)
        self.moves = Tape((_TAPE_STEPS, 2), visible.dtype, visible.device)


class GraphMachine(PlainMachine):
    """The chains of the latest call keep their graphs, so a run may be cut into calls at little cost."""

    rng: GraphRNG

    def __init__(self, rng: GraphRNG, cast: Cast, weights: Weights, visible: Units) -> None:
        super().__init__(rng, cast, weights, visible)
        self._chains: _Chains | None = None
        self._annealed: _AnnealedChains | None = None

    def gibbs(self, visible: Tensor, sweeps: int) -> Tensor:
        if self._chains is None or self._chains.visible.shape != visible.shape:
            self._chains = _Chains(visible, self.rng)
        chains = self._chains
        chains.visible.copy_(visible)
        chains.replayer.repeat(partial(self._sweep, chains), sweeps)
        return chains.visible.clone()

    def _sweep(self, chains: _Chains, sweeps: int) -> None:
        chains.visible.copy_(super().gibbs(chains.visible, sweeps))

    def _anneal(self, visible: Tensor, betas: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        if self._annealed is None or self._annealed.visible.shape != visible.shape:
            self._annealed = _AnnealedChains(visible, self.rng)
        chains = self._annealed
        chains.visible.copy_(visible)
        chains.base.copy_(base)
        torch.sub(self.down.bias, chains.base, out=chains.bias_gap)
        chains.log_weights.zero_()
        for moves in torch.stack([betas[:-1], betas[1:]], 1).to(visible.dtype).split(_TAPE_STEPS):
            chains.moves.load(moves)
            chains.replayer.repeat(partial(self._anneal_from_tape, chains), len(moves))
        return chains.visible.clone(), chains.log_weights.clone()

    def _anneal_from_tape(self, chains: _AnnealedChains, steps: int) -> None:
        visible = chains.visible
        for before, beta in chains.moves.take(steps):
            visible, gains = self._anneal_once(visible, before, beta, chains.base, chains.bias_gap)
            chains.log_weights += gains
        chains.visible.copy_(visible)
