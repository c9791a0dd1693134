"""Whether the call that refreshes BatchNorm's statistics feeds the layers as a real training step does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._averaging.batch_norm import batch_norms, read_statistics
from .._isolation import restored_buffers, restored_random_state
from .._pytorch import BatchNorm

# In standard deviations for a mean, and in the logarithm for a variance. Augmentations such as mixup stay below it.
_LARGEST_DIFFERENCE = 1.0


class ForwardCheck:
    """Build it just before a training step, with a function that runs the model on that step's batch.

    It compares what the two leave in the layers' buffers, since hooks would not reach into a compiled model.
    """

    def __init__(self, model: nn.Module, run: Callable[[], Any]) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._before = read_statistics(batch_norms(model))
        with torch.no_grad(), restored_random_state(model.parameters()), restored_buffers(model):
            run()
            self._after_run = read_statistics(self._before)

    def differing_layers(self) -> list[str]:
        """After the training step, return the names of the layers that it fed otherwise than the function did."""
        after_step = read_statistics(self._before)
        return [self._names[layer] for layer in self._before if self._differs(layer, after_step[layer])]

    def _differs(self, layer: BatchNorm, after_step: dict[str, Tensor]) -> bool:
        before = self._before[layer]
        outcomes = (self._after_run[layer], after_step)
        run_calls, step_calls = (int(each["num_batches_tracked"] - before["num_batches_tracked"]) for each in outcomes)
        if run_calls != 1 or step_calls != 1 or layer.momentum == 0:
            return step_calls > run_calls == 0
        momentum = layer.momentum or 1 / int(after_step["num_batches_tracked"])

        def of_batch(name: str) -> Tensor:
            return torch.stack([each[name].float() - (1 - momentum) * before[name].float() for each in outcomes])

        means = of_batch("running_mean") / momentum
        variances = (of_batch("running_var") / momentum).clamp(min=0) + layer.eps
        shift = (means[0] - means[1]).abs() / variances[1].sqrt()
        stretch = (variances[0] / variances[1]).log().abs()
        return bool(torch.maximum(shift, stretch).median() > _LARGEST_DIFFERENCE)
