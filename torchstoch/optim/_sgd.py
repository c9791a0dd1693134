"""Stochastic gradient descent with steps that shrink by a fixed law."""

from collections import defaultdict
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._base import Group, Rule
from ._fused import Blends, descend_fused
from ._tensors import dense_gradient, squared_norm


class _CountingRule(Rule):
    def _count_step(self, group: Group) -> dict[int, list[Tensor]]:
        """Count a step for each parameter with a gradient, and sort them by their counts, which seldom differ.

        A first step with `lr=0` does not count: distributed checkpointing makes one, to see the shape of the state.
        """
        by_count = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                state = self.state[parameter]
                state["step"] = count = state.get("step", 0) + bool(state.get("step") or group["lr"])
                by_count[count].append(parameter)
        return by_count


class DecayingSGD(_CountingRule):
    """SGD whose step k, counted from 1 for each parameter, is lr / (k + offset) ** power.

    Use `power=1` on strongly convex problems, 0.5 on others, and 0 for a constant step. Momentum and weight decay
    are those of `torch.optim.SGD`. A scheduler changes `lr`, and the decay applies on top.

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

    _blends: Blends | None = None  # Lent by an averaging wrapper for the length of a step.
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
    ) -> None:
        settings = {"lr": lr, "power": power, "offset": offset, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, settings)

    def _update(self, group: Group) -> None:
        momentum = group["momentum"]
        decay = group["weight_decay"]
        for count, parameters in self._count_step(group).items():
            velocities = [self._velocity(parameter) for parameter in parameters] if momentum else []
            if not count:
                continue
            step = float(group["lr"]) / (count + group["offset"]) ** group["power"]
            rest = descend_fused(parameters, velocities, self._blends or {}, step, momentum, decay)
            if rest and momentum:
                _coast([parameters[at] for at in rest], [velocities[at] for at in rest], step, momentum, decay)
            elif rest:
                _descend([parameters[at] for at in rest], step, decay)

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
        project: After each step, scale each group's weights back into the ball of radius 1/√λ, which holds
            the optimum of an SVM.

    Example:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = Pegasos([weight], weight_decay=0.5)
        >>> torch.relu(1 - weight @ torch.tensor([1.0, -2.0])).backward()
        >>> optimizer.step()
        >>> weight.tolist()
        [2.0, -4.0]
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"above": 0}}

    def __init__(self, params: ParamsT, weight_decay: float, *, lr: float | Tensor = 1, project: bool = False) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "project": bool(project)})

    def _update(self, group: Group) -> None:
        lr = float(group["lr"])
        decay = group["weight_decay"]
        by_count = self._count_step(group)
        for count, parameters in by_count.items():
            _descend(parameters, lr / (decay * max(count, 1)), decay)
        if group["project"] and lr and by_count:
            trained = [
                parameter for parameter in group["params"] if parameter.requires_grad or parameter.grad is not None
            ]
            shrink = (decay * squared_norm(trained)).rsqrt().clamp(max=1)
            for parameter in trained:
                parameter.mul_(shrink.to(parameter.device))


def _descend(parameters: list[Tensor], step: float, decay: float) -> None:
    directions: Any = [each.grad for each in parameters]
    if step * decay > 0.5:  # This form lets the first step of Pegasos erase the weights exactly,
        torch._foreach_mul_(parameters, 1 - step * decay)
    elif decay:  # but a factor near 1 would round to no change at all.
        directions = torch._foreach_add([dense_gradient(each) for each in parameters], parameters, alpha=decay)
    torch._foreach_add_(parameters, directions, alpha=-step)


def _coast(parameters: list[Tensor], velocities: list[Tensor], step: float, momentum: float, decay: float) -> None:
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, [dense_gradient(parameter) for parameter in parameters])
    if decay:
        torch._foreach_add_(velocities, parameters, alpha=decay)
    torch._foreach_add_(parameters, velocities, alpha=-step)
