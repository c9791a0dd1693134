"""Whether gradients are mostly noise."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._isolation import restored_model, restored_random_state
from ._pytorch import foreach_add_
from ._tensors import dense_gradient, squared_norm, wide_zeros


class GradientVariance(NamedTuple):
    """With g a batch's gradient and ḡ their mean: `variance` is the mean of ‖g − ḡ‖², and `squared_norm` is ‖ḡ‖²."""

    variance: float
    squared_norm: float

    @property
    def in_confusion(self) -> bool:
        """The noise outweighs the signal. To go further, shrink the step, enlarge the batch or average."""
        return self.variance > self.squared_norm


def gradient_variance(model: nn.Module, loss: Callable[[Any], Tensor], batches: Iterable[Any]) -> GradientVariance:
    """Measure how much the gradients of `batches` disagree, in memory that does not grow with their number.

    Args:
        model: It and the global random state are left as they were, gradients included.
        loss: The mean loss of one batch.
        batches: Of the size that you train with, or single examples. Each counts equally.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.zeros_(model.weight)
        >>> result = gradient_variance(model, lambda target: (model.weight - target).square().sum() / 2, [-2, 4])
        >>> result, result.in_confusion
        (GradientVariance(variance=9.0, squared_norm=1.0), True)
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("model has no parameter that requires a gradient")
    means = [wide_zeros(parameter) for parameter in parameters]
    spread = 0.0
    count = 0
    with restored_model(model), restored_random_state(model.parameters()), torch.enable_grad():
        for count, batch in enumerate(batches, 1):
            model.zero_grad()
            loss(batch).backward()
            # Welford's recurrence; the mean square less the squared mean would cancel.
            gaps = [dense_gradient(parameter) - mean for parameter, mean in zip(parameters, means, strict=True)]
            foreach_add_(means, gaps, alpha=1 / count)
            spread += float(squared_norm(gaps)) * (1 - 1 / count)
    if count < 2:
        raise ValueError(f"batches must hold at least two batches to compare, got {count}")
    return GradientVariance(spread / count, float(squared_norm(means)))
