"""The draws of a run, and what they say."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._checks import check_choice, check_count
from ..._precision import precise
from ..._warn import warn
from .._core.kernel import State
from .._core.positions import Position, apply, first, like, parts, take
from .._interop.arviz import Derived, to_data_tree
from .._interop.pyro import derived_posterior
from . import diagnostics
from .record import Record
from .warnings import divergence_problems, mixing_problems

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK_ENTRIES = 2**21
_FEWEST_STREAMED_CHAINS = 10
_FORMATS = {"mcse": ".1e", "bulk ESS": ",.0f", "tail ESS": ",.0f", "R-hat": ".3f"}


class Trace:
    """What `sample` returns. Statistics pool all chains, and have the shape of one position: a tensor or a dict.

    With `keep_draws=False`, errors come from the spread of the chains' means, and quantiles, plots and export are
    not available. Entries that a constraint holds constant, such as the zeros of a Cholesky factor, are left out of
    the summary and the warnings. Their error is 0, their R-hat is 1, and their ESS is infinite, so that the smallest
    ESS is that of the others. The statistics of an angle whose mass lies around ±π are taken in the turn around that.

    Attributes:
        best: The kept draw with the highest `log_prob`.
        best_log_prob: That log-density.
        acceptance_rate: The mean probability of accepting a move, after warm-up.
        divergences: The trajectories that diverged after warm-up.
        faults: The proposals after warm-up at which `log_prob` raised, or it or its gradient was NaN or +∞.
        restarts: How often warm-up moved a chain that lagged far behind to where another was.
        gradients: The leapfrog steps of all chains after warm-up. A chain that waits for the others takes none.
        warmup_gradients: Those during warm-up.
        tuning: What the kernel settled on.
    """

    def __init__(self, record: Record, state: State, problems: list[str], extend: Callable[[int], "Trace"]) -> None:
        self._record = record
        self._constrained = list(state.target.constraints)
        self._kernel_problems = problems
        self._extend = extend
        self._derive = derived_posterior(state.target.log_prob)
        self.faults = int(state.target.faults.count)
        self.tuning = state.tuning
        winner = int(record.best_log_prob.argmax())
        self.best = take(record.best, winner)
        self.best_log_prob = float(record.best_log_prob[winner])
        self.acceptance_rate = float(record.acceptance.mean()) / record.steps
        self.divergences = int(record.divergences.sum())
        self.restarts = record.restarts
        self.gradients = int(torch.as_tensor(record.gradients, device="cpu").sum())
        self.warmup_gradients = int(torch.as_tensor(record.warmup_gradients, device="cpu").sum())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_extend": None,
            "_derive": None,
        }  # They hold `log_prob`, which is seldom fit for pickling.

    def __repr__(self) -> str:
        return f"Trace({self._chains} chains, {self._record.count} draws each)"

    def extend(self, draws: int) -> "Trace":
        """Return a longer trace, exactly as if its draws had been asked for at first.

        Args:
            draws: How many to add to each chain.
        """
        if self._extend is None:
            raise RuntimeError("a pickled or copied Trace has no log_prob to go on with; use sample(checkpoint=...)")
        return self._extend(check_count("draws", draws))

    @property
    def draws(self) -> Position:
        """The kept draws, of shape (chains, draws, *event), in the user's own coordinates."""
        return self._kept()["position"]

    @property
    def log_prob(self) -> Tensor:
        """The log-density of each draw, of shape (chains, draws)."""
        return self._kept()["log_prob"]

    @property
    def _chains(self) -> int:
        return len(self._record.acceptance)

    def _kept(self) -> dict[str, Any]:
        if self._record.kept is None:
            raise ValueError("this needs the draws, and keep_draws=False kept none; use thin= to make them fit")
        return self._record.kept

    @cached_property
    def _labels(self) -> list[str]:
        return [
            name + (str(list(index)) if index else "")
            for name, value in parts(self.best).items()
            for index in product(*map(range, value.shape))
        ]

    @cached_property
    def _is_constant(self) -> Tensor:
        """Whether each coordinate is held constant by its constraint, at 0 or 1, while the chains move."""
        record = self._record
        masks = [
            is_still & (name in self._constrained and parts(self.best)[name].is_floating_point())
            for name, is_still in record.unchanged().items()
        ]
        is_zero_or_one = (record.chain_means[0] == 0) | (record.chain_means[0] == 1)
        has_fractions = record.chain_means.frac().any() & record.chain_spreads.any()
        return torch.cat(masks) & is_zero_or_one & has_fractions

    def _shaped(self, values: Tensor) -> Position:
        """Values of shape (..., coordinates) in the form of a position."""
        pieces = values.split([value.numel() for value in parts(self.best).values()], -1)
        shaped = {
            name: _as_statistic_of(value, piece.reshape((*values.shape[:-1], *value.shape)))
            for (name, value), piece in zip(parts(self.best).items(), pieces, strict=True)
        }
        return like(self.best, shaped)

    def _by_coordinate(self, statistic: Callable[[Tensor], Tensor], fewest: int = diagnostics.FEWEST_DRAWS) -> Tensor:
        """`statistic` of each coordinate's draws, a few coordinates at a time, or NaN with fewer than `fewest`."""
        draws = parts(self._record.unwrapped(self.draws))
        tables = [value.reshape(*value.shape[:2], -1).permute(2, 0, 1) for value in draws.values()]
        if self._record.count < fewest:
            return torch.full_like(self._record.chain_means[0], math.nan)
        pieces = (piece for table in tables for piece in table.split(max(1, _CHUNK_ENTRIES // table[0].numel())))
        return torch.cat([statistic(precise(piece.contiguous())) for piece in pieces])

    def mean(self) -> Position:
        """Return the mean of all draws."""
        return self._shaped(self._record.chain_means.mean(0))

    def std(self) -> Position:
        """Return the spread of the target, for error bars on what it describes. `mcse` is the error of `mean`."""
        return self._shaped(self._record.variance().sqrt())

    def cov(self) -> Tensor:
        """Return the covariance of all coordinates, which are flattened in the order of the position's parts."""
        return _as_statistic_of(first(self.best), self._record.covariance())

    def quantile(self, q: float | Sequence[float] | Tensor) -> Position:
        """Return quantiles of all draws.

        Args:
            q: A probability, or a list of them, which then makes a new first dimension.
        """
        levels = precise(q).cpu() if isinstance(q, Tensor) else torch.tensor(q, dtype=torch.float64, device="cpu")
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a number or a list of numbers in [0, 1], got {q}")
        values = self._by_coordinate(partial(diagnostics.quantile, probabilities=levels.reshape(-1).tolist()), 1)
        return self._shaped(values.T.reshape(*levels.shape, -1))

    def _ess(self, kind: str) -> Tensor:
        record = self._record
        if record.kept is None and kind != "tail":
            ess = record.variance() * self._chains / (record.chain_means.var(0) if self._chains > 1 else math.nan)
        else:
            ess = self._by_coordinate(getattr(diagnostics, f"{kind}_ess"))
        return ess * math.nan if record.stuck_chains().any() else ess.masked_fill(self._is_constant, math.inf)

    def ess(self, kind: str = "bulk") -> Position:
        """Return the effective sample size, which is NaN if a chain never moved.

        Args:
            kind: "bulk" for that of the ranks, "tail" for that of the 5% and 95% quantiles, or "mean".
        """
        check_choice("kind", kind, ("bulk", "tail", "mean"))
        self._warn_if_untrusted()
        return self._shaped(self._ess(kind))

    def _mcse(self) -> Tensor:
        return (self._record.variance() / self._ess("mean")).sqrt()

    def mcse(self) -> Position:
        """Return the Monte Carlo standard error of `mean`."""
        self._warn_if_untrusted()
        return self._shaped(self._mcse())

    def _warn_if_untrusted(self) -> None:
        if self._record.stuck_chains().any():
            warn(self._problems()[0])
        elif self._record.kept is None and self._chains < _FEWEST_STREAMED_CHAINS:
            warn(
                f"with keep_draws=False errors come from the means of only {self._chains} chains, and are themselves "
                f"rough; run at least {_FEWEST_STREAMED_CHAINS}"
            )

    def _rhat(self) -> Tensor:
        rhat = self._record.split_rhat() if self._record.kept is None else self._by_coordinate(diagnostics.rank_rhat)
        return rhat.masked_fill(self._is_constant, 1)

    def rhat(self) -> Position:
        """Return rank-normalised split R-hat, which should be below 1.01. For many short chains, see `nested_rhat`."""
        return self._shaped(self._rhat())

    def nested_rhat(self, superchains: int) -> Position:
        """Return R-hat for many short chains.

        Args:
            superchains: The number of equal groups of neighbouring chains, each of which began at one point.
        """
        if self._chains % check_count("superchains", superchains, 2) or self._chains == superchains:
            raise ValueError(
                f"superchains must divide the {self._chains} chains into groups of two or more, got {superchains}"
            )
        rhat = self._by_coordinate(partial(diagnostics.nested_rhat, superchains=superchains), 1)
        return self._shaped(rhat.masked_fill(self._is_constant, 1))

    def _problems(self, rhat: Tensor | None = None) -> list[str]:
        record = self._record
        if rhat is None and record.kept is None:
            rhat = record.split_rhat()
        elif rhat is None:  # Ranking would take longer than many runs do.
            rhat = self._by_coordinate(diagnostics.quick_rhat)
        return [
            *mixing_problems(rhat, self._labels, record.stuck_chains(), record.frozen() & ~self._is_constant),
            *divergence_problems(self.divergences, record.steps * self._chains),
            *self._kernel_problems,
        ]

    def summary(self, most_rows: int = 50) -> str:
        """Return a table to print, with any problem and its remedy beneath.

        Args:
            most_rows: The number of coordinates to show.
        """
        record = self._record
        columns = {"mean": record.chain_means.mean(0), "sd": record.variance().sqrt()}
        if record.kept is not None:
            ends = self._by_coordinate(partial(diagnostics.quantile, probabilities=[0.05, 0.95]), 1)
            columns["5%"] = ends[:, 0]
            columns["95%"] = ends[:, 1]
        columns["mcse"] = self._mcse()
        columns["bulk ESS"] = self._ess("bulk")
        if record.kept is not None:
            columns["tail ESS"] = self._ess("tail")
        columns["R-hat"] = self._rhat()

        rows = (~self._is_constant).nonzero()[:, 0].tolist()
        shown = rows[: check_count("most_rows", most_rows)]
        width = max(len(self._labels[row]) for row in shown)
        lines = [" " * width + "".join(f"{name:>11}" for name in columns)]
        for row in shown:
            cells = (f"{float(values[row]):>11{_FORMATS.get(name, '.4g')}}" for name, values in columns.items())
            lines.append(self._labels[row].ljust(width) + "".join(cells))
        if len(rows) > len(shown):
            lines.append(f"and {len(rows) - len(shown)} more")
        restarts = f" Warm-up restarted {self.restarts} lagging chains." if self.restarts else ""
        lines.append(f"{self._chains} chains of {record.count} draws; {self.acceptance_rate:.0%} accepted.{restarts}")
        return "\n".join(lines + [f"Warning: {problem}" for problem in self._problems(columns["R-hat"])])

    def plot(self, most_rows: int = 6) -> "Figure":
        """Return a figure with the paths of a few chains beside the histogram of all, for each coordinate.

        Args:
            most_rows: The number of coordinates to show.
        """
        from .plot import trace_figure

        columns = [
            each for value in parts(self.draws).values() for each in value.reshape(*value.shape[:2], -1).unbind(2)
        ]
        rows = (~self._is_constant).nonzero()[: check_count("most_rows", most_rows), 0].tolist()
        return trace_figure({self._labels[row]: columns[row] for row in rows})

    def to_arviz(
        self,
        *,
        log_likelihood: Derived | None = None,
        predict: Derived | None = None,
        observed: Tensor | Mapping[str, Tensor] | None = None,
        batched: bool = True,
        seed: int | None = None,
    ) -> Any:
        """Return an `xarray.DataTree` for ArviZ, which needs the extra `torchstoch[arviz]`.

        Its `sample_stats` has `lp` and `diverging`. After `HMC` or `NUTS` it also has each draw's `n_steps`, which
        counts gradients, its `energy`, which `bfmi` reads, and its `step_size` and `acceptance_rate`. The two functions
        return a tensor, which is given the name "y", or a dict of them. The `posterior` of a Pyro model also has the
        unknowns that `poutine.reparam` replaced.

        Args:
            log_likelihood: Maps positions to the log-likelihood of each observation, of shape (chains, ...), for `loo`.
            predict: Maps positions to one simulated data set for each, of shape (chains, ...).
            observed: The data, to set beside the predictions.
            batched: Whether those functions take all chains at once, and not one point.
            seed: Of the random stream from which `predict` draws.
        """
        kept = self._kept()
        statistics = {"lp": kept["log_prob"], "diverging": kept["diverged"], **kept.get("statistics", {})}
        functions = {"log_likelihood": log_likelihood, "posterior_predictive": predict}
        return to_data_tree(
            apply(Tensor.detach, self.draws), self._derive, statistics, functions, observed, batched, seed
        )


def _as_statistic_of(draws: Tensor, values: Tensor) -> Tensor:
    """`values`, which are in float64, on the device of `draws` and in their dtype or at least float32."""
    return values.to(torch.promote_types(draws.dtype, torch.float32)).to(draws.device)
