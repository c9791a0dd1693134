"""Matrix completion."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._checks import check_count, check_number, memory_advice
from .._seeds import derive_generator, derive_seed, resolve_seed
from ._entries import Entries
from ._epochs import Callback, Epochs
from ._fitting import resumed
from ._solution import Solution

_STEP = 0.04  # For values of unit spread.
_STEADY_STEPS = 200  # The step has halved once a row or column has had about this many.
_INITIAL_SD = 0.1
_GPU_BATCH = 4096


class LowRank(nn.Module):
    """Entry (i, j) is mean + row_bias[i] + column_bias[j] + row_factors[i] · column_factors[j]."""

    mean: Tensor

    def __init__(
        self, rows: int, columns: int, rank: int, *, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.row_factors = nn.Parameter(torch.zeros(rows, rank, device=device, dtype=dtype))
        self.column_factors = nn.Parameter(self.row_factors.new_zeros(columns, rank))
        self.row_bias = nn.Parameter(self.row_factors.new_zeros(rows))
        self.column_bias = nn.Parameter(self.row_factors.new_zeros(columns))
        self.register_buffer("mean", self.row_factors.new_zeros(()))

    def forward(self, rows: Any, columns: Any) -> Tensor:
        """The entries at these indices, which broadcast."""
        rows, columns = (torch.as_tensor(each, device=self.mean.device) for each in (rows, columns))
        products = (self.row_factors[rows] * self.column_factors[columns]).sum(-1)
        return self.mean + self.row_bias[rows] + self.column_bias[columns] + products


@dataclass
class _Progress:
    """`model` is of the values less `mean`, over `spread`."""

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

    The values are first standardised, so `l2`, `lr` and the objective do not depend on their units. An entry's loss
    is half its squared error, plus l2 / 2 times the squares of the factors and biases that it uses. A row or column
    with no entry has factors of 0. Arguments that are not listed are as for `svm`.

    Args:
        observed: A tuple (rows, columns, values); a sparse matrix, whose stored entries are the observed ones, zeros
            included; or a dense one with NaN in the gaps.
        shape: For a tuple; by default just large enough.
        bias: Fit a mean, and a bias for each row and column.
        lr: The step of the first epoch. It then falls as 1 / (1 + steps for each row or column / 200).

    Example:
        >>> table = torch.outer(torch.arange(1.0, 21), torch.arange(1.0, 21))
        >>> table[9, 9] = torch.nan
        >>> round(low_rank(table, rank=2, l2=0, epochs=200, seed=0).model(9, 9).item())
        100
    """
    entries = Entries.read(observed, shape)
    loop = Epochs(epochs, tol, callback, progress)
    rank = check_count("rank", rank)
    l2 = check_number("l2", l2, at_least=0)
    lr = check_number("lr", lr, above=0)
    identity = {"shape": entries.shape, "rank": rank, "l2": l2, "bias": bias, "lr": lr, "device": entries.values.device}
    state = _start(entries, identity, resolve_seed(seed)) if resume is None else resumed(resume, identity)
    history = [] if resume is None else copy.deepcopy(resume.history)
    model = state.model
    entries = entries.standardised(state.mean, state.spread)
    descend = (_compiled if entries.values.is_cpu else _in_batches)(model, entries, l2, bias, state.seed)

    def epoch(number: int) -> float:
        step = lr / (1 + (number - 1) * len(entries.values) / max(entries.shape) / _STEADY_STEPS)
        if not math.isfinite(
            loss := descend(step, derive_seed(state.seed, "order", number)) / (2 * len(entries.values))
        ):
            raise FloatingPointError(f"the fit diverged in epoch {number}; lower lr={lr:g}, or clip outlying values")
        return loss

    def solution() -> Solution:
        result = copy.deepcopy(model).requires_grad_()
        for parameter in result.parameters():
            parameter *= state.spread ** (1 / parameter.ndim)
        result.mean.fill_(state.mean)
        squared_errors = descend(0.0, 0)  # A step of 0 measures and moves nothing.
        objective = (squared_errors + l2 * _squared_uses(model, entries)) / (2 * len(entries.values))
        return Solution(result, objective, history, None, state)

    return loop.run(history, epoch, solution)


def _start(entries: Entries, identity: dict[str, Any], seed: int) -> _Progress:
    values = entries.values
    generator = derive_generator(seed, "factors")
    model = LowRank(*entries.shape, identity["rank"], device=values.device, dtype=values.dtype).requires_grad_(False)
    for factors, counts in zip((model.row_factors, model.column_factors), entries.counts, strict=True):
        factors.copy_(_INITIAL_SD * torch.randn(factors.shape, generator=generator, device="cpu")).mul_(
            counts[:, None] > 0
        )
    mean = float(values.mean()) if identity["bias"] else 0.0
    return _Progress(model, identity, seed, mean, float((values - mean).square().mean().sqrt()) or 1.0)


def _squared_uses(model: LowRank, entries: Entries) -> float:
    """The squares of the factors and biases, each counted once for every entry that uses it."""
    sides = zip(
        (model.row_factors, model.column_factors), (model.row_bias, model.column_bias), entries.counts, strict=True
    )
    return sum(
        float((factors.square().sum(1) + biases.square()).double() @ counts.double())
        for factors, biases, counts in sides
    )


def _compiled(model: LowRank, entries: Entries, l2: float, bias: bool, seed: int) -> Any:
    """A function that makes an epoch at a step size, in an order from a seed, and returns its squared errors' sum."""
    from .._kernels.linear.factors import SIDE, descend_blocks, sort_into_blocks

    arrays = (each.contiguous().numpy() for each in (entries.rows, entries.columns, entries.values))
    blocked = sort_into_blocks(*arrays, derive_seed(seed, "blocks") % 2**32)
    state = [each.numpy() for each in model.parameters()]

    def descend(step: float, order_seed: int) -> float:
        errors = np.zeros(SIDE * SIDE)
        settings = np.array([step, 1 - step * l2, step * bias], state[0].dtype)
        random = np.random.default_rng(order_seed)
        columns = random.permutation(SIDE)
        for shift in random.permutation(SIDE):
            descend_blocks(*blocked, np.arange(SIDE) * SIDE + np.roll(columns, shift), *state, settings, errors)
        return float(errors.sum())

    return descend


def _in_batches(model: LowRank, entries: Entries, l2: float, bias: bool, seed: int) -> Any:
    """`_compiled`, for a GPU. A row that a batch holds many times takes a bounded step, not their sum."""
    sides = ((model.row_factors, model.row_bias), (model.column_factors, model.column_bias))
    device = entries.values.device
    size = min(_GPU_BATCH, len(entries.values) // 100 + 1)

    def descend(step: float, order_seed: int) -> float:
        total = entries.values.new_zeros((), dtype=torch.float64)
        rates = [
            step / (1 + step * counts.to(entries.values) * size / len(entries.values)) for counts in entries.counts
        ]
        for batch in torch.randperm(
            len(entries.values), generator=torch.Generator(device).manual_seed(order_seed), device=device
        ).split(size):
            indices = entries.rows[batch], entries.columns[batch]
            errors = entries.values[batch] - model(*indices)
            used = [factors[at] for (factors, _), at in zip(sides, indices, strict=True)]
            for (factors, biases), at, rate, own, other in zip(sides, indices, rates, used, used[::-1], strict=True):
                factors.index_add_(0, at, rate[at, None] * (errors[:, None] * other - l2 * own))
                biases.index_add_(0, at, rate[at] * (bias * errors - l2 * biases[at]))
            total += errors.square().sum()
        return float(total)

    return descend
