"""The step of `optim.CenteredAdam` with its settings in device memory, so that a replay sees new ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._transfers import send
from ...._units import Weights
from ..interface import Gradient, Offsets, Step, UnitParameter
from ..plain.learners import PlainLayerLearner, PlainMachineLearner


class DeviceStep(NamedTuple):
    """A `Step` whose numbers are tensors."""

    lr: Tensor
    square_weight: Tensor
    offset_weight: Tensor
    weight_decay: Tensor
    eps: Tensor

    @classmethod
    def of(cls, step: Step | Tensor, like: Tensor) -> "DeviceStep":
        if isinstance(step, Step):
            step = send(torch.tensor(step, dtype=like.dtype, device="cpu"), like.device)
        return cls(*step)

    def fall(self, gradient: Tensor, square: Tensor) -> Tensor:
        """Update the mean `square`, and overwrite `gradient` with the amount by which its parameter falls."""
        square.lerp_(gradient.hypot(self.eps).square_(), self.square_weight)
        return gradient.div_(square.sqrt()).mul_(self.lr)


def _descend_weight(weights: Weights, slopes: Weights, squares: Weights, offsets: Offsets, step: DeviceStep) -> Tensor:
    """Step the weight along its centered gradient, and return how far it fell."""
    centered = slopes.weight.addcmul_(weights.weight, step.weight_decay).addr_(slopes.bias, offsets.inputs, alpha=-1)
    if slopes.input_bias is not None:
        centered.addr_(offsets.outputs, slopes.input_bias, alpha=-1)
    fall = step.fall(centered, squares.weight)
    weights.weight.sub_(fall)
    return fall


class _Descent:
    weights: Weights
    descend_weight = staticmethod(_descend_weight)

    def _descend(self, gradient: Gradient, squares: Weights, offsets: Offsets, step: DeviceStep) -> None:
        for offset, mean in zip(offsets, gradient.means, strict=True):
            offset.lerp_(mean, step.offset_weight)
        weights = self.weights
        slopes = gradient.weights
        fall = self.descend_weight(weights, slopes, squares, offsets, step)
        weights.bias.sub_(step.fall(slopes.bias, squares.bias)).addmv_(fall, offsets.inputs)
        if weights.input_bias is not None:
            assert slopes.input_bias is not None
            assert squares.input_bias is not None
            weights.input_bias.sub_(step.fall(slopes.input_bias, squares.input_bias)).addmv_(fall.T, offsets.outputs)


class GraphLayerLearner(_Descent, PlainLayerLearner):
    @torch.no_grad()
    def descend(self, contrast: Any, squares: Weights, offsets: Offsets, step: Step | Tensor) -> None:
        self._descend(self.gradient(contrast), squares, offsets, DeviceStep.of(step, self.weights.weight))


class GraphMachineLearner(_Descent, PlainMachineLearner):
    _unit_parameters: tuple[tuple[str, UnitParameter], ...] = ()

    def follow_units(self, parameters: dict[str, UnitParameter]) -> None:
        self._unit_parameters = tuple(parameters.items())

    @torch.no_grad()
    def descend(self, contrast: Any, squares: Weights, offsets: Offsets, step: Step | Tensor) -> None:
        numbers = DeviceStep.of(step, self.weights.weight)
        gradient = self.gradient(contrast)
        self._descend(gradient, squares, offsets, numbers)
        for name, (value, square, lower_limit) in self._unit_parameters:
            value.sub_(numbers.fall(gradient.units[name], square))
            if lower_limit is not None:
                value.clamp_(min=lower_limit)
