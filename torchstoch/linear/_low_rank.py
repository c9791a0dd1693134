"""Matrix completion."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import check_count, check_number, memory_advice
from .._kernels.linear.arguments import Factors, FactorSettings
from .._seeds import derive_generator, derive_seed, resolve_seed
from .._warn import warn
from ._entries import Entries
from ._epochs import Callback, Epochs, Fit
from ._fitting import check_identity, check_resumable, history_of
from ._modules import LowRank
from ._solution import Record, Solution
from ._variational import Beliefs, VariationalFit

_MOST_EPOCHS = 1000
_TOL = 2e-4
_SGD_EPOCHS = 20
_SGD_L2 = 0.02
_STEP = 0.04  # For values of unit spread.
_STEADY_STEPS = 200  # The step has halved once a row or column has had about this many.
_MOST_GAIN = 0.5  # A step removes at most about this fraction of its entry's error.
_INITIAL_SD = 0.1
_GPU_BATCH = 4096
_FENCE = 10  # A value is an outlier if it lies this many times the range of the middle 98% outside that range.

Descent = Callable[[float, int], float]
"""Makes an epoch at a learning rate, in an order drawn from a seed, and returns the sum of its squared errors."""


@dataclass
class _Progress:
    """What a later call goes on from. `model` is of the values less `mean`, over `spread`. Pickles hold this class."""

    model: LowRank
    identity: dict[str, Any]
    seed: int
    mean: float
    spread: float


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
        if not isinstance(resume._state, _Progress | Beliefs):
            raise ValueError("resume must come from low_rank, and not by way of a file, which holds only the model")
    entries = Entries.read(observed, shape, resume.model._ids if resume else None, resume.columns if resume else None)
    is_sgd = l2 is not None or lr is not None or (resume is not None and isinstance(resume._state, _Progress))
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
        state: Any = (_start if is_sgd else Beliefs.start)(entries, identity, resolve_seed(seed), mean, spread)
    else:
        check_identity(resume, identity)
        state = copy.deepcopy(resume._state)
    if is_sgd:
        return replace(loop, limit=epochs or _SGD_EPOCHS).run(_LowRankFit(entries, state, history_of(resume)))
    if has_outliers:  # They would pass for so much noise that every factor was dropped.
        entries = replace(entries, values=entries.values.clamp(usual.min(), usual.max()))
    if epochs is None:
        loop = replace(loop, limit=_MOST_EPOCHS, tol=tol or _TOL)
    return loop.run(VariationalFit(entries, state, history_of(resume), is_checked=resume is None and callback is None))


class _LowRankFit(Fit):
    remedy = "raise epochs, tol or l2"

    def __init__(self, entries: Entries, state: _Progress, history: list[Record]) -> None:
        self.entries = entries.standardised(state.mean, state.spread)
        self.state = state
        self.history = history
        prepare = _compiled if entries.values.is_cpu else _in_batches
        self.descend = prepare(state.model, self.entries, state.identity["l2"], state.identity["bias"], state.seed)

    def epoch(self, number: int) -> Record:
        count = len(self.entries.values)
        first_lr = self.state.identity["lr"]
        lr = first_lr / (1 + (number - 1) * count / max(self.entries.shape) / _STEADY_STEPS)
        loss = self.descend(lr, derive_seed(self.state.seed, "order", number)) / (2 * count)
        if not math.isfinite(loss):
            raise FloatingPointError(f"the fit diverged in epoch {number}; lower lr={first_lr:g}")
        return {"loss": loss}

    def solution(self) -> Solution:
        state = self.state
        model = copy.deepcopy(state.model).requires_grad_()
        self.entries.restore_units(model, state.mean, state.spread)
        squared_errors = self.descend(0.0, 0)  # A step of 0 measures and moves nothing.
        penalty = state.identity["l2"] * _squared_uses(state.model, self.entries)
        objective = (squared_errors + penalty) / (2 * len(self.entries.values))
        return Solution(model, objective, self.history, None, state, columns=self.entries.names)


def _start(entries: Entries, identity: dict[str, Any], seed: int, mean: float, spread: float) -> _Progress:
    values = entries.values
    generator = derive_generator(seed, "factors")
    model = LowRank(*entries.shape, identity["rank"], device=values.device, dtype=values.dtype).requires_grad_(False)
    for factors, counts in zip((model.row_factors, model.column_factors), entries.counts, strict=True):
        factors.copy_(_INITIAL_SD * torch.randn(factors.shape, generator=generator, device="cpu"))
        factors.mul_(counts[:, None] > 0)
    return _Progress(model, identity, seed, mean, spread)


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


def _squared_uses(model: LowRank, entries: Entries) -> float:
    """Return the sum of the squares of the factors and biases, each counted once for every entry that uses it."""
    sides = zip(
        (model.row_factors, model.column_factors), (model.row_bias, model.column_bias), entries.counts, strict=True
    )
    return sum(
        float((factors.square().sum(1) + biases.square()).double() @ counts.double())
        for factors, biases, counts in sides
    )


def _compiled(model: LowRank, entries: Entries, l2: float, bias: bool, seed: int) -> Descent:
    from .._kernels.linear.factors import SIDE, descend_blocks, sort_into_blocks

    arrays = (each.contiguous().numpy() for each in (entries.rows, entries.columns, entries.values))
    blocks = sort_into_blocks(*arrays, derive_seed(seed, "blocks") % 2**32)
    factors = Factors(*(each.numpy() for each in model.parameters()))

    def descend(lr: float, order_seed: int) -> float:
        errors = np.zeros(SIDE * SIDE)
        settings = FactorSettings(lr, l2, float(bias), _MOST_GAIN)
        rng = np.random.default_rng(order_seed)
        columns = rng.permutation(SIDE)
        for shift in rng.permutation(SIDE):
            descend_blocks(blocks, np.arange(SIDE) * SIDE + np.roll(columns, shift), factors, settings, errors)
        return float(errors.sum())

    return descend


def _in_batches(model: LowRank, entries: Entries, l2: float, bias: bool, seed: int) -> Descent:
    """This is `_compiled` for a GPU. A row that a batch holds many times takes a bounded step, not their sum.

    On CUDA, `index_put_` sorts what it adds up, so a seed repeats, where `index_add_` would race.
    """
    sides = ((model.row_factors, model.row_bias), (model.column_factors, model.column_bias))
    values = entries.values
    batch_size = min(_GPU_BATCH, len(values) // 100 + 1)
    repeats = [counts.to(values) * batch_size / len(values) for counts in entries.counts]

    def descend(lr: float, order_seed: int) -> float:
        total = values.new_zeros(len(values))
        generator = torch.Generator().manual_seed(order_seed)
        order = torch.randperm(len(values), generator=generator, device="cpu").to(values.device)
        for batch in order.split(batch_size):
            indices = (entries.rows[batch], entries.columns[batch])
            left = model.row_factors[indices[0]]
            right = model.column_factors[indices[1]]
            errors = values[batch] - model.row_bias[indices[0]] - model.column_bias[indices[1]] - (left * right).sum(1)
            curvature = (left.square() + right.square()).sum(1) + errors.abs() + 2 * bias
            for (factors, biases), at, count, own, other in zip(
                sides, indices, repeats, (left, right), (right, left), strict=True
            ):
                rate = (_MOST_GAIN / (curvature * (1 + count[at]))).clamp(max=lr)
                factors.index_put_((at,), rate[:, None] * (errors[:, None] * other - l2 * own), accumulate=True)
                biases.index_put_((at,), rate * (bias * errors - l2 * biases[at]), accumulate=True)
            total[batch] = errors.square()
        return float(total.sum())

    return descend
