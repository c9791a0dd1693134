"""What the three models share: layer sizes, a kind of visible unit, and filling in gaps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._checks import check_choice, check_count, check_finite, memory_advice
from .._data.rows import Rows, as_table, check_row_order
from .._kernels.belief_nets import select_backend
from .._kernels.belief_nets.interface import Backend, States
from .._seeds import derive_seed, resolve_seed
from .._units import BINARY, GaussianUnits, Units
from ._inputs import as_probabilities, as_units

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


def check_sizes(sizes: Iterable[int]) -> tuple[int, ...]:
    listed = list(sizes) if isinstance(sizes, Iterable) else []
    if len(listed) < 2:
        raise ValueError(f"sizes must list the visible and at least one hidden layer, got {sizes!r}")
    return tuple(check_count(f"sizes[{index}]", size) for index, size in enumerate(listed))


class BeliefNet(nn.Module, ABC):
    sizes: tuple[int, ...]

    @property
    def n_visible(self) -> int:
        return self.sizes[0]

    @property
    def _units(self) -> Units:
        units = self._modules.get("gaussian")
        return units if isinstance(units, Units) else BINARY

    def _set_units(self, visible: str, like: Tensor) -> None:
        check_choice("visible", visible, ("binary", "gaussian"))
        if visible == "gaussian":
            self.gaussian = GaussianUnits(like.new_zeros(self.n_visible), like.new_zeros(self.n_visible))

    @property
    def _options(self) -> dict[str, Any]:
        """The constructor's arguments, other than sizes, that are not at their defaults."""
        return {} if self._units.kind == "binary" else {"visible": self._units.kind}

    @property
    def _like(self) -> Tensor:
        return next(self.parameters())

    def _backend(self, name: str, generator: torch.Generator | None = None) -> Backend:
        return select_backend(name, self._like, generator, self._units)

    def _as_visible(self, values: Any, name: str = "visible", may_stall: bool = False) -> Tensor:
        if self._units.kind == "binary":
            return as_probabilities(values, self.n_visible, self._like, name, may_stall)
        return as_units(values, self.n_visible, self._like, name)

    def _rows(self, data: Any, name: str = "data", mask: Any = None) -> Rows:
        return Rows(data, self.n_visible, name, real=self._units.kind != "binary", mask=mask)

    def _is_jointly_trained(self) -> bool:
        return False

    @abstractmethod
    def _clamped_sweeps(self, backend: Backend, visible: States, known: States, warmup: int) -> Iterator[States]:
        """The first hidden layer after each sweep of chains whose limit is the posterior given the known units.

        The gaps of `visible` hold a rough guess. The first `warmup` sweeps need only bring the chains close.
        """

    @abstractmethod
    def _visible_fields(self, hidden: Tensor) -> Tensor: ...

    @torch.no_grad()
    @memory_advice("chains")
    def impute(
        self,
        data: Any,
        mask: Any,
        *,
        chains: int = 8,
        steps: int = 200,
        seed: int | None = None,
        progress: bool = True,
        backend: str = "auto",
    ) -> Imputation:
        """Fill in the gaps of each row, by Gibbs sampling with its known units clamped.

        Args:
            data: Rows in any form that `fit` takes. What the gaps hold, NaN included, is ignored.
            mask: True where a value is known, for each row or one for all.
            chains: For each row.
            steps: The sweeps of each chain, of which the first half are a warm-up.
            seed: For a repeatable result; by default one is drawn from PyTorch's global generator.
            progress: Show a bar for work that takes over a second.
            backend: As for `RBM.gibbs`.

        Example:
            >>> from torchstoch.nn import RBM
            >>> data = torch.tensor([[1.0, 0.0, torch.nan]])
            >>> RBM(3, 2).impute(data, ~data.isnan()).mean.round(decimals=1)
            tensor([[1.0000, 0.0000, 0.5000]])
        """
        chains = check_count("chains", chains, 2)
        steps = check_count("steps", steps, 2)
        check_finite(self)
        if mask is None:
            raise ValueError("mask must be True where a value is known; for gaps of NaN, pass ~data.isnan()")
        check_row_order(data, "mask")
        table = as_table(data, "data")
        engine = self._backend(backend)
        rows = self._rows(table, mask=mask)
        engine.reseed(derive_seed(resolve_seed(seed), "impute"))
        results = self._like.new_empty(3 + chains, len(rows), self.n_visible)
        size = max(1, _CHUNK_ENTRIES // (chains * max(self.sizes)))
        with tqdm(desc="imputing", total=len(rows), unit="row", delay=1, leave=False, disable=not progress) as bar:
            for start in range(0, len(rows), size):
                picks = torch.arange(start, min(start + size, len(rows)))
                results[:, start : start + size] = self._impute_rows(engine, rows, picks, chains, steps)
                bar.update(len(picks))
        results = results.unflatten(2, table.shape[1:])
        return Imputation(results[0], results[1], results[2], results[3:])

    def _impute_rows(self, backend: Backend, rows: Rows, picks: Tensor, chains: int, steps: int) -> Tensor:
        assert rows.known is not None
        repeated = picks.repeat(chains)
        units = self._units
        start = rows.draw(backend, repeated)
        clamped = rows.known.draw(backend, repeated)
        if isinstance(units, GaussianUnits):  # These rows may say nothing of a column's scale.
            start = backend.where(clamped, start, backend.cast(units.center))
        sweeps = self._clamped_sweeps(backend, start, clamped, steps // 2)
        looks = range(steps - 1, steps // 2 - 1, -max(1, steps // (2 * _LOOKS)))
        means = []
        variances = []
        for hidden in (hidden for step, hidden in zip(range(steps), sweeps, strict=False) if step in looks):
            # Averaging the conditional's moments, and not draws from it, leaves less noise.
            fields = backend.cast(self._visible_fields(backend.to_tensor(hidden, self.sizes[1])))
            mean, variance = units.moments(fields.unflatten(0, (chains, -1)))
            means.append(mean)
            variances.append(variance.mean(0))
        looked = torch.stack(means)
        by_chain = looked.mean(0)
        spread = (torch.stack(variances).mean(0) + looked.var((0, 1), correction=0)).sqrt()
        draws = backend.to_tensor(backend.draw_at(fields, units), self.n_visible).unflatten(0, (chains, -1))
        values = backend.cast(rows.take(picks))
        known = backend.cast(rows.known.take(picks)) > 0
        errors = torch.stack([spread, by_chain.std(0) / chains**0.5]).masked_fill(known, 0)
        return torch.cat([values.where(known, by_chain.mean(0))[None], errors, values.where(known, draws)])
