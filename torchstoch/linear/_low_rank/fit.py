"""`low_rank`: its arguments, and the choice of a method."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import check_count, check_number, memory_advice
from ..._seeds import resolve_seed
from ..._warn import warn
from .._fits.epochs import Callback, Epochs
from .._fits.state import check_identity, check_resumable, history_of
from .._solutions.solution import Solution
from .entries import Entries
from .sgd import SgdFit, SgdState, start_sgd
from .variational import VariationalFit, VariationalState

_MOST_EPOCHS = 1000
_TOL = 2e-4
_SGD_EPOCHS = 20
_SGD_L2 = 0.02
_STEP = 0.04  # For values of unit spread.
_FENCE = 10  # A value is an outlier if it lies this many times the range of the middle 98% outside that range.


@torch.no_grad()
@memory_advice("rank")
def low_rank(
    observed: Any,
    *,
    rank: int = 16,
    shape: tuple[int, int] | None = None,
    l2: float | None = None,
    bias: bool = True,
    lr: float | None = None,
    epochs: int | None = None,
    tol: float | None = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Fit a `LowRank` model to the observed entries of a matrix.

    By default it learns the noise and the penalties from the entries, by variational Bayes, and drops the factors that
    they do not support. Given `l2` or `lr`, it runs SGD, which is quicker but must be tuned on held-out entries.

    The values are first standardised, by the mean and spread of all but their far outliers, so `l2`, `lr` and the
    objective do not depend on their units. The objective is the mean of half an entry's squared error, plus for SGD
    l2 / 2 times the squares of the factors and biases that it uses. A row or column with no entry has factors of 0.
    Arguments that are not listed are as for `svm`.

    Args:
        observed: A frame of (user, item, rating), with ids of any kind; a tuple or list (rows, columns, values), in
            which numbers are indices from 0; a sparse matrix, whose stored entries are the observed ones, zeros
            included; or a dense one with NaN in the gaps.
        rank: The length of a row's factors.
        shape: For indices; by default just large enough.
        l2: The penalty of SGD; 0.02 if only `lr` is given.
        bias: Fit a mean, and a bias for each row and column.
        lr: SGD's step in the first epoch; 0.04 if only `l2` is given. It then falls as 1 / (1 + steps for each row or
            column / 200). A step that would overshoot its entry is cut short.
        epochs: The most passes. By default SGD makes 20, and variational Bayes runs to a `tol` of 2e-4.
        tol: Stop once two epochs in a row have changed the bound on the evidence by less than so many nats an entry,
            or for SGD the objective by less than this fraction of it.

    Example:
        >>> table = torch.outer(torch.arange(1.0, 21), torch.arange(1.0, 21))
        >>> table[9, 9] = torch.nan
        >>> round(low_rank(table, rank=2, seed=0).model(9, 9).item())
        100
    """
    loop = Epochs(epochs, tol, callback, progress)
    if resume is not None:
        check_resumable(resume)
        if not isinstance(resume._state, SgdState | VariationalState):
            raise ValueError("resume must come from low_rank, and not by way of a file, which holds only the model")
    entries = Entries.read(observed, shape, resume.model._ids if resume else None, resume.columns if resume else None)
    is_sgd = l2 is not None or lr is not None or (resume is not None and isinstance(resume._state, SgdState))
    identity = {
        "shape": entries.shape,
        "rank": check_count("rank", rank),
        "l2": check_number("l2", _SGD_L2 if l2 is None else l2, at_least=0) if is_sgd else None,
        "bias": bool(bias),
        "lr": check_number("lr", _STEP if lr is None else lr, above=0) if is_sgd else None,
        "device": entries.values.device,
    }
    usual, has_outliers = _without_outliers(entries.values, is_sgd)
    if resume is None:
        mean = float(usual.mean()) if bias else 0.0
        spread = float((usual - mean).square().mean().sqrt()) or 1.0
        state: Any = (start_sgd if is_sgd else VariationalState.start)(
            entries, identity, resolve_seed(seed), mean, spread
        )
    else:
        check_identity(resume, identity)
        state = copy.deepcopy(resume._state)
    if is_sgd:
        return replace(loop, limit=epochs or _SGD_EPOCHS).run(SgdFit(entries, state, history_of(resume)))
    # Outliers would pass for so much noise that every factor was dropped.
    limits = (usual.min(), usual.max()) if has_outliers else None
    if epochs is None:
        loop = replace(loop, limit=_MOST_EPOCHS, tol=tol or _TOL)
    is_checked = resume is None and callback is None
    return loop.run(VariationalFit(entries, limits, state, history_of(resume), is_checked))


def _without_outliers(values: Tensor, is_sgd: bool) -> tuple[Tensor, bool]:
    """Return the usual values, and whether the rest outweigh them. One wild value would flatten everything else."""
    sample = values[:: 1 + len(values) // 10_000].cpu().numpy()
    low = float(np.quantile(sample, 0.01, method="higher"))
    high = float(np.quantile(sample, 0.99, method="lower"))
    floor = low - _FENCE * (high - low)
    ceiling = high + _FENCE * (high - low)
    least, greatest = values.aminmax()
    if high <= low or (floor <= least and greatest <= ceiling):
        return values, False
    usual = values[(values >= floor) & (values <= ceiling)]
    has_outliers = bool(values.var() > 4 * usual.var())
    if has_outliers:
        outcome = "will distort the predictions for their rows and columns" if is_sgd else "are clipped to the rest"
        warn(
            f"observed has outliers, such as {float(values[(values - low).abs().argmax()]):g} where most values lie "
            f"from {low:.3g} to {high:.3g}, and they {outcome}; drop them if they are codes or slips, "
            "and take numpy.log1p of counts"
        )
    return usual, has_outliers
