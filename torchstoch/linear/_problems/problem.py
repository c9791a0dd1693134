"""An objective: checked data and targets, a loss and a penalty.

Throughout the package, *coefficients* are a float64 tensor of shape (outputs, columns + 1): the weights, then the bias.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._checks import device_memory
from ..._data.rows import as_tensor
from ..._kernels.linear.arguments import Indices, Loss
from ..._kernels.linear.losses import HINGE, SQUARED, differentiate
from ..._processes import ProcessGroup
from .design import Design
from .labels import class_factors, find_classes, number_labels

_MOST_PARTIAL_ENTRIES = 2**21
_MOST_RARE_CLASSES = 5000


def block_count(sums: int, entries: int) -> int:
    """Return into how many blocks a pass over `entries` is cut, if each block has this many `sums` of its own."""
    return max(2, min(16, _MOST_PARTIAL_ENTRIES // sums, entries // (16 * sums)) // 2 * 2)


@dataclass
class Problem:
    """The mean of `sample_weight` × the loss, plus (l2 / 2) ‖weights‖².

    Attributes:
        targets: Each example's values, or the number of its class in `classes`, of shape (rows, outputs or 1).
        sample_weight: Of shape (rows,), or empty if all are 1. `normalised` brings their mean to 1.
        loss: `SQUARED`, `HINGE` or `LOGISTIC`.
        bias: Whether the model has one.
    """

    design: Design
    targets: Tensor
    sample_weight: Tensor
    classes: NDArray[Any] | None
    loss: int
    l2: float
    bias: bool

    @classmethod
    def build(
        cls, design: Design, y: Any, sample_weight: Any, *, classes: Any, loss: int, l2: float, bias: bool
    ) -> "Problem":
        """Check a user's targets and weights. Without `classes`, a classifier has those in `y`."""
        if y is None:
            raise ValueError("y is missing; pass the targets, or as X an iterator of (X, y) batches")
        if loss == SQUARED:
            targets = as_tensor(y, "y").detach()
        else:
            classes = find_classes(y) if classes is None else classes
            targets = number_labels(y, classes)
        if targets.ndim not in (1, 2) or len(targets) != design.rows or not targets.numel():
            raise ValueError(f"y has shape {tuple(targets.shape)}, but X has {design.rows} rows; give one target a row")
        targets = targets.reshape(design.rows, -1).to(design.device).double().contiguous()
        if not targets.isfinite().all():
            raise ValueError("y has NaN or infinite values; drop those rows")
        weights = _checked_weights(sample_weight, design)
        return cls(design.without_repeats(), targets, weights, classes, loss, l2, bool(bias))

    def check_labels(self) -> None:
        """Refuse labels that are hardly classes, such as the rows' own ids."""
        if self.classes is not None and len(self.classes) > max(_MOST_RARE_CLASSES, self.design.rows / 10):
            raise ValueError(
                f"y has {len(self.classes):,} different labels in {self.design.rows:,} rows, which are hardly classes; "
                "merge the rare ones, or use least_squares"
            )

    def check_memory(self, models: int, scores: int = 0) -> None:
        """Refuse a fit that has no room for so many sets of coefficients, and of the scores of all rows."""
        design = self.design
        model_size = 8 * models * self.outputs * design.columns
        score_size = 8 * scores * self.outputs * design.rows
        if model_size + score_size > device_memory(design.device):
            is_wide = model_size > score_size
            remedy = "drop the unused columns, or hash them into fewer" if is_wide else "pass method='sgd' and epochs"
            raise ValueError(
                f"fitting {self.outputs:,} outputs to {design.rows:,} rows of {design.columns:,} columns needs "
                f"{(model_size + score_size) / 1e9:,.0f} GB, which is more than there is; {remedy}"
            )

    @classmethod
    def joined(cls, problems: Sequence["Problem"]) -> "Problem":
        """Return a copy of the examples of all."""
        is_weighted = any(len(each.sample_weight) for each in problems)
        return replace(
            problems[0],
            design=Design.joined([each.design for each in problems]),
            targets=torch.cat([each.targets for each in problems]),
            sample_weight=torch.cat([each.row_weights if is_weighted else each.sample_weight for each in problems]),
        )

    def select(self, rows: Tensor) -> "Problem":
        """Return a copy of some examples."""
        design = self.design.select(rows)
        return replace(self, design=design, targets=self.targets[rows], sample_weight=self.row_weights[rows])

    @property
    def outputs(self) -> int:
        if self.classes is None:
            return self.targets.shape[1]
        return 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the columns."""
        return self.outputs, self.design.columns

    @property
    def is_compiled(self) -> bool:
        return self.design.device.type == "cpu"

    @property
    def kernel_loss(self) -> Loss:
        return Loss(self.loss, self.targets.numpy(), self.sample_weight.numpy())

    @property
    def row_weights(self) -> Tensor:
        """`sample_weight`, written out if all are 1."""
        return self.sample_weight if len(self.sample_weight) else self.targets.new_ones(self.design.rows)

    def mean_weight(self) -> float:
        return float(self.sample_weight.mean()) if len(self.sample_weight) else 1.0

    def normalised(self, mean_weight: float | None = None) -> "Problem":
        """Return the problem with its weights divided by `mean_weight`, or by their own mean."""
        mean_weight = self.mean_weight() if mean_weight is None else mean_weight
        if mean_weight == 0:
            raise ValueError("sample_weight must be finite and at least 0, and not all zero")
        return self if mean_weight == 1 else replace(self, sample_weight=self.row_weights / mean_weight)

    def class_totals(self) -> NDArray[Any]:
        """Return the total sample weight of each class."""
        assert self.classes is not None
        return np.bincount(self.targets[:, 0].long().cpu().numpy(), self.row_weights.cpu().numpy(), len(self.classes))

    def with_class_weight(self, class_weight: Any, processes: ProcessGroup) -> "Problem":
        if class_weight is None or self.classes is None:
            return self
        labels = self.targets[:, 0].long()
        totals = np.sum(processes.gather(self.class_totals()), 0)
        factors = self.targets.new_tensor(class_factors(class_weight, self.classes, totals))
        return replace(self, sample_weight=self.row_weights * factors[labels])

    def repeats(self, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return a list of the rows in which each comes in proportion to its `importance`, but at least once.

        Also returns the weight that a visit to each row must have for a pass over the list to be unbiased. This does
        for skewed weights what sampling in proportion does, with less noise. A row of no importance is left out.
        """
        counts = (importance / (2 * importance.mean())).ceil().nan_to_num(1).long()
        rows = torch.arange(self.design.rows, device=counts.device).repeat_interleave(counts)
        return rows, self.row_weights / counts.clamp(min=1) * (len(rows) / self.design.rows)

    def start(self, processes: ProcessGroup | None = None) -> Tensor:
        """Return the coefficients from which a fit starts: zeros, but a regression's bias is the mean target."""
        coefficients = self.targets.new_zeros(self.outputs, self.design.columns + 1)
        if self.bias and self.loss == SQUARED:
            coefficients[:, -1] = self.row_weights @ self.targets / self.design.rows
            (processes or ProcessGroup()).average(coefficients)
        return coefficients

    def first_objective(self, processes: ProcessGroup | None = None) -> float:
        """Return the objective at `start`, but no less than what rounding a model to float32 can cost."""
        if self.classes is not None:
            return float(self.outputs) if self.loss == HINGE else math.log(len(self.classes))
        return float(self.first_losses(processes).sum())

    def first_losses(self, processes: ProcessGroup | None = None) -> Tensor:
        """Return each output's part of a regression's `first_objective`."""
        squares = (self.targets - self.start(processes)[:, -1]).square() + 1e-14 * self.targets.square()
        losses = self.row_weights @ squares / (2 * len(squares))
        (processes or ProcessGroup()).average(losses)
        return losses

    def slopes(self, features: Tensor, rows: Tensor, weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Return, in plain PyTorch, the sum of some examples' losses and their derivatives in the scores."""
        scores = (features @ weights.to(features.dtype).T).double() + biases
        losses, slopes = differentiate(self.loss, scores, self.targets[rows])
        factors = self.sample_weight[rows] if len(self.sample_weight) else torch.ones_like(losses)
        return losses @ factors, slopes * factors[:, None]

    def objective(self, coefficients: Tensor, order: Indices | None = None) -> float:
        """Return the objective over the examples in `order`, or over all."""
        total = self.sum_losses(coefficients, order=order)[0]
        return total / (self.design.rows if order is None else len(order)) + self.penalty(coefficients)

    def penalty(self, coefficients: Tensor) -> float:
        return self.l2 / 2 * float(coefficients[:, :-1].square().sum())

    def sum_losses(
        self,
        coefficients: Tensor,
        *,
        gradient: bool = False,
        slopes: Tensor | None = None,
        order: Indices | None = None,
    ) -> tuple[float, Tensor]:
        """Return the sum of the losses and, if asked, that of their gradients in the coefficients.

        Args:
            slopes: If given, it receives the losses' derivatives in the scores, of shape (rows, outputs).
            order: The examples to sum over; by default all.
        """
        design = self.design
        if not self.is_compiled:
            total = coefficients.new_zeros(())
            sums = torch.zeros_like(coefficients)
            for rows in design.chunks(None if order is None else torch.from_numpy(order).to(design.device)):
                features = design.take(rows).double()
                loss, own_slopes = self.slopes(features, rows, coefficients[:, :-1], coefficients[:, -1])
                total += loss
                if gradient:
                    sums[:, :-1] += own_slopes.T @ features
                    sums[:, -1] += own_slopes.sum(0)
                if slopes is not None:
                    slopes[rows] = own_slopes
            return float(total), sums

        from ..._kernels.linear.passes import evaluate

        losses = np.zeros(block_count(coefficients.numel(), design.stored * self.outputs))
        partial = np.zeros((len(losses) * self.outputs * gradient, design.columns + 1))
        all_slopes = np.empty((0, 0)) if slopes is None else slopes.numpy()
        for table, visits in design.pieces(np.arange(design.rows) if order is None else order):
            evaluate(table, visits, self.kernel_loss, coefficients.contiguous().numpy(), losses, partial, all_slopes)
        return float(losses.sum()), torch.from_numpy(partial.reshape(-1, *coefficients.shape).sum(0))

    @cached_property
    def squared_lengths(self) -> Tensor:
        """Each row's squared length. It is kept, because several things would each read the whole table for it."""
        if not self.is_compiled:
            return torch.cat([self.design.take(rows).double().square().sum(1) for rows in self.design.chunks()])

        from ..._kernels.linear.passes import measure_rows

        lengths = np.empty(self.design.rows)
        for table, visits in self.design.pieces(np.arange(self.design.rows)):
            measure_rows(table, visits, lengths)
        return torch.from_numpy(lengths)


def _checked_weights(sample_weight: Any, design: Design) -> Tensor:
    if sample_weight is None:
        return torch.empty(0, dtype=torch.float64, device=design.device)
    weights = as_tensor(sample_weight, "sample_weight").detach().to(design.device).double()
    if weights.shape != (design.rows,):
        raise ValueError(f"sample_weight has shape {tuple(weights.shape)}, but X has {design.rows} rows")
    if not (weights.isfinite().all() and weights.min() >= 0):
        raise ValueError("sample_weight must be finite and at least 0")
    return weights.contiguous()
