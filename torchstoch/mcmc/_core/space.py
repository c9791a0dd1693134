"""Free coordinates: one unbounded row a chain, in which `Metropolis`, `HMC` and `NUTS` move."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform

from .angles import WrapTransform, wrap
from .constraints import transform_of
from .kernel import State, refuse_chains
from .positions import Position, flatten, like, parts, per_chain


class _Part(NamedTuple):
    name: str
    transform: Transform | None
    free_shape: tuple[int, ...]
    dtype: torch.dtype


def _part(state: State, name: str) -> _Part:
    value = parts(state.position)[name]
    constraint = state.target.constraints.get(name)
    try:
        transform = None if constraint is None else transform_of(constraint)
    except NotImplementedError:
        raise ValueError(
            f"the constraint {constraint} of {name} has no map from the real numbers; build the value from "
            "parts that have, such as positive and corr_cholesky, or use MetropolisHastings"
        ) from None
    shape = value.shape if transform is None else transform.inverse_shape(value.shape)
    return _Part(name, transform, tuple(shape[1:]), value.dtype)


class Space:
    """The map between the positions of `state`, for any number of chains, and their free coordinates."""

    def __init__(self, state: State) -> None:
        self._example = state.position
        self._target = state.target
        if state.target.space_parts is None:  # Making transforms would take as long as a cheap step does.
            state.target.space_parts = [_part(state, name) for name in parts(state.position)]
        self._parts: list[_Part] = state.target.space_parts
        self._sizes = [math.prod(part.free_shape) for part in self._parts]

    @classmethod
    def start(cls, state: State, kernel: object) -> Tensor:
        """The free coordinates of a first state, which is refused if `kernel` could not move it."""
        for name, value in parts(state.position).items():
            if not value.is_floating_point():
                raise ValueError(
                    f"{type(kernel).__name__} moves real numbers, and {name} is {value.dtype}; "
                    "convert it, or use MetropolisHastings or Gibbs for discrete states"
                )
        free = cls(state).free(state.position)
        refuse_chains(~free.isfinite().all(1), "on the very edge of a constraint")
        return free

    def free(self, position: Position) -> Tensor:
        """The free coordinates of `position`, of shape (chains, coordinates), in at least float32."""
        values = parts(position)
        raw = {name: values[name] if map is None else map.inv(values[name]) for name, map, _, _ in self._parts}
        # Either of ±π would do as a center, but one that changed its sign would shift the coordinate.
        raw |= {name: wrap(raw[name], center.abs()) for name, center in self._target.centers.items()}
        rows = flatten(raw if self._target.tails is None else self._target.tails.with_depths(position, raw))
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def constrain(self, free: Tensor) -> tuple[Position, Tensor]:
        """The position at `free`, and the log of the Jacobian of this map, of shape (chains,).

        The latter includes what the density gains between an edge and a point in its tail.
        """
        chains = free.shape[0]
        pieces = free.split_with_sizes(self._sizes, 1) if len(self._parts) > 1 else [free]
        raw = {
            part.name: piece if len(part.free_shape) == 1 else piece.reshape(chains, *part.free_shape)
            for part, piece in zip(self._parts, pieces, strict=True)
        }
        tails = self._target.tails
        stopped, depths = (raw, None) if tails is None else tails.cut(raw)
        values = {}
        log_jacobians = []
        for part in self._parts:
            value = stopped[part.name]
            if part.transform is not None:
                value = part.transform(value)
                terms = part.transform.log_abs_det_jacobian(raw[part.name], value)
                log_jacobians.append(terms if terms.ndim == 1 else per_chain(terms).sum(1))
            values[part.name] = value if value.dtype == part.dtype else value.to(part.dtype)
        log_jacobian = sum(log_jacobians[1:], log_jacobians[0]) if log_jacobians else free.new_zeros(chains)
        position = like(self._example, values)
        return position, log_jacobian if tails is None else log_jacobian + tails.log_rise(position, depths)

    def difference(self, ends: Tensor, starts: Tensor) -> Tensor:
        """`ends` − `starts`, in free coordinates. Angles take the shorter way round."""
        pieces = (ends - starts).split_with_sizes(self._sizes, -1)
        are_angles = [isinstance(part.transform, WrapTransform) for part in self._parts]
        return torch.cat(
            [wrap(each) if is_angle else each for each, is_angle in zip(pieces, are_angles, strict=True)], -1
        )


def has_free_coordinates(state: State) -> bool:
    """Whether every part is continuous: real numbers that are not all whole, with a map onto their constraint."""
    try:
        Space(state)
    except ValueError:
        return False
    return all(value.is_floating_point() and bool(value.frac().any()) for value in parts(state.position).values())


def log_jacobian_at(state: State) -> Tensor:
    """The log-Jacobian of those parts of the position that have free coordinates, of shape (chains,)."""
    total = torch.zeros_like(state.log_prob)
    for name, constraint in state.target.constraints.items():
        value = parts(state.position)[name]
        try:
            transform = transform_of(constraint)
        except NotImplementedError:  # A discrete part has no Jacobian.
            continue
        if transform is not None and value.is_floating_point():
            terms = transform.log_abs_det_jacobian(transform.inv(value), value)
            total = total + per_chain(terms).sum(1).nan_to_num(0, 0, 0)
    return total
