"""Mass that lies nearer to a bound than its dtype can hold, as a tenth of Beta(0.1, 0.1) does in float32.

Only a density that rises like δ^(α − 1) at a distance δ from the bound, with a small α, has much there. A free
coordinate is log δ near a bound, so the log-density is linear in it. Past the *edge*, the last point that the dtype
holds well, the position stays at the edge, and the free coordinate goes on by a depth t along that line::

    log p(t) = log p(edge) + (1 − α) t,        α = 1 + ∂ log p / ∂ log δ

α is measured at each point, since it may depend on other unknowns. Given the position, t is exponential with rate α.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .constraints import Bound, bounds_of, transform_of
from .positions import Position, apply, first, like, parts, per_chain, take
from .target import Faults, Target

_PROBE = 32  # α is measured this many times as far from the bound as the edge, where rounding cannot spoil it.
_MOST_POWER = 0.45  # With a greater α, under 0.2% of the mass lies past an edge at 10⁻⁶.
_LEAST_POWER = 1e-3
_POWER_TOLERANCE = 0.01


class _Edge(NamedTuple):
    """That of one bound of the part `name`: its `value`, its free coordinate `limit`, and the sign of depth in that."""

    name: str
    bound: Bound
    value: Tensor
    limit: Tensor
    outward: int

    def holds(self, position: Position) -> Tensor:
        """Whether each entry of the part is at the edge or past it."""
        return (parts(position)[self.name] - self.value) * self.bound.inward <= 0


class Tails:
    """The tails of the parts `names` of a `target` that is sound at `position`."""

    def __init__(self, target: Target, position: Position, names: Iterable[str]) -> None:
        self.names = sorted(names)
        self._target = copy.copy(target)
        self._target.faults = Faults()  # Those at the probes are not the kernel's.
        self._sound = take(position, slice(1))
        self._edges = [edge for name in self.names for edge in _edges_of(target, position, name)]

    def heavy_parts(self, position: Position) -> list[str]:
        """The parts that have reached an edge at `position`, and there follow a power law that leaves mass past it."""
        masks = [edge.holds(position) for edge in self._edges]
        if not any(mask.any() for mask in masks):
            return []
        try:
            leaves = apply(lambda value: value.detach().requires_grad_(), position)
            with torch.enable_grad():
                near, far = (self._powers(leaves, masks, probe) for probe in (_PROBE, 2 * _PROBE))
                if near[0].requires_grad:  # `HMC` needs the gradient of α.
                    torch.autograd.grad(near[0].sum(), list(parts(leaves).values()), allow_unused=True)
        except Exception:  # A density that was not written for autograd can fail in any way.
            return []
        return [
            edge.name
            for edge, power, other in zip(self._edges, near, far, strict=True)
            if ((power > _LEAST_POWER) & (power < _MOST_POWER) & ((power - other).abs() < _POWER_TOLERANCE)).any()
        ]

    def clamp(self, position: Position) -> Position:
        """`position`, with each entry that is past an edge at it."""
        values = dict(parts(position))
        for edge in self._edges:
            values[edge.name] = edge.value.where(edge.holds(position), values[edge.name])
        return like(position, values)

    def cut(self, free: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The `free` coordinates of each part, stopped at the edges, and their depths past each edge."""
        stopped = dict(free)
        depths = [((free[edge.name] - edge.limit) * edge.outward).clamp(min=0) for edge in self._edges]
        for edge, depth in zip(self._edges, depths, strict=True):
            stopped[edge.name] = edge.limit.where(depth > 0, stopped[edge.name])
        return stopped, depths

    def log_rise(self, position: Position, depths: list[Tensor]) -> Tensor | float:
        """Σ (1 − α) t for each chain at `position`."""
        masks = [depth > 0 for depth in depths]
        if depths[0].is_cpu and not any(mask.any() for mask in masks):
            return 0.0
        powers = self._powers(position, masks)
        return sum(per_chain((1 - power) * depth).sum(1) for power, depth in zip(powers, depths, strict=True))

    def with_depths(self, position: Position, free: dict[str, Tensor]) -> dict[str, Tensor]:
        """The `free` coordinates of `position`, which does not tell the depths, with those drawn afresh."""
        free = dict(free)
        masks = [edge.holds(position) for edge in self._edges]
        for edge, mask, power in zip(self._edges, masks, self._powers(position, masks), strict=True):
            depth = torch.empty_like(power).exponential_() / power
            free[edge.name] = (edge.limit + edge.outward * depth).where(mask, free[edge.name])
        return free

    def _powers(self, position: Position, masks: list[Tensor], probe: float = _PROBE) -> list[Tensor]:
        """α at each edge, for the entries in its mask, and else 1. It is differentiable in the other parts."""
        values = dict(parts(position))
        has_graph = torch.is_grad_enabled() and any(value.requires_grad for value in values.values())
        for edge, mask in zip(self._edges, masks, strict=True):
            probed = edge.bound.value + probe * (edge.value - edge.bound.value)
            values[edge.name] = probed.where(mask, values[edge.name].detach())
        leaves = {name: values[name].requires_grad_() for name in self.names}
        sound = apply(lambda value: value.expand(len(first(position)), *value.shape[1:]), self._sound)
        with torch.enable_grad():
            total = self._target(like(position, values), sound).sum()
            gradients = torch.autograd.grad(total, [*leaves.values()], create_graph=has_graph, materialize_grads=True)
        slopes = dict(zip(leaves, gradients, strict=True))
        powers = [1 + slopes[edge.name] * (leaves[edge.name].detach() - edge.bound.value) for edge in self._edges]
        return [
            power.where(mask & power.isfinite(), 1).clamp(min=_LEAST_POWER)
            for power, mask in zip(powers, masks, strict=True)
        ]


def _edges_of(target: Target, position: Position, name: str) -> list[_Edge]:
    transform = transform_of(target.constraints[name])
    assert transform is not None
    bounds = bounds_of(target.constraints[name], parts(position)[name])
    limits = [transform.inv(bound.value + bound.inward * bound.gap) for bound in bounds]
    # A free coordinate falls toward a lone bound, and toward the lower of two.
    return [
        _Edge(name, bound, transform(limit), limit, 1 if index else -1)
        for index, (bound, limit) in enumerate(zip(bounds, limits, strict=True))
    ]


def bounded_parts(target: Target, position: Position) -> list[str]:
    """The parts that could have tails."""
    values = parts(position)
    precise = [name for name in target.constraints if values[name].dtype in (torch.float32, torch.float64)]
    return [name for name in precise if bounds_of(target.constraints[name], values[name])]
