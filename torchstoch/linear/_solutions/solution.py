"""What a fit returns."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..._data.frames import is_frame, match_columns
from ..._kernels.linear.losses import LOGISTIC
from ..._storage.files import PathLike
from .._problems.design import Design
from .files import read_solution, write_solution
from .modules import LowRank

_PIECE_SCORES = 2**22

Record = dict[str, float]


@dataclass
class Solution:
    """A fitted model.

    Attributes:
        model: An `nn.Linear`, or a `LowRank`. With two classes it has one output, which is positive for the second.
        objective: The mean loss plus the penalty, at `model`. For a long stream it is estimated from a sample.
        history: For each epoch, its `epoch`, `seconds`, and `loss`, the mean that the steps met on their way;
            and its `objective`, if a tolerance or a callback called for it. A stream has a record, in place of an
            epoch, each time its count of rows has grown by a tenth.
        classes: A classifier's labels, sorted, as a NumPy array.
        converged: Whether the fit met its tolerance. It is False after a fixed number of epochs, which tests nothing.
        gap: A bound, by duality, on how far `objective` is above the optimum, or None if there is none.
        columns: The names of the columns, if the model was fitted to a frame.
        pickles_rows: The solution of a stream holds some of its rows, which a pickle leaves out. Set this to True to
            keep them in, so that a fit which resumes from the pickle ends exactly as an unbroken one would.
    """

    model: Any
    objective: float
    history: list[Record] = field(repr=False)
    classes: Any = None
    _state: Any = field(default=None, repr=False)
    converged: bool = False
    gap: float | None = None
    columns: list[Hashable] | None = field(default=None, repr=False)
    pickles_rows: bool = field(default=False, repr=False)
    _state_without_rows: Any = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        if self.pickles_rows or self._state_without_rows is None:
            return vars(self)
        return vars(self) | {"_state": self._state_without_rows, "_state_without_rows": None}

    # Copies keep the rows, so they must not go by way of `__getstate__`.
    def __copy__(self) -> "Solution":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Solution":
        return replace(self, **{each.name: copy.deepcopy(getattr(self, each.name), memo) for each in fields(self)})

    @torch.no_grad()
    def predict(self, X: Any) -> Any:
        """Return labels or values: a tensor if `X` is one and the labels are numbers, and otherwise a NumPy array.

        Args:
            X: A table in any form that the fit takes. A frame's columns are matched by name. For a low-rank model, it
                is a frame of users and items, or a tuple (rows, columns).
        """
        if isinstance(self.model, LowRank):
            rows, columns = self._pairs(X)
            return _in_form_of(rows, self.model(rows, columns))
        if self.classes is None:
            return self.scores(X)
        parts = self._scores(X)
        numbers = torch.cat([part.argmax(1) if part.shape[1] > 1 else (part[:, 0] > 0).long() for part in parts])
        labels = self.classes[numbers.cpu().numpy()]
        is_tensor = isinstance(X, Tensor) and labels.dtype.kind in "biuf"
        return torch.from_numpy(labels).to(X.device) if is_tensor else labels

    def scores(self, X: Any) -> Any:
        """Return w·x + b for the rows of `X`, of shape (rows,) if the model has one output, or else (rows, outputs)."""
        return _in_form_of(X, torch.cat(list(self._scores(X))).squeeze(1))

    def probabilities(self, X: Any) -> Any:
        """Return the probability of each of `classes` for the rows of `X`, of shape (rows, classes)."""
        if self._state is None or self._state.identity.get("loss") != LOGISTIC:
            raise ValueError("only a solution from logistic has probabilities; fit with it, or rank by scores(X)")
        scores = torch.cat(list(self._scores(X)))
        is_binary = scores.shape[1] == 1
        return _in_form_of(X, torch.cat([-scores, scores], 1).sigmoid() if is_binary else scores.softmax(1))

    def save(self, path: PathLike) -> None:
        """Write it to `path`, atomically, as tensors and plain values. The state of its solver is left out."""
        write_solution(path, vars(self) | {"_state": self._state_without_rows or self._state})

    @classmethod
    def load(cls, path: PathLike, *, device: torch.device | str = "cpu") -> "Solution":
        """Read the file at `path` that `save` wrote, with the model on `device`. No code in the file is run."""
        solution = cls(**read_solution(path))
        solution.model.to(device)
        return solution

    @torch.no_grad()
    def _scores(self, X: Any) -> Iterator[Tensor]:
        """Yield them for a few rows at a time."""
        if isinstance(self.model, LowRank):
            raise ValueError("scores are for linear models; call predict, or solution.model(rows, columns)")
        design = Design(match_columns(X, self.columns, "X"))
        weight = self.model.weight
        if design.columns != weight.shape[1]:
            raise ValueError(f"X has {design.columns} columns, but the model was fitted to {weight.shape[1]}")
        dtype = torch.promote_types(design.dtype, weight.dtype)
        # A column far from 0 cancels against the bias, so the sums are taken in float64.
        weight = weight.to(design.device).double().T
        bias = 0 if self.model.bias is None else self.model.bias.to(design.device)
        every_row = torch.arange(design.rows, device=design.device)
        for rows in every_row.split(max(1, _PIECE_SCORES // weight.shape[1])):
            if design.sparse:
                scores = (design if len(rows) == design.rows else design.select(rows)).table.double() @ weight
            else:
                scores = torch.cat([design.take(chunk).double() @ weight for chunk in design.chunks(rows)])
            if not scores.isfinite().all():
                design.check_finite()
            yield (scores + bias).to(dtype).to(design.home)

    def _pairs(self, X: Any) -> tuple[Any, Any]:
        if is_frame(X) and X.shape[1] >= 2:
            X = match_columns(X, self.columns and self.columns[:2], "X")
            return X.iloc[:, 0], X.iloc[:, 1]
        if not isinstance(X, tuple) or len(X) != 2:
            raise ValueError("X must be a frame of users and items, or a tuple (rows, columns), for a low-rank model")
        return X


def _in_form_of(data: Any, result: Tensor) -> Any:
    return result if isinstance(data, Tensor) else result.cpu().numpy()
