"""Where the chains are: a tensor of shape (chains, *event), or a dict of such tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Position = Any


def parts(position: Position) -> Mapping[str, Any]:
    """A lone tensor goes by the name "x"."""
    return position if isinstance(position, Mapping) else {"x": position}


def like(position: Position, values: Mapping[str, Any]) -> Position:
    """The inverse of `parts`."""
    return dict(values) if isinstance(position, Mapping) else values["x"]


def apply(function: Callable[..., Any], position: Position, *others: Position) -> Position:
    if isinstance(position, Mapping):
        return {name: function(value, *(other[name] for other in others)) for name, value in position.items()}
    return function(position, *others)


def first(position: Position) -> Tensor:
    return next(iter(parts(position).values()))


def per_chain(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1)


def flatten(position: Position) -> Tensor:
    """One row a chain."""
    rows = [per_chain(value) for value in parts(position).values()]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def choose(mask: Tensor, chosen: Position, otherwise: Position) -> Position:
    """`chosen` in the chains of `mask`."""
    return apply(lambda yes, no: yes.where(mask.view(-1, *[1] * (yes.ndim - 1)), no), chosen, otherwise)


def checked_copy(initial: Any) -> Position:
    values = list(parts(initial).values())
    if not values or not all(isinstance(value, Tensor) and value.ndim and value.numel() for value in values):
        found = apply(lambda value: tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__, initial)
        raise ValueError(f"initial must be a tensor of shape (chains, *event), or a dict of such tensors; got {found}")
    if len({(len(value), value.device) for value in values}) > 1:
        found = apply(lambda value: f"{len(value)} on {value.device}", initial)
        raise ValueError(f"the parts of initial must have one number of chains and one device, got {found}")
    return apply(lambda value: value.detach().clone(memory_format=torch.contiguous_format), initial)


def name_chains(mask: Tensor) -> str:
    chains = mask.nonzero()[:, 0].tolist()
    return f"chains {', '.join(map(str, chains[:8]))}" + (f" and {len(chains) - 8} more" if len(chains) > 8 else "")
