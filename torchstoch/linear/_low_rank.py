"""Matrix completion."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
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
    l2: float = 0.02,
    bias: bool = True,
    lr: float = _STEP,
    epochs: int = 20,
    tol: float | None = None,
    resume: Solution | None = None,
    seed: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Solution:
    """Fit a `LowRank` model to the observed entries of a matrix, by SGD.

    The values are first standardised, by the mean and spread of all but their far outliers, so `l2`, `lr` and the
    objective do not depend on their units. An entry's loss is half its squared error, plus l2 / 2 times the squares of
    the factors and biases that it uses. A row or column with no entry has factors of 0. Arguments that are not listed
    are as for `svm`.

    Args:
        observed: A frame of (user, item, rating), with ids of any kind; a tuple or list (rows, columns, values), in
            which numbers are indices from 0; a sparse matrix, whose stored entries are the observed ones, zeros
            included; or a dense one with NaN in the gaps.
        rank: The length of a row's factors.
        shape: For indices; by default just large enough.
        bias: Fit a mean, and a bias for each row and column.
        lr: The step of the first epoch. It then falls as 1 / (1 + steps for each row or column / 200). A step that
            would overshoot its entry is cut short.
        epochs: The most passes.
        tol: Stop once two epochs in a row have changed the objective by less than this fraction of it.

    Example:
        >>> table = torch.outer(torch.arange(1.0, 21), torch.arange(1.0, 21))
        >>> table[9, 9] = torch.nan
        >>> round(low_rank(table, rank=2, l2=0, epochs=200, seed=0).model(9, 9).item())
        100
    """
    loop = Epochs(epochs, tol, callback, progress)
    if resume is not None:
        check_resumable(resume)
        if not isinstance(resume._state, _Progress):
            raise ValueError("resume must come from low_rank, and not by way of a file, which holds only the model")
    entries = Entries.read(observed, shape, resume.model._ids if resume else None, resume.columns if resume else None)
    identity = {
        "shape": entries.shape,
        "rank": check_count("rank", rank),
        "l2": check_number("l2", l2, at_least=0),
        "bias": bool(bias),
        "lr": check_number("lr", lr, above=0),
        "device": entries.values.device,
    }
    if resume is None:
        return loop.run(_LowRankFit(entries, _start(entries, identity, resolve_seed(seed)), []))
    check_identity(resume, identity)
    return loop.run(_LowRankFit(entries, copy.deepcopy(resume._state), history_of(resume)))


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
        for parameter in model.parameters():
            parameter.mul_(state.spread ** (1 / parameter.ndim))
        model.mean.fill_(state.mean)
        model._ids = self.entries.ids
        squared_errors = self.descend(0.0, 0)  # A step of 0 measures and moves nothing.
        penalty = state.identity["l2"] * _squared_uses(state.model, self.entries)
        objective = (squared_errors + penalty) / (2 * len(self.entries.values))
        return Solution(model, objective, self.history, None, state, columns=self.entries.names)


def _start(entries: Entries, identity: dict[str, Any], seed: int) -> _Progress:
    values = entries.values
    generator = derive_generator(seed, "factors")
    model = LowRank(*entries.shape, identity["rank"], device=values.device, dtype=values.dtype).requires_grad_(False)
    for factors, counts in zip((model.row_factors, model.column_factors), entries.counts, strict=True):
        factors.copy_(_INITIAL_SD * torch.randn(factors.shape, generator=generator, device="cpu"))
        factors.mul_(counts[:, None] > 0)
    usual = _without_outliers(values)
    mean = float(usual.mean()) if identity["bias"] else 0.0
    return _Progress(model, identity, seed, mean, float((usual - mean).square().mean().sqrt()) or 1.0)


def _without_outliers(values: Tensor) -> Tensor:
    """One wild value would inflate the spread until the penalty flattened everything else."""
    sample = values[:: 1 + len(values) // 10_000].cpu().numpy()
    low = float(np.quantile(sample, 0.01, method="higher"))
    high = float(np.quantile(sample, 0.99, method="lower"))
    if high <= low:
        return values
    is_usual = (values >= low - _FENCE * (high - low)) & (values <= high + _FENCE * (high - low))
    if is_usual.all():
        return values
    usual = values[is_usual]
    if values.var() > 4 * usual.var():
        warn(
            f"observed has outliers, such as {float(values[(values - low).abs().argmax()]):g} where most values lie "
            f"from {low:.3g} to {high:.3g}, and they will distort the predictions for their rows and columns; drop "
            "them if they are codes or slips, and take numpy.log1p of counts"
        )
    return usual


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
