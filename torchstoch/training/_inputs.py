"""The checks of a model and its data that come before any training."""

from typing import Any

import torch

from .._checks import check_finite
from .._data.frames import is_frame
from .._data.rows import Rows, as_labels, as_table, as_tensor, check_row_order
from .._data.weights import check_weights, counting_scale
from .._processes import ProcessGroup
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
    model._learn_schema(data, name)
    rows = model._rows(data, name, mask)
    if model.classes:
        rows.labels = as_labels(labels, len(rows), model.classes)
    return rows


def validation_rows(model: BeliefNet, data: Any, mask: Any) -> Rows | None:
    """Return held-out `data` as checked rows. Without a `mask`, its gaps are where it is NaN."""
    if data is None and mask is not None:
        raise ValueError("validation_mask goes with validation; give both, or leave it out")
    if data is None:
        return None
    if mask is not None:
        check_row_order(data, "validation_mask")
    elif not (is_frame(data) and model.schema is not None):
        data = as_table(data, "validation")
        if data.layout == torch.strided and data.isnan().any():
            mask = ~data.isnan()
    return model._rows(data, "validation", mask)


def weigh(rows: Rows, data: Any, sample_weight: Any, processes: ProcessGroup) -> None:
    """Give `rows`, which were read from `data`, their weights, on one scale in all processes."""
    check_row_order(data, "sample_weight")
    weights = check_weights(as_tensor(sample_weight, "sample_weight"), len(rows), "sample_weight")
    rows.weights = weights * min(processes.gather(counting_scale(weights)))
