"""A check of a model's samples against its data, which needs no likelihood."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._data.rows import Rows, as_table
from ._two_sample import FOLDS, separation
from .nn._belief_net import BeliefNet, check_model

__all__ = ["SampleCheck", "check_samples"]

_PAIRED_COLUMNS = 1000
_COMPONENTS = 4
_MOST_POINTS = 2000  # Rows of each kind whose components and nearest neighbours are found.
_POWER_STEPS = 12
_STANDARD_ERRORS = 3
_LEAST_CLASSIFIED = 2 * FOLDS
_RIDGE = 0.05  # Of the mean variance. It keeps the inverse of a covariance finite.


@dataclass(frozen=True)
class SampleCheck:
    """What `check_samples` found. Print it for the figures, and pass it to `plots.samples_against_data` to see them.

    Each of the first four attributes maps "data", "samples" and, if there were any, "held out" to a tensor on the CPU.

    Attributes:
        means: The mean of each column, of shape (columns,).
        covariances: The covariance of each pair of different columns, of shape (pairs,). Of over 1,000 columns, so many
            evenly spaced ones are used.
        components: At most 2,000 rows along the data's first four principal axes, of shape (rows, 4).
        distances: The squared distance from each of those rows to the nearest row of the data, of shape (rows,). For
            bits it is the number that differ. A row of the data is not its own neighbour.
        classifier_auc: How well a classifier tells samples from real rows that it was not trained on: 0.5 if not at
            all, and 1 if always. It is NaN with under ten rows of either kind.
        classifier_stderr: The standard error of that, for samples that are as good as real.
    """

    means: dict[str, Tensor] = field(repr=False)
    covariances: dict[str, Tensor] = field(repr=False)
    components: dict[str, Tensor] = field(repr=False)
    distances: dict[str, Tensor] = field(repr=False)
    classifier_auc: float = math.nan
    classifier_stderr: float = math.nan

    @property
    def verdict(self) -> str:
        """What the classifier's figure means, and what to do about it, in a sentence."""
        if math.isnan(self.classifier_auc):
            return "There are too few rows to train a classifier on."
        figure = f"(AUC {self.classifier_auc:.3f} ± {self.classifier_stderr:.3f}, where 0.5 is chance)"
        if self.classifier_auc < 0.5 + _STANDARD_ERRORS * self.classifier_stderr:
            return f"A classifier cannot tell the samples from real rows {figure}."
        samples, real = self.distances["samples"], self.distances.get("held out", self.distances["data"])
        stderr = math.sqrt(samples.var() / len(samples) + real.var() / len(real))
        # Any error in the shares of dense and sparse regions moves the distances a little. Copies move them far.
        if real.mean() - samples.mean() > max(_STANDARD_ERRORS * stderr, float(real.std()) / 2):
            advice = "They lie too near the training rows, so train on more rows or with more weight decay."
        else:
            advice = "The model misses some of the data's structure, so add hidden units or train it for longer."
        return f"A classifier can tell the samples from real rows {figure}. {advice}"

    def figures(self) -> dict[str, dict[str, float]]:
        """Return, for the samples and for the real rows beside which to read them, the figures that are printed.

        They are the correlations of the `means` and of the `covariances` with the data's, which are NaN where either
        side is constant, and the median of the `distances`.
        """
        return {
            name: {
                "mean_correlation": _correlation(self.means[name], self.means["data"]),
                "covariance_correlation": _correlation(self.covariances[name], self.covariances["data"]),
                "median_distance": float(self.distances[name].median()),
            }
            for name in self.means
        }

    def __str__(self) -> str:
        lines = [f"{'':10}{'r of means':>12}{'r of covariances':>18}{'distance to nearest':>21}"]
        for name, figures in self.figures().items():
            means, covariances, distance = figures.values()
            lines.append(f"{name:10}{means:12.3f}{covariances:18.3f}{distance:21.4g}")
        return "\n".join([*lines, self.verdict])


def check_samples(samples: Any, data: Any, held_out: Any = None, *, model: BeliefNet | None = None) -> SampleCheck:
    """Compare `samples` with the `data` that their model was trained on.

    Good samples agree with the data about as well as `held_out` rows do. Those that lie nearer to the data than
    held-out rows do are partly copies. Columns are scaled by their standard deviation in the data, for the covariances,
    components and distances, unless all the data lies in [0, 1].

    Means and covariances can match while much else is wrong. So a classifier is also trained to tell the samples from
    the held-out rows, or without those from the data. It sees the columns, and of each row its principal components,
    its distance to the nearest training row and its Mahalanobis distance, which sums all the pairs' correlations.

    Args:
        samples: Rows from the model, in any form that `fit` takes.
        data: The training rows. The time grows with their number times the columns.
        held_out: Real rows that the model has not seen.
        model: If given, rows are compared as its visible units hold them. Categories need this.

    Example:
        >>> data = torch.eye(4).repeat(5, 1)
        >>> check_samples(data[:8], data).figures()["samples"]["median_distance"]
        0.0
    """
    if model is not None:
        check_model(model)
    table = as_table(data, "data")

    def read(source: Any, name: str) -> Rows:
        rows = Rows(source, table.shape[1:].numel(), name, units=None) if model is None else model._rows(source, name)
        if len(rows) < 2:
            raise ValueError(f"{name} has one row, and a covariance needs two; give more")
        return rows

    sets = {"data": read(table, "data"), "samples": read(samples, "samples")}
    if held_out is not None:
        sets["held out"] = read(held_out, "held_out")
    reference = sets["data"]
    space = _Space.of(reference)
    axes = _principal_axes(space.points(reference, reference.spread(min(len(reference), 2 * _MOST_POINTS))))
    check = SampleCheck({}, {}, {}, {})
    for name, rows in sets.items():
        picks = rows.spread(min(len(rows), _MOST_POINTS))
        points = space.points(rows, picks)
        check.means[name] = _mean(rows)
        check.covariances[name] = _pair_covariances(rows, space._replace(center=check.means[name]))
        check.components[name] = points @ axes
        check.distances[name] = _nearest(points, reference, space, picks if rows is reference else None)
    auc, stderr = _classified(check, sets, space)
    return replace(check, classifier_auc=auc, classifier_stderr=stderr)


