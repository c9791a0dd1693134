"""Stochastic gradient descent with steps that shrink by a fixed law."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._base import Group, Rule
from .._fused import Blends, descend_fused
from .._pytorch import foreach_add, foreach_add_, foreach_copy_, foreach_mul_, is_watched
from .._scalars import next_count
from .._tensors import add_scaled_, dense_gradient, squared_norm


class _CountingRule(Rule):
    def _count_on_host(self, group: Group) -> dict[int, list[Tensor]]:
        """Count a step for each parameter with a gradient, and sort them by their counts, which seldom differ."""
        lr = self._learning_rate(group)
        by_count = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step"] = next_count(state.get("step", 0), lr)
                by_count[state["step"]].append(parameter)
        return by_count

    def _count_on_device(self, group: Group) -> tuple[list[Tensor], Tensor]:
        """Count a step for each parameter with a gradient, and return them with a vector of their counts."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return [], torch.empty(0)
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                self.state[parameter]["step"] = self._new_count("step", 0, parameters[0].device)
        counts = [self.state[parameter]["step"] for parameter in parameters]
        new_counts = next_count(torch.stack(counts), self._learning_rate(group))
        foreach_copy_(counts, new_counts.unbind())
        return parameters, new_counts


class DecayingSGD(_CountingRule):
    """SGD whose step k, counted from 1 for each parameter, is lr / (k + offset) ** power.

    Args:
        params: Parameters, or groups of them.
        lr: A scheduler may change it, and the decay applies on top.
        power: Use 1 on strongly convex problems, 0.5 on others, and 0 for a constant step.
        offset: A larger one makes the first steps smaller, and their decay slower.
        momentum: As in `torch.optim.SGD`.
        weight_decay: An L2 penalty, added to the gradient.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = DecayingSGD([weight], lr=1, power=1)
        >>> for target in (2, 4, 9):
        ...     optimizer.zero_grad()
        ...     ((weight - target) ** 2 / 2).backward()
        ...     optimizer.step()
        >>> weight.item()  # Steps of 1/k make it the mean of the targets.
        5.0
    """

    _blends: Blends | None = None
    _limits: ClassVar = {
        "lr": {"at_least": 0},
        "power": {"at_least": 0},
        "offset": {"above": -1},
        "momentum": {"at_least": 0, "below": 1},
        "weight_decay": {"at_least": 0},
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        power: float = 0.5,
        offset: float = 0,
        momentum: float = 0,
        weight_decay: float = 0,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        settings = {"lr": lr, "power": power, "offset": offset, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, settings)

    @contextmanager
    def _blending(self, blends: Blends) -> Iterator[None]:
        # A hook or a subclass might move the parameters after the kernel has blended them.
        self._blends = blends if type(self) is DecayingSGD and not is_watched(self) else None
        try:
            yield
        finally:
            self._blends = None

    def _update(self, group: Group) -> None:
        if self.capturable:
            self._update_on_device(group)
            return
        momentum = group["momentum"]
        decay = group["weight_decay"]
        for count, parameters in self._count_on_host(group).items():
            velocities = {parameter: self._velocity(parameter) for parameter in parameters} if momentum else {}
            if not count:
                continue
            step = float(group["lr"]) / (count + group["offset"]) ** group["power"]
            rest = descend_fused(parameters, velocities, self._blends or {}, step, momentum, decay)
            if rest and momentum:
                _coast(rest, [velocities[parameter] for parameter in rest], step, momentum, decay)
            elif rest:
                _descend(rest, step, decay)

    def _update_on_device(self, group: Group) -> None:
        parameters, counts = self._count_on_device(group)
        steps = self._learning_rate(group) / (counts.clamp(min=1) + group["offset"]) ** group["power"]
        for parameter, step, is_counted in zip(parameters, steps, counts > 0, strict=True):
            direction = _penalised_gradient(parameter, group["weight_decay"])
            if group["momentum"]:
                direction = add_scaled_(self._velocity(parameter).mul_(group["momentum"]), direction, is_counted)
            add_scaled_(parameter, direction, -step)

    def _velocity(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]


class Pegasos(_CountingRule):
    """SGD for a loss plus (λ/2)‖w‖², with λ = `weight_decay` (Shalev-Shwartz, Singer and Srebro 2007).

    Step k is τ = lr / (λk), and w ← (1 − τλ) w − τg. Leave the penalty out of the loss. With `lr=1` the first
    step erases the initial weights.

    Args:
        params: Parameters, or groups of them.
        weight_decay: λ, which must be positive.
        lr: A factor on the step, for schedulers to change.
        project: After each step, scale each group's weights back into the ball of radius 1/√λ, which holds
            the optimum of an SVM.
        capturable: Keep the counts on the device, so that a CUDA graph can hold the step.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = Pegasos([weight], weight_decay=0.5)
        >>> torch.relu(1 - weight @ torch.tensor([1.0, -2.0])).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [2.0, -4.0]
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"above": 0}}

    def __init__(
        self,
        params: ParamsT,
        weight_decay: float,
        *,
        lr: float | Tensor = 1,
        project: bool = False,
        capturable: bool = False,
    ) -> None:
        self.capturable = bool(capturable)
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "project": bool(project)})

    def _update(self, group: Group) -> None:
        lr = self._learning_rate(group)
        decay = group["weight_decay"]
        if self.capturable:
            parameters, counts = self._count_on_device(group)
            for parameter, step in zip(parameters, lr / (decay * counts.clamp(min=1)), strict=True):
                add_scaled_(parameter, _penalised_gradient(parameter, decay), -step)
        else:
            for count, parameters in self._count_on_host(group).items():
                _descend(parameters, lr / (decay * max(count, 1)), decay)
        if group["project"] and any(parameter.grad is not None for parameter in group["params"]):
            trained = [each for each in group["params"] if each.requires_grad or each.grad is not None]
            shrink = (decay * squared_norm(trained) * (lr != 0)).rsqrt().clamp(max=1)
            for parameter in trained:
                parameter.mul_(shrink.to(parameter.device))


def _penalised_gradient(parameter: Tensor, decay: float) -> Tensor:
    gradient = _gradient_like(parameter)
    return gradient.add(parameter, alpha=decay) if decay else gradient


def _descend(parameters: list[Tensor], step: float, decay: float) -> None:
    directions = [parameter.grad for parameter in parameters]
    if step * decay > 0.5:  # This form lets the first step of Pegasos erase the weights exactly,
        foreach_mul_(parameters, 1 - step * decay)
    elif decay:  # but a factor near 1 would round to no change at all.
        directions = foreach_add([_gradient_like(parameter) for parameter in parameters], parameters, alpha=decay)
    foreach_add_(parameters, directions, alpha=-step)


def _coast(parameters: list[Tensor], velocities: list[Tensor], step: float, momentum: float, decay: float) -> None:
    foreach_mul_(velocities, momentum)
    foreach_add_(velocities, [_gradient_like(parameter) for parameter in parameters])
    if decay:
        foreach_add_(velocities, parameters, alpha=decay)
    foreach_add_(parameters, velocities, alpha=-step)


def _gradient_like(parameter: Tensor) -> Any:
    """Return the gradient in the layout of its parameter, which may itself be sparse."""
    return dense_gradient(parameter) if parameter.layout == torch.strided else parameter.grad
