"""Filling in gaps by Gibbs sampling with the known units clamped."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, States
from .._modes.pool import Pool
from .._progress import Bar
from .._units import Units
from .._warn import warn

_CHUNK_ENTRIES = 2**22
_POOL_DRAWS = 64  # For each group of chains. No two share any, so their spread shows the error from these too.
_ENOUGH_GROUPS = 32
_TELLING_ACCEPTANCE = 0.2  # Below this, the known values choose the mode, and the shares in the pool matter little.
_LOOKS = 10  # At each chain, in the second half of its sweeps.


@dataclass(frozen=True)
class Imputation:
    """Data with its gaps filled in. Each tensor has the data's shape, and known values stay as they were.

    Attributes:
        mean: The expected value in each column, given the known ones. For a categorical column it is the likeliest
            category, and `std` and `stderr` are those of the indicator of that category.
        std: How far the true value may be from that, which is 0 for a known one.
        stderr: The Monte Carlo error of `mean`, from the spread of the chains. More of them lower it.
        draws: One whole completion from each chain, along a new first dimension.
        probabilities: If any column is categorical, the mean of every visible unit, of shape (rows, visible units).
    """

    mean: Tensor
    std: Tensor = field(repr=False)
    stderr: Tensor = field(repr=False)
    draws: Tensor = field(repr=False)
    probabilities: Tensor | None = field(default=None, repr=False)


class Imputable(Protocol):
    """What an `Imputer` asks of a model. `BeliefNet` describes each part."""

    @property
    def _units(self) -> Units: ...

    @property
    def _like(self) -> Tensor: ...

    def _widths(self) -> list[int]: ...

    def _visible_fields(self, hidden: Tensor) -> Tensor: ...

    def _first_hidden_draws(
        self, backend: Backend, count: int, steps: int, progress: bool
    ) -> tuple[States, bool] | None: ...

    def _clamped_sweeps(
        self, backend: Backend, visible: States, known: States, warmup: int, pool: Pool | None
    ) -> Iterator[States]: ...


@dataclass
class Imputer:
    """Runs `chains` chains of `steps` sweeps for each row."""

    model: Imputable
    backend: Backend
    chains: int
    steps: int

    def impute(self, rows: Rows, shape: torch.Size, progress: bool) -> Imputation:
        """Return the rows filled in, in the `shape` that the data came in."""
        rows.gap_activities = self.model._units.first_guess(rows.gap_activities)
        results = self.model._like.new_empty(3 + self.chains, len(rows), rows.columns)
        has_categories = any(self.model._units.categories(rows.columns))
        probabilities = results.new_empty(len(rows), rows.width) if has_categories else None
        size = max(1, _CHUNK_ENTRIES // (self.chains * max(self.model._widths())))
        pool, is_even = self._pool(progress)
        acceptance = 0.0
        with Bar(desc="imputing", total=len(rows), unit="row", delay=1, leave=False, disable=not progress) as bar:
            for picks in torch.arange(len(rows), device="cpu").split(size):
                start = int(picks[0])
                results[:, start : start + size], means = self._impute_some(rows, picks, pool)
                if pool is not None:
                    acceptance += float(pool.acceptance) * len(picks) / len(rows)
                if probabilities is not None:
                    probabilities[start : start + size] = means
                bar.update(len(picks))
        if not is_even and acceptance > _TELLING_ACCEPTANCE:
            warn(
                "the filled values may not weigh the model's modes rightly, as the known ones leave several open and "
                f"the chains that found their shares disagree; raise steps={self.steps}"
            )
        results = results.unflatten(2, shape[1:])
        return Imputation(results[0], results[1], results[2], results[3:], probabilities)

    @property
    def _groups(self) -> int:
        """The number of equal groups of chains. Each chain is one of its own, unless there are many."""
        counts = range(min(self.chains, _ENOUGH_GROUPS), self.chains + 1)
        return next(count for count in counts if self.chains % count == 0)

    def _pool(self, progress: bool) -> tuple[Pool | None, bool]:
        """Return the draws to which chains may jump, if the model has any, and whether their shares are sure."""
        model = self.model
        found = model._first_hidden_draws(self.backend, self._groups * _POOL_DRAWS, self.steps, progress)
        if found is None:
            return None, True
        draws, is_even = found
        hidden = self.backend.to_tensor(draws, model._widths()[1]).unflatten(0, (self._groups, -1))
        return Pool(self.backend, model._units, model._visible_fields, hidden), is_even

    def _impute_some(self, rows: Rows, picks: Tensor, pool: Pool | None) -> tuple[Tensor, Tensor]:
        """Return the results by column, and the mean of each unit.

        The first has the mean, the std, the standard error and then the draws, of shape (3 + chains, picks, columns).
        """
        model = self.model
        backend = self.backend
        units = model._units
        width, hidden_width = model._widths()[:2]
        repeated = picks.repeat(self.chains)
        clamped = backend.draw(rows.known_units(repeated))
        sweeps = model._clamped_sweeps(backend, rows.draw(backend, repeated), clamped, self.steps // 2, pool)
        looks = range(self.steps - 1, self.steps // 2 - 1, -max(1, self.steps // (2 * _LOOKS)))
        looked_means = []
        variances = []
        for step, hidden in zip(range(self.steps), sweeps, strict=False):
            if step in looks:
                # Averaging the conditional's moments, and not draws from it, leaves less noise.
                fields = backend.cast(model._visible_fields(backend.to_tensor(hidden, hidden_width)))
                mean, variance = units.moments(fields.unflatten(0, (self.chains, -1)))
                looked_means.append(mean)
                variances.append(variance.mean(0))
        looked = torch.stack(looked_means)
        by_chain = looked.mean(0)
        std = (torch.stack(variances).mean(0) + looked.var((0, 1), correction=0)).sqrt()
        stderr = by_chain.unflatten(0, (self._groups, -1)).mean(1).std(0) / self._groups**0.5
        draws = backend.to_tensor(backend.draw_at(fields, units), width).unflatten(0, (self.chains, -1))

        assert rows.known is not None
        values = backend.cast(rows.take(picks))
        known = backend.cast(rows.known.take(picks)) > 0
        means = backend.cast(rows.activities(picks)).where(backend.cast(rows.known_units(picks)) > 0, by_chain.mean(0))
        spreads = (units.as_means(each) - units.as_means(0 * each) for each in (std, stderr))
        errors = torch.stack([units.of_likeliest(each, means) for each in spreads]).masked_fill(known, 0)
        best = values.where(known, units.decode(means))
        return torch.cat([best[None], errors, values.where(known, units.decode(draws))]), means
