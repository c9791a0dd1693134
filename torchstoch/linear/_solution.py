"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ._design import Design

Record = dict[str, float]


@dataclass
class Solution:
    """A fitted model.

    Attributes:
        model: An `nn.Linear`, or a `LowRank`. With two classes it has one output, which is positive for the second.
        objective: The mean loss plus the penalty, at `model`. For a stream, an estimate from its latest batches.
        history: For each epoch, its `epoch`, `seconds`, and `loss`, the mean that the steps met on their way;
            and its `objective`, if `tol` or `callback` called for the extra pass that it takes. A stream has
            a record, in place of an epoch, each time its count of batches has grown by a tenth.
        classes: A classifier's labels, sorted, as a NumPy array.
    """

    model: Any
    objective: float
    history: list[Record] = field(repr=False)
    classes: Any = None
    _state: Any = field(default=None, repr=False)

    @torch.no_grad()
    def predict(self, X: Any) -> Any:
        """Labels or values: a tensor if `X` is one and the labels are numbers, and otherwise a NumPy array."""
        if not isinstance(self.model, nn.Linear):
            raise ValueError("predict is for linear models; call solution.model(rows, columns)")
        design = Design(X)
        weight = self.model.weight
        if design.columns != weight.shape[1]:
            raise ValueError(f"X has {design.columns} columns, but the model was fitted to {weight.shape[1]}")
        weight = weight.to(design.device, design.dtype).T
        scores = (
            design.table @ weight
            if design.sparse
            else torch.cat([design.take(rows) @ weight for rows in design.chunks()])
        )
        if not scores.isfinite().all():
            design.check_finite()
        scores += 0 if self.model.bias is None else self.model.bias.to(scores)
        if self.classes is None:
            return scores.squeeze(1) if isinstance(X, Tensor) else scores.squeeze(1).numpy()
        numbers = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()
        labels = self.classes[numbers.cpu().numpy()]
        return (
            torch.from_numpy(labels).to(X.device) if isinstance(X, Tensor) and labels.dtype.kind in "biuf" else labels
        )


@torch.no_grad()
def as_module(weights: Tensor, biases: Tensor | None, dtype: torch.dtype) -> nn.Linear:
    """Built on the meta device, so that the global random stream stays as it is."""
    module = nn.Linear(weights.shape[1], len(weights), biases is not None, device="meta")
    module.weight = nn.Parameter(weights.to(dtype, copy=True))
    if biases is not None:
        module.bias = nn.Parameter(biases.to(dtype, copy=True))
    return module
