"""Matrix completion that learns its own penalties, by variational Bayes.

The noise, each side's biases and each side's factors are Gaussian, with variances that are fitted too. A factor that
the entries do not support has its variance driven to 0, so too high a rank does no harm.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._kernels.linear.arguments import Posterior
from ..._seeds import derive_seed
from ..._warn import warn
from .._fits.epochs import Fit, ShortFitWarning
from .._solutions.modules import LowRank
from .._solutions.solution import Record, Solution
from .entries import Entries

_FIRST_NOISE = 0.1  # Low, or the factors would be dropped before they had found anything to explain.
_LEAST_NOISE = 1e-6
_ROUGH_TOL = 0.05  # A fixed number of epochs that ends short of this gets a warning.
_INITIAL_SD = 0.3
_HELD_EPOCHS = 3  # For so long, the variances of the noise and the priors stay as they began.


@dataclass
class VariationalState:
    """What a later call goes on from. `sides` are of the values less `mean`, over `spread`."""

    sides: list[Posterior]
    identity: dict[str, Any]
    seed: int
    mean: float
    spread: float
    noise: float = _FIRST_NOISE

    @classmethod
    def start(
        cls, entries: Entries, identity: dict[str, Any], seed: int, mean: float, spread: float
    ) -> "VariationalState":
        rng = np.random.default_rng(derive_seed(seed, "factors"))
        dtype = entries.values[:0].cpu().numpy().dtype
        sides = []
        for size in entries.shape:
            means = rng.normal(0, _INITIAL_SD, (size, 1 + identity["rank"])).astype(dtype)
            means[:, 0] = 0
            priors = np.array([identity["bias"]] + [1] * identity["rank"], np.float64)
            sides.append(Posterior(means, np.zeros_like(means), priors))
        return cls(sides, identity, seed, mean, spread)


class _Outliers(NamedTuple):
    """The entries that were clipped, each with its standardised value after that, and what it lost."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    clipped: NDArray[Any]
    excess: NDArray[Any]


class VariationalFit(Fit):
    """An epoch updates every row and then every column. It records the `bound` on the evidence, in nats an entry.

    The fit sees the values clipped to `limits`, if there are any. Its objective is that of the values as they are.
    """

    def __init__(
        self,
        entries: Entries,
        limits: tuple[Tensor, Tensor] | None,
        state: VariationalState,
        history: list[Record],
        is_checked: bool,
    ) -> None:
        from ..._kernels.linear.posteriors import sort_into_runs

        self.entries = entries
        self.state = state
        self.history = history
        self.is_checked = is_checked
        clipped = entries if limits is None else replace(entries, values=entries.values.clamp(*limits))
        values = clipped.standardised(state.mean, state.spread).values.cpu().numpy()
        values = values.astype(state.sides[0].means.dtype, copy=False)
        rows, columns = (each.cpu().contiguous().numpy() for each in (entries.rows, entries.columns))
        at = (clipped.values != entries.values).nonzero()[:, 0]
        excess = (entries.values[at] - clipped.values[at]).cpu().double().numpy() / state.spread
        places = at.cpu().numpy()
        self.outliers = _Outliers(rows[places], columns[places], values[places], excess)
        self.counts = [each.cpu().numpy() for each in entries.counts]
        self.runs = [
            sort_into_runs(rows, columns, values, self.counts[0]),
            sort_into_runs(columns, rows, values, self.counts[1]),
        ]

    def epoch(self, number: int) -> Record:
        from ..._kernels.linear.posteriors import update_rows

        state = self.state
        is_learning = number > _HELD_EPOCHS
        divergence = 0.0
        for runs, counts, own, other in zip(self.runs, self.counts, state.sides, state.sides[::-1], strict=True):
            errors = np.empty((2, len(counts)))
            update_rows(runs, own, other, state.noise, errors)
            is_seen = counts > 0
            variances = own.variances[is_seen]
            squares = (own.means[is_seen] ** 2 + variances).mean(0, np.float64)
            if is_learning:
                own.priors[:] = squares
            is_used = own.priors > 0
            priors = own.priors[is_used]
            log_ratios = np.log(priors) - np.log(variances[:, is_used]).mean(0, np.float64)
            divergence += len(variances) * float((squares[is_used] / priors - 1 + log_ratios).sum()) / 2
        count = len(self.entries.values)
        expected_error = float(errors.sum()) / count
        if is_learning:
            state.noise = max(expected_error, _LEAST_NOISE)
        bound = -(math.log(2 * math.pi * state.noise) + expected_error / state.noise) / 2 - divergence / count
        loss = float(errors[0].sum()) / (2 * count)
        return {"loss": loss, "objective": loss + self._clipped_error() / (2 * count), "bound": bound}

    def _clipped_error(self) -> float:
        """Return what clipping has taken from the sum of the squared errors."""
        outliers = self.outliers
        left = self.state.sides[0].means[outliers.rows]
        right = self.state.sides[1].means[outliers.columns]
        errors = outliers.clipped - left[:, 0] - right[:, 0] - (left[:, 1:] * right[:, 1:]).sum(1)
        return float(outliers.excess @ (outliers.excess + 2 * errors))

    def has_converged(self, tol: float) -> bool:
        bounds = [record["bound"] for record in self.history[_HELD_EPOCHS:][-3:]]
        is_exact = self.state.noise == _LEAST_NOISE
        return len(bounds) == 3 and (is_exact or max(bounds) - min(bounds) <= tol)

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        if self.is_checked and tol is None and not self.has_converged(_ROUGH_TOL):
            warn(
                f"after {len(self.history)} epochs the penalties are still being learnt, and the model may be far from "
                "its best; leave out epochs, or pass l2 for quick passes of SGD",
                ShortFitWarning,
            )
        return solution

    def solution(self) -> Solution:
        state = self.state
        values = self.entries.values
        model = LowRank(*self.entries.shape, state.identity["rank"], device=values.device, dtype=values.dtype)
        parameters = ((model.row_bias, model.row_factors), (model.column_bias, model.column_factors))
        for (biases, factors), side in zip(parameters, state.sides, strict=True):
            biases.copy_(torch.from_numpy(side.means[:, 0]))
            factors.copy_(torch.from_numpy(side.means[:, 1:]))
        self.entries.restore_units(model, state.mean, state.spread)
        return Solution(model, self.history[-1]["objective"], self.history, None, state, columns=self.entries.names)
