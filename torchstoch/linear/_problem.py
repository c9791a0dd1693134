"""An objective: checked data and targets, a loss and a penalty."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._data.rows import as_tensor
from .._kernels.linear.losses import SQUARED, differentiate
from ._design import Design, Order

_MOST_PARTIAL_ENTRIES = 2**22


@dataclass
class Problem:
    """The mean of `shares` × the loss, plus (l2 / 2) ‖weights‖². `shares` is empty if all are 1.

    `targets` has a row for each example: its values, or the number of its class in `classes`.
    """

    design: Design
    targets: Tensor
    shares: Tensor
    classes: NDArray[Any] | None
    loss: int
    l2: float
    bias: bool

    @classmethod
    def build(cls, X: Any, y: Any, sample_weight: Any, classes: Any, loss: int, l2: float, bias: bool) -> "Problem":
        """Its `shares` are the weights as given; see `normalised`."""
        design = Design(X)
        if y is None:
            raise ValueError("y is missing; pass the targets, or as X an iterator of (X, y) batches")
        if loss == SQUARED:
            targets = as_tensor(y, "y").detach()
        else:
            classes = find_classes(y) if classes is None else classes
            targets = _number_labels(_labels(y), classes)
        if targets.ndim not in (1, 2) or len(targets) != design.rows or not targets.numel():
            raise ValueError(f"y has shape {tuple(targets.shape)}, but X has {design.rows} rows; give one target a row")
        targets = targets.reshape(design.rows, -1).to(design.device, torch.float64).contiguous()
        if not targets.isfinite().all():
            raise ValueError("y has NaN or infinite values; drop those rows")
        return cls(design, targets, _shares(sample_weight, design), classes, loss, l2, bool(bias))

    @classmethod
    def joined(cls, problems: list["Problem"]) -> "Problem":
        """The batches of a stream as one."""
        if len(problems) == 1:
            return problems[0]
        designs = [each.design for each in problems]
        tables = [each.table.to_sparse_coo() if designs[0].sparse else each.table.to_dense() for each in designs]
        shares = [each.shares if len(each.shares) else torch.ones_like(each.targets[:, 0]) for each in problems]
        targets = torch.cat([each.targets for each in problems])
        return replace(problems[0], design=Design(torch.cat(tables)), targets=targets, shares=torch.cat(shares))

    def mean_weight(self) -> float:
        if not (mean := float(self.shares.mean()) if len(self.shares) else 1.0):
            raise ValueError("sample_weight must be finite and at least 0, and not all 0")
        return mean

    def normalised(self, mean_weight: float | None = None) -> "Problem":
        return replace(self, shares=self.shares / (mean_weight or self.mean_weight()))

    @property
    def outputs(self) -> int:
        return self.targets.shape[1] if self.classes is None else 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What every compiled loop takes after its rows."""
        return self.targets.numpy(), self.shares.numpy(), self.loss

    def slopes(self, features: Tensor, rows: Tensor, weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """In plain PyTorch: the sum of some examples' losses, and their derivatives in the scores."""
        scores = (features @ weights.to(features.dtype).T).double() + biases
        losses, slopes = differentiate(self.loss, scores, self.targets[rows])
        shares = self.shares[rows] if len(self.shares) else torch.ones_like(losses)
        return losses @ shares, slopes * shares[:, None]

    def objective(self, weights: Tensor, biases: Tensor, order: Order | None = None) -> float:
        """Over the examples in `order`, or all."""
        total = self.sum_losses(weights, biases, order=order)[0]
        return total / (self.design.rows if order is None else len(order)) + self.penalty(weights)

    def penalty(self, weights: Tensor) -> float:
        return self.l2 / 2 * float(weights.double().square().sum())

    def sum_losses(
        self,
        weights: Tensor,
        biases: Tensor,
        gradient: bool = False,
        slopes: Tensor | None = None,
        order: Order | None = None,
    ) -> tuple[float, Tensor]:
        """The sum of the losses and, if asked, of their gradients, with the bias last. `slopes` receives theirs."""
        design = self.design
        width = self.design.columns + 1
        if not self.is_compiled:
            total = biases.new_zeros(())
            sums = biases.new_zeros(self.outputs, width)
            for rows in design.chunks() if order is None else torch.from_numpy(order).to(design.device).split(256):
                loss, own = self.slopes(features := design.take(rows), rows, weights, biases)
                total += loss
                if gradient:
                    sums += torch.cat([own.T.to(features.dtype) @ features, own.sum(0)[:, None]], 1)
                if slopes is not None:
                    slopes[rows] = own
            return float(total), sums

        from .._kernels.linear.solvers import evaluate

        # The blocks do not depend on the threads, so neither does the rounding.
        blocks = min(max(_MOST_PARTIAL_ENTRIES // (self.outputs * width), 2), 16)
        losses = np.zeros(blocks)
        partial = np.zeros((blocks * self.outputs * gradient, width))
        model = weights.contiguous().numpy(), biases.numpy()
        for piece in design.pieces(np.arange(design.rows) if order is None else order):
            evaluate(
                *piece, *self.arguments, *model, losses, partial, np.empty((0, 0)) if slopes is None else slopes.numpy()
            )
        return float(losses.sum()), torch.from_numpy(partial.reshape(-1, self.outputs, width).sum(0))

    @property
    def is_compiled(self) -> bool:
        return self.design.device.type == "cpu"

    @cached_property
    def all_squared_lengths(self) -> Tensor:
        """Kept, because SAGA's checksum and its step size would each read the whole table for them."""
        return self.squared_lengths(np.arange(self.design.rows))

    def squared_lengths(self, order: Order) -> Tensor:
        if not self.is_compiled:
            chunks = torch.from_numpy(order).to(self.design.device).split(len(self.design.chunks()[0]))
            return torch.cat([self.design.take(rows).double().square().sum(1) for rows in chunks])

        from .._kernels.linear.solvers import squared_lengths

        lengths = []
        for table, rows, _ in self.design.pieces(order):
            lengths.append(np.empty(len(rows)))
            squared_lengths(table, rows, lengths[-1])
        return torch.from_numpy(np.concatenate(lengths))


def _labels(y: Any) -> NDArray[Any]:
    if isinstance(y, Tensor):
        y = (y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True)
    labels = np.asarray(y)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1:
        raise ValueError(
            f"y must have one label an example, got shape {labels.shape}; for one-hot rows, pass y.argmax(1)"
        )
    if (labels != labels).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
        raise ValueError("y has NaN or infinite labels; drop those rows")
    return labels


def find_classes(y: Any, fewest: int = 2) -> NDArray[Any]:
    try:
        classes = np.unique(_labels(y))
    except TypeError:
        raise ValueError("y has labels that cannot be sorted, such as None among strings; drop those rows") from None
    if len(classes) < fewest:
        raise ValueError(
            f"y has the single class {classes.tolist()}, and a classifier needs two; for a stream, pass classes="
        )
    if len(classes) > 20 and classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(f"y has {len(classes)} different real values, which are hardly classes; use least_squares")
    return classes


def _number_labels(labels: NDArray[Any], classes: NDArray[Any]) -> Tensor:
    if not (is_known := np.isin(labels, classes)).all():
        raise ValueError(
            f"y has the label {labels[~is_known][0]}, which is not among the classes; pass all as classes="
        )
    return torch.from_numpy(np.searchsorted(classes, labels))


def _shares(sample_weight: Any, design: Design) -> Tensor:
    if sample_weight is None:
        return torch.empty(0, dtype=torch.float64, device=design.device)
    shares = as_tensor(sample_weight, "sample_weight").detach().to(design.device, torch.float64)
    if shares.shape != (design.rows,):
        raise ValueError(f"sample_weight has shape {tuple(shares.shape)}, but X has {design.rows} rows")
    if not (shares.isfinite().all() and shares.min() >= 0):
        raise ValueError("sample_weight must be finite and at least 0")
    return shares.contiguous()
