"""Metropolis-Hastings with the user's proposal."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.kernel import Info, Kernel, State, accept, in_dtype_of
from .._core.positions import Position, apply, choose, first, parts, per_chain


class MetropolisHastings(Kernel):
    """Proposes from a `torch.distributions` object, continuous or discrete, and applies the Hastings term itself.

    Args:
        proposal: Maps the chains' positions to the distribution of their next ones, or to a dict with one for
            each part of a dict state. A distribution with no dimension for the chains is drawn from for each.

    Example:
        >>> kernel = MetropolisHastings(lambda x: torch.distributions.LogNormal(x.log(), 0.5))
    """

    def __init__(self, proposal: Callable[[Position], Any]) -> None:
        if not callable(proposal):
            raise ValueError(f"proposal must be a function from positions to a distribution, got {proposal!r}")
        self.proposal = proposal

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        here = state.position
        forward = self._distributions(here)
        there = apply(lambda value, law: in_dtype_of(value, law.sample(), state), here, forward)
        log_prob = state.target(there, here)
        there = choose(log_prob > -torch.inf, there, here)  # The proposal need not be defined where the density is 0.
        hastings = _log_density(self._distributions(there), here) - _log_density(forward, there)
        moves, acceptance = accept(state.beta * (log_prob - state.log_prob) + hastings)
        position = choose(moves, there, here)
        log_prob = log_prob.where(moves, state.log_prob)
        return replace(state, position=position, log_prob=log_prob, step=state.step + 1), Info(acceptance)

    def _launches(self, state: State) -> Hashable:
        return ()

    def _distributions(self, position: Position) -> Any:
        laws = self.proposal(position)
        is_alike = (
            isinstance(laws, Mapping) == isinstance(position, Mapping) and parts(laws).keys() == parts(position).keys()
        )
        if not (is_alike and all(isinstance(law, Distribution) for law in parts(laws).values())):
            raise ValueError(
                f"proposal must return a torch.distributions object for each part, got {type(laws).__name__}; "
                "a draw alone would leave the Hastings term unknown"
            )
        return apply(for_each_chain, laws, position)


def for_each_chain(law: Distribution, value: Tensor) -> Distribution:
    """`law` with the shape of `value`."""
    batch = value.shape[: value.ndim - len(law.event_shape)]
    try:
        if batch + law.event_shape == value.shape and torch.broadcast_shapes(law.batch_shape, batch) == batch:
            return law if law.batch_shape == batch else law.expand(batch)
    except RuntimeError:
        pass
    raise ValueError(
        f"a distribution of shape {tuple(law.batch_shape + law.event_shape)} cannot draw values of shape "
        f"{tuple(value.shape)}; give its parameters the shape of the state"
    )


def _log_density(laws: Any, position: Position) -> Tensor:
    """A move whose reverse lies outside the proposal's support has density 0, where `log_prob` would raise."""
    total = torch.zeros(len(first(position)), device=first(position).device)
    for name, value in parts(position).items():
        law = parts(laws)[name]
        value = value if value.is_floating_point() else value.to(total.dtype)
        is_possible = per_chain(law.support.check(value)).all(1)
        if not (is_possible.is_cpu and is_possible.all()):
            value = choose(is_possible, value, law.sample().to(value.dtype))
        total = total + per_chain(law.log_prob(value)).sum(1).where(is_possible, -torch.inf)
    return total
