"""Angles. They are always in [−π, π), but their moments are taken in a turn that does not cut through their mass."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.distributions.constraints import Constraint

from .positions import Position, like, parts

_LEAST_COSINE = -0.1  # An angle with a lower mean cosine has more of its mass near ±π than near 0.


class Circular(Constraint):
    """Angles in [−π, π), which pass from one end to the other. `from_pyro` finds those with a von Mises prior.

    Example:
        >>> Circular().check(torch.tensor([-3.0, 4.0]))
        tensor([ True, False])
    """

    def __repr__(self) -> str:
        return "Circular()"

    def check(self, value: Tensor) -> Tensor:
        """Whether each angle in `value` meets the constraint."""
        return value.abs() <= math.pi


class WrapTransform(Transform):
    """The free coordinate of an angle is any real number that differs from it by whole turns."""

    domain = constraints.real
    codomain = Circular()

    def _call(self, x: Tensor) -> Tensor:
        return wrap(x).clamp(-math.pi, math.pi)

    def _inverse(self, y: Tensor) -> Tensor:
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.zeros_like(x)


def wrap(angles: Tensor, center: Tensor | float = 0.0) -> Tensor:
    """`angles`, moved by whole turns to within π of `center`."""
    return angles - 2 * math.pi * ((angles - center) / (2 * math.pi)).round()


def mean_resultants(position: Position, bounds: Mapping[str, Constraint]) -> dict[str, Tensor]:
    """The chains' mean cosine and mean sine of each circular part, of shape (2, *event)."""
    angles = {name: parts(position)[name] for name, bound in bounds.items() if isinstance(bound, Circular)}
    return {name: torch.stack([value.cos().mean(0), value.sin().mean(0)]) for name, value in angles.items()}


def turn_centers(resultants: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """For each angle, whichever of 0, π and −π is in the midst of its mass."""
    return {
        name: (math.pi * (cosine < _LEAST_COSINE)).to(sine).copysign(sine)
        for name, (cosine, sine) in resultants.items()
    }


def unwrapped(position: Position, centers: Mapping[str, Tensor]) -> Position:
    """`position`, with each angle in the turn around its center."""
    values = parts(position)
    return like(position, {**values, **{name: wrap(values[name], center) for name, center in centers.items()}})
