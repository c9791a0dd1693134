"""Fitting a metric to draws and their gradients.

The fit is the geometric mean of Cov(x) and Cov(gradient)⁻¹, as in nutpie. For a Gaussian target that mean is its
covariance wherever the draws lie, so it is of use before the chains have converged.
"""

import math

import torch
from torch import Tensor

from ..._precision import cast_like, precise
from .._core.constants import METRICS, WINDOWS
from .._dynamics.metric import Dense, LowRank
from .windows import is_usable


def from_scale(scale: Tensor) -> Dense | LowRank:
    """The diagonal metric `scale`, in the form that `fit_metric` gives, so that a compiled step serves both."""
    if len(scale) <= WINDOWS.most_dense:
        return Dense(scale.diag())
    return LowRank(scale, scale.new_zeros(len(scale), METRICS.rank), scale.new_ones(METRICS.rank))


def fit_metric(draws: Tensor, gradients: Tensor) -> Dense | LowRank | None:
    """The metric for `draws` and `gradients`, both of shape (count, coordinates), or None if they determine none."""
    count, size = draws.shape
    like = draws
    draws = _centered(draws)
    gradients = _centered(gradients)
    variance = draws.square().sum(0)
    # In equilibrium the two variances multiply to at least 1. The floor matters only where the density is flat.
    floor = METRICS.flat_floor / variance
    scale = (variance / (gradients.square().sum(0) + floor)) ** 0.25
    if not is_usable(cast_like(scale, like)):
        return None
    # Rescaling first keeps the eigenvalues within reach of float64.
    draws = draws / scale
    gradients = gradients * scale
    if size <= WINDOWS.most_dense and count >= METRICS.rows_per_coordinate * size:
        spread = _with_ridge(draws.T @ draws)
        pull = _with_ridge(gradients.T @ gradients) + (floor * scale**2).diag()
        half = _geometric_mean_root(spread, pull)
    else:
        metric = _fit_low_rank(draws, gradients)
        if size > WINDOWS.most_dense:
            return LowRank(*(cast_like(value, like) for value in metric._replace(scale=scale * metric.scale)))
        half = metric.velocity(torch.eye(size, dtype=scale.dtype, device=scale.device)).T
    factor, failure = torch.linalg.cholesky_ex(half @ half.T)
    factor = cast_like(scale[:, None] * factor, like)
    return Dense(factor) if not failure and is_usable(factor) else from_scale(cast_like(scale, like))


def _centered(rows: Tensor) -> Tensor:
    """The rows in float64, shifted and scaled so that XᵀX is their covariance."""
    rows = precise(rows)
    return (rows - rows.mean(0)) / math.sqrt(len(rows))


def _with_ridge(covariance: Tensor) -> Tensor:
    return covariance + (METRICS.dense_ridge * covariance.diagonal()).diag()


def _geometric_mean_root(spread: Tensor, pull: Tensor) -> Tensor:
    """A matrix H such that M = HHᵀ solves M pull M = spread."""
    root = torch.linalg.cholesky_ex(spread).L
    values, vectors = torch.linalg.eigh((root.T @ pull @ root).nan_to_num(0, 0, 0))
    return root @ vectors * values.clamp(min=values[-1] * 1e-15) ** -0.25


def _fit_low_rank(draws: Tensor, gradients: Tensor) -> LowRank:
    """Find the mean in the span of the draws and gradients, and keep the directions in which it is furthest from I."""
    count, size = draws.shape
    basis = torch.eye(size, dtype=draws.dtype, device=draws.device) if 2 * count >= size else None
    if basis is None:
        basis = torch.linalg.qr(torch.cat([draws, gradients]).T).Q
    draws = draws @ basis
    gradients = gradients @ basis
    spread = draws.T @ draws
    pull = gradients.T @ gradients

    # A few long axes inflate every coordinate's variance, so the scale is corrected to that of the bulk.
    middle = -max(1, min(count // 4, size // 2))
    bulk = (torch.linalg.eigvalsh(spread)[middle] / torch.linalg.eigvalsh(pull)[middle]).sqrt()
    bulk = bulk.nan_to_num(1, 1).clamp(1e-4, 1)
    ridge = _ridge(draws, gradients, size) * torch.eye(len(spread), dtype=draws.dtype, device=draws.device)
    half = _geometric_mean_root(spread / bulk + ridge, pull * bulk + ridge)
    variances, vectors = torch.linalg.eigh((half @ half.T).nan_to_num(0, 0, 0))

    distances = variances.log().abs().nan_to_num(0, 0)
    chosen = distances.topk(min(METRICS.rank, len(distances))).indices
    stretches = variances[chosen].sqrt().where(distances[chosen] > math.log(METRICS.least_stretch), 1)
    padding = (0, METRICS.rank - len(chosen))
    axes = torch.nn.functional.pad(basis @ vectors[:, chosen], padding)
    return LowRank(bulk.sqrt().expand(size), axes, torch.nn.functional.pad(stretches, padding, value=1))


def _ridge(draws: Tensor, gradients: Tensor, size: int) -> float:
    """How far to shrink toward the diagonal, which grows as the target is less Gaussian and the draws are fewer.

    For a Gaussian, the products of each draw with each gradient form a symmetric matrix, and few draws are exact.
    """
    products = draws[: 4 * METRICS.fewest_rows] @ gradients[: 4 * METRICS.fewest_rows].T
    products.fill_diagonal_(0)
    asymmetry = ((products - products.T).square().sum() / (2 * products.square().sum())).nan_to_num(1)
    return METRICS.low_rank_ridge + float(asymmetry) * size / len(draws)
