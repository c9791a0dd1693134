"""Free coordinates: one unbounded row a chain, in which `Metropolis` and `HMC` move."""

import math

import torch
from torch import Tensor
from torch.distributions import biject_to

from ._kernel import State, refuse_chains
from ._positions import Position, flatten, like, parts, per_chain


class Space:
    def __init__(self, state: State) -> None:
        self.example = state.position
        self.transforms = {}
        for name, constraint in state.target.constraints.items():
            try:
                self.transforms[name] = biject_to(constraint)
            except NotImplementedError:
                raise ValueError(
                    f"the constraint {constraint} of {name} has no map from the real numbers; build the value from "
                    "parts that have, such as positive and corr_cholesky, or use MetropolisHastings"
                ) from None

    @classmethod
    def start(cls, state: State, kernel: object) -> Tensor:
        """The free coordinates of a first state, which are checked."""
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
        values = dict(parts(position))
        rows = flatten(values | {name: transform.inv(values[name]) for name, transform in self.transforms.items()})
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def constrain(self, free: Tensor) -> tuple[Position, Tensor]:
        """The position at `free`, and the log of the Jacobian of this map."""
        values = {}
        log_jacobian = free.new_zeros(len(free))
        start = 0
        for name, example in parts(self.example).items():
            transform = self.transforms.get(name)
            shape = example.shape if transform is None else transform.inverse_shape(example.shape)
            size = math.prod(shape[1:])
            value = raw = (free if size == free.shape[1] else free[:, start : start + size]).reshape(shape)
            if transform is not None:
                value = transform(raw)
                log_jacobian = log_jacobian + per_chain(transform.log_abs_det_jacobian(raw, value)).sum(1)
            values[name] = value.to(example.dtype)
            start = start + size
        return like(self.example, values), log_jacobian


def stretch(rows: Tensor, factor: Tensor) -> Tensor:
    """Multiply each row by a matrix, or by a diagonal one that is given as a vector."""
    return rows * factor if factor.ndim == 1 else rows @ factor.T
