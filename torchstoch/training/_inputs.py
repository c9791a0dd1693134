"""The checks of a model and its data that come before any training."""

from typing import Any

from .._checks import check_finite
from .._data.rows import Rows, as_labels, check_row_order
from ..nn._belief_net import BeliefNet, check_model


def check_trainable(model: Any) -> None:
    """Refuse a model whose weights are not finite, or are not parameters that training could change."""
    check_model(model)
    model._plain_state()
    check_finite(model)


def training_rows(model: BeliefNet, data: Any, labels: Any, mask: Any, name: str = "data") -> Rows:
    """Return `data` as checked rows, with their labels and their gaps."""
    if bool(model.classes) == (labels is None):
        raise ValueError("labels go with a DBN that has classes; give both or neither, and see also fine_tune")
    if model.classes or mask is not None:
        check_row_order(data, "labels" if model.classes else "mask")
    rows = model._rows(data, name, mask)
    if model.classes:
        rows.labels = as_labels(labels, len(rows), model.classes)
    return rows