def _classified(check: SampleCheck, sets: dict[str, Rows], space: "_Space") -> tuple[float, float]:
    """Return the figures of the two-sample test. The covariance comes from other rows than those that it scores."""
    reference = sets["data"]
    kept = _paired_columns(reference.width)
    real = "held out" if "held out" in sets else "data"
    parts = {"samples": slice(None), real: slice(None) if real == "held out" else slice(1, None, 2)}
    picks = {name: sets[name].spread(min(len(sets[name]), _MOST_POINTS))[part] for name, part in parts.items()}
    if min(map(len, picks.values())) < _LEAST_CLASSIFIED:
        return math.nan, math.nan
    fitted = reference.spread(min(len(reference), 4 * _MOST_POINTS))
    if real == "data":
        fitted = fitted[~torch.isin(fitted, picks[real])]

    def columns(rows: Rows, chosen: Tensor) -> Tensor:
        return torch.cat([space.points(rows, piece)[:, kept] for piece in chosen.split(rows.chunk_rows)])

    others = columns(reference, fitted)
    covariance = others.T @ others / len(others)
    covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + torch.finfo(torch.float32).eps)
    points = torch.cat([columns(sets[name], picks[name]) for name in parts])
    mahalanobis = (points * torch.linalg.solve(covariance, points.T).T).sum(1, keepdim=True).sqrt()
    known = [
        torch.cat([check.components[name], check.distances[name][:, None].sqrt()], 1)[parts[name]] for name in parts
    ]
    summaries = torch.cat([torch.cat(known), mahalanobis], 1)
    summaries = summaries / summaries.std(0).clamp(min=1e-12)
    is_sample = torch.arange(len(points), device="cpu") < len(picks["samples"])
    return separation([points, summaries], is_sample)


def _paired_columns(width: int) -> Tensor:
    count = min(width, _PAIRED_COLUMNS)
    return torch.arange(count, device="cpu") * width // count


def _activities(rows: Rows, picks: Tensor) -> Tensor:
    return rows.activities(picks).cpu().double()


def _mean(rows: Rows) -> Tensor:
    return torch.stack([_activities(rows, picks).sum(0) for picks in rows.chunks(len(rows))]).sum(0) / len(rows)


class _Space(NamedTuple):
    """The origin and the unit of length of each column."""

    center: Tensor
    scale: Tensor

    @classmethod
    def of(cls, rows: Rows) -> "_Space":
        center = _mean(rows)
        squares = torch.zeros_like(center)
        are_bits = True
        for picks in rows.chunks(len(rows)):
            activities = _activities(rows, picks)
            squares += (activities - center).square().sum(0)
            are_bits &= bool(activities.min() >= 0 and activities.max() <= 1)
        sd = (squares / len(rows)).sqrt()
        return cls(center, torch.ones_like(sd) if are_bits else sd.where(sd > 1e-9 * center.abs(), 1))

    def points(self, rows: Rows, picks: Tensor) -> Tensor:
        return (_activities(rows, picks) - self.center) / self.scale


def _pair_covariances(rows: Rows, space: _Space) -> Tensor:
    kept = _paired_columns(rows.width)
    products = space.center.new_zeros(len(kept), len(kept))
    for picks in rows.chunks(len(rows)):
        points = space.points(rows, picks)[:, kept]
        products.addmm_(points.T, points)
    columns = torch.arange(rows.columns, device="cpu")
    columns = (columns if rows.units is None else rows.units.for_each_unit(columns))[kept]
    return products[columns[:, None] < columns] / (len(rows) - 1)


def _principal_axes(points: Tensor) -> Tensor:
    """Return the first axes as columns, by subspace iteration. Those that the data lacks are zeros."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(points.shape[1], 3 * _COMPONENTS, generator=generator, dtype=points.dtype, device="cpu")
    for _ in range(_POWER_STEPS):
        basis = torch.linalg.qr(points.T @ (points @ basis)).Q
    axes = (basis @ torch.linalg.svd(points @ basis, full_matrices=False).Vh.T)[:, :_COMPONENTS]
    return torch.nn.functional.pad(axes, (0, _COMPONENTS - axes.shape[1]))


def _nearest(points: Tensor, rows: Rows, space: _Space, own_rows: Tensor | None) -> Tensor:
    distances = torch.full_like(points[:, 0], torch.inf)
    for picks in torch.arange(len(rows), device="cpu").split(min(rows.chunk_rows, _MOST_POINTS)):
        squared = torch.cdist(points, space.points(rows, picks)).square()
        if own_rows is not None:
            squared[own_rows[:, None] == picks] = torch.inf
        distances = distances.minimum(squared.amin(1))
    return distances.round(decimals=6)


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([first, second]))[0, 1]) if len(first) > 1 else torch.nan
