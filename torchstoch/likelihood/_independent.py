"""The likelihood of independent columns, which any model should beat."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._data.rows import Rows, as_tensor
from .._data.summary import DataSummary, Piece
from .._data.weights import check_weights, counting_scale
from .._processes import ProcessGroup
from ..nn._belief_net import BeliefNet, check_model


@torch.no_grad()
def independent_log_likelihood(
    model: BeliefNet,
    data: Any,
    training_data: Any,
    *,
    mask: Any = None,
    training_mask: Any = None,
    sample_weight: Any = None,
) -> Tensor:
    """Return the log-likelihood of each row under independent columns, of shape (rows,), in float64 on the CPU.

    Each column has its smoothed frequencies, or its mean and sd on the scale that the model has for it, in
    `training_data`.

    Args:
        model: It gives the kinds of the columns. Its weights play no part.
        data: The rows to score, as for `log_likelihood`.
        training_data: The rows to which the columns are fitted.
        mask: True where a value of `data` is known.
        training_mask: The same for `training_data`.
        sample_weight: For `training_data`, as for `fit`.

    Example:
        >>> from torchstoch.nn import RBM
        >>> independent_log_likelihood(RBM(2, 1), torch.eye(2), torch.eye(2)).exp().tolist()
        [0.25, 0.25]
    """
    check_model(model)
    rows = model._rows(data, mask=mask)
    rows.check(model._units.check_observed)
    training = model._rows(training_data, "training_data", training_mask)
    if sample_weight is not None:
        weights = check_weights(as_tensor(sample_weight, "sample_weight"), len(training), "sample_weight")
        training.weights = weights * counting_scale(weights)
    units = copy.deepcopy(model._units).cpu().double()
    units.reset_parameters()

    def piece(source: Rows, picks: Tensor) -> Piece:
        known = None if source.known is None else source.known_units(picks).cpu()
        return Piece(source.activities(picks).cpu().double(), known)

    summary = DataSummary(lambda: (piece(training, each) for each in training.chunks(training.count)), ProcessGroup())
    fields = units.start(summary)
    scores = []
    for picks in rows.pieces():
        activities, known = piece(rows, picks)
        terms = units.log_prob(fields.expand_as(activities), activities)
        scores.append((terms if known is None else terms.where(known, 0)).sum(1))
    return torch.cat(scores) + (0 if model.schema is None else model.schema._log_densities(data, rows))
