"""Annealed importance sampling (Neal 2001) and its reverse (Burda, Grosse and Salakhutdinov 2015)."""

import math

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._kernels.belief_nets.interface import Backend, States
from ..nn import RBM
from ._estimate import log_mean_exp

_STEPS_BETWEEN_UPDATES = 200
_SCOUTS = 32
_SCOUT_SWEEPS = 100
_FAR_FIELD = 10.0
REVERSE_CHAINS_PER_ROW = 2


class Annealer:
    """Chains between an RBM and a base model, whose visible units have only biases and hidden units nothing."""

    def __init__(self, rbm: RBM, base: Tensor, backend: Backend, chains: int, steps: int, progress: bool) -> None:
        self.rbm = rbm
        self.backend = backend
        self.chains = chains
        self.steps = steps
        self.progress = progress
        self.machine = rbm._machine(backend)
        self.units = rbm._units.frozen(backend.cast)
        self.base = backend.cast(base)
        visible_terms = float(self.units.log_normalizer(self.base.double()).sum())
        self.base_log_partition = visible_terms + rbm.n_hidden * math.log(2)

    def forward(self) -> tuple[float, float]:
        """log Z and its standard error. The estimate of Z is unbiased, so that of log Z tends to be low."""
        _, log_weights = self._run(self._base_draws(), self._betas(), "AIS")
        log_ratio, variance = log_mean_exp(log_weights)
        return self.base_log_partition + float(log_ratio), math.sqrt(variance)

    def reverse(self, starts: States) -> tuple[float, float]:
        """The log Z that makes the mean likelihood of `starts` that of reverse AIS, and its standard error."""
        visible = self.backend.repeat(starts, REVERSE_CHAINS_PER_ROW)
        # A forward run ends with a sweep at the model, so its reversal begins with one.
        _, log_weights = self._run(self.machine.gibbs(visible, 1), self._betas().flip(0), "reverse AIS")
        log_ratios, _ = log_mean_exp(log_weights.view(len(starts), -1))
        return self.base_log_partition - float(log_ratios.mean()), math.sqrt(log_ratios.var() / len(starts))

    def scout(self) -> "Annealer":
        """A cheaper annealer, based in the deepest mode that chains find from starts unlike this one's base."""
        backend = self.backend
        size = len(self.base)
        starts = torch.stack(
            [-self.base, *(torch.full_like(self.base, field) for field in (-_FAR_FIELD, 0, _FAR_FIELD))]
        )
        ends = self.machine.gibbs(backend.draw_at(starts.repeat(_SCOUTS // len(starts), 1), self.units), _SCOUT_SWEEPS)
        deepest = backend.to_tensor(ends, size)[self.machine.free_energy(ends).argmin()]
        nearby = self.machine.gibbs(backend.states_of(deepest.expand(_SCOUTS, -1), self.units), _SCOUT_SWEEPS // 10)
        base = self.units.fields_for(backend.to_tensor(nearby, size))
        return Annealer(self.rbm, base, backend, _SCOUTS, self.steps // 10 + 1, self.progress)

    def _betas(self) -> Tensor:
        return torch.linspace(0, 1, self.steps + 1, dtype=torch.float64)

    def _base_draws(self) -> States:
        return self.backend.draw_at(self.base.expand(self.chains, -1), self.units)

    def _run(self, visible: States, betas: Tensor, label: str) -> tuple[States, Tensor]:
        log_weights = torch.zeros(len(visible), dtype=torch.float64, device=self.backend.device)
        with tqdm(desc=label, total=len(betas) - 1, delay=1, leave=False, disable=not self.progress) as bar:
            for start in range(0, len(betas) - 1, _STEPS_BETWEEN_UPDATES):
                piece = betas[start : start + _STEPS_BETWEEN_UPDATES + 1]
                visible, gains = self.machine.anneal(visible, piece, self.base)
                log_weights += gains
                bar.update(len(piece) - 1)
        return visible, log_weights
