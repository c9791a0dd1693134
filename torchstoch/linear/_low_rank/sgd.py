"""Matrix completion by SGD, under a penalty that the user chose."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._kernels.linear.arguments import Factors, FactorSettings
from ..._seeds import derive_generator, derive_seed
from .._fits.epochs import Fit
from .._solutions.modules import LowRank
from .._solutions.solution import Record, Solution
from .entries import Entries

_STEADY_STEPS = 200  # The step has halved once a row or column has had about this many.
_MOST_GAIN = 0.5  # A step removes at most about this fraction of its entry's error.
_INITIAL_SD = 0.1
_GPU_BATCH = 4096

Descent = Callable[[float, int], float]
"""Makes an epoch at a learning rate, in an order drawn from a seed, and returns the sum of its squared errors."""


@dataclass
class SgdState:
    """What a later call goes on from. `model` is of the values less `mean`, over `spread`."""

    model: LowRank
    identity: dict[str, Any]
    seed: int
    mean: float
    spread: float


class SgdFit(Fit):
    remedy = "raise epochs, tol or l2"

    def __init__(self, entries: Entries, state: SgdState, history: list[Record]) -> None:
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


def start_sgd(entries: Entries, identity: dict[str, Any], seed: int, mean: float, spread: float) -> SgdState:
    values = entries.values
    generator = derive_generator(seed, "factors")
    model = LowRank(*entries.shape, identity["rank"], device=values.device, dtype=values.dtype).requires_grad_(False)
    for factors, counts in zip((model.row_factors, model.column_factors), entries.counts, strict=True):
        factors.copy_(_INITIAL_SD * torch.randn(factors.shape, generator=generator, device="cpu"))
        factors.mul_(counts[:, None] > 0)
    return SgdState(model, identity, seed, mean, spread)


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
    from ..._kernels.linear.factors import SIDE, descend_blocks, sort_into_blocks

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
