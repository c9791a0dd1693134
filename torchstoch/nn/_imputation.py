"""Filling in gaps by Gibbs sampling with the known units clamped."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend

if TYPE_CHECKING:
    from ._belief_net import BeliefNet

_CHUNK_ENTRIES = 2**22
_LOOKS = 10  # At each chain, in the second half of its sweeps.


@dataclass(frozen=True)
class Imputation:
    """Data with its gaps filled in. Each tensor has the data's shape, and known values stay as they were.

    Attributes:
        mean: The expected value of each unit, given the known ones.
        std: How far its true value may be from that, which is 0 for a known one.
        stderr: The Monte Carlo error of `mean`, from the spread of the chains. More of them lower it.
        draws: One whole completion from each chain, along a new first dimension.
    """

    mean: Tensor
    std: Tensor = field(repr=False)
    stderr: Tensor = field(repr=False)
    draws: Tensor = field(repr=False)


@dataclass
class Imputer:
    """Runs `chains` chains of `steps` sweeps for each row."""

    model: "BeliefNet"
    backend: Backend
    chains: int
    steps: int

    def impute(self, rows: Rows, shape: torch.Size, progress: bool) -> Imputation:
        """Return the rows filled in, in the `shape` that the data came in."""
        rows.gap_activities = self.model._units.first_guess(rows.gap_activities)
        results = self.model._like.new_empty(3 + self.chains, len(rows), rows.columns)
        size = max(1, _CHUNK_ENTRIES // (self.chains * max(self.model._widths())))
        with tqdm(desc="imputing", total=len(rows), unit="row", delay=1, leave=False, disable=not progress) as bar:
            for picks in torch.arange(len(rows), device="cpu").split(size):
                start = int(picks[0])
                results[:, start : start + size] = self._impute_some(rows, picks)
                bar.update(len(picks))
        results = results.unflatten(2, shape[1:])
        return Imputation(results[0], results[1], results[2], results[3:])

    def _impute_some(self, rows: Rows, picks: Tensor) -> Tensor:
        """Return the mean, the std, the standard error and then the draws, of shape (3 + chains, picks, columns)."""
        model = self.model
        backend = self.backend
        units = model._units
        width, hidden_width = model._widths()[:2]
        repeated = picks.repeat(self.chains)
        clamped = backend.draw(rows.known_units(repeated))
        sweeps = model._clamped_sweeps(backend, rows.draw(backend, repeated), clamped, self.steps // 2)
        looks = range(self.steps - 1, self.steps // 2 - 1, -max(1, self.steps // (2 * _LOOKS)))
        means = []
        variances = []
        for step, hidden in zip(range(self.steps), sweeps, strict=False):
            if step in looks:
                # Averaging the conditional's moments, and not draws from it, leaves less noise.
                fields = backend.cast(model._visible_fields(backend.to_tensor(hidden, hidden_width)))
                mean, variance = units.moments(fields.unflatten(0, (self.chains, -1)))
                means.append(mean)
                variances.append(variance.mean(0))
        looked = torch.stack(means)
        by_chain = looked.mean(0)
        std = (torch.stack(variances).mean(0) + looked.var((0, 1), correction=0)).sqrt()
        stderr = by_chain.std(0) / self.chains**0.5
        draws = backend.to_tensor(backend.draw_at(fields, units), width).unflatten(0, (self.chains, -1))

        assert rows.known is not None
        values = backend.cast(rows.take(picks))
        known = backend.cast(rows.known.take(picks)) > 0
        errors = torch.stack([std, stderr]).masked_fill(known, 0)
        return torch.cat(
            [values.where(known, by_chain.mean(0))[None], errors, values.where(known, units.decode(draws))]
        )
