"""The draws of a run, and what they say."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._checks import check_choice, check_count
from .._warn import warn
from . import _diagnostics
from ._positions import Position, apply, like, parts
from ._record import Record
from ._warnings import mixing_problems

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK_ENTRIES = 2**21
_FEWEST_STREAMED_CHAINS = 10


class Trace:
    """What `sample` returns. Statistics pool all chains, and have the shape of one position: a tensor or a dict.

    With `keep_draws=False`, errors come from the spread of the chains' means, and quantiles, plots and export are
    not available.

    Attributes:
        best: The kept draw with the highest `log_prob`, which is `best_log_prob`.
        acceptance_rate: The mean probability of accepting a move, after warm-up.
        divergences: The HMC trajectories that diverged after warm-up.
        faults: The proposals after warm-up at which `log_prob` or its gradient was NaN or +∞.
        restarts: How often warm-up moved a chain that lagged far behind to where another was.
        tuning: What the kernel settled on.
    """

    def __init__(self, record: Record, faults: int, tuning: dict[str, Any], extend: Callable[[int], "Trace"]) -> None:
        self._record = record
        self._extend = extend
        self.faults = faults
        self.tuning = tuning
        winner = int(record.best_log_prob.argmax())
        self.best = apply(lambda each: each[winner], record.best)
        self.best_log_prob = float(record.best_log_prob[winner])
        self.acceptance_rate = float(record.acceptance.mean()) / record.steps
        self.divergences = int(record.divergences.sum())
        self.restarts = record.restarts

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_extend": None}  # It holds `log_prob`, which is seldom fit for pickling.

    def __repr__(self) -> str:
        return f"Trace({len(self._record.acceptance)} chains, {self._record.count} draws each)"

    def extend(self, draws: int) -> "Trace":
        """A trace with `draws` more, exactly as if they had been asked for at first."""
        if self._extend is None:
            raise RuntimeError("a pickled or copied Trace has no log_prob to go on with; use sample(checkpoint=...)")
        return self._extend(check_count("draws", draws))

    @property
    def draws(self) -> Position:
        """Of shape (chains, draws, *event), in the user's own coordinates."""
        return self._kept()["position"]

    @property
    def log_prob(self) -> Tensor:
        """Of each draw."""
        return self._kept()["log_prob"]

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

    def _shaped(self, values: Tensor) -> Position:
        """From (..., coordinates) to the form of a position."""
        pieces = values.split([value.numel() for value in parts(self.best).values()], -1)
        shaped = {
            name: piece.reshape((*values.shape[:-1], *value.shape)).to(torch.promote_types(value.dtype, torch.float32))
            for (name, value), piece in zip(parts(self.best).items(), pieces, strict=True)
        }
        return like(self.best, shaped)

    def _by_coordinate(self, statistic: Callable[[Tensor], Tensor], fewest: int = _diagnostics.FEWEST_DRAWS) -> Tensor:
        tables = [value.reshape(*value.shape[:2], -1).permute(2, 0, 1) for value in parts(self.draws).values()]
        if self._record.count < fewest:
            return tables[0].new_full((len(self._labels),), math.nan, dtype=torch.float64)
        pieces = (piece for table in tables for piece in table.split(max(1, _CHUNK_ENTRIES // table[0].numel())))
        return torch.cat(
            [statistic(piece.to(torch.float64, memory_format=torch.contiguous_format)) for piece in pieces]
        )

    def mean(self) -> Position:
        return self._shaped(self._record.chain_means.mean(0))

    def std(self) -> Position:
        """The spread of the target, for error bars on what it describes. `mcse` is the error of `mean`."""
        return self._shaped(self._record.variance().sqrt())

    def cov(self) -> Tensor:
        """The covariance of all coordinates, flattened in the order of `summary`."""
        dtype = torch.promote_types(next(iter(parts(self.best).values())).dtype, torch.float32)
        return self._record.covariance().to(dtype)

    def quantile(self, q: float | Sequence[float] | Tensor) -> Position:
        """With several `q`, they make a new first dimension."""
        levels = torch.as_tensor(q, dtype=torch.float64)
        if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a number or a list of numbers in [0, 1], got {q}")
        values = self._by_coordinate(partial(_diagnostics.quantile, probabilities=levels.reshape(-1)), 1)
        return self._shaped(values.T.reshape(*levels.shape, -1))

    def _ess(self, kind: str) -> Tensor:
        record = self._record
        if record.kept is None and kind != "tail":
            means = record.chain_means
            ess = record.variance() * len(means) / (means.var(0) if len(means) > 1 else math.nan)
        else:
            ess = self._by_coordinate(getattr(_diagnostics, f"{kind}_ess"))
        return ess * math.nan if record.stuck_chains().any() else ess

    def ess(self, kind: str = "bulk") -> Position:
        """The effective sample size: "bulk" (of the ranks), "tail" or "mean". It is NaN if a chain never moved."""
        check_choice("kind", kind, ("bulk", "tail", "mean"))
        self._warn_if_untrusted()
        return self._shaped(self._ess(kind))

    def mcse(self) -> Position:
        """The Monte Carlo standard error of `mean`."""
        self._warn_if_untrusted()
        return self._shaped((self._record.variance() / self._ess("mean")).sqrt())

    def _warn_if_untrusted(self) -> None:
        if self._record.stuck_chains().any():
            warn(self._problems()[0])
        elif self._record.kept is None and (chains := len(self._record.acceptance)) < _FEWEST_STREAMED_CHAINS:
            warn(
                f"with keep_draws=False errors come from the means of only {chains} chains, and are themselves "
                f"rough; run at least {_FEWEST_STREAMED_CHAINS}"
            )

    def _rhat(self) -> Tensor:
        return self._record.split_rhat() if self._record.kept is None else self._by_coordinate(_diagnostics.rank_rhat)

    def rhat(self) -> Position:
        """Rank-normalised split R-hat, which should be below 1.01. For many short chains, see `nested_rhat`."""
        return self._shaped(self._rhat())

    def nested_rhat(self, superchains: int) -> Position:
        """R-hat for short chains, in `superchains` equal groups of neighbours that each began at one point."""
        chains = len(self._record.acceptance)
        if chains % check_count("superchains", superchains, 2) or chains == superchains:
            raise ValueError(
                f"superchains must divide the {chains} chains into groups of two or more, got {superchains}"
            )
        return self._shaped(self._by_coordinate(partial(_diagnostics.nested_rhat, superchains=superchains), 1))

    def _problems(self, rhat: Tensor | None = None) -> list[str]:
        record = self._record
        if rhat is None:  # Ranking would take longer than many runs do.
            rhat = record.split_rhat()
            if record.kept is not None:
                rhat = self._by_coordinate(lambda draws: _diagnostics.plain_rhat(_diagnostics.split(draws)))
        steps = record.steps * len(record.acceptance)
        return mixing_problems(rhat, self._labels, record.stuck_chains(), record.frozen(), self.divergences, steps)

    def summary(self, most_rows: int = 50) -> str:
        """A table to print, with any problem and its remedy beneath."""
        record = self._record
        rhat = self._rhat()
        columns = {"mean": record.chain_means.mean(0), "sd": record.variance().sqrt()}
        if record.kept is not None:
            ends = self._by_coordinate(partial(_diagnostics.quantile, probabilities=torch.tensor([0.05, 0.95])), 1)
            columns |= {"5%": ends[:, 0], "95%": ends[:, 1]}
        columns |= {"mcse": (record.variance() / self._ess("mean")).sqrt(), "bulk ESS": self._ess("bulk")}
        columns |= ({} if record.kept is None else {"tail ESS": self._ess("tail")}) | {"R-hat": rhat}
        formats = {"mcse": ".1e", "bulk ESS": ",.0f", "tail ESS": ",.0f", "R-hat": ".3f"}
        labels = self._labels[: check_count("most_rows", most_rows)]
        width = max(map(len, labels))
        lines = [" " * width + "".join(f"{name:>11}" for name in columns)]
        for row, label in enumerate(labels):
            cells = (f"{float(values[row]):>11{formats.get(name, '.4g')}}" for name, values in columns.items())
            lines.append(label.ljust(width) + "".join(cells))
        lines += [f"and {len(self._labels) - len(labels)} more"] * (len(self._labels) > len(labels))
        restarts = f" Warm-up restarted {self.restarts} lagging chains." if self.restarts else ""
        lines.append(
            f"{len(record.acceptance)} chains of {record.count} draws; {self.acceptance_rate:.0%} accepted.{restarts}"
        )
        return "\n".join(lines + [f"Warning: {problem}" for problem in self._problems(rhat)])

    def plot(self, most_rows: int = 6) -> "Figure":
        """For the first coordinates, the paths of a few chains beside the histogram of all."""
        from ._plot import trace_figure

        columns = (
            each for value in parts(self.draws).values() for each in value.reshape(*value.shape[:2], -1).unbind(2)
        )
        return trace_figure(dict(zip(self._labels[: check_count("most_rows", most_rows)], columns, strict=False)))

    def to_arviz(self) -> Any:
        """An `xarray.DataTree` for ArviZ. It needs the extra `torchstoch[arviz]`."""
        from arviz_base import from_dict

        def array(value: Tensor) -> Any:
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)

        statistics = {"lp": array(self.log_prob), "diverging": array(self._kept()["diverged"])}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Found chain dimension to be longer")  # It is, on purpose.
            return from_dict({"posterior": apply(array, parts(self.draws)), "sample_stats": statistics})
