"""Where the chains are: a tensor of shape (chains, *event), or a dict of such tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Position = Any


def parts(position: Position) -> Mapping[str, Any]:
    """The position as a dict, in which a lone tensor has the name "x"."""
    return {"x": position} if isinstance(position, Tensor) or not isinstance(position, Mapping) else position


def like(position: Position, values: Mapping[str, Any]) -> Position:
    """The dict `values` in the form of `position`. This is the inverse of `parts`."""
    return values["x"] if isinstance(position, Tensor) or not isinstance(position, Mapping) else dict(values)


def apply(function: Callable[..., Any], position: Position, *others: Position) -> Position:
    """Call `function` on each part of `position`, with the parts of `others` that have the same name."""
    if isinstance(position, Tensor) or not isinstance(position, Mapping):
        return function(position, *others)
    return {name: function(value, *(other[name] for other in others)) for name, value in position.items()}


def first(position: Position) -> Tensor:
    """One part, from which to read the number of chains and the device."""
    return next(iter(parts(position).values()))


def per_chain(values: Tensor) -> Tensor:
    """A tensor of shape (chains, *event) as one of shape (chains, entries)."""
    return values.reshape(values.shape[0], -1)


def flatten(position: Position) -> Tensor:
    """All parts side by side, of shape (chains, coordinates)."""
    rows = [per_chain(value) for value in parts(position).values()]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def choose(mask: Tensor, chosen: Position, otherwise: Position) -> Position:
    """The position that is `chosen` in the chains where `mask` is true, and `otherwise` in the rest."""
    return apply(lambda yes, no: yes.where(mask.view(-1, *[1] * (yes.ndim - 1)), no), chosen, otherwise)


def take(position: Position, chains: Tensor | slice | int | list[int]) -> Position:
    """The position of some of the chains."""
    return apply(lambda value: value[chains], position)


def concatenate(positions: Sequence[Position]) -> Position:
    """The chains of all `positions`, in order."""
    return apply(lambda *values: torch.cat(values), *positions)


def checked_copy(initial: Any, name: str = "initial") -> Position:
    """A contiguous copy of the user's argument `name`, which is refused unless it is a position."""
    values = list(parts(initial).values())
    if not values or not all(isinstance(value, Tensor) and value.ndim and value.numel() for value in values):
        found = apply(lambda value: tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__, initial)
        raise ValueError(f"{name} must be a tensor of shape (chains, *event), or a dict of such tensors; got {found}")
    if len({(len(value), value.device) for value in values}) > 1:
        found = apply(lambda value: f"{len(value)} on {value.device}", initial)
        raise ValueError(f"the parts of {name} must have one number of chains and one device, got {found}")
    return apply(lambda value: value.detach().clone(memory_format=torch.contiguous_format), initial)


def name_chains(mask: Tensor) -> str:
    """The chains where `mask` is true, for a message."""
    chains = mask.nonzero()[:, 0].tolist()
    return f"chains {', '.join(map(str, chains[:8]))}" + (f" and {len(chains) - 8} more" if len(chains) > 8 else "")
