"""The step of `optim.DampedAdam` with its settings in device memory, so that a replay sees new ones."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._transfers import send
from ...._units import Weights
from ..interface import Gradient, RuleState, Step, UnitParameter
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


class _Descent:
    weights: Weights

    def _descend(self, gradient: Gradient, state: RuleState, step: Step | Tensor) -> None:
        numbers = DeviceStep.of(step, self.weights.weight)
        weight, bias, input_bias = self.weights
        slopes = gradient.weights
        offsets = state.offsets
        for offset, mean in zip(offsets, gradient.means, strict=True):
            offset.lerp_(mean, numbers.offset_weight)
        centered = slopes.weight.addcmul_(weight - state.anchor, numbers.weight_decay)
        centered.addr_(slopes.bias, offsets.inputs, alpha=-1)
        if slopes.input_bias is not None:
            centered.addr_(offsets.outputs, slopes.input_bias, alpha=-1)
        fall = state.inputs.apply_(numbers.fall(centered, state.squares.weight))
        state.outputs.apply_(fall.T)
        weight.sub_(fall)
        bias.sub_(state.outputs.apply_(numbers.fall(slopes.bias, state.squares.bias))).addmv_(fall, offsets.inputs)
        if input_bias is not None:
            assert slopes.input_bias is not None
            assert state.squares.input_bias is not None
            input_bias.sub_(state.inputs.apply_(numbers.fall(slopes.input_bias, state.squares.input_bias)))
            input_bias.addmv_(fall.T, offsets.outputs)


class GraphLayerLearner(_Descent, PlainLayerLearner):
    @torch.no_grad()
    def descend(self, contrast: Any, state: RuleState, step: Step | Tensor) -> None:
        self._descend(self.gradient(contrast), state, step)


class GraphMachineLearner(_Descent, PlainMachineLearner):
    _unit_parameters: tuple[tuple[str, UnitParameter], ...] = ()

    def follow_units(self, parameters: dict[str, UnitParameter]) -> None:
        self._unit_parameters = tuple(parameters.items())

    @torch.no_grad()
    def descend(self, contrast: Any, state: RuleState, step: Step | Tensor) -> None:
        gradient = self.gradient(contrast)
        self._descend(gradient, state, step)
        for name, (value, square, lower_limit) in self._unit_parameters:
            value.sub_(DeviceStep.of(step, value).fall(gradient.units[name], square))
            if lower_limit is not None:
                value.clamp_(min=lower_limit)
