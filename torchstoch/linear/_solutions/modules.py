"""The models that the fits return."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..._checks import check_count
from .ids import UNSEEN, Ids


class LowRank(nn.Module):
    """Entry (i, j) is mean + row_bias[i] + column_bias[j] + row_factors[i] · column_factors[j].

    Args:
        rows: How many rows, or users, the matrix has.
        columns: How many columns, or items.
        rank: The length of a row's factors.
        device: Of the parameters.
        dtype: Of the parameters.
    """

    mean: Tensor
    _ids: tuple[Ids, Ids] | None = None

    def __init__(
        self, rows: int, columns: int, rank: int, *, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.row_factors = nn.Parameter(torch.zeros(rows, rank, device=device, dtype=dtype))
        self.column_factors = nn.Parameter(self.row_factors.new_zeros(columns, rank))
        self.row_bias = nn.Parameter(self.row_factors.new_zeros(rows))
        self.column_bias = nn.Parameter(self.row_factors.new_zeros(columns))
        self.register_buffer("mean", self.row_factors.new_zeros(()))

    @property
    def row_ids(self) -> NDArray[Any]:
        """The id of each row of `row_factors`. Unless the model was fitted to ids, they are 0, 1, 2, ..."""
        return np.arange(len(self.row_bias)) if self._ids is None else self._ids[0].values

    @property
    def column_ids(self) -> NDArray[Any]:
        """The id of each row of `column_factors`."""
        return np.arange(len(self.column_bias)) if self._ids is None else self._ids[1].values

    def forward(self, rows: Any, columns: Any) -> Tensor:
        """Return the entries at these ids or indices, which broadcast.

        A row or column that the model has not seen has a bias and factors of 0. Among indices, those are −1, which is
        pandas' code for an unknown category, and any past the end.
        """
        row_factors, row_bias = _look_up(self.row_factors, self.row_bias, self._positions(rows, 0))
        column_factors, column_bias = _look_up(self.column_factors, self.column_bias, self._positions(columns, 1))
        return self.mean + row_bias + column_bias + (row_factors * column_factors).sum(-1)

    @torch.no_grad()
    def top(self, row: Any, count: int = 10, *, exclude: Any = ()) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the ids of the columns with the highest entries in one row, best first, and those entries.

        Args:
            row: The id or index of a user. For one that is unseen, the items' biases decide.
            count: The most columns to return.
            exclude: Columns to leave out, such as the items that this user has rated.
        """
        position = self._positions(row, 0)
        if position.ndim:
            raise ValueError(f"row must be a single id, got shape {tuple(position.shape)}; call top for each")
        factors, bias = _look_up(self.row_factors, self.row_bias, position)
        entries = self.mean + bias + self.column_bias + self.column_factors @ factors
        excluded = self._positions(list(exclude) if isinstance(exclude, set | frozenset) else exclude, 1)
        is_candidate = torch.ones_like(entries, dtype=torch.bool)
        is_candidate[excluded[excluded != UNSEEN]] = False
        candidates = is_candidate.nonzero()[:, 0]
        best = entries[candidates].topk(min(check_count("count", count), len(candidates)))
        return self.column_ids[candidates[best.indices].cpu().numpy()], best.values.cpu().numpy()

    def _positions(self, ids: Any, side: int) -> Tensor:
        name = ("rows", "columns")[side]
        device = self.mean.device
        if self._ids is not None:
            return torch.from_numpy(self._ids[side].positions(ids, name)).to(device)
        if not isinstance(ids, Tensor):
            ids = np.array(ids)
            if ids.dtype.kind not in "biuf":
                raise ValueError(f"{name} must be indices, as in the fit; to use other ids, fit to a frame of them")
        indices = torch.as_tensor(ids, device=device)
        is_whole = not (indices.is_floating_point() or indices.dtype == torch.bool)
        if indices.numel() and (not is_whole or indices.long().min() < UNSEEN):
            raise ValueError(f"{name} must be whole numbers from 0, or -1 for one that the model has not seen")
        indices = indices.long()
        return indices.where(indices < len((self.row_bias, self.column_bias)[side]), UNSEEN)


def _look_up(factors: Tensor, biases: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    is_seen = positions != UNSEEN
    return factors[positions] * is_seen[..., None], biases[positions] * is_seen


@torch.no_grad()
def as_module(coefficients: Tensor, bias: bool) -> nn.Linear:
    """Return a copy as a module, which is built on the meta device so that the global RNG stays as it is."""
    module = nn.Linear(coefficients.shape[1] - 1, len(coefficients), bias, device="meta")
    module.weight = nn.Parameter(coefficients[:, :-1].clone(memory_format=torch.contiguous_format))
    if bias:
        module.bias = nn.Parameter(coefficients[:, -1].clone(memory_format=torch.contiguous_format))
    return module
