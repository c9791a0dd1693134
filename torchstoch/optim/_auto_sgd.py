"""SGD with no step size to choose."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._base import Group, Rule
from ._pytorch import foreach_add_, foreach_addcmul_, foreach_div, foreach_mul, foreach_mul_, foreach_sqrt, foreach_sub
from ._tensors import as_real, dense_gradient, squared_norm, total, wide_dtype, wide_zeros

Tensors = list[Tensor] | tuple[Tensor, ...]

_PULL = 0.9  # How far from the iterate toward the average the gradient is taken.
_SQUARE_DECAY = 0.999
_FLOOR = 0.1  # Of the mean gradient size. It keeps rarely used coordinates from leaping.
_FIRST_RADIUS = 1e-6


class AutoSGD(Rule):
    """SGD that finds its own step size, needs no schedule, and holds an average of its iterates.

    The step is that of DoWG, distance over weighted gradients (Khaled, Mishchenko and Jin 2023, after the DoG of
    Ivgi, Hinder and Carmon 2023), in the diagonal metric D of RMSProp. As in Schedule-Free learning (Defazio et
    al. 2024), the gradient g is taken near the average x of the iterates z, which makes large steps safe::

        r ← max(r, ‖x − x₀‖_D)        z ← z − lr · r² / √(Σ r² gᵀD⁻¹g) · D⁻¹g
        x = Σ k r² z / Σ k r²         parameters = 0.9 x + 0.1 z

    The parameters are close enough to x to be evaluated as they are. Each group has its own step. The state is
    three copies of the parameters, and each step reads four numbers from the device.

    Args:
        lr: A factor on the step that was found, for schedulers to change. Leave it at 1.
        weight_decay: An L2 penalty, added to the gradient.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = AutoSGD([weight])
        >>> for _ in range(500):
        ...     optimizer.zero_grad()
        ...     (1e-9 * (weight - 300) ** 2).backward()
        ...     optimizer.step()
        >>> round(weight.item())
        300
    """

    _limits: ClassVar = {"lr": {"at_least": 0}, "weight_decay": {"at_least": 0}}

    def __init__(self, params: ParamsT, *, lr: float | Tensor = 1, weight_decay: float = 0) -> None:
        sums = {"count": 0, "radius": 0.0, "gradient_sum": 0.0, "mass": 0.0}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **sums})

    def _update(self, group: Group) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in parameters:
            if not self.state[parameter]:  # `start` is x₀ and `lead` is z − x.
                self.state[parameter].update({name: wide_zeros(parameter) for name in ("start", "lead", "square")})
                self.state[parameter]["start"].copy_(parameter)
        if not (parameters and group["lr"]):
            return
        starts, leads, squares = (
            [as_real(self.state[parameter][name]) for parameter in parameters] for name in ("start", "lead", "square")
        )
        weights = [as_real(parameter) for parameter in parameters]
        gradients = [as_real(_gradient(parameter, group["weight_decay"])) for parameter in parameters]
        metrics = _update_metric(squares, gradients)
        if metrics is None:
            return
        directions = foreach_div(gradients, metrics)
        radius = max(_distance(weights, starts, leads, metrics), group["radius"] or _first_radius(parameters))
        group["count"] = group["count"] + 1
        group["radius"] = radius
        group["mass"] += group["count"] * radius**2
        group["gradient_sum"] += radius**2 * _dot(gradients, directions)

        step = float(group["lr"]) * radius**2 / math.sqrt(group["gradient_sum"] or math.inf)
        share = group["count"] * radius**2 / group["mass"]
        foreach_add_(leads, directions, alpha=-step)
        foreach_mul_(directions, -step * (1 - _PULL))
        foreach_add_(directions, leads, alpha=_PULL * share)
        foreach_add_(weights, directions)
        foreach_mul_(leads, 1 - share)


def _first_radius(parameters: list[Tensor]) -> float:
    """Tiny, but large enough that rounding does not undo the first steps."""
    share = max(_FIRST_RADIUS, *(torch.finfo(parameter.dtype).eps for parameter in parameters))
    return share * (1 + math.sqrt(squared_norm(parameters)))


def _distance(weights: Tensors, starts: Tensors, leads: Tensors, metrics: Tensors) -> float:
    """‖x − x₀‖. Where a loop clamps the weights, z runs on without them, so their own distance sets a limit."""
    offsets = foreach_sub(weights, starts)
    limit = 4 * _dot(foreach_mul(offsets, metrics), offsets)
    foreach_add_(offsets, leads, alpha=_PULL - 1)
    return math.sqrt(min(limit, _dot(foreach_mul(offsets, metrics), offsets)))


def _gradient(parameter: Tensor, weight_decay: float) -> Tensor:
    gradient = dense_gradient(parameter).to(wide_dtype(parameter))
    return gradient.add(parameter, alpha=weight_decay) if weight_decay else gradient


def _update_metric(squares: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, ...] | None:
    """Each coordinate's usual gradient size, scaled to a mean of 1; None while all gradients have been 0."""
    foreach_mul_(squares, _SQUARE_DECAY)
    foreach_addcmul_(squares, gradients, gradients, 1 - _SQUARE_DECAY)
    sizes = foreach_sqrt(squares)
    mean = float(total(size.sum() for size in sizes)) / sum(size.numel() for size in sizes)
    if mean == 0:
        return None
    foreach_mul_(sizes, 1 / (mean * (1 + _FLOOR)))
    foreach_add_(sizes, _FLOOR / (1 + _FLOOR))
    return sizes


def _dot(left: Tensors, right: Tensors) -> float:
    return float(total(product.sum() for product in foreach_mul(left, right)))
