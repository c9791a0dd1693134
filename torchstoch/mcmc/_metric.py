"""The metric of HMC, from draws and their gradients."""

import torch
from torch import Tensor

from ._tuning import Moments

_RIDGE = 1e-7


def fit_metric(points: Moments, gradients: Moments) -> Tensor:
    """A factor L of the geometric mean of Cov(x) and Cov(gradient)⁻¹, as nutpie uses; a vector if L is diagonal.

    For a Gaussian target that mean is its covariance wherever the draws lie, so it is of use before the chains
    have converged.
    """
    covariances = [moments["spread"] / moments["count"] for moments in (points, gradients)]
    variance, gradient_variance = (each if each.ndim == 1 else each.diagonal() for each in covariances)
    # In equilibrium the two variances multiply to at least 1. The floor matters only where the density is flat.
    floor = 0.01 / variance
    scale = (variance / (gradient_variance + floor)) ** 0.25
    if covariances[0].ndim == 1 or points["count"] < 3 * len(scale) or not (scale > 0).all():
        return scale
    # Rescaling first keeps the eigenvalues within reach of float64.
    outer = scale[:, None] * scale
    spread = (covariances[0] + (_RIDGE * variance).diag()) / outer
    pull = (covariances[1] + (_RIDGE * gradient_variance + floor).diag()) * outer
    root = torch.linalg.cholesky_ex(spread).L
    inner = root.T @ pull @ root
    if not inner.isfinite().all():
        return scale
    values, vectors = torch.linalg.eigh(inner)
    half = root @ vectors * values.clamp(min=values[-1] * 1e-15) ** -0.25
    return scale[:, None] * torch.linalg.cholesky_ex(half @ half.T).L
