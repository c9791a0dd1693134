"""The classifiers' default penalty, and the warning for columns so small that it leaves a fit empty."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._kernels.linear.losses import HINGE
from ..._processes import ProcessGroup
from ..._warn import warn
from .moments import Moments
from .problem import Problem
from .products import Products

DEFAULT_L2 = 1e-4

_LEAST_GAIN = 0.25  # A fit that removes this fraction of the loss of the best constant model is not looked into.
_SAMPLE_ENTRIES = 2**20
_LEAST_SAMPLE_ROWS = 1000
_LEAST_EXPLAINED = 0.05
_CHANCE_MARGIN = 20  # What a χ² of one degree of freedom must have over the largest that noise tends to give.


def warn_if_penalty_dominates(problem: Problem, objective: float, processes: ProcessGroup | None = None) -> None:
    """Warn if a classifier has learnt little, and the default penalty is the cause.

    The penalty swamps a column whose variance is below it. That is the cause if it swamps every column, or one that
    would alone explain far more than the fit does.
    """
    if problem.classes is None or problem.l2 != DEFAULT_L2:
        return
    totals = np.sum((processes or ProcessGroup()).gather(problem.class_totals()), 0)
    constant = _constant_objective(problem, torch.from_numpy(totals))
    if not objective > (1 - _LEAST_GAIN) * constant > 0:
        return
    sample = _sample(problem)
    moments = Moments.of(sample)
    spread = moments.spread(problem.bias)
    is_dominated = (spread > 0) & (spread < problem.l2)
    if not is_dominated.any():
        return
    if spread.max() < problem.l2:
        column = int(spread.argmax())
        culprit = "the columns of X vary by at most"
    else:
        explained = _explained(sample, moments) * is_dominated
        if explained.amax(1).mean() <= max(2 * (1 - objective / constant), _LEAST_EXPLAINED):
            return
        column = int(explained.sum(0).argmax())
        names = problem.design.names
        culprit = f"column {names[column] if names else column!r} of X, which tells the classes apart, varies by only"
    warn(
        f"the default l2={problem.l2:g} leaves the fit nearly empty, because {culprit} {spread[column].sqrt():.2g}; "
        f"standardise the columns, or pass l2={problem.l2 * spread[column]:.0e}"
    )


def _constant_objective(problem: Problem, totals: Tensor) -> float:
    """Return the least objective of a model with no weights, given each class's total sample weight."""
    if not problem.bias:
        return problem.first_objective()
    shares = totals / totals.sum()
    if problem.loss == HINGE:
        return 2 * float(shares.minimum(1 - shares)[-problem.outputs :].sum())
    return float(torch.special.entr(shares).sum())


def _sample(problem: Problem) -> Problem:
    design = problem.design
    count = max(_LEAST_SAMPLE_ROWS, _SAMPLE_ENTRIES // (design.stored // design.rows + problem.outputs))
    if count >= design.rows:
        return problem
    rows = np.sort(np.random.default_rng(0).choice(design.rows, count, replace=False))
    return problem.select(torch.from_numpy(rows).to(design.device))


def _explained(problem: Problem, moments: Moments) -> Tensor:
    """Return each class's squared correlation with each column, of shape (outputs, columns), less what chance gives."""
    assert problem.classes is not None
    weights = problem.row_weights / problem.row_weights.sum()
    classes = torch.arange(len(problem.classes), device=weights.device)[-problem.outputs :]
    members = (problem.targets == classes).double()
    shares = weights @ members
    covariances = Products(problem, ProcessGroup()).transposed(weights[:, None] * (members - shares))[:, :-1]
    squares = (covariances.square() / (shares * (1 - shares)).outer(moments.variance)).nan_to_num(0, posinf=0)
    return squares - (2 * math.log(squares.numel()) + _CHANCE_MARGIN) * weights.square().sum()
