"""A classifier's labels, and the weights of its classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._checks import check_number
from ..._data.frames import is_series

_MOST_REAL_CLASSES = 20


def _as_labels(y: Any) -> NDArray[Any]:
    if isinstance(y, Tensor):
        y = (y.float() if y.dtype == torch.bfloat16 else y).numpy(force=True)
    if is_series(y) and y.hasnans:
        raise ValueError("y has NaN or missing labels; drop those rows")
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
    """Return the different labels in `y`, sorted."""
    try:
        classes = np.unique(_as_labels(y))
    except TypeError:
        raise ValueError("y has labels that cannot be sorted, such as None among strings; drop those rows") from None
    if len(classes) < fewest:
        raise ValueError(
            f"y has the single class {classes.tolist()}, and a classifier needs two; for a stream, pass classes="
        )
    if len(classes) > _MOST_REAL_CLASSES and classes.dtype.kind == "f" and (classes % 1).any():
        raise ValueError(f"y has {len(classes)} different real values, which are hardly classes; use least_squares")
    return classes


def number_labels(y: Any, classes: NDArray[Any]) -> Tensor:
    """Return the position of each label in `classes`."""
    labels = _as_labels(y)
    is_known = np.isin(labels, classes)
    if not is_known.all():
        raise ValueError(
            f"y has the label {labels[~is_known][0]}, which is not among the classes; pass all as classes="
        )
    return torch.from_numpy(np.searchsorted(classes, labels))


def class_factors(class_weight: Any, classes: NDArray[Any], totals: NDArray[Any]) -> NDArray[np.float64]:
    """Return the weight of each class, given the `totals` of its examples' own weights."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, out=np.zeros(len(totals)), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(f"class_weight must be 'balanced' or a dict from labels to weights, got {class_weight!r}")
    labels = classes.tolist()
    unknown = [label for label in class_weight if label not in labels]
    # A fold of the data may lack a class. But a weight that goes unused while a class has none is a slip.
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight has the label {unknown[0]!r}, which is not among the classes {labels}")
    weights = [check_number(f"class_weight[{label!r}]", class_weight.get(label, 1), at_least=0) for label in labels]
    return np.array(weights)
